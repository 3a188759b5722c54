"""Inference under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hmmfix as hf
from hmmfix.engine import programs, strategy
from tests import reference as ref


def example(kind="dense", seed=0):
    return ref.random_parameters(np.random.default_rng(seed), kind, 3, 4)


OBS = np.random.default_rng(0).integers(-1, 4, (4, 40)).astype(np.int32)
LENGTHS = np.array([40, 7, 0, 23], np.int32)


def total_log_likelihood(params, obs, lengths):
    return hf.log_likelihood(hf.from_unconstrained(params), obs, lengths).sum()


likelihood_gradient = jax.jit(jax.grad(total_log_likelihood))


def expected_gradient(initial, transition, emission, sequences):
    """By a logit, the gradient is the expected count less the row's total shared out by probability."""
    counts = [np.zeros_like(table) for table in (initial, transition, emission)]
    for obs in sequences:
        if len(obs):
            found = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
            counts[0] += found.smoothed[0]
            counts[1] += found.pairs.sum(0)
            counts[2] += found.smoothed.T @ (obs[:, None] == np.arange(emission.shape[1]))
    return [
        c - c.sum(-1, keepdims=True) * p for c, p in zip(counts, (initial, transition, emission), strict=True)
    ]


def assert_gradient(found, expected, atol=1e-4):
    for part, want in zip((found.initial, found.transition, found.emission), expected, strict=True):
        np.testing.assert_allclose(part, want, atol=atol, rtol=1e-4)


def traced_params(*tables):
    """Parameters whose zeros are not static, so that all models share one compiled gradient."""
    return jax.jit(hf.to_unconstrained)(hf.HMM(*tables))


@pytest.mark.parametrize("kind", ref.KINDS)
def test_gradient_is_the_expected_counts_and_ignores_padding_and_impossible_rows(kind):
    for seed in range(4):
        tables = example(kind, seed)
        padded = np.where(np.arange(40) < LENGTHS[:, None], OBS, 99)
        found = likelihood_gradient(traced_params(*tables), padded, LENGTHS)
        assert_gradient(found, expected_gradient(*tables, [o[:n] for o, n in zip(OBS, LENGTHS, strict=True)]))


def test_a_gradient_outside_jit_compiles_only_the_arithmetic_that_it_needs(monkeypatch):
    seen, attempt = [], strategy.attempt
    monkeypatch.setattr(
        strategy, "attempt", lambda *given: seen.append(given[3].semiring.dtype) or attempt(*given)
    )
    tables = example()
    found = jax.grad(total_log_likelihood)(hf.to_unconstrained(hf.HMM(*tables)), OBS, LENGTHS)
    assert_gradient(found, expected_gradient(*tables, [o[:n] for o, n in zip(OBS, LENGTHS, strict=True)]))
    assert seen == [np.float32] * 2


def test_an_impossible_row_adds_nothing_to_the_gradient():
    initial, transition, emission = example()
    emission = np.column_stack([emission[:, :3] / emission[:, :3].sum(1, keepdims=True), np.zeros(3)])
    obs = np.minimum(OBS, 2)
    obs[1, 3] = 3
    found = likelihood_gradient(traced_params(initial, transition, emission), obs, LENGTHS)
    assert_gradient(found, expected_gradient(initial, transition, emission, [obs[0], obs[3, :23]]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "sticky", "identity"])
def test_gradient_of_a_long_sequence(kind):
    tables, obs = example(kind), np.random.default_rng(1).integers(4, size=17_000)
    found = likelihood_gradient(traced_params(*tables), obs, None)
    assert_gradient(found, expected_gradient(*tables, [obs]), atol=5e-3)


@jax.jit
@jax.grad
def belief_gradient(params, obs):
    model = hf.from_unconstrained(params)
    return hf.filter(model, obs).predicted[-1, 0] + 3 * hf.smooth(model, obs).smoothed[1, 1]


@pytest.mark.parametrize(
    ("transition", "obs"), [([[0.9, 0.1], [0.3, 0.7]], [0, 1] * 100), (np.eye(2), [0] * 100 + [1] * 100)]
)
@pytest.mark.slow
def test_belief_gradients_match_finite_differences(transition, obs):
    def beliefs(shift):
        emission = np.array([[0.9 * np.exp(shift), 0.1], [0.1, 0.9]])
        logs = ref.symbol_logs(emission / emission.sum(1, keepdims=True), obs)
        found = ref.forward_backward([0.5, 0.5], transition, logs)
        return (found.filtered[-1] @ transition)[0] + 3 * found.smoothed[1, 1]

    params = traced_params([0.5, 0.5], transition, [[0.9, 0.1], [0.1, 0.9]])
    found = belief_gradient(params, np.array(obs))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    assert found.emission[0, 0] == pytest.approx((beliefs(1e-6) - beliefs(-1e-6)) / 2e-6, rel=1e-3)


