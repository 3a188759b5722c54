"""The plots that hold a model against its data draw the numbers that they claim to."""

import numpy as np
import pytest
from scipy import stats

import hmmfix as hf

pytestmark = pytest.mark.slow
MODEL = hf.HMM([0.4, 0.6], [[0.9, 0.1], [0.15, 0.85]], hf.Gaussian([0, 3], [1, 4]))
X = np.random.default_rng(0).normal(1, 2, 200)


def test_each_curve_is_a_states_density_times_its_share():
    lines, shares = hf.plots.plot_laws(MODEL, X).axes[0].lines, hf.smooth(MODEL, X).smoothed.mean(0)
    for line, share, law in zip(lines, shares, [stats.norm(0, 1), stats.norm(3, 2)], strict=False):
        np.testing.assert_allclose(line.get_ydata(), share * law.pdf(line.get_xdata()), atol=5e-4)


def test_the_residuals_their_quantiles_and_their_autocorrelation():
    (quantiles, correlations, course), z = hf.plots.plot_residuals(MODEL, X).axes, hf.residuals(MODEL, X)
    np.testing.assert_allclose(quantiles.lines[1].get_ydata(), np.sort(z))
    assert correlations.patches[0].get_height() == pytest.approx(np.corrcoef(z[1:], z[:-1])[0, 1], abs=0.01)
    np.testing.assert_allclose(course.lines[0].get_ydata(), z)


def test_a_transition_against_one_covariate_holds_the_other_at_its_mean():
    slopes = [[[0, 0], [1, 2]], [[0.5, 0], [0, 0]]]
    model = hf.HMM([0.5, 0.5], hf.LogisticTransition([[0, -2], [-1, 0]], slopes), MODEL.emission)
    line = hf.plots.plot_transition_curves(model, np.c_[X, X[::-1]], 1).axes[0].lines[1]
    np.testing.assert_allclose(
        line.get_ydata(), stats.logistic.cdf(X.mean() - 2 + 2 * line.get_xdata()), 1e-5
    )
    with pytest.raises(ValueError, match="take no covariates"):
        hf.plots.plot_transition_curves(MODEL, X)
