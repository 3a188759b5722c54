"""Drawing or choosing one state a step: forward from the chain, or backward from a sweep."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.backend import on_cpu
from hmmfix.kernels import compiled, fused
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import Semiring, lookup
from hmmfix.kernels.sweep import step_numbers

# Picking this few in turn is faster than XLA's selection, which takes one row at a time.
_FEW_PICKS = 4
_MOST_MOVES = 1 << 27
# The most states whose scores a GPU kernel holds in registers.
_MOST_TO_TRACE = 8192
# Up to this many states, a product by a triangle of ones is the faster cumulative sum.
_FEW_TO_SUM = 64


def cumulative(probabilities: Float[Array, "... k"]) -> Float[Array, "... k"]:
    """Return distribution functions that end at exactly 1 and never step at a zero, despite rounding."""
    sums = jnp.where(probabilities > 0, jnp.cumsum(probabilities, axis=-1), 0)
    sums = lax.cummax(sums, axis=sums.ndim - 1)
    return jnp.where(sums == sums[..., -1:], 1, sums / sums[..., -1:])


def draw(cdfs: Float[Array, "rows k"], rows: Int[Array, "..."], uniform: Float[Array, "..."]) -> Array:
    """Draw from the given rows by bisection, in O(log k) and with no `[..., k]` array."""
    k = cdfs.shape[1]
    found = jnp.zeros(rows.shape, jnp.int32)
    for power in reversed(range((k - 1).bit_length())):
        probe = jnp.minimum(found + (2**power - 1), k - 1)
        found = jnp.where(lookup(cdfs.ravel(), rows * k + probe) <= uniform, found + 2**power, found)
    return found


def walk(
    start: Float[Array, "rows d"], transition: Float[Array, "*steps d d"], uniform: Float[Array, "T rows"]
) -> Int[Array, "T rows"]:
    """Sample the Markov chain."""
    d = start.shape[1]
    cdfs = cumulative(transition).reshape(-1, d)
    stride = d if transition.ndim == 3 else 0

    def advance(carry: tuple[Array, Array], uniform: Array) -> tuple[PyTree, Array]:
        offset, state = carry
        state = draw(cdfs, offset + state, uniform)
        return (offset + stride, state), state

    first = draw(cumulative(start), jnp.arange(len(start), dtype=jnp.int32), uniform[0])
    if len(uniform) == 1:
        return first[None]
    if on_cpu() or stride or uniform.size * d > _MOST_MOVES:
        return jnp.concatenate([first[None], lax.scan(advance, (jnp.int32(0), first), uniform[1:])[1]])
    # An accelerator draws each step's move from every state at once, and composes the moves in pairs.
    moves = draw(cdfs, lax.broadcasted_iota(jnp.int32, (*uniform.shape, d), 2), uniform[..., None])
    moves = moves.at[0].set(first[:, None])
    return lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, -1, mode="clip"), moves)[..., 0]


def _states(semiring: Semiring, scores: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim + semiring.state_axis)


def _first_best_by_terms(scores: Float[Array, "d rows"]) -> Int[Array, " rows"]:
    best, state = scores[0], jnp.zeros(scores.shape[1], jnp.int32)
    for other, score in enumerate(scores[1:], 1):
        best, state = lax.select(score > best, score, best), jnp.where(score > best, other, state)
    return state


def _first_best(semiring: Semiring, scores: Array) -> Int[Array, " rows"]:
    if semiring.termwise:
        return compiled.apart(_first_best_by_terms)(scores)
    # Two plain reductions vectorise on the CPU, where argmax's paired reduction does not.
    states = _states(semiring, scores)
    best = jnp.where(scores == semiring.spread(semiring.largest(scores)), states, jnp.iinfo(jnp.int32).max)
    return jnp.min(best, semiring.state_axis)


def top(semiring: Semiring, scores: Array, count: int) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Return each row's `count` largest scores, none of them negative, and where they are."""
    if count > _FEW_PICKS:
        return lax.top_k(semiring.arrange(scores), count)
    places, found = _states(semiring, scores), []
    for _ in range(count):
        found.append((semiring.largest(scores), place := _first_best(semiring, scores)))
        scores = jnp.where(places == semiring.spread(place), -1, scores)
    return jnp.stack([score for score, _ in found], 1), jnp.stack([place for _, place in found], 1)


