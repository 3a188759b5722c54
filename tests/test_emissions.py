"""Each family against SciPy's densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hmmfix as hf
from tests import reference as ref

INITIAL, TRANSITION = np.array([0.75, 0.25]), np.array([[0.875, 0.125], [0.25, 0.75]])
MEANS = np.array([[0.0, 1.0, -1.0], [2.0, 0.5, 3.0]])
VARIANCES = np.array([[1.0, 0.5, 2.0], [0.25, 1.0, 4.0]])
MATRICES = np.array([np.diag(row) + 0.5 for row in VARIANCES])
WEIGHTS, RATES = np.array([[0.25, 0.75, 0], [0.5, 0.25, 0.25]]), np.array([3.0, 20.0])
BITS = np.array([[0.25, 0.875], [0.5, 1.0]])


def normal(x, mean, covariance):
    seen = ~np.isnan(x)
    return (
        stats.multivariate_normal.logpdf(x[seen], mean[seen], covariance[seen][:, seen]) if seen.any() else 0
    )


class Exponential(hf.Emission):
    def __init__(self, rates):
        self.rates = jnp.asarray(rates)

    @property
    def num_states(self):
        return len(self.rates)

    def log_prob(self, x):
        return jnp.log(self.rates)[None] - x[:, None] * self.rates[None]

    def sample(self, key, states):
        return jax.random.exponential(key, states.shape) / self.rates[states]


FAMILIES = {
    "scalar": (
        hf.Gaussian(MEANS[:, 0], VARIANCES[:, 0]),
        lambda x, i: stats.norm.logpdf(x, MEANS[i, 0], VARIANCES[i, 0] ** 0.5),
    ),
    "diagonal": (hf.Gaussian(MEANS, VARIANCES), lambda x, i: normal(x, MEANS[i], np.diag(VARIANCES[i]))),
    "full": (hf.Gaussian(MEANS, MATRICES), lambda x, i: normal(x, MEANS[i], MATRICES[i])),
    "tied": (hf.Gaussian(MEANS, MATRICES[0], tied=True), lambda x, i: normal(x, MEANS[i], MATRICES[0])),
    "mixture": (
        hf.GaussianMixture(WEIGHTS, MEANS, VARIANCES),
        lambda x, i: special.logsumexp(stats.norm.logpdf(x, MEANS[i], VARIANCES[i] ** 0.5), b=WEIGHTS[i]),
    ),
    "poisson": (hf.Poisson(RATES), lambda x, i: stats.poisson.logpmf(x, RATES[i])),
    "large counts": (
        hf.Poisson(1e7 + 100 * RATES),
        lambda x, i: stats.poisson.logpmf(x, 1e7 + 100 * RATES[i]),
    ),
    "bernoulli": (hf.Bernoulli(BITS), lambda x, i: stats.bernoulli.logpmf(x, BITS[i])),
    "product": (
        hf.Product([hf.Poisson(RATES), hf.Categorical(WEIGHTS)]),
        lambda x, i: [
            stats.poisson.logpmf(x[0], RATES[i]),
            0 if np.isnan(x[1]) else ref.log(WEIGHTS)[i, int(x[1])],
        ],
    ),
    "gamma": (hf.Gamma(RATES, [0.5, 4]), lambda x, i: stats.gamma.logpdf(x, RATES[i], scale=[2, 0.25][i])),
    "user's own": (Exponential(RATES), lambda x, i: stats.expon.logpdf(x, scale=1 / RATES[i])),
}


def example(name):
    emission, density = FAMILIES[name]
    model = hf.HMM(INITIAL, TRANSITION, emission)
    obs = np.array(hf.sample(0, model, 30).observations, np.float32)
    obs[3] = np.nan
    obs.reshape(30, -1)[[0, 7], -1] = np.nan
    return model, obs, np.array([[np.nansum(density(x.astype(float), i)) for i in range(2)] for x in obs])


@pytest.mark.parametrize("name", FAMILIES)
def test_inference_with_gaps_matches_scipy(name):
    model, obs, logs = example(name)
    expected, found = ref.forward_backward(INITIAL, TRANSITION, logs), hf.smooth(model, obs)
    ref.assert_log_likelihood(found.log_likelihood, expected.log_likelihood, len(obs))
    ref.assert_probabilities(found.smoothed, expected.smoothed)
    wide = hf.smooth(model, np.stack([obs] * 33))  # The paths now lie along the vector registers.
    ref.assert_probabilities(wide.smoothed[-1], expected.smoothed)
    restored = hf.from_unconstrained(hf.to_unconstrained(model))
    np.testing.assert_allclose(hf.log_likelihood(restored, obs), expected.log_likelihood, rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "diagonal",
        "mixture",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("full", "bernoulli", "product", "user's own")),
    ],
)
def test_gradient_matches_finite_differences(name):
    model, obs, _ = example(name)
    params, rng = hf.to_unconstrained(model), np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
    gradient = jax.grad(lambda params: hf.log_likelihood(hf.from_unconstrained(params), obs))(params)
    slope = sum(np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (gradient, direction)), strict=True))

    def moved(size):
        params_there = jax.tree.map(lambda leaf, way: leaf + size * way, params, direction)
        return hf.log_likelihood(hf.from_unconstrained(params_there), obs)

    assert slope == pytest.approx((moved(4e-3) - moved(-4e-3)) / 8e-3, rel=2e-3, abs=2e-3)


def test_samples_have_the_full_covariance():
    states, obs = hf.sample(1, hf.HMM(INITIAL, TRANSITION, FAMILIES["full"][0]), 40_000)
    chosen = np.asarray(obs)[np.asarray(states) == 0]
    np.testing.assert_allclose(chosen.mean(0), MEANS[0], atol=0.04)
    np.testing.assert_allclose(np.cov(chosen.T), MATRICES[0], atol=0.08)


def test_a_named_product_picks_columns_and_encodes_labels():
    parts = {"count": hf.Poisson(RATES), "kind": hf.Categorical(WEIGHTS, ["ab", "cd", "ef"])}
    model = hf.HMM(INITIAL, TRANSITION, hf.Product(parts))
    frame = pd.DataFrame({"kind": ["cd", None, "ef"], "other": 0, "count": [4, 18, np.nan]})
    assert hf.log_likelihood(model, frame) == hf.log_likelihood(model, [[4, 1], [18, -1], [-1, 2]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gamma", 0),
        ("poisson", 2.5),
        ("poisson", -2),
        ("scalar", np.inf),
        ("bernoulli", [0, 2]),
        ("product", [1, 3]),
    ],
)
def test_a_value_outside_the_support_is_named(name, value):
    model, obs, _ = example(name)
    obs[11] = value
    with pytest.raises(ValueError, match="sequence 0, position 11: the value is"):
        hf.smooth(model, obs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hf.Gaussian([0, 1], [1, 0]), r"variance\[1\] is 0"),
        (lambda: hf.Gaussian(MEANS, [1, 1]), "covariances must have shape"),
        (lambda: hf.Gaussian([[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda: hf.Gaussian([[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
        (lambda: hf.Poisson([1, -1]), r"rates\[1\] is -1"),
        (lambda: hf.Bernoulli([0.5, 1.5]), r"probs\[1\] is 1.5"),
        (lambda: hf.Product([hf.Poisson([1]), hf.Poisson([1, 2])]), "numbers of states"),
        (lambda: hf.predict(example("poisson")[0], [1]), "needs probabilities of symbols"),
        (lambda: hf.Gamma([1, 0], [1, 1]), r"shapes\[1\] is 0"),
    ],
)
def test_bad_parameters_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_em_and_gradients_far_from_zero(transform):
    means = 1e9 + np.array([0.5, 3.25])
    obs = np.random.default_rng(0).normal(means.repeat(20))
    model = hf.HMM(INITIAL, TRANSITION, hf.Gaussian(means, [1, 1]))
    weights = ref.forward_backward(INITIAL, TRANSITION, stats.norm.logpdf(obs[:, None], means)).smoothed
    moved = (weights * (obs[:, None] - means)).sum(0)
    stepped = transform(lambda model: hf.em_step(model, obs).model)(model)
    np.testing.assert_allclose(stepped.emission.means - means, moved / weights.sum(0), atol=1e-5)
    if transform is jax.jit:
        gradient = jax.grad(lambda model: hf.log_likelihood(model, obs))(model)
        np.testing.assert_allclose(gradient.emission.means, moved, atol=1e-4)


def test_counts_are_drawn_right_at_large_rates_and_refused_where_they_overflow():
    rates = np.array([[3e4, 1e9]])
    counts = hf.sample(0, hf.HMM([1], [[1]], hf.Poisson(rates)), 20_000).observations
    scores = (np.asarray(counts, float) - rates) / np.sqrt(rates)
    np.testing.assert_allclose([scores.mean(0), scores.var(0)], [[0, 0], [1, 1]], atol=0.04)
    assert hf.sample(0, hf.HMM([1], [[1]], hf.Poisson([1e10])), 9).observations.mean() == pytest.approx(
        1e10, 1e-4
    )
    with pytest.raises(ValueError, match="overflow"):
        hf.Poisson([1e17])
