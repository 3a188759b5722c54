"""Forecasts of observations, against SciPy and against every path of states."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import hmmfix as hf

CHAIN = np.array([0.4, 0.6]), np.array([[0.9, 0.1], [0.15, 0.85]])
LEVELS = np.array([1e-9, 0.05, 0.5, 0.95])


def test_means_and_quantiles_are_those_of_the_mixture_over_states():
    gamma, poisson, zeros = stats.gamma([2, 9], scale=[0.5, 1]), stats.poisson([3, 12]), np.array([0.3, 0.1])
    emission = hf.Product([hf.ZeroInflated(hf.Gamma([2, 9], [2, 1]), zeros), hf.Poisson([3, 12])])
    x = np.array([[0, 2], [7.5, 11], [0.4, 5]])
    found = hf.forecast(hf.HMM(*CHAIN, emission), [x, x[:2]], 3)
    states, symbols = found
    assert symbols is None and found.means.shape == found.deviations.shape == (2, 3, 2)
    np.testing.assert_allclose(found.means, states @ np.c_[(1 - zeros) * gamma.mean(), [3, 12]], rtol=1e-6)
    np.testing.assert_allclose(
        found.deviations[..., 1] ** 2, states @ [12, 156] - (states @ [3, 12]) ** 2, 1e-5
    )

    lengths, counts = np.moveaxis(found.quantiles(LEVELS), -1, 0)[..., None]
    assert not lengths[:2].any()
    reached = (states * (zeros + (1 - zeros) * gamma.cdf(lengths[2:]))).sum(-1)
    np.testing.assert_allclose(reached - LEVELS[2:, None, None], 0, atol=1e-6)
    below, upto = ((states * poisson.cdf(counts - less)).sum(-1).T for less in (1, 0))
    assert (counts % 1 == 0).all() and (below < LEVELS).all() and (upto >= LEVELS).all()
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        found.quantiles(95)


def test_heavy_tails_and_angles():
    model = hf.HMM([1], [[1]], hf.Product([hf.StudentT([5], [2], [0.8]), hf.VonMises([3], [4])]))
    found = hf.forecast(model, np.array([[1.0, 1]]), 1)
    expected = stats.t.ppf(LEVELS[1:], 0.8, 5, 2), stats.vonmises.ppf(LEVELS[1:], 4, 3)
    np.testing.assert_allclose(found.quantiles(LEVELS[1:])[:, 0].T, expected, rtol=1e-7)
    assert found.means[0, 1] == pytest.approx(3)


def test_a_forecast_still_goes_through_jit():
    model, x = hf.HMM(*CHAIN, hf.Gaussian([0, 3], [1, 4])), np.array([0.3, 4])
    found = jax.jit(lambda x: hf.forecast(model, x, 2))(x)
    np.testing.assert_allclose(found.states @ np.array([0, 3]), hf.forecast(model, x, 2).means, rtol=1e-5)
    with pytest.raises(ValueError, match="only `states` and `symbols`"):
        found.quantiles(0.5)


@pytest.mark.slow
def test_lags_and_future_covariates_against_every_path():
    intercepts, slopes, variances = [0, 2], np.array([[0.8, 1], [-0.3, -1]]), [1, 0.25]
    dynamics = hf.LogisticTransition([[0, -2], [-1, 0]], [[[0], [1.5]], [[-1], [0]]])
    model = hf.HMM(CHAIN[0], dynamics, hf.GaussianRegression(intercepts, slopes, variances, lags=1))
    y, (x, z) = np.array([0.5, 2, 1.2]), np.random.default_rng(0).normal(size=(2, 7))
    found = hf.forecast(model, y, 4, covariates=x, transition_covariates=z)

    last = hf.filter(model, y, covariates=x[:3], transition_covariates=z[:3]).filtered[-1]
    matrices, paths = np.asarray(dynamics.at(z[3:])), np.array(list(itertools.product([0, 1], repeat=5)))
    chance = last[paths[:, 0]] * matrices[np.arange(4), paths[:, :-1], paths[:, 1:]].prod(1)
    mean, variance, quantiles = y[-1], 0, found.quantiles(LEVELS[1:])
    for h, state in enumerate(paths.T[1:]):
        mean = np.take(intercepts, state) + slopes[state, 0] * mean + slopes[state, 1] * x[3 + h]
        variance = slopes[state, 0] ** 2 * variance + np.take(variances, state)
        assert found.states[h, 1] == pytest.approx(chance @ state, abs=1e-5)
        assert found.means[h] == pytest.approx(chance @ mean, abs=1e-5)
        # Past the first step these come from 65,536 draws, whose standard error is 0.002 at the median.
        reached = stats.norm.cdf(quantiles[:, h, None], mean, np.sqrt(variance)) @ chance
        np.testing.assert_allclose(reached, LEVELS[1:], atol=0.007 if h else 1e-5)
        spread = np.sqrt(chance @ (variance + mean**2) - (chance @ mean) ** 2)
        assert found.deviations[h] == pytest.approx(spread, rel=0.015)

    both = {"covariates": np.stack([x, x])[..., None], "transition_covariates": np.stack([z, z])[..., None]}
    np.testing.assert_allclose(
        hf.forecast(model, np.stack([y, y]), 4, [3, 2], **both).means[0], found.means, 1e-5
    )
    with pytest.raises(ValueError, match="cover obs, and then the steps to forecast"):
        hf.forecast(model, y, 4, covariates=x[:3], transition_covariates=z)
