"""Covariates and lags in every verb, against float64 recursions on matrices and densities from SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hmmfix as hf
from tests import reference as ref

RNG = np.random.default_rng(0)
INITIAL, STICKY = np.array([0.5, 0.3, 0.2]), 0.7 * np.eye(3) + 0.1
ODDS = RNG.normal(size=(3, 3, 3)) * (1 - np.eye(3))[..., None]
LINES, VARIANCES = RNG.normal(size=(3, 4)) * [1, 0.3, 0.3, 1], np.array([0.5, 1, 2])
T = 30
Y, X, Z = RNG.normal(size=T), RNG.normal(size=T), RNG.normal(size=(T, 2))
GIVEN = {"covariates": X, "transition_covariates": Z}


def model_of(stationary=False, odds=ODDS, lines=LINES):
    moves = hf.LogisticTransition(odds[..., 0], odds[..., 1:], covariates=["a", "b"], stationary=stationary)
    return hf.HMM(INITIAL, moves, hf.GaussianRegression(lines[:, 0], lines[:, 1:], VARIANCES, lags=2))


def matrices(z, odds=ODDS):
    return special.softmax(odds[..., 0] + np.einsum("tm,ijm->tij", z, odds[..., 1:]), -1)


def design(y, x):
    return np.c_[np.ones(len(y)), np.r_[np.nan, y[:-1]], np.r_[np.nan, np.nan, y[:-2]], x]


def exactly(y, x, z, stationary=False, odds=ODDS):
    logs = np.nan_to_num(stats.norm.logpdf(y[:, None], design(y, x) @ LINES.T, VARIANCES**0.5))
    moves = matrices(z, odds)
    initial = np.linalg.matrix_power(moves[0], 1 << 12)[0] if stationary else INITIAL
    return ref.forward_backward(initial, moves[1:], logs)


def test_each_sequence_has_its_own_moves_and_stationary_start():
    y = Y.copy()
    y[9] = np.nan
    parts = [slice(0, T), slice(5, 22)]
    frames = [pd.DataFrame({"b": Z[at, 1], "unused": "text", "a": Z[at, 0]}) for at in parts]
    found = hf.smooth(
        model_of(True),
        [y[at] for at in parts],
        covariates=[X[at] for at in parts],
        transition_covariates=frames,
    )
    for row, at in enumerate(parts):
        exact = exactly(y[at], X[at], Z[at], True)
        ref.assert_log_likelihood(found.log_likelihood[row], exact.log_likelihood, T)
        ref.assert_probabilities(found.smoothed[row], exact.smoothed)
    np.testing.assert_allclose(model_of().dynamics.at(frames[0]), matrices(Z), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("steepness", [1, 300])
def test_long_sequences_and_extreme_odds(steepness):
    rng = np.random.default_rng(1)
    y, x, z = rng.normal(size=20_000), rng.normal(size=20_000), rng.normal(size=(20_000, 2)) * steepness
    z[0] = 0
    given = {"covariates": x, "transition_covariates": z}
    exact, found = exactly(y, x, z, True), hf.smooth(model_of(True), y, **given)
    ref.assert_log_likelihood(found.log_likelihood, exact.log_likelihood, len(y))
    ref.assert_probabilities(found.smoothed, exact.smoothed)
    ref.assert_log_likelihood(hf.viterbi(model_of(True), y, **given).log_prob, exact.best, len(y))


@pytest.mark.slow
def test_the_gradient_counts_the_stationary_start(monkeypatch):
    monkeypatch.setattr("hmmfix.transitions.logistic._RUN_NUMBERS", 200)  # As on an accelerator.

    def score(odds):
        return hf.log_likelihood(model_of(True, odds), Y, **GIVEN)

    direction = np.random.default_rng(2).normal(size=ODDS.shape) * (ODDS != 0)
    ends = [exactly(Y, X, Z, True, ODDS + step * direction).log_likelihood for step in (1e-5, -1e-5)]
    assert np.vdot(jax.grad(score)(ODDS), direction) == pytest.approx((ends[0] - ends[1]) / 2e-5, rel=1e-4)


def test_filter_predicts_by_the_next_rows_covariates():
    found = hf.filter(model_of(), Y, **GIVEN)
    expected = np.einsum("ti,tij->tj", exactly(Y, X, Z).filtered[:-1], matrices(Z)[1:])
    ref.assert_probabilities(found.predicted[:-1], expected)
    assert np.isnan(found.predicted[-1]).all()


def test_a_stream_carries_its_lags_and_waits_for_a_moves_covariates():
    stream = hf.stream(model_of(True)).update(
        Y[0], covariates=X[0], transition_covariates={"a": Z[0, 0], "b": Z[0, 1]}
    )
    stream = stream.update(Y[1], covariates=X[1], transition_covariates=Z[1])
    for at in (slice(2, 3), slice(3, 17), slice(17, T)):
        stream = stream.update(Y[at], covariates=X[at], transition_covariates=Z[at])
    exact = exactly(Y, X, Z, True)
    ref.assert_log_likelihood(stream.log_likelihood, exact.log_likelihood, T)
    ref.assert_probabilities(stream.filtered, exact.filtered[-1])


def test_samples_follow_their_covariates_and_lags():
    rng, steps = np.random.default_rng(3), 8000
    x, z = rng.normal(size=steps), rng.normal(size=(steps, 2))
    states, y = map(np.asarray, hf.sample(0, model_of(), steps, covariates=x, transition_covariates=z))
    noise = (y - (design(y, x) * LINES[states]).sum(1)) / VARIANCES[states] ** 0.5
    assert stats.kstest(noise[2:], "norm").pvalue > 0.01
    surprises = np.eye(3)[states[1:]] - matrices(z)[np.arange(1, steps), states[:-1]]
    assert abs(np.c_[np.ones(steps), z][1:].T @ surprises).max() < 1.5 * steps**0.5


@pytest.mark.slow
def test_a_prompt_gives_the_first_lags_and_the_first_state():
    prompts, parts = [Y[:20], Y[:7]], [slice(0, 22), slice(0, 9)]
    given = {name: [values[at] for at in parts] for name, values in GIVEN.items()}
    states, y = map(np.asarray, hf.sample(0, model_of(), 2, 4000, prompt=prompts, **given))
    for row, t in enumerate((20, 7)):
        law = exactly(Y[:t], X[:t], Z[:t]).filtered[-1] @ matrices(Z)[t]
        np.testing.assert_allclose(np.bincount(states[:, row, 0], minlength=3) / 4000, law, atol=0.03)
        assert y[:, row, 0].mean() == pytest.approx(law @ LINES @ design(Y, X)[t], abs=0.12)
    with pytest.raises(ValueError, match="must end in as many observations as the model has lags"):
        hf.sample(0, model_of(), T - 1, prompt=Y[:1], **GIVEN)


def test_predict_uses_the_next_steps_lags_and_covariates():
    odds, symbols = RNG.normal(size=(3, 2, 4)), RNG.integers(3, size=T)
    model = hf.HMM(INITIAL, STICKY, hf.CategoricalRegression(odds[..., 0], odds[..., 1:], lags=1))
    rows = np.c_[np.ones(T - 1), np.eye(3)[symbols[:-1], 1:], X[1:]]
    tables = special.softmax(np.pad(np.einsum("tp,dvp->tdv", rows, odds), ((0, 0), (0, 0), (1, 0))), -1)
    logs = np.r_[np.zeros((1, 3)), np.log(tables[np.arange(T - 1), :, symbols[1:]])]
    expected = np.einsum(
        "td,tdv->tv", ref.forward_backward(INITIAL, STICKY, logs).filtered[:-1] @ STICKY, tables
    )
    found = hf.predict(model, symbols, covariates=X)
    ref.assert_probabilities(found[:-1], expected)
    assert np.isnan(found[-1]).all()
    assert hf.predict_top(model, symbols, 1, covariates=X).symbols[:, 0].tolist() == [*expected.argmax(1), -1]


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_the_model_file_keeps_names_and_digits(tmp_path, name):
    hf.save(tmp_path / name, model_of(True))
    loaded = hf.load(tmp_path / name)
    assert loaded.dynamics.terms == ("intercept", "a", "b")
    assert jax.tree.structure(loaded) == jax.tree.structure(model_of(True))
    np.testing.assert_allclose(loaded.emission.coefficients, LINES, 1e-13)
    np.testing.assert_allclose(loaded.dynamics.coefficients, ODDS, 1e-13)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"covariates": X[1:]}, "its length is 29 rows, but each of the 30 steps"),
        ({"covariates": np.c_[X, np.ones(T)]}, "'x2' is constant .* intercept is always added"),
        ({"covariates": {"u": X, "w": Y, "v": 3 * X + 1}}, "collinear: 'v' is a linear function of 'u', so"),
        ({"covariates": np.r_[0, Y[:-1]], "lags": 1}, "collinear: 'x1' is a linear function of 'lag1'"),
        ({"transition_covariates": np.c_[X, -X]}, "transition covariates are collinear: 'z2'"),
        (
            {"transition_covariates": {"u": np.where(np.arange(T) == 4, np.nan, X)}},
            "position 4: .* column 'u'",
        ),
        ({"covariates": np.r_[X[1:], np.inf]}, "position 29: covariates holds inf"),
        ({"covariates": ["a", "b"] * 15}, "or a data frame if some are labels"),
        ({"covariates": {"day": np.arange(T).astype("datetime64[D]")}}, "'day': it holds neither"),
        (
            {"covariates": X, "shared": "price"},
            "cannot share 'price': the choices are covariates, intercept, x1",
        ),
        ({"covariates": Z, "offset": 0}, "`offset` applies to none"),
        ({"covariates": X, "offset": X}, "must be the name or the number of a column"),
        ({"covariates": Z.T}, "pass its transpose"),
        ({"lags": T}, "every one lacks a lag"),
        ({"shared": "spread"}, "`shared` applies to none"),
        ({"covariates": X, "validation": Y}, "`validation_covariates` must be given"),
    ],
)
def test_bad_covariates_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        hf.fit(Y, 2, emission="gaussian", **given)
