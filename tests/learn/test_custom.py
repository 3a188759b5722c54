"""Fitting a user's own function of parameters, and the chain of histories that Hamilton's model needs."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import hmmfix as hf
from tests.learn.test_summary import assert_as_published, assert_errors_match, forward, published, states_of


def mirrored(p):
    """Two states that differ only in the sign of their offset."""
    moves = p["stay"] * jnp.eye(2) + (1 - p["stay"]) * (1 - jnp.eye(2))
    means = p["level"]["centre"] + p["level"]["offset"] * jnp.array([-1, 1])
    return hf.HMM([0.5, 0.5], moves, hf.Gaussian(means, p["variance"], tied=True))


def guess(unit=1.0):
    level = {"centre": 0, "offset": hf.Positive(unit)}
    return {"stay": hf.Probability(0.7), "level": level, "variance": hf.Positive(unit**2)}


NAMES = ["stay", "level.centre", "level.offset", "variance"]


@pytest.fixture(scope="module")
def series():
    states, rng = states_of(200)
    return 4 + 3 * states + rng.normal(size=200)


@pytest.fixture(scope="module")
def fit(series):
    return hf.fit_custom(mirrored, guess(), series)


def test_a_tied_model_reaches_its_maximum_and_has_its_errors(fit, series):
    def log_likelihood(stay, centre, offset, variance):
        densities = stats.norm.pdf(series[:, None], [centre - offset, centre + offset], variance**0.5)
        return forward([0.5, 0.5], np.array([[stay, 1 - stay], [1 - stay, stay]]), densities)

    summary = fit.summary()
    point, errors = np.array([summary[name][1:3] for name in NAMES]).T
    assert fit.status == "converged" and fit.num_parameters == 4
    assert fit.params["level"]["offset"] == pytest.approx(point[2]) == pytest.approx(1.5, abs=0.2)
    assert fit.log_likelihood == pytest.approx(log_likelihood(*point), abs=1e-3)
    for step in np.vstack([np.diag(errors), -np.diag(errors)]) / 50:
        assert log_likelihood(*point + step) < log_likelihood(*point)
    assert_errors_match(summary, NAMES, log_likelihood)
    assert "level.offset" in str(fit) and "level.offset" in fit._repr_html_()


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_guess_in_the_wrong_units_still_works(fit, series, unit):
    scaled = hf.fit_custom(mirrored, guess(), series * unit)
    assert scaled.status == "converged"
    assert scaled.log_likelihood + len(series) * np.log(unit) == pytest.approx(fit.log_likelihood, abs=0.01)


@pytest.mark.slow
def test_parameters_that_the_data_cannot_tell_apart_are_named(fit, series):
    def build(p):
        return mirrored(p | {"variance": p["a"] * p["b"]})

    more = {"a": hf.Positive(2.0), "b": 1.0}
    with pytest.warns(UserWarning, match="flat along a, b"):
        flat = hf.fit_custom(build, guess() | more, series)
    assert flat.status == "flat" and not flat.converged
    assert sorted(flat.summary().flat) == [("a", "b"), ("variance",)]
    summary = flat.summary()
    assert summary["a"].note == "not identified" and "flat along a, b" in str(summary)
    assert summary["stay"].standard_error == pytest.approx(fit.summary()["stay"].standard_error, rel=0.01)


@pytest.mark.slow
def test_a_simplex_keeps_its_zeros_and_a_changed_closure_is_noticed():
    states, rng = states_of(3000)  # Long enough to be cut into windows.
    y, rates = rng.poisson(2 + 6 * states), np.array([2.0, 8.0])

    def build(p):
        return hf.HMM(p[0], p[1], hf.Poisson(rates))

    params = (hf.Simplex([1, 0]), hf.Simplex(np.full((2, 2), 0.5)))
    for _ in range(2):
        found = hf.fit_custom(build, params, y)
        start = hf.HMM([1, 0], np.full((2, 2), 0.5), hf.Poisson(rates))
        expected = hf.fit(y, 2, start=start, frozen="emission")
        assert found.num_parameters == 2
        assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.005)
        np.testing.assert_allclose(
            found.summary()["1[1, 0]"][1:5], expected.summary()["transition[1, 0]"][1:5], 0.01
        )
        rates[1] = 5


@pytest.mark.parametrize(
    ("build", "params", "message"),
    [
        (lambda p: p, 1.0, "must return an hmmfix.HMM"),
        (mirrored, {"stay": "high"}, "stay must be a rectangular array"),
        (mirrored, np.zeros(501), "1 to 500"),
        (mirrored, guess() | {"variance": -1.0}, "variance is -1"),
        (lambda p: hf.HMM([1.0], p, hf.Poisson([1.0])), [[0.5]], "sum of transition"),
    ],
)
def test_bad_input_is_named(build, params, message):
    with pytest.raises(ValueError, match=message):
        hf.fit_custom(build, params, np.ones(5))


def test_a_guess_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        hf.Probability([0.5, 1.0])


@pytest.mark.slow
def test_histories_are_the_expanded_chain(tmp_path):
    rng = np.random.default_rng(0)
    moves, y = rng.dirichlet(np.ones(3), 3), rng.normal(size=30)
    states = np.array(list(itertools.product(range(3), repeat=3)))
    follows = (states[:, None, :-1] == states[None, :, 1:]).all(-1)
    initial, emission = rng.dirichlet(np.ones(27)), hf.Gaussian(states @ [1, -0.5, 0.2], np.ones(27))
    model = hf.HMM(initial, hf.Histories(moves, 2), emission)
    dense = hf.HMM(initial, follows * moves[states[:, None, 0], states[None, :, 0]], emission)
    hf.save(tmp_path / "model.json", model)
    np.testing.assert_allclose(hf.load(tmp_path / "model.json").transition, dense.transition, 1e-6)
    np.testing.assert_array_equal(model.dynamics.states, states)
    np.testing.assert_array_equal(hf.viterbi(model, y).path, hf.viterbi(dense, y).path)
    found, expected = (hf.smooth(each, y, counts=True) for each in (model, dense))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-5)
    np.testing.assert_allclose(hf.stationary(model), hf.stationary(dense), atol=1e-6)


def autoregression(p, chain):
    chain = hf.Histories(chain, lags=4)
    means, ones = p["means"][chain.states], jnp.ones(32)
    intercepts = means[:, 0] - means[:, 1:] @ p["lags"]
    return hf.HMM(
        ones / 32,
        chain,
        hf.GaussianRegression(intercepts, jnp.outer(ones, p["lags"]), ones * p["variance"], lags=4),
    )


GUESS = {"means": [-1, 1], "lags": np.zeros(4), "variance": hf.Positive(1)}


@pytest.mark.slow
def test_hamilton():
    def build(p):
        a, b = p["stay"]
        return autoregression(p, jnp.array([[a, 1 - a], [1 - b, b]]))

    case, data = published("Hamilton")
    fit = hf.fit_custom(
        build, GUESS | {"stay": hf.Probability([0.8, 0.8])}, data.rgnp.to_numpy(), stationary=True
    )
    assert fit.log_likelihood == pytest.approx(case["log_likelihood"], abs=0.002)
    for name in ("means", "lags", "stay"):
        assert_as_published(fit.summary(), [f"{name}[{i}]" for i in range(len(case[name]))], case[name])
    assert_as_published(fit.summary(), ["variance"], case["variance"])


@pytest.mark.slow
def test_filardo():
    """The data and the optimum, from EViews, are those in statsmodels' tests."""
    folder = Path(pytest.importorskip("statsmodels").__file__).parent / "tsa/regime_switching/tests/results"
    growth, leading = np.genfromtxt(
        folder / "mar_filardo.csv", delimiter=",", skip_header=1, usecols=(0, 1)
    ).T

    def build(p):
        elsewhere = 1 - np.eye(2)
        slopes = (p["slopes"][:, None] * elsewhere)[..., None]
        return autoregression(p, hf.LogisticTransition(p["leaving"][:, None] * elsewhere, slopes))

    params = GUESS | {"leaving": [-2, -2], "slopes": [0, 0]}
    fit = hf.fit_custom(build, params, growth[1:], transition_covariates=leading[:-1], stationary=True)
    assert fit.log_likelihood == pytest.approx(-586.5718, abs=0.002)
    np.testing.assert_allclose(fit.params["means"], [-0.865888, 0.517298], atol=0.002)
