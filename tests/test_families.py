"""Every family's density, law, sampler and M-step, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import hmmfix as hf
from hmmfix import backend, part
from hmmfix.part import Limits
from tests import reference as ref
from tests.family_examples import EXAMPLES

NEW = [name for name in EXAMPLES if name not in ("poisson", "gamma")]
# The other zero-inflated families run no code that these do not.
DISTINCT = [n for n in NEW if not n.startswith("zero") or n.endswith(("gamma", "negative-binomial"))]


def observations(name):
    """A few values in the support, with a zero where there can be one."""
    by_name = {"binomial pairs": [[0, 3], [7, 2], [0, 0]], "multinomial": [[0, 3, 5], [7, 0, 1]]}
    by_name |= {"gaussian-spherical": [[0, 9], [4, 15]]}
    plain = [0.02, 0.5, 0.97] if "beta" in name else [1, 2, 6]
    return np.array(by_name.get(name, plain + [0] * name.startswith("zero")), float)


def compiled(function, *arguments):
    with backend.eagerly():
        return jax.device_get(jax.jit(function)(*arguments))


def log_prob(emission, x):
    return compiled(lambda e, x: part.at_precision(e, jnp.float64).scorer()(x), emission, np.array(x, float))


@pytest.mark.parametrize("name", EXAMPLES)
def test_densities_and_laws_are_scipys_and_survive_the_model_file(name, tmp_path):
    example, x = EXAMPLES[name], observations(name)
    hf.save(tmp_path / "model.json", example.model)
    emission = hf.load(tmp_path / "model.json").emission
    assert jax.tree.structure(emission) == jax.tree.structure(example.emission)
    found = log_prob(emission, [*x, np.nan * x[0]])
    np.testing.assert_allclose(found, [*example.log_density(x[:, None]), [0, 0]], rtol=1e-7, atol=1e-12)
    if example.cdf:
        np.testing.assert_allclose(emission.cdf(x), example.cdf(x[:, None]), rtol=1e-9)
    of_laws = np.stack([law.moments() for law in emission.laws(np.nan * x[:1])], -1)
    np.testing.assert_allclose(of_laws, emission.moments(), rtol=1e-9)


@pytest.mark.parametrize("concentration", [1e-3, 2, 40, 1e4])
def test_the_von_mises_tails_are_integrals_of_the_density(concentration):
    (law,), density = hf.VonMises([1], [concentration]).laws(None), stats.vonmises(concentration, 1).pdf
    x = 1 + np.array([-0.9, -0.2, 0, 0.5]) * min(np.pi, 20 / concentration**0.5)
    expected = [
        integrate.quad(density, max(1 - np.pi, at - 0.5 * np.pi * 40 / concentration**0.5), at, epsabs=0)[0]
        for at in x
    ]
    np.testing.assert_allclose(np.exp(law.log_tails(x[:, None]).lower[:, 0]), expected, rtol=1e-7)


def test_extreme_parameters_reach_the_limiting_laws():
    z, normal = np.array([0, 1, -2.0]), stats.norm.logpdf([0, 1, -2.0])
    for emission, x, expected in [
        (hf.NegativeBinomial([5], [1e15]), z**2, stats.poisson.logpmf(z**2, 5)),
        (hf.NegativeBinomial([2e14], [2e14]), 2e14 + 2e7 * z, normal - np.log(2e7)),
        (hf.StudentT([1e12 + 0.5], [1], [1e13]), 1e12 + 0.5 + z, normal),
        (hf.VonMises([3], [1e14]), 3 + 1e-7 * z, normal - np.log(1e-7)),
        (hf.Gamma([1e14], [1e14]), 1 + 1e-7 * z, normal - np.log(1e-7)),
        (hf.Beta([1e8], [1e8]), 0.5 + z / 8e8**0.5, normal + np.log(8e8) / 2),
        (hf.Binomial([0.5], 10**8), 5e7 + 5e3 * z, normal - np.log(5e3)),
    ]:
        np.testing.assert_allclose(log_prob(emission, x)[:, 0], expected, atol=2e-6, err_msg=repr(emission))


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_samples_follow_the_law_and_the_m_step_ends_where_the_gradient_is_zero(name):
    example, states = EXAMPLES[name], np.arange(3000) % 2
    weights = np.eye(2)[states]
    x = compiled(lambda e: e.sample(jax.random.key(0), jnp.asarray(states)), example.emission).astype(float)
    lower = example.emission.cdf(x).reshape(len(x), 2, -1)[np.arange(len(x)), states, 0]
    if not example.emission.laws(x)[0].has_atoms:
        assert stats.kstest(lower, "uniform").pvalue > 1e-3
    else:
        means, variances = example.emission.moments()
        miss = (weights.T @ x.reshape(len(x), -1) / 1500 - means) / np.sqrt(variances / 1500)
        assert abs(miss).max() < 3.5
    x[::50] = np.nan

    def step(params):
        def expected(params):
            return (weights * example.emission.from_unconstrained(params).scorer()(x)).sum()

        emission = example.emission.from_unconstrained(params)
        sums = emission.statistics(x, weights)
        gradient = fisher = jax.grad(expected)(params)
        if emission.statistics_give_gradient:
            fisher = jax.grad(lambda p: emission.from_unconstrained(p).expected_log_likelihood(sums))(params)
        return emission.maximise(sums, Limits()).to_unconstrained(), gradient, fisher

    with backend.eagerly():
        x, step = jnp.asarray(x), jax.jit(step)
        params = jax.jit(lambda e: part.at_precision(e, jnp.float64).to_unconstrained())(example.emission)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-7), *step(params)[1:])
        for _ in range(150):
            params, gradient, _ = step(params)
    assert max(abs(np.asarray(leaf)).max() for leaf in jax.tree.leaves(gradient)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("emission", "law"),
    [
        (hf.Beta([1], [1]), stats.beta(0.1, 0.3)),
        (hf.Beta([1], [1]), stats.beta(0.2, 5e3)),
        (hf.Beta([1], [1]), stats.beta(2e4, 5e4)),
        (hf.VonMises([0], [1]), stats.vonmises(1e6, 3.1415)),
    ],
)
def test_one_m_step_solves_the_likelihood_equations_at_extreme_parameters(emission, law):
    x = law.rvs(500, random_state=0)
    fitted = hf.em_step(hf.HMM([1], [[1]], emission), x).model.emission
    first, second = (values[0] for values in fitted.on_host())
    if isinstance(fitted, hf.Beta):
        found = special.digamma([first, second]) - special.digamma(first + second)
        np.testing.assert_allclose(found, [np.log(x).mean(), np.log1p(-x).mean()], rtol=1e-6)
    else:
        length = abs(np.exp(1j * x).mean())
        assert second == pytest.approx(
            optimize.brentq(lambda k: special.i1e(k) / special.i0e(k) - length, 1, 1e8)
        )


def test_many_counts_are_scored_alike_whether_or_not_a_table_holds_them():
    rng, means, sizes = np.random.default_rng(0), np.array([3.0, 1020.0]), np.array([2.0, 50.0])
    initial, transition = [0.5, 0.5], [[0.7, 0.3], [0.4, 0.6]]
    obs = rng.poisson(5, (64, 512)).astype(float)
    obs[0, :6] = 0, np.nan, 1023, 1024, 1500, -1
    model = hf.HMM(initial, transition, hf.NegativeBinomial(means, sizes))
    counts = obs[0, :, None]
    logs = np.where(counts >= 0, stats.nbinom.logpmf(counts, sizes, sizes / (sizes + means)), 0)
    expected, found = ref.forward_backward(initial, transition, logs), hf.smooth(model, obs)
    ref.assert_log_likelihood(found.log_likelihood[0], expected.log_likelihood, 512)
    ref.assert_probabilities(found.smoothed[0], expected.smoothed)
