"""The exact verbs, each a choice of what to keep from the shared kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from hmmfix import parameters
from hmmfix.backend import on_cpu
from hmmfix.engine.tile import Recursion, Result, Tile, Verb
from hmmfix.kernels import backward, loops
from hmmfix.kernels.paths import top, trace_back
from hmmfix.kernels.semirings import einsum
from hmmfix.kernels.sweep import FilterStep, Swept, step_numbers
from hmmfix.model import HMM

_RUN_NUMBERS = 1 << 15
_NARROW_OUTPUT = 8
# From this many states on, a compiled loop finds beliefs again sooner than it would store and fetch them.
_WORTH_REPLAYING = 12


class _OnLiveStates(Verb):
    """A verb that a transition's stand-in may run."""

    @property
    def by_state(self) -> Literal["nothing", "beliefs", "any"]:
        return "nothing"


@dataclass(frozen=True)
class Score(_OnLiveStates):
    """Only the log-likelihood."""

    def run(self, tile: Tile) -> Result:
        return tile.result(tile.sweep())


@dataclass(frozen=True)
class ScoreSteps(_OnLiveStates):
    name = "the log-likelihood by step"
    recursion = Recursion.ONLINE

    def run(self, tile: Tile) -> Result:
        swept = tile.sweep(keep=lambda step: step.log_likelihood)
        return tile.result(swept, by_step=tile.by_step(swept.kept))

    def output_width(self, model: HMM) -> int:
        return 1


@dataclass(frozen=True)
class Continue(_OnLiveStates):
    """The log-likelihood, and final beliefs from which more observations can be taken."""

    continues = True

    def run(self, tile: Tile) -> Result:
        return tile.result(tile.sweep(resumable=True))


def _output(tile: Tile, probabilities: Array, step: FilterStep) -> Array:
    """Cast and clear a step inside the scan, which saves a pass over the whole output."""
    cast = probabilities.astype(tile.dtype)
    return cast if step.active is None else tile.clear_padding(cast, tile.semiring.spread(step.active))


@dataclass(frozen=True)
class Filter(Verb):
    name = "`filtered`"
    recursion = Recursion.ONLINE
    with_predicted: bool = False  # For a chain in which those do not follow from the user's states.

    @property
    def by_state(self) -> Literal["beliefs", "any"]:
        return "any" if self.with_predicted else "beliefs"

    def run(self, tile: Tile) -> Result:
        def keep(step: FilterStep) -> PyTree:
            beliefs = (step.filtered, step.predicted) if self.with_predicted else step.filtered
            return jax.tree.map(lambda belief: _output(tile, tile.by_state(belief), step), beliefs)

        swept = tile.sweep(keep, is_open=True)
        if tile.model.dynamics.has_end:  # The likelihood counts the ending, which no belief may foresee.
            ended = tile.sweep().log_likelihood
            swept = swept._replace(log_likelihood=jnp.where(jnp.isnan(swept.log_likelihood), jnp.nan, ended))
        return tile.result(swept, by_step=jax.tree.map(tile.batch_first, swept.kept))

    def output_width(self, model: HMM) -> int:
        return model.num_states * (1 + self.with_predicted)


def _by_next_symbols(tile: Tile, keep: Callable[[Array], PyTree]) -> tuple[Swept, PyTree]:
    """Sweep, and then stack what `keep` picks from the law that the moves give of each next symbol."""
    swept, next_symbols = tile.sweep(lambda step: step.filtered), tile.chain.moves.next_symbols
    assert next_symbols is not None
    steps = (step_numbers(tile.obs), tile.probabilities(swept.kept))
    return swept, lax.map(lambda step: keep(next_symbols(*step).astype(tile.dtype)), steps)


@dataclass(frozen=True)
class Predict(_OnLiveStates):
    name = "the array of next-symbol probabilities"
    recursion = Recursion.ONLINE

    def run(self, tile: Tile) -> Result:
        if tile.chain.moves.next_symbols:
            swept, laws = _by_next_symbols(tile, lambda law: law)
            return tile.result(swept, by_step=tile.by_step(laws))
        probs = tile.model.require_symbols("predict").probs.astype(tile.dtype)
        # The narrower of the beliefs and the symbols' probabilities is what gets transposed.
        is_early = probs.shape[1] <= max(len(probs), _NARROW_OUTPUT)
        emit = tile.semiring.plain(tile.dtype).mixer(probs) if is_early else lambda same: same

        def keep(step: FilterStep) -> Array:
            return _output(tile, emit(tile.by_state(step.predicted)), step)

        swept = tile.sweep(keep, is_open=True)
        kept = tile.batch_first(swept.kept)
        return tile.result(swept, by_step=kept if is_early else einsum("nti,iv->ntv", kept, probs))

    def output_width(self, model: HMM) -> int:
        return model.require_symbols("predict").num_symbols

    def stored_width(self, model: HMM) -> int:
        return max(self.output_width(model), model.num_states)


