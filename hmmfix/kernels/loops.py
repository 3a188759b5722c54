"""The recursions of a chain with structure on the CPU, each compiled as one loop over a run of steps.

XLA runs a scan as a call for each operation of each step, which costs more than a sparse step itself. It can
compile a whole loop instead, but only one of plain arithmetic on small arrays. So the loops here hold the
bare recurrences. The densities, the logarithms and the outputs are done around them, for a run of steps at a
time that stays in cache.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import backend
from hmmfix.kernels import paths
from hmmfix.kernels.backward import Future, Posterior
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import LogSum, lookup
from hmmfix.kernels.sweep import Chain, Evidence, FilterStep, Flushed, Keep, Swept, guard_of, log_term

C = TypeVar("C")

# XLA hands larger sums to a library, which it cannot call from such a loop.
MOST_NUMBERS = 4000
_RUN_BYTES = 192 << 10
# Smoothed beliefs are normalised once a run, which in float32 must be soon.
_LONGEST_RUN = {4: 64, 8: 1024}


def _loop(
    step: Callable[[C, PyTree], tuple[C, PyTree]], carry: C, steps: PyTree, reverse: bool = False
) -> tuple[C, PyTree]:
    from jax.experimental.scheduling_groups import xla_metadata_call

    def scan() -> tuple[C, PyTree]:
        return lax.scan(step, carry, steps, reverse=reverse)

    return lax.platform_dependent(
        cpu=xla_metadata_call(scan, xla_cpu_small_call="true", inlineable="false"), default=scan
    )


@functools.cache
def is_available() -> bool:
    """Try the widest loop, since the way to ask XLA for one is experimental."""

    def normalised(values: Array) -> Array:
        return _loop(lambda values, _: (values / values.sum(), None), values, jnp.zeros(2))[0]

    try:
        with backend.eagerly(), jax.set_mesh(None):
            found = np.asarray(jax.jit(normalised)(np.ones(MOST_NUMBERS, np.float32)))
    except (ImportError, TypeError, jax.errors.JaxRuntimeError):
        return False
    return bool(np.allclose(found, 1 / MOST_NUMBERS))


def in_runs(beliefs: Array, by_step: PyTree) -> PyTree:
    """Split the first axis into runs of steps whose beliefs, each like these, stay in cache."""
    steps, itemsize = len(jax.tree.leaves(by_step)[0]), beliefs.dtype.itemsize
    most = min(max(_RUN_BYTES // (beliefs.size * itemsize), 1), _LONGEST_RUN[itemsize], steps)
    length = next(length for length in range(most, 0, -1) if steps % length == 0)
    return jax.tree.map(lambda array: array.reshape(-1, length, *array.shape[1:]), by_step)


def joined(runs: PyTree) -> PyTree:
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), runs)


class _Run(NamedTuple):
    """A sweep over a run of steps. `lost` is the guard's bound on what each filtered belief lacks."""

    filtered: Array
    log_likelihood: Float[Array, "steps rows"]
    lost: Array | None
    onward: tuple[Array, Array | None]


def _evidence(chain: Chain, lengths: Array, t: Array, x: Array) -> Evidence:
    found = chain.with_ending(t, chain.evidence(x), t < lengths)
    return found._replace(log_scale=jnp.broadcast_to(found.log_scale, lengths.shape))


def _sweep_run(
    chain: Chain, start: Array, bound: Array | None, steps: Array, obs: Array, lengths: Array
) -> _Run:
    semiring, mix = chain.semiring, functools.partial(chain.moves.forward, jnp.int32(0))
    evidence = jax.vmap(functools.partial(_evidence, chain, lengths))(steps, obs)
    guard = guard_of(semiring)
    fresh = Flushed.each_product(guard, start.shape[semiring.state_axis]) if guard else 0
    # Logarithms stay in range by their largest, and are normalised afterwards.
    size_of = semiring.largest if isinstance(semiring, LogSum) else semiring.total

    def advance(carry: tuple[Array, Array | None], likelihood: Array) -> PyTree:
        belief, bound = carry
        joint = semiring.times(belief, likelihood)
        size = semiring.spread(size_of(joint))
        # Scaling after the move lets the sum and the move run side by side.
        scale = semiring.divide(jnp.full_like(size, semiring.one), size)
        lost = None if bound is None else bound * likelihood + fresh
        onward = semiring.times(mix(joint), scale), None if lost is None else (mix(lost) + fresh) * (1 / size)
        return onward, (joint, size, scale, lost)

    (belief, bound), (joint, size, scale, lost) = _loop(advance, (start, bound), evidence.likelihood)
    filtered, p = semiring.times(joint, scale), size.squeeze(semiring.state_axis)
    if isinstance(semiring, LogSum):
        excess = semiring.total(filtered)
        earlier = jnp.concatenate([jnp.zeros_like(excess[:1]), excess[:-1]])
        filtered, p = semiring.divide(filtered, semiring.spread(excess)), semiring.divide(p + excess, earlier)
        belief = semiring.divide(belief, semiring.spread(excess[-1]))
    log_p = log_term(semiring, p, evidence, steps[:, None] < lengths[None])
    return _Run(filtered, log_p, None if lost is None else lost * (1 / size), (belief, bound))


def _moved(moves: Moves, filtered: Array) -> Array:
    return jax.vmap(functools.partial(moves.forward, jnp.int32(0)))(filtered)


