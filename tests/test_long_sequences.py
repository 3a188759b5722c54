"""The block solver, and the accuracy promise at two million steps, against hmmlearn in float64."""

import jax
import numpy as np
import pytest
from hmmlearn import _hmmc

import hmmfix as hf
from hmmfix.engine import device, strategy
from tests import reference as ref


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "sticky", "left_to_right"])
def test_two_million_steps(kind):
    steps, rng = 2_000_000, np.random.default_rng(0)
    initial, transition, emission = ref.random_parameters(rng, kind, 3, 4)
    # The states come in the order that a left-to-right chain cannot follow.
    obs = np.concatenate([rng.choice(4, steps // 2, p=emission[i] / emission[i].sum()) for i in (2, 1)])
    model, logs = hf.HMM(initial, transition, emission), ref.symbol_logs(emission, obs)
    # Centring each step keeps the reference's own sums small.
    centre = logs.mean(1, keepdims=True)
    total, alpha = _hmmc.forward_log(initial, transition, logs - centre)
    posterior = alpha + _hmmc.backward_log(initial, transition, logs - centre)
    posterior = np.exp(posterior - posterior.max(1, keepdims=True))

    found = hf.smooth(model, obs)
    ref.assert_log_likelihood(found.log_likelihood, total + centre.sum(), steps)
    ref.assert_probabilities(found.smoothed, posterior / posterior.sum(1, keepdims=True))
    best = ref.path_score(initial, transition, logs, _hmmc.viterbi(initial, transition, logs)[1])
    assert ref.path_score(initial, transition, logs, hf.viterbi(model, obs).path) >= best - 0.01


@pytest.fixture
def strategies(monkeypatch):
    """How each strategy that ran found the beliefs between its blocks."""
    seen, attempt = [], strategy.attempt

    def record(executor, verb, model, chosen, rows):
        seen.append("sweep" if chosen.blocks is None else "run-up" if chosen.blocks.run_up else "transfer")
        return attempt(executor, verb, model, chosen, rows)

    monkeypatch.setattr(strategy, "attempt", record)
    device._attempt.clear_cache()  # On an accelerator, only compiling a strategy shows.
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "d", "expected"),
    [
        ("dense", 9, ["run-up"]),
        ("tiny", 9, ["run-up"]),
        ("sticky", 9, ["run-up"]),
        ("sticky", 2, ["transfer"]),
        ("periodic", 9, ["transfer"]),
        ("periodic", 25, ["run-up", "sweep"]),
    ],
)
@pytest.mark.parametrize("verb", [hf.smooth, hf.viterbi])
def test_blocks_settle_unless_a_large_chain_never_forgets(strategies, verb, kind, d, expected):
    model = hf.HMM(*ref.random_parameters(np.random.default_rng(1), kind, d, 4))
    # Data that says nothing of the phase: a periodic chain's own samples would give it away.
    obs = np.r_[0, np.full(16_999, -1)] if kind == "periodic" else hf.sample(0, model, 17_000).observations
    verb(model, obs)
    assert strategies == expected


@pytest.mark.parametrize(
    ("initial", "transition"),
    [([0.3, 0.7], [[0.9998, 0.0002], [0.0001, 0.9999]]), ([1, 0], [[0.9999, 0.0001], [0, 1]])],
    ids=["genome-like", "change point"],
)
def test_transfer_matrices_give_the_references_results(strategies, initial, transition):
    rng, emission = np.random.default_rng(5), np.array([[0.3, 0.2, 0.15, 0.35], [0.2, 0.3, 0.35, 0.15]])
    obs = np.hstack([rng.choice(4, (3, 9000), p=row) for row in emission])
    model, lengths = hf.HMM(initial, transition, emission), [18_000, 10_240, 0]
    filtered, smoothed, best = (verb(model, obs, lengths) for verb in (hf.filter, hf.smooth, hf.viterbi))
    assert strategies == ["transfer"] * 3
    for row in range(2):
        steps, chain = lengths[row], (initial, transition)
        logs = ref.symbol_logs(emission, obs[row, :steps])
        expected = ref.forward_backward(*chain, logs)
        ref.assert_log_likelihood(filtered.log_likelihood[row], expected.log_likelihood, steps)
        ref.assert_probabilities(filtered.filtered[row, :steps], expected.filtered)
        ref.assert_probabilities(smoothed.smoothed[row, :steps], expected.smoothed)
        assert ref.path_score(*chain, logs, best.path[row, :steps]) == pytest.approx(expected.best, abs=1e-4)
    assert not smoothed.smoothed[1, 10_240:].any() and not smoothed.smoothed[2].any()


@pytest.mark.parametrize("outlier", [False, True])
def test_float32_blocks_of_a_slow_chain_do_not_drift(strategies, outlier):
    """Each step favours one state by a hair, so in float32 alone the same rounding error would pile up."""
    transition = np.array([[1 - 3e-7, 1e-7, 2e-7], [1e-7, 1 - 2e-7, 1e-7], [3e-7, 1e-7, 1 - 4e-7]])
    initial, emission = np.array([0.2, 0.5, 0.3]), np.array([[0.3], [0.300004], [0.299993]])
    emission = np.hstack([emission, 1 - emission, [[1e-60], [2e-60], [3e-60]]])
    obs = np.zeros(30_000, int)
    obs[20_000] = 2 * outlier
    found = hf.smooth(hf.HMM(initial, transition, emission), obs)
    assert strategies == ["transfer"] * (1 + outlier)  # Float32 cannot vouch for the outlier.
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
    ref.assert_log_likelihood(found.log_likelihood, expected.log_likelihood, len(obs))
    np.testing.assert_allclose(found.smoothed, expected.smoothed, rtol=0, atol=2e-5)


class _WithLibraryCalls(hf.Emission):
    """A Laplace law that is scored by operations which XLA cannot put in a compiled loop."""

    def __init__(self, centres):
        self.centres = jax.numpy.asarray(centres)

    @property
    def num_states(self):
        return len(self.centres)

    def log_prob(self, x):
        gaps = x[:, None] - self.centres[None]
        inverse = jax.numpy.linalg.inv(jax.numpy.diag(1 + 0 * self.centres))
        return -jax.numpy.sort(jax.numpy.stack([gaps, -gaps]), 0)[1] @ inverse - np.log(2)


def test_a_family_that_calls_libraries_runs_in_a_compiled_scan():
    rng, centres = np.random.default_rng(6), np.array([-1.0, 0, 2])
    initial, transition, _ = ref.random_parameters(rng, "dense", 3, 4)
    obs = rng.normal(size=(64, 200))
    found = hf.smooth(hf.HMM(initial, transition, _WithLibraryCalls(centres)), obs)
    expected = ref.forward_backward(initial, transition, -abs(obs[5, :, None] - centres) - np.log(2))
    ref.assert_probabilities(found.smoothed[5], expected.smoothed)


def test_blocks_of_a_padded_batch_stay_within_their_own_sequence():
    rng = np.random.default_rng(2)
    initial, transition, emission = ref.random_parameters(rng, "dense", 3, 4)
    model, obs, lengths = (
        hf.HMM(initial, transition, emission),
        rng.integers(4, size=(3, 3000)),
        [2900, 512, 0],
    )
    found, best = hf.smooth(model, obs, lengths, counts=True, pairs=True), hf.viterbi(model, obs, lengths)
    for row in range(2):
        logs = ref.symbol_logs(emission, obs[row, : lengths[row]])
        expected = ref.forward_backward(initial, transition, logs)
        ref.assert_probabilities(found.pairs[row, : len(logs) - 1], expected.pairs)
        np.testing.assert_allclose(found.transition_counts[row], expected.pairs.sum(0), rtol=1e-5)
        assert ref.path_score(initial, transition, logs, best.path[row, : len(logs)]) == pytest.approx(
            expected.best
        )
    assert not found.smoothed[2].any()


def test_paths_drawn_in_blocks_follow_the_posterior_across_boundaries():
    rng = np.random.default_rng(3)
    initial, transition, emission = ref.random_parameters(rng, "dense", 3, 4)
    obs = rng.integers(4, size=17_000)
    paths = hf.sample_paths(0, hf.HMM(initial, transition, emission), obs, draws=64)
    boundaries = np.arange(1023, 16_999, 1024)
    moves = np.bincount((3 * paths[boundaries] + paths[boundaries + 1]).ravel(), minlength=9).reshape(3, 3)
    pairs = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs)).pairs
    np.testing.assert_allclose(moves / moves.sum(), pairs[boundaries].mean(0), atol=0.04)