def test_gradients_flow_into_the_users_log_likelihoods():
    initial, transition, _ = example()
    logs = np.random.default_rng(2).normal(size=(2, 10, 3)).astype(np.float32)
    logs[0, 2, 1], logs[1, 6:] = -np.inf, np.nan
    model = hf.HMM(initial, transition, hf.LogLikelihoods(3))
    found = jax.grad(lambda logs: hf.log_likelihood(model, logs, [10, 6]) @ jnp.array([1.0, 2.0]))(logs)
    ref.assert_probabilities(found[0], ref.forward_backward(initial, transition, logs[0]).smoothed)
    ref.assert_probabilities(
        found[1, :6], 2 * ref.forward_backward(initial, transition, logs[1, :6]).smoothed
    )
    assert not found[1, 6:].any()


def test_vmap_over_sequences_and_over_models():
    models = [hf.HMM(*example(kind)) for kind in ("dense", "left_to_right")]
    expected = [hf.filter(model, OBS) for model in models]
    by_row = jax.vmap(jax.jit(hf.filter), (None, 0))(models[0], OBS)
    ref.assert_probabilities(by_row.predicted, expected[0].predicted)
    by_model = jax.vmap(hf.filter, (0, None))(jax.tree.map(lambda *a: jnp.stack(a), *models), OBS)
    ref.assert_probabilities(by_model.predicted, np.stack([one.predicted for one in expected]))


@pytest.mark.slow
def test_vmap_and_grad_compose_either_way():
    tables = example()
    params = hf.to_unconstrained(hf.HMM(*tables))
    each = jax.vmap(jax.grad(total_log_likelihood), (None, 0, None))(params, OBS, None)
    assert_gradient(jax.tree.map(lambda g: g[1], each), expected_gradient(*tables, OBS[1:2]))
    summed = jax.grad(lambda p: jax.vmap(total_log_likelihood, (None, 0, None))(p, OBS, None).sum())(params)
    assert_gradient(summed, expected_gradient(*tables, OBS))


def test_a_traced_bad_value_or_length_spoils_only_its_row():
    model, obs = hf.HMM(*example()), OBS.copy()
    obs[1, 5] = 4
    found = jax.jit(hf.filter)(model, obs, np.array([40, 40, 41, 40]))
    assert np.isnan(found.log_likelihood).tolist() == [False, True, True, False]
    assert np.isnan(found.filtered[1]).all()
    ref.assert_probabilities(found.filtered[3], hf.filter(model, obs[3]).filtered)
    assert np.isnan(likelihood_gradient(hf.to_unconstrained(model), obs, LENGTHS).transition).all()


def test_constants_inside_jit():
    model = hf.HMM(*example())
    found = jax.jit(lambda x: x + hf.log_likelihood(hf.HMM(*example()), OBS))(0.0)
    np.testing.assert_array_equal(found, hf.log_likelihood(model, OBS).astype(np.float32))


@pytest.mark.slow
def test_zeros_survive_an_optimiser():
    model = hf.HMM(*example("left_to_right"))
    params, optimiser = hf.to_unconstrained(model), optax.lamb(0.01)
    updates, _ = optimiser.update(likelihood_gradient(params, OBS, LENGTHS), optimiser.init(params), params)
    moved = hf.from_unconstrained(optax.apply_updates(params, updates))
    np.testing.assert_array_equal(np.isneginf(moved.log_transition), np.asarray(model.transition) == 0)
    assert 0 < abs(moved.transition - model.transition).max() < 0.01


def test_xla_knows_our_options_and_one_that_it_drops_does_no_harm(monkeypatch):
    jax.jit(lambda x: x).lower(1.0).compile(programs._OPTIONS)
    monkeypatch.setattr(programs, "_OPTIONS", {"xla_cpu_no_such_option": True})
    model = hf.HMM([1.0], [[1.0]], np.full((1, 37), 1 / 37))
    assert hf.log_likelihood(model, [0, 36]) == pytest.approx(-2 * np.log(37))
