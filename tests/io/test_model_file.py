"""Saving and loading: nothing is lost, old files open, and bad ones are refused."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import hmmfix as hf
from hmmfix import part, storage
from hmmfix.io.model_file import VERSION, load_with_reading

FORMATS = Path(__file__).parent / "formats"
INITIAL, TRANSITION = [1, 1e-60], [[1, 1e-50], [0.25, 0.75]]
FULL = [[[2, 0.3], [0.3, 1]], [[1, -0.5], [-0.5, 4]]]
FAMILIES = {
    "symbols": lambda: hf.Categorical([[1, 1e-45, 0], [0.2, 0.3, 0.5]]),
    "labels": lambda: hf.Categorical([[0.5, 0.5], [0.1, 0.9]], hf.Alphabet(["é\n", "?"], unknown="?")),
    "far means": lambda: hf.Gaussian([1e9 + 0.5, 1e9 - 0.25], [0.1, 2]),
    "full": lambda: hf.Gaussian([[0, 1], [2, 3]], FULL),
    "tied": lambda: hf.Gaussian([[0, 1], [2, 3]], FULL[0], tied=True),
    "mixture": lambda: hf.GaussianMixture(
        [[1, 1e-40], [0.4, 0.6]], [[0, 1e8 + 0.5], [2, 3]], [[1, 2], [3, 4]]
    ),
    "counts": lambda: hf.Poisson([[0, 3.5], [1e6, 2]]),
    "bits": lambda: hf.Bernoulli([1 - 1e-12, 1e-50]),
    "named": lambda: hf.Product({"z": hf.Poisson([1, 2]), "a": FAMILIES["labels"]()}),
    "unnamed": lambda: hf.Product([FAMILIES["full"](), FAMILIES["bits"]()]),
    "given": lambda: hf.LogLikelihoods(2),
}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        # Every bit of a float32, except where the probability is kept as its logarithm.
        np.testing.assert_allclose(a, b, rtol=1e-14, atol=1e-35, strict=True)


@pytest.mark.parametrize("name", ["m.safetensors", "m.json"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("x64", [False, True])
def test_every_family_comes_back_unchanged(tmp_path, family, name, x64):
    with jax.enable_x64(x64):
        model = hf.HMM(INITIAL, TRANSITION, FAMILIES[family]())
        hf.save(tmp_path / name, model)
        assert_same(hf.load(tmp_path / name), model)


def test_a_float32_model_stays_so_under_x64(tmp_path):
    model = hf.HMM(INITIAL, [TRANSITION] * 3, FAMILIES["far means"]())
    hf.save(tmp_path / "m", model)
    with jax.enable_x64(True):
        assert_same(hf.load(tmp_path / "m"), model)


@pytest.mark.parametrize("name", ["m.safetensors", "m.json"])
def test_probabilities_too_small_for_float64_stay_possible(tmp_path, name):
    params = hf.to_unconstrained(hf.HMM([0.5, 0.5], np.full((2, 2), 0.5), hf.Bernoulli([0.5, 0.5])))
    logits = np.array([[0, -2000], [-900, 0]], np.float32)
    hf.save(tmp_path / name, hf.from_unconstrained(params.evolve(transition=logits, emission=logits)))
    again = hf.to_unconstrained(hf.load(tmp_path / name))
    np.testing.assert_array_equal([again.transition, again.emission], [logits, logits])


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("ending", ["safetensors", "json"])
def test_a_file_of_each_format_version_opens(version, ending):
    model, reading = load_with_reading(FORMATS / f"version-{version}.{ending}")
    expected = hf.HMM(INITIAL, TRANSITION, hf.Product([make() for make in FAMILIES.values()]))
    if version == 1:  # It kept float32's digits of a probability, a variance or a rate.
        for found, given in zip(
            *(jax.tree.leaves(part.on_host(each)) for each in (model, expected)), strict=True
        ):
            np.testing.assert_allclose(found, given, rtol=6e-8)
        assert model.emission.parts[2].means.tolist() == [1e9 + 0.5, 1e9 - 0.25]
        assert jax.tree.structure(model) == jax.tree.structure(expected)
    else:
        banded = hf.Banded([[1, 1e-50], [1, 0]], (0, 1))
        assert_same(
            model, hf.HMM(INITIAL, banded, hf.Product([expected.emission, hf.Gamma([1.1, 2], [3, 4])]))
        )
    assert reading == hf.Reading("table", group="user", decimal=",", missing=("NA",))


BY_HAND = {"initial": [1, 0], "transition": [[0.9, 0.1], [0, 1]], "emission": [[0.5, 0.5], [0.25, 0.75]]}


def test_a_model_written_by_hand(tmp_path):
    (tmp_path / "coin").write_text(json.dumps(BY_HAND | {"alphabet": "HT"}), "utf-8-sig")
    found = hf.log_likelihood(hf.load(tmp_path / "coin"), "HT")
    np.testing.assert_allclose(found, np.log(0.5 * (0.9 * 0.5 + 0.1 * 0.75)), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(BY_HAND | {"transition": [[0.9, 0.2], [0, 1]]}), r"sum of transition\[0\] is 1.1"),
        (json.dumps(BY_HAND | {"alphabt": "HT"}), "'alphabt' is no key of a model"),
        (json.dumps(BY_HAND | {"emission": {"family": "gaussian", "means": [0, 1]}}), "lacks 'covariances'"),
        (json.dumps(BY_HAND | {"emission": {"family": "normal"}}), "must be one of categorical"),
        (json.dumps(BY_HAND | {"log_initial": [0, -1]}), "log_initial must be"),
        (json.dumps(BY_HAND | {"reading": {"colour": 1}}), "no reading setting 'colour'"),
        (json.dumps(BY_HAND | {"version": VERSION + 1}), "newer than this hmmfix"),
        ('{"initial": [1], "initial": [1]}', "'initial' comes twice"),
        ('{\n"initial": [1,]}', "not valid JSON.*line 2"),
        ("[1]", "must be a JSON object"),
    ],
)
def test_a_mistake_in_json_is_named(tmp_path, text, message):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        hf.load(tmp_path / "m.json")


def test_damaged_foreign_and_newer_files_are_refused(tmp_path):
    path, whole = tmp_path / "m.safetensors", (FORMATS / "version-1.safetensors").read_bytes()
    foreign = safetensors.numpy.save({"weight": np.ones(2)})
    flipped = whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:]
    for content, message in [
        (whole[:-9], "damaged"),
        (b"", "damaged"),
        (flipped, "checksum"),
        (foreign, "did not write"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            hf.load(path)
    for kind, version, message in [
        ("model", VERSION + 1, "upgrade"),
        ("checkpoint", 1, "holds a checkpoint"),
    ]:
        storage.write(path, kind, version, {}, {})
        with pytest.raises(ValueError, match=message):
            hf.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    class Mine(hf.Poisson):
        static = ("link",)
        link = np.log

    path = tmp_path / "m.safetensors"
    path.write_text("old")
    model = hf.HMM([1], [[1]], hf.Poisson([1]))
    with pytest.raises(ValueError, match=r"cannot save Mine\.link"):
        hf.save(path, model.evolve(emission=Mine([1]).evolve(link=np.exp)))
    with pytest.raises(ValueError, match="finite"):
        hf.save(path, jax.tree.map(lambda leaf: leaf * np.nan, model))
    with pytest.raises(KeyboardInterrupt), storage.atomic(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(path.name, "old")]


def test_saving_over_a_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "shared.safetensors"
    path.touch()
    path.chmod(0o666)
    hf.save(path, hf.HMM([1], [[1]], [[0.5, 0.5]]))
    assert path.stat().st_mode & 0o777 == 0o666
