"""EM against published traces and an independent implementation."""

import json

import jax
import numpy as np
import pytest
from hmmlearn import hmm
from scipy import stats

import hmmfix as hf
from hmmfix.learn.budget import Budget
from hmmfix.learn.problem import Problem
from hmmfix.learn.settings import Settings
from tests import reference

INITIAL, MOVES = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]])


def published(name):
    cases = json.loads(reference.shared("cases/published.json").read_text())["cases"]
    case = next(case for case in cases if case["name"] == name)
    emission = hf.Poisson(case["emission"]["rates"])
    return (
        hf.HMM(case["initial"], case["transition"], emission),
        np.array(case["observations"]),
        case["expected"],
    )


def assert_published(found, expected):
    np.testing.assert_allclose(found, expected["value"], rtol=0, atol=expected["atol"])


@pytest.mark.parametrize(("states", "steps"), [(2, [0, 1, 2, 30, 200]), (3, [0, 1, 2, 30])])
def test_the_published_traces_of_em(states, steps):
    with jax.enable_x64(True):
        model, obs, expected = published(f"earthquakes_em_{states}")
        losses, rates = [], []
        for _ in range(steps[-1] + 1):
            rates.append(np.asarray(model.emission.rates))
            model, log_likelihood = hf.em_step(model, obs)
            losses.append(-log_likelihood)
    name = "_".join(map(str, steps[1:]))
    assert_published(np.array(losses)[steps], expected[f"neg_log_lik_after_0_{name}_steps"])
    assert_published(np.array(rates)[steps[1:]], expected[f"rates_after_{name}_steps"])


@pytest.mark.parametrize("states", [2, 3, 4])
@pytest.mark.slow
def test_the_published_stationary_fits(states):
    start, obs, expected = published(f"earthquakes_stationary_{states}")
    fit = hf.fit(obs, states, start=start, stationary=True)
    assert_published(-fit.log_likelihood, expected["neg_log_lik"])
    assert_published([fit.aic, fit.bic], expected["aic_bic"])
    law, rates = np.asarray(fit.model.initial, float), np.asarray(fit.model.emission.rates, float)
    np.testing.assert_allclose(law @ np.asarray(fit.model.transition), law, atol=1e-6)
    mean = law @ rates
    assert_published([mean, mean + law @ (rates - mean) ** 2], expected["marginal_mean_variance"])


@pytest.mark.parametrize("kind", ["diag", "full", "tied"])
def test_a_gaussian_step_is_hmmlearns_even_far_from_zero(kind):
    rng = np.random.default_rng(0)
    x, means = rng.normal(size=(60, 2)) @ [[1, 0.5], [0, 1]], np.array([[-1.0, 0], [1, 0.5]])
    covariances = {"diag": np.ones((2, 2)), "full": np.stack([np.eye(2)] * 2), "tied": np.eye(2)}[kind]
    peer = hmm.GaussianHMM(2, kind, covars_prior=0, covars_weight=0, n_iter=1, init_params="")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = INITIAL, MOVES, means, covariances
    peer.fit(x, [25, 35])
    model = hf.HMM(INITIAL, MOVES, hf.Gaussian(means + 1e8, covariances, tied=kind == "tied"))
    stepped = hf.em_step(model, hf.split(x + 1e8, [25, 35])).model
    np.testing.assert_allclose(stepped.initial, peer.startprob_, atol=1e-5)
    np.testing.assert_allclose(stepped.transition, peer.transmat_, atol=1e-5)
    np.testing.assert_allclose(stepped.emission.means - 1e8, peer.means_, atol=1e-5)
    np.testing.assert_allclose(stepped.emission.covariances, peer._covars_, atol=1e-5)


