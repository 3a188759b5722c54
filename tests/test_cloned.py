"""A cloned model against its dense expansion, which is built here entry by entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hmmfix as hf
from hmmfix.dual import recent

slow = pytest.mark.slow
LETTERS = ([3, 1, 2], [0, 1, 2])
WORDS = ([3, 1, 2], [2, 0, 0, 1, 2, 0])
WIDE = ([30, 7, 26], [2, 0, 0, 1, 2, 0])


def models(clones, clusters, seed=0, zeros=False):
    """Return a random cloned model in which two pairs share a block, and its dense expansion."""
    rng, count, c, d = np.random.default_rng(seed), len(clones), max(clones), sum(clones)
    states = [(g, i) for g in range(count) for i in range(clones[g])]
    block_of = np.arange(count**2).reshape(count, count)
    block_of[-1, -1] = block_of[0, -1]
    blocks = np.zeros((count**2 - 1, c, c))
    for k, block in enumerate(blocks):
        size = clones[k % count]
        block[:, :size] = (
            np.eye(size)[rng.integers(size, size=c)] if zeros else rng.dirichlet([0.7] * size, c)
        )
    leaving, initial = rng.dirichlet([2] * count, d), rng.dirichlet([1] * d)
    shares, emission = np.zeros((d, np.bincount(clusters).max())), np.zeros((d, len(clusters)))
    for s, (g, _) in enumerate(states):
        own = np.flatnonzero(np.equal(clusters, g))
        emission[s, own] = shares[s, : len(own)] = rng.dirichlet([2] * len(own))
    matrix = [
        [leaving[s, h] * blocks[block_of[g, h], i, j] for h, j in states] for s, (g, i) in enumerate(states)
    ]
    cloned = hf.HMM(
        initial, hf.Cloned(clones, leaving, blocks, block_of), hf.Clustered(clones, clusters, shares)
    )
    return cloned, hf.HMM(initial, matrix, emission)


def batch(model, gaps, steps=12):
    obs = np.random.default_rng(1).integers(model.emission.num_symbols, size=(3, steps))
    if gaps:
        obs[0, [0, 3, 6, 7, 8]] = obs[1, 4] = obs[2, -1] = -1
    return obs, np.array([steps, 5, steps])


def assert_alike(found, expected, tolerance=2e-6):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def streamed(model, obs, lengths):
    state = hf.stream(model).update(obs[0, :4]).update(obs[0, 4:8])
    return state.log_likelihood, state.filtered, state.predicted, state.next_symbol


def filtered(model, obs, lengths):
    found = hf.filter(model, obs, lengths)
    return found.filtered, found.predicted, found.log_likelihood


VERBS = {
    "log_likelihood": lambda *given: hf.log_likelihood(*given, per_step=True),
    "viterbi": hf.viterbi,
    "predict": hf.predict,
    "smooth": hf.smooth,
    "filter": filtered,
    "pairs": lambda *given: hf.smooth(*given, counts=True, pairs=True),
    "predict_top": lambda model, obs, lengths: hf.predict_top(model, obs, 2, lengths),
    "sample_paths": lambda *given: hf.sample_paths(0, *given),
    "stream": streamed,
    "forecast": lambda model, obs, lengths: hf.forecast(model, obs, 3, lengths),
    "explain": lambda model, obs, lengths: hf.explain(model, obs, 2, lengths),
    "explain_each": lambda model, obs, lengths: hf.explain_each(model, obs[0]),
    "jit": lambda *given: jax.jit(hf.log_likelihood)(*given),
}
QUICK = [("predict", LETTERS, False), ("smooth", WORDS, False)]
SLOW = [
    ("log_likelihood", WIDE, True),
    ("viterbi", WIDE, False),
    ("viterbi", WORDS, True),
    ("predict", WORDS, False),
    ("predict_top", WORDS, True),
    ("filter", WIDE, False),
    ("pairs", LETTERS, True),
    ("sample_paths", WORDS, False),
    ("stream", WORDS, True),
    ("forecast", WORDS, False),
    ("explain", WORDS, True),
    ("explain_each", LETTERS, False),
    ("jit", WORDS, True),
]


@pytest.mark.parametrize(
    ("verb", "shape", "gaps"), QUICK + [pytest.param(*each, marks=slow) for each in SLOW]
)
def test_a_verb_equals_the_dense_expansion(verb, shape, gaps):
    cloned, dense = models(*shape)
    given = batch(cloned, gaps)
    assert_alike(VERBS[verb](cloned, *given), VERBS[verb](dense, *given))


def test_the_arrays_are_there_when_asked_for():
    cloned, dense = models(*WORDS)
    assert_alike((cloned.transition, cloned.emission.probs), (dense.transition, dense.emission.probs))
    assert_alike(cloned.dynamics.dwell_times(), dense.dynamics.dwell_times())


@slow
@pytest.mark.parametrize(("shape", "gaps"), [(WORDS, False), (WIDE, True)])
def test_gradients_equal_those_through_the_expansion(shape, gaps):
    cloned = models(*shape)[0]
    given = batch(cloned, gaps)

    def gradient(expand, per_step):
        def total(params):
            model = hf.from_unconstrained(params)
            model = hf.HMM(model.initial, model.transition, model.emission.probs) if expand else model
            return jnp.sin(hf.log_likelihood(model, *given, per_step=per_step)).sum()

        return jax.grad(total)(hf.to_unconstrained(cloned))

    assert_alike(gradient(False, False), gradient(True, False), 3e-5)
    if not gaps:
        assert_alike(gradient(False, True), gradient(True, True), 3e-5)


@pytest.mark.parametrize("gaps", [pytest.param(False, marks=slow), pytest.param(True, marks=slow)])
def test_em_equals_the_dense_step_where_no_block_is_shared(gaps):
    cloned, dense = models(*WORDS)
    given = batch(cloned, gaps, 64)
    (found, score), (expected, dense_score) = hf.em_step(cloned, *given), hf.em_step(dense, *given)
    assert_alike(
        (score, found.initial, found.emission.probs), (dense_score, expected.initial, expected.emission.probs)
    )
    assert_alike(found.transition[:, :4], expected.transition[:, :4])
    assert hf.log_likelihood(found, *given).sum() > score


@slow
@pytest.mark.parametrize(("zeros", "gaps"), [(False, False), (True, False), (False, True)])
def test_a_long_sequence_keeps_the_accuracy_promise(zeros, gaps):
    cloned, dense = models(*WIDE, zeros=zeros)
    obs = np.random.default_rng(0).integers(6, size=20_000)
    obs[::97] = -1 if gaps else 0
    assert_alike(hf.smooth(cloned, obs), hf.smooth(dense, obs))
    assert_alike(hf.viterbi(cloned, obs).log_prob, hf.viterbi(dense, obs).log_prob)


def test_samples_follow_the_expansion():
    cloned, dense = models(*WORDS)
    states, symbols = map(np.asarray, hf.sample(0, cloned, 100_000))
    for rows, columns, law in (
        (states[:-1], states[1:], dense.transition),
        (states, symbols, dense.emission.probs),
    ):
        counts = np.zeros(law.shape)
        np.add.at(counts, (rows, columns), 1)
        expected = counts.sum(1, keepdims=True) * np.asarray(law)
        assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("name", ["model.safetensors", "model.json"])
def test_the_model_file_keeps_every_bit(name, tmp_path):
    cloned = models(*WORDS)[0]
    hf.save(tmp_path / name, cloned)
    loaded = hf.load(tmp_path / name)
    assert jax.tree.structure(loaded) == jax.tree.structure(cloned)
    assert_alike(loaded, cloned, 1e-15)


def test_bad_input_is_refused_by_name():
    cloned = models(*WORDS)[0]
    moves = cloned.dynamics
    with pytest.raises(ValueError, match="position 1: the value is 6"):
        hf.log_likelihood(cloned, [0, 6])
    with pytest.raises(ValueError, match="same target"):
        hf.Cloned([3, 1, 2], moves.leaving, moves.blocks, moves.block_of.T)
    with pytest.raises(ValueError, match="no such clone"):
        hf.Cloned([3, 1, 2], moves.leaving, np.full((3, 3, 3, 3), 1 / 3))
    with pytest.raises(ValueError, match="leave none out"):
        hf.Clustered([1, 1, 1], [0, 2, 2])


@slow
def test_a_long_past_is_explained_from_its_end(monkeypatch):
    cloned, dense = models(*WORDS)
    obs = np.random.default_rng(0).integers(6, size=(2, 1001))
    expected = hf.explain(dense, obs, 2, [1001, 300])
    monkeypatch.setattr(recent, "_MANY_STATES", 1)
    found = hf.explain(cloned, obs, 2, [1001, 300])
    assert_alike(found, expected)
    assert not found.contributions[0, :700].any()
