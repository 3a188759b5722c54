"""The recursions of a chain with structure on the CPU, each compiled as one loop over a run of steps.

XLA runs a scan as a call for each operation of each step, which costs more than a sparse step itself. It can
compile a whole loop instead, but only one of plain arithmetic on small arrays. So the loops here hold the
bare recurrences. The densities, the logarithms and the outputs are done around them, for a run of steps at a
time that stays in cache.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.kernels import compiled, paths
from hmmfix.kernels.backward import Future, Posterior
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import MANY_PATHS, LogSum, MaxPlus, Scaled, Semiring, lookup
from hmmfix.kernels.sparse import sum_of
from hmmfix.kernels.sweep import (
    Chain,
    Evidence,
    FilterStep,
    Flushed,
    Keep,
    Swept,
    guard_of,
    log_term,
    step_numbers,
)
from hmmfix.sizes import round_up

# With fewer states than this, many rows fill the vector registers better than the states do.
_WIDE = 24
# XLA hands larger sums to a library, and would then not compile the loop whole.
_MOST_NUMBERS = 4000
_SCALED_EVERY, _WAITING, _FEW_STATES = 8, 64, 16
_RUN_BYTES = 192 << 10
# Smoothed beliefs are normalised once a run, which in float32 must be soon.
_LONGEST_RUN = {4: 64, 8: 1024}


def suits(rows: int, width: int | None) -> bool:
    """Tell whether a loop can run this many rows of a transition's `step_width`, and would be the faster."""
    return width is not None and rows * width <= _MOST_NUMBERS and (rows < MANY_PATHS or width >= _WIDE)