class _Progress(NamedTuple):
    """How far a sweep has come. `last` holds each row's latest filtered belief, and what it may lack."""

    total: Float[Array, " rows"]
    onward: tuple[Array, Array | None]
    last: tuple[Array, Array | None]
    most_lost: Float[Array, " rows"]


def sweep(
    chain: Chain, start: Array, obs: Array, lengths: Array, keep: Keep | None, resumable: bool = False
) -> Swept:
    """Do as `kernels.sweep.sweep`. With no `keep`, keep the belief that each run of steps starts from."""
    semiring, guard = chain.semiring, guard_of(chain.semiring)

    def sweep_on(so_far: _Progress, steps: Array, obs: Array) -> tuple[_Progress, PyTree]:
        run, active = _sweep_run(chain, *so_far.onward, steps, obs, lengths), steps[:, None] < lengths[None]
        at = semiring.spread(jnp.clip(lengths - 1 - steps[0], 0, len(steps) - 1))[None]

        def latest(found: Array, earlier: Array) -> Array:
            chosen = jnp.take_along_axis(found, at, 0, mode="promise_in_bounds")[0]
            return jnp.where(semiring.spread(active[0]), chosen, earlier)

        last, most_lost = jax.tree.map(latest, (run.filtered, run.lost), so_far.last), so_far.most_lost
        if run.lost is not None:
            most_lost += jnp.where(active, semiring.total(run.lost), 0).sum(0)
        progress = _Progress(so_far.total + run.log_likelihood.sum(0), run.onward, last, most_lost)
        if keep is None:
            return progress, so_far.onward[0]
        found = FilterStep(run.filtered, _moved(chain.moves, run.filtered), run.log_likelihood, active)
        return progress, jax.vmap(keep)(found)

    def advance(so_far: _Progress, run: tuple[Array, Array]) -> tuple[_Progress, PyTree]:
        traced = jax.jit(sweep_on)  # So that finding its shapes and running it share one trace.
        blank = jax.tree.map(
            lambda like: jnp.zeros(like.shape, like.dtype), traced.eval_shape(so_far, *run)[1]
        )
        return lax.cond(run[0][0] < lengths.max(), lambda: traced(so_far, *run), lambda: (so_far, blank))

    bound = jnp.full_like(start, Flushed.at_start(guard)) if guard else None
    rows = len(lengths)
    begun = _Progress(
        jnp.zeros(rows, jnp.float64), (start, bound), (start, bound), jnp.zeros(rows, start.dtype)
    )
    done, kept = lax.scan(advance, begun, in_runs(start, (jnp.arange(len(obs), dtype=jnp.int32), obs)))
    (last, lost), total = done.last, done.total
    end = jnp.where(semiring.spread(lengths > 0), chain.moves.forward(jnp.int32(0), last), start)
    if guard:
        fresh = Flushed.each_product(guard, start.shape[semiring.state_axis])
        flushed = Flushed(chain.moves.forward(jnp.int32(0), lost) + fresh, semiring.spread(done.most_lost))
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

    def retreat(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        filtered, inverse, least = step
        ratio = semiring.times(later, inverse)
        smoothed = semiring.times(filtered, jnp.maximum(moves.backward(jnp.int32(0), ratio), least))
        return smoothed, smoothed

    later = semiring.divide(future.smoothed, semiring.spread(semiring.total(future.smoothed)))
    given = (filtered, inverse, semiring.spread(least).astype(filtered.dtype))
    smoothed = _loop(retreat, later, given, reverse=True)[1]
    ratio = semiring.times(jnp.concatenate([smoothed[1:], later[None]]), inverse)
    return Posterior(steps, filtered, smoothed, ratio)


def trace_back(
    moves: Moves, filtered: Array, lengths: Array, following: Array, uniform: Array | None
) -> Int[Array, "steps rows"]:
    """Do as `paths.trace_back` for one run, looking only at the few states that lead to the next one."""
    semiring, rows = moves.semiring, jnp.arange(len(lengths), dtype=jnp.int32)
    if moves.ways_in is None:
        return paths.trace_back(
            moves, filtered, lengths, following, uniform, _loop if uniform is None else lax.scan
        )
    sources, weights = moves.ways_in
    by_way, filtered = replace(semiring, rows_last=True), semiring.arrange(filtered)
    at_end = jnp.clip(lengths - 1, 0, len(filtered) - 1)
    final = paths.pick(by_way, filtered[at_end, rows].T, None if uniform is None else uniform[at_end, rows])
    beliefs, states = filtered.ravel(), filtered.shape[-1]

    def retreat(later: Array, step: tuple[Array, Array | None]) -> tuple[Array, Array]:
        (t, uniform), known = step, jnp.maximum(later, 0)
        ways = lookup(sources, known).T
        scores = by_way.times(
            lookup(beliefs, (t * len(rows) + rows) * states + ways), lookup(weights, known).T
        )
        way = paths.pick(by_way, scores, uniform)
        state = jnp.where(
            later >= 0, lookup(sources.ravel(), known * len(ways) + jnp.minimum(way, len(ways) - 1)), final
        )
        state = jnp.where(t < lengths, state, -1)
        return state, state

    return _loop(retreat, following, (jnp.arange(len(filtered), dtype=jnp.int32), uniform), reverse=True)[1]