@dataclass(frozen=True)
class PredictTop(_OnLiveStates):
    name = "the array of likeliest next symbols"
    recursion = Recursion.ONLINE
    count: int

    def run(self, tile: Tile) -> Result:
        plain = tile.semiring.plain(tile.dtype)
        if tile.chain.moves.next_symbols:
            swept, kept = _by_next_symbols(tile, lambda law: top(plain, plain.arrange(law), self.count))
        else:
            emit = plain.mixer(tile.model.require_symbols("predict_top").probs.astype(tile.dtype))

            def likeliest(step: FilterStep) -> tuple[Array, Array]:
                return top(plain, emit(tile.by_state(step.predicted).astype(tile.dtype)), self.count)

            swept = tile.sweep(likeliest, is_open=True)
            kept = swept.kept
        probabilities, symbols = kept
        symbols = jnp.where(probabilities[..., :1] > 0, symbols, -1)
        return tile.result(swept, by_step=(tile.by_step(symbols, -1), tile.by_step(probabilities)))

    def output_width(self, model: HMM) -> int:
        return 2 * self.count

    def stored_width(self, model: HMM) -> int:
        # After a GPU kernel, the symbols of all steps are ranked at once.
        return self.output_width(model) + (
            0 if on_cpu() else 2 * model.require_symbols("predict_top").num_symbols
        )


def _usable_lengths(tile: Tile, swept: Swept) -> tuple[Array, Array]:
    """Return `lengths` and `after`, with impossible and doubted rows emptied so that they add nothing."""
    alive = jnp.isfinite(swept.log_likelihood)
    after = tile.after(swept)
    if after is None:  # Without the barrier, XLA would spend seconds on sums of these zeros as it compiles.
        after = lax.optimization_barrier(jnp.zeros((len(alive), tile.num_substates)))
    return jnp.where(alive, tile.lengths, 0), jnp.where(alive[:, None], after, 0)


def _future(tile: Tile, swept: Swept) -> backward.Future:
    lengths, after = _usable_lengths(tile, swept)
    following = tile.semiring.arrange(tile.semiring.from_log(jnp.log(after)))
    return backward.Future(following, jnp.where(after.any(1), -1, lengths - 1))


def _sweep_to_smooth(tile: Tile) -> tuple[Swept, backward.Past, backward.Future]:
    swept = tile.sweep(keep=lambda step: (step.filtered, None if tile.semiring.termwise else step.predicted))
    return swept, backward.Past(step_numbers(tile.obs), *swept.kept), _future(tile, swept)


class _Run(NamedTuple):
    """Some steps, their observations, and what the sweep kept of them."""

    steps: Array
    obs: Array
    kept: PyTree


def _sweep_in_loops(tile: Tile) -> tuple[Swept, _Run, Callable[[_Run], Array]]:
    """Return the sweep, its runs of steps, and the function that gives a run's filtered beliefs."""
    chain, start, by_step = tile.ended_chain, tile.start, (step_numbers(tile.obs), tile.obs)
    if tile.num_substates < _WORTH_REPLAYING:
        swept = tile.sweep(keep=lambda step: step.filtered)
        return swept, loops.in_runs(start, _Run(by_step[0], tile.obs, swept.kept)), lambda run: run.kept
    swept = loops.sweep(chain, start, tile.obs, tile.lengths, None)
    runs = _Run._make([*loops.in_runs(start, by_step), swept.kept])
    return swept, runs, lambda run: loops.replayed(chain, run.kept, run.steps, run.obs, tile.lengths)


def _smooth_in_runs(
    tile: Tile, use: Callable[[backward.Posterior, Array], tuple[PyTree, PyTree]]
) -> tuple[Swept, Array, PyTree, PyTree]:
    """Smooth a few steps at a time, so that `use` makes sums and outputs of them while they are cached.

    Return the sweep, the first smoothed beliefs, the sums and the outputs.
    """
    moves = tile.chain.moves
    if tile.semiring.looped:
        swept, runs, filtered = _sweep_in_loops(tile)
        future = _future(tile, swept)
    else:
        (swept, past, future), length = _sweep_to_smooth(tile), _run_length(tile)
        runs = jax.tree.map(
            lambda a: a.reshape(-1, length, *a.shape[1:]), _Run(past.steps, tile.obs, past[1:])
        )

    @jax.jit  # So that finding its shapes and scanning it share one trace.
    def add_up(following: Array, run: _Run) -> PyTree:
        later = future._replace(smoothed=following)
        if tile.semiring.looped:
            posterior = loops.smooth_back(moves, run.steps, filtered(run), later)
        else:
            posterior = backward.smooth_back(moves, backward.Past(run.steps, *run.kept), later)
        sums, outputs = use(posterior, run.obs)
        return posterior.smoothed[0], parameters.cast(sums, jnp.float64), outputs

    def retreat(carry: PyTree, run: _Run) -> PyTree:
        if tile.semiring.looped:
            is_needed = run.steps[0] < tile.lengths.max()
            following, sums, outputs = lax.cond(
                is_needed, add_up, lambda *_: (carry[0], *blank), carry[0], run
            )
        else:
            following, sums, outputs = add_up(carry[0], run)
        return (following, jax.tree.map(jnp.add, carry[1], sums)), outputs

    shapes = add_up.eval_shape(future.smoothed, jax.tree.map(lambda array: array[0], runs))[1:]
    blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    (first, sums), outputs = lax.scan(retreat, (future.smoothed, blank[0]), runs, reverse=True)
    return swept, tile.probabilities(first).astype(jnp.float64), sums, loops.joined(outputs)


