"""Pseudo-residuals, against a forward pass in NumPy and against the normal law."""

import numpy as np
import pytest
from scipy import special, stats

import hmmfix as hf
from tests.family_examples import EXAMPLES

CHAIN = np.array([0.4, 0.6]), np.array([[0.9, 0.1], [0.15, 0.85]])


def is_standard_normal(z):
    z = z[~np.isnan(z)]
    return stats.kstest(z, "norm").pvalue > 1e-3 and abs(z[1:] @ z[:-1]) < 3.5 * len(z) ** 0.5


def test_they_are_normal_quantiles_of_the_one_step_forecast():
    model, law = hf.HMM(*CHAIN, hf.Gaussian([0, 3], [1, 4])), stats.norm([0, 3], [1, 2])
    x = np.array([0.3, 4, np.nan, -1, 2, 7])
    belief, expected = CHAIN[0], []
    for value in x:
        expected.append(stats.norm.ppf(belief @ law.cdf(value)))
        belief = belief * np.nan_to_num(law.pdf(value), nan=1)
        belief = belief / belief.sum() @ CHAIN[1]
    np.testing.assert_allclose(hf.residuals(model, x), expected, atol=1e-6)
    padded = hf.residuals(model, np.stack([x, x]), [6, 2])
    np.testing.assert_allclose(padded, [expected, expected[:2] + [np.nan] * 4], atol=1e-6)
    np.testing.assert_allclose(hf.residuals(model, [x[:2], x])[0], expected[:2], atol=1e-6)


def test_far_tails_keep_their_digits():
    def alone(emission, *x):
        return hf.residuals(hf.HMM([1], [[1]], emission), np.array(x))

    np.testing.assert_allclose(alone(hf.Gaussian([0], [1]), -300.0, 9, 50), [-300, 9, 50])
    # A gamma law of shape 1 is exponential, and a negative binomial of size 1 geometric.
    x = np.array([60.0, 5e3, 1e6])
    np.testing.assert_allclose(alone(hf.Gamma([1], [1]), *x), -special.ndtri_exp(-x), rtol=1e-8)
    found = special.log_ndtr(-alone(hf.NegativeBinomial([1], [1]), *x)) / np.log(0.5)
    assert ((x < found) & (found < x + 1)).all()


def test_an_angle_is_surprising_by_its_distance_round_the_circle():
    model = hf.HMM([1], [[1]], hf.VonMises([3.1], [1e6]))
    z = hf.residuals(model, np.array([3.1, 3.098, 3.15 - 2 * np.pi]))
    np.testing.assert_allclose(z, [0, -2, 50], atol=0.01)


@pytest.mark.slow
def test_the_true_models_are_standard_normal_in_every_column_and_a_wrong_models_are_not():
    parts = [
        EXAMPLES[name].emission for name in ("von-mises", "zero-inflated-gamma", "zero-inflated-poisson")
    ]
    parts += [EXAMPLES["binomial pairs"].emission, hf.Categorical([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])]
    model = hf.HMM(*CHAIN, hf.Product(parts))
    x = np.array(hf.sample(0, model, 4000).observations)
    x[5, 1], x[6, 2], x[7, 3], x[8] = np.nan, -1, np.nan, np.nan
    z = hf.residuals(model, x)
    assert np.argwhere(np.isnan(z[:8])).tolist() == [[5, 1], [6, 2], [7, 3], [7, 4]] and np.isnan(z[8]).all()
    assert all(map(is_standard_normal, z.T))
    forgetful = hf.HMM(CHAIN[0], [[0.6, 0.4]] * 2, model.emission)
    assert not any(map(is_standard_normal, hf.residuals(forgetful, x).T[1:]))


@pytest.mark.slow
def test_lags_and_both_kinds_of_covariates():
    emission = hf.GaussianRegression([0, 2], [[0.5, 1], [-0.3, -1]], [1, 0.25], lags=1)
    dynamics = hf.LogisticTransition([[0, -2], [-1, 0]], [[[0], [1.5]], [[-1], [0]]], stationary=True)
    model, rng = hf.HMM(CHAIN[0], dynamics, emission), np.random.default_rng(0)
    given = {"covariates": rng.normal(size=3000), "transition_covariates": rng.normal(size=3000)}
    z = hf.residuals(model, hf.sample(0, model, 3000, **given).observations, **given)
    assert np.flatnonzero(np.isnan(z)).tolist() == [0] and is_standard_normal(z)

    plain, matrix = hf.Gaussian([0, 3], [1, 1]), np.asarray(dynamics.at([[2.0]]))[0]
    first = hf.residuals(hf.HMM(CHAIN[0], dynamics, plain), [1.0], transition_covariates=np.array([2.0]))
    np.testing.assert_allclose(
        first,
        hf.residuals(hf.HMM(np.linalg.matrix_power(matrix.astype(float), 99)[0], matrix, plain), [1.0]),
        atol=1e-4,
    )


def test_a_users_family_needs_only_a_cdf():
    class Exponential(hf.Emission):
        num_states = 2

        def __init__(self):
            self.rates = np.array([1.0, 0.1])

        def log_prob(self, x):
            return -self.rates * x[:, None] + np.log([1.0, 0.1])

    class WithCdf(Exponential):
        def cdf(self, x):
            return stats.expon.cdf(self.rates * x[:, None])

    x, builtin = np.array([0.5, 20, 3]), hf.HMM(*CHAIN, hf.Gamma([1, 1], [1, 0.1]))
    np.testing.assert_allclose(
        hf.residuals(hf.HMM(*CHAIN, WithCdf()), x), hf.residuals(builtin, x), atol=1e-5
    )
    with pytest.raises(ValueError, match="Exponential emissions define neither `cdf` nor `laws`"):
        hf.residuals(hf.HMM(*CHAIN, Exponential()), x)