def most_rows(width: int | None, dtype: np.dtype) -> int | None:
    """Return how many rows a tile should have at most, unless a wide tile with no loop is the faster."""
    if not width or width < _WIDE:
        return None
    return max(round_up(4 * _MOST_NUMBERS // (width * np.dtype(dtype).itemsize) + 1) // 2, 1)


def in_runs(beliefs: Array, by_step: PyTree) -> PyTree:
    """Split the first axis into runs of steps whose beliefs, each like these, stay in cache."""
    steps, itemsize = len(jax.tree.leaves(by_step)[0]), beliefs.dtype.itemsize
    most = min(max(_RUN_BYTES // (beliefs.size * itemsize), 1), _LONGEST_RUN[itemsize], steps)
    length = next(length for length in range(most, 0, -1) if steps % length == 0)
    return jax.tree.map(lambda array: array.reshape(-1, length, *array.shape[1:]), by_step)


def joined(runs: PyTree) -> PyTree:
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), runs)


class _Run(NamedTuple):
    """A sweep over a run of steps. In the max-plus semiring, `filtered` is right only up to a factor."""

    filtered: Array
    log_likelihood: Float[Array, "steps rows"]
    onward: Array
    last: Array  # The filtered belief at each row's last step in the run.
    flushed: Flushed | None


def _evidence(chain: Chain, lengths: Array, t: Array, x: Array) -> Evidence:
    found = chain.with_ending(t, chain.evidence(x), t < lengths)
    return found._replace(log_scale=jnp.broadcast_to(found.log_scale, lengths.shape))


def _period(semiring: Semiring, states: int) -> int:
    """Return how often beliefs are scaled. Few states would spend most of a step waiting for their sum."""
    if semiring.dtype == np.float32 or isinstance(semiring, LogSum):
        return 1
    return _SCALED_EVERY if isinstance(semiring, MaxPlus) or states <= _WAITING else 1


def _sweep_run(
    chain: Chain, start: Array, bound: Array | None, steps: Array, obs: Array, lengths: Array
) -> _Run:
    semiring, mix = chain.semiring, functools.partial(chain.moves.forward, jnp.int32(0))
    evidence = jax.vmap(functools.partial(_evidence, chain, lengths))(steps, obs)
    guard, period, active = (
        guard_of(semiring),
        _period(semiring, start.shape[1]),
        steps[:, None] < lengths[None],
    )
    fresh, ones = (
        Flushed.each_product(guard, start.shape[1]) if guard else 0,
        jnp.full_like(start[:, 0], semiring.one),
    )
    size_of = semiring.total if isinstance(semiring, Scaled) else semiring.largest

    def over(values: Array, size: Array) -> Array:
        return semiring.times(values, semiring.divide(ones, size)[..., None])

    def advance(carry: tuple[Array, Flushed | None], step: tuple[Array, Array, Array]) -> PyTree:
        (belief, flushed), (is_due, is_active, likelihood) = carry, step
        joint = semiring.times(belief, likelihood)
        scale = lax.cond(is_due, lambda: size_of(joint), lambda: ones) if period > 1 else size_of(joint)
        if flushed is not None:
            # Past a row's end, the bound stays as it is and adds nothing to the peak.
            lost = jnp.where(is_active[:, None], flushed.bound * likelihood + fresh, 0)
            bound = jnp.where(is_active[:, None], over(mix(lost) + fresh, scale), flushed.bound)
            flushed = Flushed(bound, lax.select(flushed.peak > lost, flushed.peak, lost))
        # Scaling after the move lets the sum and the move run side by side.
        return (over(mix(joint), scale), flushed), (joint, scale)

    by_step = (step_numbers(steps)[::-1] % period == 0, active, evidence.likelihood)
    unharmed = None if bound is None else Flushed(bound, jnp.zeros_like(bound))
    (onward, flushed), (joint, scale) = compiled.scan(advance, (start, unharmed), by_step)

    at, rows = jnp.clip(lengths - 1 - steps[0], 0, len(steps) - 1), jnp.arange(len(lengths), dtype=jnp.int32)
    last = joint[at, rows]
    if isinstance(semiring, MaxPlus):  # Only the sum of the steps' terms is of use.
        size = scale.at[at, rows].set(semiring.total(last))
    else:
        size = scale if isinstance(semiring, Scaled) and period == 1 else _total(semiring, joint)
    carried = semiring.divide(size, scale)
    p = semiring.divide(size, jnp.concatenate([ones[None], carried[:-1]]))
    if flushed is not None:
        least = jnp.where(active, size, jnp.inf).min(0)
        flushed = Flushed(over(flushed.bound, carried[at, rows]), flushed.peak / least[:, None])
    terms = log_term(semiring, p, evidence, active)
    filtered = joint if isinstance(semiring, MaxPlus) else over(joint, size)
    return _Run(filtered, terms, over(onward, carried[-1]), over(last, size[at, rows]), flushed)


def _total(semiring: Semiring, beliefs: Array) -> Array:
    """Sum over states. XLA does not vectorise along a short axis, so few are added one by one."""
    if beliefs.shape[-1] > _FEW_STATES:
        return semiring.total(beliefs)
    return sum_of(semiring, jnp.unstack(beliefs, axis=-1))


def _moved(moves: Moves, filtered: Array) -> Array:
    return jax.vmap(functools.partial(moves.forward, jnp.int32(0)))(filtered)


class _Progress(NamedTuple):
    total: Float[Array, " rows"]
    onward: Array
    last: Array
    flushed: Flushed | None


def sweep(
    chain: Chain, start: Array, obs: Array, lengths: Array, keep: Keep | None, resumable: bool = False
) -> Swept:
    """Do as `kernels.sweep.sweep`. With no `keep`, keep the belief that each run of steps starts from."""
    guard = guard_of(chain.semiring)

    @jax.jit  # So that finding its shapes and running it share one trace.
    def sweep_on(so_far: _Progress, steps: Array, obs: Array) -> tuple[_Progress, PyTree]:
        run = _sweep_run(chain, so_far.onward, so_far.flushed and so_far.flushed.bound, steps, obs, lengths)
        active, flushed = steps[:, None] < lengths[None], run.flushed
        if flushed and so_far.flushed:
            flushed = flushed._replace(peak=flushed.peak + so_far.flushed.peak)
        latest = jax.tree.map(
            functools.partial(jnp.where, active[0, :, None]), (run.last, flushed), so_far[2:]
        )
        progress = _Progress(so_far.total + run.log_likelihood.sum(0), run.onward, *latest)
        if keep is None:
            return progress, so_far.onward
        found = FilterStep(run.filtered, _moved(chain.moves, run.filtered), run.log_likelihood, active)
        return progress, jax.vmap(keep)(found)

    def advance(so_far: _Progress, run: tuple[Array, Array]) -> tuple[_Progress, PyTree]:
        blank = jax.tree.map(jnp.zeros_like, like)
        return lax.cond(run[0][0] < lengths.max(), lambda: sweep_on(so_far, *run), lambda: (so_far, blank))

    unharmed = Flushed(*[jnp.full_like(start, Flushed.at_start(guard))] * 2) if guard else None
    begun = _Progress(jnp.zeros(len(lengths), jnp.float64), start, start, unharmed)
    steps, obs = in_runs(start, (step_numbers(obs), obs))
    kept = like = sweep_on.eval_shape(begun, steps[0], obs[0])[1]
    if jax.tree.leaves(like):
        done, kept = lax.scan(advance, begun, (steps, obs))
    else:  # With no output to fill, the padding is not even visited.
        needed = jnp.count_nonzero(steps[:, 0] < lengths.max())
        done = lax.fori_loop(0, needed, lambda at, so_far: sweep_on(so_far, steps[at], obs[at])[0], begun)
    total, _, last, flushed = done
    end = jnp.where(lengths[:, None] > 0, chain.moves.forward(jnp.int32(0), last), start)
    if guard and flushed:
        is_harmless = flushed.is_harmless(guard, end, 0.0 if resumable else guard.negligible)
        total = jnp.where(is_harmless | (lengths == 0), total, jnp.nan)
    return Swept(total, end, last if resumable else None, kept if keep is None else joined(kept))


def replayed(chain: Chain, start: Array, steps: Array, obs: Array, lengths: Array) -> Array:
    """Return a run's filtered beliefs again, which is quicker than to fetch them from a large array."""
    return _sweep_run(chain, start, None, steps, obs, lengths).filtered


def smooth_back(moves: Moves, steps: Array, filtered: Array, future: Future) -> Posterior:
    """Do as `backward.smooth_back` for one run."""
    semiring = moves.semiring
    inverse = semiring.divide(jnp.full_like(filtered, semiring.one), _moved(moves, filtered))
    least = jnp.where(steps[:, None] == future.last_step[None], semiring.one, semiring.zero)

    def retreat(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        filtered, inverse, least = step
        ratio = semiring.times(later, inverse)
        smoothed = semiring.times(filtered, jnp.maximum(moves.backward(jnp.int32(0), ratio), least))
        return smoothed, smoothed

    later = semiring.divide(future.smoothed, semiring.spread(semiring.total(future.smoothed)))
    given = (filtered, inverse, semiring.spread(least).astype(filtered.dtype))
    smoothed = compiled.scan(retreat, later, given, reverse=True)[1]
    ratio = semiring.times(jnp.concatenate([smoothed[1:], later[None]]), inverse)
    return Posterior(steps, filtered, smoothed, ratio)


def trace_back(
    moves: Moves, filtered: Array, lengths: Array, following: Array, uniform: Array | None
) -> Int[Array, "steps rows"]:
    """Do as `paths.trace_back` for one run, looking only at the few states that lead to the next one."""
    semiring, rows = moves.semiring, jnp.arange(len(lengths), dtype=jnp.int32)
    if moves.ways_in is None:
        return paths.trace_back(moves, filtered, lengths, following, uniform)
    (sources, weights), beliefs, states = moves.ways_in, filtered.ravel(), filtered.shape[-1]
    at_end = jnp.clip(lengths - 1, 0, len(filtered) - 1)
    final = paths.pick(semiring, filtered[at_end, rows], None if uniform is None else uniform[at_end, rows])

    def retreat(later: Array, step: tuple[Array, Array | None]) -> tuple[Array, Array]:
        (t, uniform), known = step, jnp.maximum(later, 0)
        ways = [lookup(column, known) for column in sources.T]
        scores = [
            semiring.times(lookup(beliefs, (t * len(rows) + rows) * states + way), lookup(column, known))
            for way, column in zip(ways, weights.T, strict=True)
        ]
        if uniform is None:
            best, state = scores[0], ways[0]
            for score, way in zip(scores[1:], ways[1:], strict=True):
                best, state = lax.select(score > best, score, best), lax.select(score > best, way, state)
        else:
            state = lax.select_n(
                paths.pick(replace(semiring, rows_last=True), jnp.stack(scores), uniform), *ways
            )
        state = jnp.where(t < lengths, jnp.where(later >= 0, state, final), -1)
        return state, state

    return compiled.scan(retreat, following, (step_numbers(filtered), uniform), reverse=True)[1]