def _smooth_by_kernel(
    tile: Tile, weights: Array | None = None, ratios: bool = False
) -> tuple[Swept, backward.Smoothing]:
    swept = tile.sweep(keep=lambda step: step.filtered)
    return swept, backward.smooth_by_kernel(
        tile.chain, tile.obs, swept, _future(tile, swept), weights, ratios
    )


@dataclass(frozen=True)
class Smooth(Verb):
    name = "the array of posteriors"
    recursion = Recursion.FORWARD_BACKWARD
    counts: bool = False
    pairs: bool = False

    @property
    def by_state(self) -> Literal["beliefs", "any"]:
        return "any" if self.counts or self.pairs else "beliefs"

    def run(self, tile: Tile) -> Result:
        dynamics = tile.model.dynamics
        if tile.semiring.looped:
            return self._in_runs(tile)
        if tile.chain.is_fused:
            swept, found = _smooth_by_kernel(tile, ratios=self.counts or self.pairs)
            smoothed, first, posterior = found.probabilities, found.first, found.posterior
        else:
            swept, past, future = _sweep_to_smooth(tile)
            swept_to = None if self.counts or self.pairs else tile.lengths
            posterior = backward.smooth_back(tile.chain.moves, past, future, swept_to)
            smoothed = tile.batch_first(tile.by_state(posterior.smoothed).astype(tile.dtype))
            first = tile.probabilities(posterior.smoothed[0])
        pairs = (
            tile.by_step(dynamics.pairs(tile.chain.moves, posterior)) if posterior and self.pairs else None
        )
        counts = dynamics.counts_by_row(tile.chain.moves, posterior) if posterior and self.counts else None
        return tile.result(
            swept,
            by_step=(smoothed.astype(tile.dtype), pairs),
            by_row=parameters.cast(counts, jnp.float64),
            first=first.astype(jnp.float64),
        )

    def _in_runs(self, tile: Tile) -> Result:
        dynamics, moves = tile.model.dynamics, tile.chain.moves

        def use(posterior: backward.Posterior, _: Array) -> tuple[PyTree, PyTree]:
            counts = dynamics.sums_by_row(moves, posterior) if self.counts else None
            pairs = dynamics.pairs(moves, posterior) if self.pairs else None
            return counts, (tile.by_state(posterior.smoothed).astype(tile.dtype), pairs)

        swept, first, counts, (smoothed, pairs) = _smooth_in_runs(tile, use)
        by_step = tile.batch_first(smoothed), jax.tree.map(tile.by_step, pairs)
        return tile.result(
            swept, by_step=by_step, by_row=jax.tree.map(dynamics.counts_of, counts), first=first
        )

    def output_width(self, model: HMM) -> int:
        return model.num_states + self.pairs * model.num_states**2

    def stored_width(self, model: HMM) -> int:
        return 2 * model.dynamics.num_substates + self.output_width(model)