def test_a_step_on_mixed_columns_with_gaps_is_the_weighted_mean():
    rng = np.random.default_rng(1)
    x = np.column_stack([rng.poisson(3, 50), rng.integers(2, size=50), rng.normal(size=50)])
    x[rng.random(x.shape) < 0.2] = np.nan
    rates, probs, weights, means = (
        np.array([2.0, 4]),
        np.array([0.3, 0.6]),
        [[0.5, 0.5], [0.2, 0.8]],
        [[-1, 0], [0.5, 1]],
    )
    parts = [hf.Poisson(rates), hf.Bernoulli(probs), hf.GaussianMixture(weights, means, np.ones((2, 2)))]
    joint = stats.norm.pdf(x[:, 2, None, None], means) * weights
    logs = [
        stats.poisson.logpmf(x[:, :1], rates),
        stats.bernoulli.logpmf(x[:, 1:2], probs),
        np.log(joint.sum(-1)),
    ]
    smoothed = reference.forward_backward(INITIAL, MOVES, np.nansum(logs, 0)).smoothed

    def mean(column, weights):
        seen = ~np.isnan(column)
        return np.tensordot(column[seen], weights[seen], 1) / weights[seen].sum(0)

    found = hf.em_step(hf.HMM(INITIAL, MOVES, hf.Product(parts)), x).model.emission.parts
    np.testing.assert_allclose(found[0].rates, mean(x[:, 0], smoothed), rtol=1e-5)
    np.testing.assert_allclose(found[1].probs, mean(x[:, 1], smoothed), rtol=1e-5)
    shares = smoothed[:, :, None] * joint / joint.sum(-1, keepdims=True)
    np.testing.assert_allclose(found[2].means, mean(x[:, 2], shares), atol=1e-5)


def test_em_on_partly_missing_vectors_reaches_andersons_closed_form():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(60, 2)) @ [[1, 0.8], [0, 0.6]]
    x[40:, 1] = np.nan
    model = hf.HMM([1], [[1]], hf.Gaussian(np.zeros((1, 2)), np.eye(2)[None]))
    for _ in range(60):
        model = hf.em_step(model, x).model
    slope, intercept = np.polyfit(*x[:40].T, 1)
    residual, variance = np.var(x[:40, 1] - slope * x[:40, 0]), x[:, 0].var()
    expected = [[variance, slope * variance], [slope * variance, residual + slope**2 * variance]]
    np.testing.assert_allclose(
        model.emission.means[0], [x[:, 0].mean(), intercept + slope * x[:, 0].mean()], atol=1e-5
    )
    np.testing.assert_allclose(model.emission.covariances[0], expected, atol=1e-5)


def test_a_step_under_jit_is_the_same_step():
    model, obs = hf.processes.casino(), np.random.default_rng(3).integers(6, size=40)
    for found, expected in zip(
        *map(jax.tree.leaves, (jax.jit(hf.em_step)(model, obs), hf.em_step(model, obs))), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_windows_give_the_exact_counts_of_a_chain_far_slower_than_they_are_long():
    with jax.enable_x64(True):
        slow = hf.HMM([0.9, 0.1], [[0.9999, 1e-4], [2e-4, 0.9998]], [[0.51, 0.49], [0.49, 0.51]])
    obs = np.random.default_rng(4).integers(2, size=4000)
    problem = Problem(obs, None, Settings(2, start=slow))
    expectation = Budget(problem).whole
    messages = expectation.fresh_messages(1)
    passes = [
        expectation.expect_all(problem.theta[None], messages) for _ in range(len(problem.windows.lengths) + 1)
    ]
    exact = reference.forward_backward(
        slow.initial, slow.transition, reference.symbol_logs(slow.emission.probs, obs)
    )
    counts = problem.space.statistics.unpack(passes[-1].statistics[0])
    assert abs(passes[0].log_likelihood[0] - exact.log_likelihood) > 0.01
    assert passes[-1].log_likelihood[0] == pytest.approx(exact.log_likelihood, abs=1e-3)
    np.testing.assert_allclose(counts.transition, exact.pairs.sum(0), rtol=1e-5)
    np.testing.assert_allclose(counts.initial, exact.smoothed[0], rtol=1e-5)
    np.testing.assert_allclose(counts.emission, exact.smoothed.T @ np.eye(2)[obs], rtol=1e-5)
