"""`hmmfix gpt` and `hmmfix probe`, from training to figures."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from hmmfix import gpt, probes
from hmmfix.cli import app

pytestmark = pytest.mark.slow
SMALL = ["--layers", 1, "--heads", 2, "--width", 16, "--context", 8, "--batch", 96, "--decay-steps", 500]


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("lab") / "mess3.safetensors"
    run("gpt", "train", "mess3", *SMALL, "--learning-rate", 0.015, "--steps", 200, "-o", path)
    return path, run("gpt", "train", "mess3", "--resume", "-o", path)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(folder):
    return {path.name for path in (folder / "probe-results").iterdir()}


def test_a_resumed_run_on_mess3_nears_the_exact_filter(trained):
    _, report = trained
    assert [entry["step"] for entry in report["history"]] == [200, 250, 500]
    assert report["num_parameters"] == (3 + 8 + 3 + 2) * 16 + 12 * 16**2 + 13 * 16
    assert report["validation_loss"] == pytest.approx(report["exact_loss"], abs=0.005)


def test_sample_continues_the_prompt(trained):
    text = run("gpt", "sample", trained[0], "--prompt", "ACBBB", "--length", 6, "--temperature", 0)["text"]
    assert text == "ACBBB" + "B" * 6


def test_lens_prints_what_it_writes(trained, tmp_path):
    report = run("probe", "lens", trained[0], "--text", "ABBA")
    assert report["kl_by_layer"][0] > report["kl_by_layer"][1] == 0
    assert report["kl_by_layer"] != report["kl_by_layer_without_final_norm"]
    assert json.loads((tmp_path / "probe-results/lens.json").read_text()) == report
    assert len(run("probe", "lens", "mess3", "--text", "ABB", "--layers", 3)["kl_by_layer"]) == 4


def test_beliefs_beat_the_untrained_control(trained, tmp_path):
    report = run("probe", "beliefs", trained[0], "mess3")
    assert report["r2_by_layer"][-1] > max(0.95, *report["r2_untrained_by_layer"])
    assert written(tmp_path) == {"beliefs.json", "beliefs.png", "simplex.png"}


def test_attention(trained, tmp_path):
    report = run("probe", "attention", trained[0], "mess3", "--text", "ABB")
    assert report["symbol"] == 1
    assert np.sign(report["contributions"]).tolist() == [-1, 1, 1]
    assert written(tmp_path) == {"attention.json", "attention.png", "signals.png"}


def test_waves_read_the_blocks_inputs_on_a_text(trained, tmp_path):
    pytest.importorskip("sklearn")
    (tmp_path / "text").write_text("ABCCABAA" * 4 + "AB", encoding="utf-8-sig")
    assert run("probe", "waves", trained[0], "text", "--word", "AB")["word_occurrences"] == 8
    coherence = json.loads((tmp_path / "probe-results/waves.json").read_text())["coherence"]
    first_input = gpt.load(trained[0]).hidden_states("ABCCABAA")[:, :1]
    np.testing.assert_allclose(coherence, 4 * probes.coherence(first_input), atol=1e-6)
    assert len(written(tmp_path)) == 8


def test_spelling_writes_null_for_what_cannot_be_counted(tmp_path):
    (tmp_path / "sample").write_text("to be or nut " * 20)
    (tmp_path / "reference").write_text("to be or not " * 200)
    report = run("probe", "spelling", "sample", "--reference", "reference")
    assert report["sample"]["misspelled_share"] == 0.25
    assert report["held-out real text"]["misspelled"]["fano"]["value"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt train text -o ./text", "is an input"),
        ("gpt train text -o gone/model", "does not exist"),
        ("gpt train text -o model", "--encoding"),
        ("gpt train text -o model --encoding latin-1", "too short"),
        ("gpt train text -o model --preset huge", "no preset"),
        ("gpt train mess4 -o model", "nor a named process"),
        ("gpt sample text", "not an hmmfix transformer"),
        ("probe lens text --text a --layers 2", "--layers is for an HMM"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, arguments, message):
    (tmp_path / "text").write_bytes(b"caf\xe9")
    with pytest.raises((ValueError, OSError), match=message):
        run(*arguments.split())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("text", b"caf\xe9")]


def test_typed_accents_match_however_they_are_composed(tmp_path):
    model = {"initial": [1], "transition": [[1]], "emission": [[0.5, 0.5]], "alphabet": "e\u00e9"}
    (tmp_path / "m.json").write_text(json.dumps(model))
    reports = [run("probe", "lens", "m.json", "--text", text) for text in ("e\u00e9", "ee\u0301")]
    assert reports[0] == reports[1]