@dataclass(frozen=True)
class Expect(_OnLiveStates):
    """Totals of the transition's and the emission's expected statistics, weighted by `by_row`."""

    recursion = Recursion.FORWARD_BACKWARD
    has_totals = True

    def of_emission(self, tile: Tile, obs: Array, weights: Array) -> tuple[PyTree, Array | None]:
        return tile.model.emission.statistics(obs, weights), None

    def run(self, tile: Tile) -> Result:
        dtype, given = tile.semiring.dtype, tile.rows.by_row
        weights = jnp.ones(len(tile.lengths), dtype) if given is None else given.astype(dtype)
        return (self._by_kernel if tile.chain.is_fused else self._by_scan)(tile, weights)

    def _by_kernel(self, tile: Tile, weights: Array) -> Result:
        swept, found = _smooth_by_kernel(tile, weights)
        obs = found.obs
        statistics, by_obs = self.of_emission(
            tile, *(lax.collapse(a, 0, 2) for a in (obs, found.probabilities))
        )
        by_obs = None if by_obs is None else tile.by_step(by_obs.reshape(obs.shape).swapaxes(0, 1))
        totals, first = parameters.cast(((found.counts, statistics), found.first), jnp.float64)
        return tile.result(swept, by_step=by_obs, totals=totals, first=first)

    def _by_scan(self, tile: Tile, weights: Array) -> Result:
        def use(posterior: backward.Posterior, obs: Array) -> tuple[PyTree, Array | None]:
            counts = tile.model.dynamics.statistics(tile.chain.moves, posterior, weights)
            smoothed = tile.semiring.arrange(tile.by_state(posterior.smoothed))
            weighted = lax.collapse(smoothed * weights[None, :, None], 0, 2)
            statistics, by_obs = self.of_emission(tile, lax.collapse(obs, 0, 2), weighted)
            return (counts, statistics), by_obs

        swept, first, totals, by_obs = _smooth_in_runs(tile, use)
        by_obs = None if by_obs is None else tile.by_step(by_obs.reshape(tile.obs.shape))
        if (dynamics := tile.model.dynamics).sets_initial:
            opens = weights[:, None] * (1 if tile.rows.before is None else jnp.isnan(tile.rows.before))
            totals = (dynamics.with_starts(totals[0], tile.chain.moves, first * opens), totals[1])
        return tile.result(swept, by_step=by_obs, totals=totals, first=first)

    def stored_width(self, model: HMM) -> int:
        return 2 * model.dynamics.num_substates


def _run_length(tile: Tile) -> int:
    """Return how many steps to smooth and add up at a time: few enough for the posteriors to stay cached."""
    steps, count = tile.obs.shape[:2]
    if tile.model.dynamics.num_moves or not on_cpu():
        return steps
    largest_total = max(leaf.size for leaf in jax.tree.leaves(tile.model))
    most = max(max(_RUN_NUMBERS, 2 * largest_total) // (count * tile.num_substates), 1)
    return next(length for length in range(min(most, steps), 0, -1) if steps % length == 0)


@dataclass(frozen=True)
class Gradient(Expect):
    """`Expect` with the emission's gradient for its statistics, and on request the gradient by `obs`."""

    by_obs: bool = False

    def of_emission(self, tile: Tile, obs: Array, weights: Array) -> tuple[PyTree, Array | None]:
        by_parameters, by_obs = tile.model.emission.gradient(obs, weights)
        return by_parameters, by_obs if self.by_obs else None


def _as_uniform(words: Array) -> Array:
    """Make numbers in [0, 1) that are fine enough to draw an outcome of probability 1e-8 at its rate."""
    high, low = words[..., 0].astype(jnp.float64), (words[..., 1] >> 11).astype(jnp.float64)
    return high * 2.0**-32 + low * 2.0**-53


@dataclass(frozen=True)
class DrawPath(_OnLiveStates):
    """A path from the posterior, drawn with the two random 32-bit words a step in `by_step`."""

    name = "the array of paths"
    recursion = Recursion.FORWARD_BACKWARD
    path: ClassVar[Literal["best", "drawn"]] = "drawn"

    def run(self, tile: Tile) -> Result:
        if tile.semiring.looped:
            swept, runs, filtered = _sweep_in_loops(tile)
        else:
            swept = tile.sweep(keep=lambda step: step.filtered)
        lengths, after = _usable_lengths(tile, swept)
        following = jnp.where(after.any(1), lax.argmax(after > 0, 1, jnp.int32), -1)
        uniform = _as_uniform(tile.rows.by_step).T if self.path == "drawn" else None

        def retreat(later: Array, inputs: tuple[_Run, Array | None]) -> tuple[Array, Array]:
            run, uniform = inputs
            path = loops.trace_back(tile.chain.moves, filtered(run), lengths - run.steps[0], later, uniform)
            return path[0], path

        if tile.semiring.looped:
            draws = jax.tree.map(lambda draws: draws.reshape(*runs.steps.shape, -1), uniform)
            path = loops.joined(lax.scan(retreat, following, (runs, draws), reverse=True)[1])
        else:
            path = trace_back(tile.chain.moves, swept.kept, lengths, following, uniform)
        first = jax.nn.one_hot(path[0], tile.num_substates, dtype=jnp.float64)
        if (each := tile.num_substates // tile.model.num_states) > 1:
            path //= each
        return tile.result(swept, by_step=path.T, first=first)

    def output_width(self, model: HMM) -> int:
        return 1

    def stored_width(self, model: HMM) -> int:
        return model.dynamics.num_substates


@dataclass(frozen=True)
class BestPath(DrawPath):
    """Viterbi's path: the same trace back, in the max-plus semiring."""

    path = "best"