@pytest.mark.parametrize("kind", ["dense", "identity"])
def test_a_batch_that_is_tiled_in_time(kind):
    rng = np.random.default_rng(4)
    initial, transition, emission = ref.random_parameters(rng, kind, 9, 4)
    obs, lengths = np.sort(rng.integers(4, size=(200, 1000))), rng.integers(1000, size=200)
    lengths[100:] //= 3  # So that a tile stops early.
    lengths[[0, 199]] = 1000, 333
    found = hf.filter(hf.HMM(initial, transition, emission), obs, lengths)
    for row in (0, 199):
        logs = ref.symbol_logs(emission, obs[row, : lengths[row]])
        expected = ref.forward_backward(initial, transition, logs)
        ref.assert_probabilities(found.filtered[row, : len(logs)], expected.filtered)
        ref.assert_log_likelihood(found.log_likelihood[row], expected.log_likelihood, len(logs))
    assert not found.filtered[199, 333:].any()


@pytest.mark.slow
def test_many_states_that_mix_only_in_two_steps_keep_the_promise_under_jit():
    rng, d = np.random.default_rng(0), 70
    initial, transition, emission = ref.random_parameters(rng, "dense", d, 4)
    transition[np.arange(d), rng.permutation(d)] = 1e-8
    transition /= transition.sum(1, keepdims=True)
    obs, chain = rng.integers(4, size=6000), (initial, transition)
    expected = ref.forward_backward(*chain, ref.symbol_logs(emission, obs))
    found = jax.jit(hf.smooth)(hf.HMM(initial, transition, emission), obs)
    ref.assert_log_likelihood(found.log_likelihood, expected.log_likelihood, len(obs))
    ref.assert_probabilities(found.smoothed, expected.smoothed)
