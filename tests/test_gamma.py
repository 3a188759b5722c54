"""Gamma emissions against SciPy."""

from decimal import Decimal

import jax
import numpy as np
import pytest
from scipy import stats

import hmmfix as hf


@pytest.mark.parametrize("shape", [0.05, 2, 1e5])
def test_samples_follow_the_law_and_the_m_step_is_scipys_estimate(shape):
    model = hf.HMM([1], [[1]], hf.Gamma([shape], [0.01]))
    x = hf.sample(0, model, 2000).observations
    assert stats.kstest(x, stats.gamma(shape, scale=100).cdf).pvalue > 0.01
    fitted, (expected, _, scale) = hf.em_step(model, x).model.emission, stats.gamma.fit(x, floc=0)
    np.testing.assert_allclose([fitted.shapes[0], fitted.rates[0]], [expected, 1 / scale], rtol=1e-5)


def test_nothing_cancels_at_a_large_shape():
    shape, mean = 2.0**33, 2.0**40
    x = mean * (1 + np.array([0, 1e-5, -3e-5, 0.124, -0.124, 0.126, -0.9, 5]))
    with jax.enable_x64(True):
        found = np.asarray(hf.Gamma([shape], [shape / mean]).log_prob(jax.numpy.asarray(x)))[:, 0]
    ratios = [Decimal(each) / Decimal(mean) for each in x]
    expected = [float(Decimal(shape - 1) * ratio.ln() - Decimal(shape) * (ratio - 1)) for ratio in ratios]
    np.testing.assert_allclose(found - found[0], expected, rtol=1e-11)


@pytest.mark.slow
def test_a_default_fit_recovers_the_states():
    truth = hf.HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], hf.Gamma([1, 8], [2e3, 2e3]))
    x = hf.sample(1, truth, 2000).observations
    fit = hf.fit(x, 2, emission="gamma")
    assert fit.status == "converged" and 0 < fit.log_likelihood - hf.log_likelihood(truth, x) < 12
    np.testing.assert_allclose(fit.model.emission.shapes, [1, 8], rtol=0.15)
    with pytest.raises(ValueError, match=r"position 3: the value is 0\.0, but it must be a positive"):
        hf.fit(np.where(np.arange(2000) == 3, 0, x), 2, emission="gamma")