def _draw_one(semiring: Semiring, scores: Array, uniform: Array) -> Int[Array, " rows"]:
    """Pick the last state of positive weight that starts at or below the draw, so never one of weight 0."""
    weights = semiring.to_probability(semiring.divide(scores, semiring.spread(semiring.largest(scores))))
    weights = weights.astype(uniform.dtype)  # In float32, a weight of 1e-8 would vanish from the sums.
    plain, d = semiring.plain(uniform.dtype), scores.shape[semiring.state_axis]
    if d <= _FEW_TO_SUM:
        starts = plain.mixer(jnp.asarray(np.tri(d, k=-1, dtype=weights.dtype).T))(weights)
    else:
        starts = jnp.cumsum(weights, plain.state_axis) - weights
    is_reached = (starts <= plain.spread(uniform * plain.total(weights))) & (weights > 0)
    return plain.largest(jnp.where(is_reached, _states(semiring, scores), 0))


def pick(semiring: Semiring, scores: Array, uniform: Array | None) -> Int[Array, " rows"]:
    """Return each row's best state, or a draw if given `uniform`."""
    return _first_best(semiring, scores) if uniform is None else _draw_one(semiring, scores, uniform)


def trace_back(
    moves: Moves,
    filtered: Array,
    lengths: Int[Array, " rows"],
    following: Int[Array, " rows"],
    uniform: Float[Array, "T rows"] | None = None,
) -> Int[Array, "T rows"]:
    """Pick each state from `filtered[t] * A[:, next state]`: the best one, or a draw if given `uniform`.

    Recomputing this one column is cheaper than storing back-pointers. `following` is the state one
    step later, or -1 at the end of a sequence.
    """
    semiring = moves.semiring
    d = filtered.shape[semiring.state_axis]

    def retreat(later: Array, step: PyTree) -> tuple[Array, Array]:
        t, filtered, uniform = step
        into = moves.into(t, jnp.clip(later, 0, d - 1))
        scores = semiring.times(filtered, jnp.where(semiring.spread(later >= 0), into, semiring.one))
        state = jnp.where(t < lengths, pick(semiring, scores, uniform), -1)
        return state, state

    if semiring.fused and d <= _MOST_TO_TRACE:
        return _trace_by_kernel(moves, filtered.swapaxes(0, 1), lengths, following, uniform).T
    steps = step_numbers(filtered)
    if semiring.looped:
        return compiled.scan(retreat, following, (steps, filtered, uniform), reverse=True)[1]
    path = semiring.scan(retreat, following, (steps, filtered, uniform), lengths, reverse=True)[1]
    return jnp.where(steps[:, None] < lengths[None], path, -1)


def _trace_by_kernel(
    moves: Moves, filtered: Array, lengths: Array, following: Array, uniform: Array | None
) -> Array:
    rows, steps, d = filtered.shape
    layout = fused.Layout.of(moves.semiring, d, rows)
    # No matrix is held here, so the warps go by the states alone.
    layout = replace(layout, rows=max(32 // layout.width, 1), warps=min(max(layout.width // 256, 1), 16))
    transposed, uniform = moves.after(jnp.int32(0))[0].T, None if uniform is None else uniform.T
    return fused.run(
        "exact.trace_back",
        (transposed, following.astype(jnp.int32), filtered, uniform, lengths.astype(jnp.int32)),
        [((rows, steps), np.int32)],
        (rows, steps),
        layout.programs(rows),
        layout.warps,
        K=layout,
        AHEAD=6 if d <= fused.MOST_STATES else 1,
    )[0]
