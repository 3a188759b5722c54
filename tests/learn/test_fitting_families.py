"""Default fits of the families, with no starting values."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import hmmfix as hf
from hmmfix import cli
from tests import reference
from tests.family_examples import EXAMPLES


def with_gaps(model, steps=600):
    x = np.array(hf.sample(1, model, steps).observations, float)
    x[np.random.default_rng(0).random(x.shape) < 0.03] = np.nan
    return x


def assert_beats_the_truth(fit, truth, x, parameters):
    """Twice the gain has a chi-squared law, so it is about the number of parameters."""
    assert fit.status == "converged" and fit.num_parameters == parameters
    assert 0 < fit.log_likelihood - hf.log_likelihood(truth, x) < parameters + 5


@pytest.mark.slow
def test_the_command_line_fits_a_product_by_name_and_the_gradient_there_is_zero(tmp_path, capsys):
    names = [
        "lognormal",
        "student-t",
        "beta",
        "zero-inflated-negative-binomial",
        "binomial pairs",
        "multinomial",
    ]
    truth = EXAMPLES["beta"].model.evolve(emission=hf.Product([EXAMPLES[name].emission for name in names]))
    x, data, saved = with_gaps(truth), tmp_path / "data.csv", tmp_path / "model.json"
    pd.DataFrame(x, columns=list("abcdefghi")).to_csv(data, index=False)
    asked = ",".join([*names[:4], *["binomial"] * 2, *["multinomial"] * 3])
    line = ["fit", data, "--states", 2, "--emission", asked, "--all-columns", "-o", saved]
    assert cli.run([*map(str, line), "--json"]) == 0
    found, model = json.loads(capsys.readouterr().out), hf.load(saved)
    assert found["converged"] and 0 < found["log_likelihood"] - hf.log_likelihood(truth, x) < 30
    assert [part.trials for part in model.emission.parts[4:]] == [9, 8]
    slopes = jax.jit(jax.grad(lambda p: hf.log_likelihood(hf.from_unconstrained(p), x)))(
        hf.to_unconstrained(model)
    )
    assert np.max([abs(leaf).max() for leaf in jax.tree.leaves(slopes.emission)]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters"), [("zero-inflated-binomial", 7), ("gaussian-spherical", 9), ("multinomial", 7)]
)
def test_a_family_alone(name, parameters):
    example = EXAMPLES[name]
    x = with_gaps(example.model)
    assert_beats_the_truth(
        fit := hf.fit(x, 2, emission=name, **example.options), example.model, x, parameters
    )
    assert fit.family == name and all(
        row.standard_error > 0 for row in fit.summary().rows if "initial" not in row.name
    )


@pytest.mark.slow
def test_a_tied_mixture_of_vectors():
    covariances = np.array([[[1, 0.6], [0.6, 1]], [[2, -1], [-1, 1]]])
    emission = hf.TiedMixture([[0.4, 0.6], [0.7, 0.3]], [[[0, 0], [6, 0]], [[12, 5], [20, 9]]], covariances)
    x = with_gaps(truth := EXAMPLES["beta"].model.evolve(emission=emission))
    assert_beats_the_truth(fit := hf.fit(x, 2, emission="gaussian-mixture-tied"), truth, x, 19)
    np.testing.assert_allclose(fit.model.emission.covariances, covariances, atol=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXAMPLES if "gaussian" not in name][2:])
def test_a_value_outside_the_support_is_named_with_its_place(name):
    example = EXAMPLES[name]
    x = np.full((6, *example.emission.event_shape), 0.5 if "beta" in name else 1.0)
    x[4] = example.outside
    with pytest.raises(ValueError, match=rf"position 4: the value is \[?{example.outside}.*, but it must be"):
        hf.fit(x, 2, emission=name.split()[0], **example.options)


@pytest.mark.slow
def test_a_state_of_only_zeros_does_not_spend_its_gamma_on_a_stray_value():
    is_on = np.arange(600) // 40 % 2
    for seed in range(3):
        x = is_on * np.random.default_rng(seed).gamma(2, size=600)
        fit = hf.fit(x, 2, emission="zero-inflated-gamma")
        assert fit.status == "converged"
        np.testing.assert_allclose(fit.model.emission.zero_probs, [1, 0], atol=1e-4)


def test_the_trials_of_a_binomial_are_never_guessed():
    successes = np.array([3, 0, 7, 5, 2, 6])
    for obs, options, message in [
        (successes, {}, "needs its number of trials"),
        (np.c_[successes, 0 * successes + 10], {}, "second column is always 10"),
        (successes, {"trials": successes + 1}, "if they vary, pass two columns"),
        (successes, {"trials": 10, "emission": "poisson"}, "`trials` applies to none"),
        (successes, {"emission": "multinomial"}, "two or more categories"),
    ]:
        with pytest.raises(ValueError, match=message):
            hf.fit(obs, 2, **{"emission": "binomial"} | options)


def published(name):
    cases = json.loads(reference.shared("cases/statistical.json").read_text())["cases"]
    case = next(case for case in cases if case["name"] == name)
    return case, reference.shared(f"data/{case['file']}")


@pytest.mark.slow
def test_elk_tracks():
    case, path = published("elk")
    tracks = [track[["step", "angle"]] for _, track in pd.read_csv(path).groupby("ID")]
    fits = [hf.fit(tracks, 2, emission=["zero-inflated-gamma", "von-mises"], seed=seed) for seed in range(20)]
    assert sum(fit.log_likelihood >= case["without_the_covariate_at_least"] for fit in fits) >= 19


@pytest.mark.slow
def test_copy_number():
    case, path = published("copy number")
    fit = hf.fit(np.loadtxt(path, skiprows=1), 4, emission="negative-binomial")
    assert fit.log_likelihood >= case["log_likelihood_at_least"]
