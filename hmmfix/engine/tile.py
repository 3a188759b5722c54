"""One tile of work: a verb run over a few rows, in one semiring. This is the unit that gets compiled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from hmmfix import parameters, part
from hmmfix.backend import on_cpu
from hmmfix.compiling import Effort
from hmmfix.data.arrays import AnyArray
from hmmfix.emissions import Emission
from hmmfix.kernels import compiled, fused, loops
from hmmfix.kernels.semirings import COARSE_LOG_DENSITY, Scaled, Semiring, lookup
from hmmfix.kernels.sweep import Chain, Evidence, Keep, Swept, sweep
from hmmfix.model import HMM
from hmmfix.sizes import pad_axes

_TINY = 512
_TABULATED = 1024  # Counts under this are looked up, if their family is slow to score.

# Fields that not every verb has are typed as pytrees, of which None is the empty one.
type ByState = PyTree[Float[AnyArray, "n d"]]


class Rows(NamedTuple):
    """Sequences, or blocks of them, with the batch on the first axis of each array."""

    values: AnyArray
    lengths: AnyArray
    by_step: PyTree = None  # A verb's own inputs, [n, T, ...]
    by_row: PyTree = None  # and [n, ...].
    before: ByState = None  # The log-belief to start from, or NaN for the model's initial law.
    after: ByState = None  # The smoothed belief one step past the end, or zeros where the sequence ends.

    @property
    def has_bad_length(self) -> AnyArray:
        """Mark the lengths that a trace has let through unchecked."""
        return (self.lengths < 0) | (self.lengths > self.values.shape[1])

    def padded(self, count: int, steps: int) -> "Rows":
        """Add empty rows, and steps past every row's length, up to these sizes."""
        values, by_step = jax.tree.map(lambda a: pad_axes(a, count, steps), (self.values, self.by_step))
        lengths, *others = jax.tree.map(
            lambda a: pad_axes(a, count), (self.lengths, self.by_row, self.before, self.after)
        )
        return Rows(values, lengths, by_step, *others)


class Result(NamedTuple):
    """What a verb found. A NaN `log_likelihood` asks for that row to be redone with more care."""

    log_likelihood: PyTree[Float[AnyArray, " n"]] = None  # float64
    by_step: PyTree = None  # [n, T, ...]
    by_row: PyTree = None  # [n, ...], summed over a sequence's blocks
    totals: PyTree = None  # summed over rows
    first: ByState = None  # the smoothed belief at the first step
    last: ByState = None  # the log of the filtered belief at the last step
    end: ByState = None  # the log of the belief one step later
    invalid: PyTree[Bool[AnyArray, " n"]] = None  # whether the row has a value outside the model's support

    def first_rows(self, count: int) -> "Result":
        """Drop the rows that were added as padding."""
        kept = jax.tree.map(lambda array: array[:count], self._replace(totals=None))
        return kept._replace(totals=self.totals)


class Recursion(Enum):
    """How a verb goes through the steps, which decides how its rows may be cut."""

    FORWARD = auto()  # A sweep.
    ONLINE = auto()  # A sweep whose outputs are all by step, so that it can stop and go on.
    FORWARD_BACKWARD = auto()
    UNCUT = auto()  # A sweep, and then work that needs the whole row.
    UNCHECKED = auto()  # No sweep checks it, so it runs once, uncut and in the model's dtype.


@dataclass(frozen=True)
class Verb:
    """A computation over rows. Subclasses are frozen dataclasses, because they key the compiled code."""

    name: ClassVar[str] = "the result"
    recursion: ClassVar[Recursion] = Recursion.FORWARD
    path: ClassVar[Literal["best", "drawn", None]] = None  # The path of states that it traces back.
    has_totals: ClassVar[bool] = False  # Whether it returns sums over its rows.
    continues: ClassVar[bool] = False  # Whether later calls start from its final beliefs.

    @property
    def by_state(self) -> Literal["nothing", "beliefs", "any"]:
        """What it needs of every state at each step. Unless "any", it may run on the live states alone."""
        return "any"

    @property
    def is_exact(self) -> bool:
        """Whether a row that loses accuracy is redone in wider arithmetic."""
        return self.recursion is not Recursion.UNCHECKED

    @property
    def is_by_moves(self) -> bool:
        """Whether it needs only the products by a transition, and not the matrix."""
        return self.is_exact and self.recursion is not Recursion.UNCUT

    @property
    def looks_back(self) -> bool:
        return self.recursion is Recursion.FORWARD_BACKWARD

    @property
    def needs_edges(self) -> bool:
        """Whether its caller reads `first`, `last` or `end`."""
        return self.has_totals or self.continues

    def run(self, tile: "Tile") -> Result:
        raise NotImplementedError

    def output_width(self, model: HMM) -> int:
        """How many numbers a step the verb returns."""
        return 0

    def stored_width(self, model: HMM) -> int:
        """How many numbers a step it holds while it runs."""
        return self.output_width(model)

    def sweeps(self, model: HMM) -> int:
        """How many beliefs it carries side by side for each row."""
        return 1


def _clean(emission: Emission, values: Array, lengths: Array) -> tuple[Array, Array]:
    """Return time-major observations, missing where they are padding or invalid, and the invalid rows."""
    if values.size <= _TINY and on_cpu():
        # XLA's CPU client runs a program inline, not on its thread pool, if the estimated cost is small.
        # Its cost analysis counts the body of a loop once, so a loop keeps a tiny call inline.
        steps = jnp.arange(values.shape[1], dtype=jnp.int32)
        obs, wrong = lax.map(
            lambda t: emission.clean(lax.dynamic_slice_in_dim(values, t, 1, 1), lengths, t), steps
        )
        return obs[:, :, 0], wrong.any((0, 2))
    obs, wrong = emission.clean(values, lengths)
    return obs.swapaxes(0, 1), wrong.any(1)


def _tabulated(evidence: Callable[[Array], Evidence], dtype: np.dtype) -> Callable[[Array], Evidence]:
    """Score each small count and then a gap once, and look them up at any step that has no other value."""
    table = evidence(jnp.asarray(np.r_[:_TABULATED, np.nan], dtype))

    def look_up(x: Array) -> Evidence:
        places = jnp.where(jnp.isnan(x), _TABULATED, x).astype(jnp.int32)
        return jax.tree.map(
            lambda part: lookup(part, places, part.ndim - 1) if jnp.ndim(part) else part, table
        )

    return lambda x: lax.cond(((x < 0) | (x >= _TABULATED)).any(), evidence, look_up, x)


class Tile:
    """What a verb works with: the model in the semiring's dtype, and clean, time-major observations."""

    def __init__(self, model: HMM, rows: Rows, semiring: Semiring) -> None:
        self.rows, self.lengths, self.dtype = rows, jnp.asarray(rows.lengths), model.dtype
        self.num_substates = model.dynamics.num_substates
        if semiring.looped and not loops.suits(len(rows.lengths), model.dynamics.step_width):
            semiring = replace(semiring, looped=False)
        self.semiring = semiring.laid_out(self.num_substates, len(rows.lengths))
        self.model = part.at_precision(model, semiring.dtype)
        values, self._covariates = model.split(rows.values)
        self.obs, self.invalid = _clean(self.model.emission, values, self.lengths)

    @cached_property
    def chain(self) -> Chain:
        covariates = self._covariates
        if covariates is not None:
            covariates = self.clear_padding(covariates, self.active().T[..., None]).swapaxes(0, 1)
        moves, evidence = self.model.dynamics.moves(self.semiring, covariates), self._evidence()
        if (each := self.num_substates // self.model.num_states) == 1:
            return Chain(
                moves, evidence, form=self.model.emission.kernel_form() if self.semiring.fused else None
            )

        def of_substates(x: Array) -> Evidence:
            found = evidence(x)
            return found._replace(likelihood=found.likelihood.repeat(each, self.semiring.state_axis))

        return Chain(moves, of_substates)

    def _evidence(self) -> Callable[[Array], Evidence]:
        semiring, emission = self.semiring, self.model.emission
        if (symbols := emission.as_categorical()) is not None:
            likelihoods = symbols.likelihoods(semiring)
            return lambda x: Evidence(likelihoods(x), 0.0, emission.observed(x))
        score = emission.scorer()

        def evidence(x: Array) -> Evidence:
            logs = semiring.arrange(score(x))
            if not isinstance(semiring, Scaled):
                return Evidence(semiring.from_log(logs), 0.0, emission.observed(x))
            # The barrier makes XLA compute the densities in the semiring's layout, not transpose them to it.
            logs = lax.optimization_barrier(logs.astype(jnp.promote_types(logs.dtype, semiring.dtype)))
            peak = lax.stop_gradient(semiring.largest(logs))
            below_peak = logs - semiring.spread(jnp.where(jnp.isfinite(peak), peak, 0))
            if logs.dtype == jnp.float32:
                peak = jnp.where(abs(peak) > COARSE_LOG_DENSITY, jnp.nan, peak)
            likelihood = jnp.exp(below_peak.astype(semiring.dtype))
            return Evidence(likelihood, peak.astype(jnp.float64), emission.observed(x))

        are_counts = emission.is_discrete and self.obs.ndim == 2 and self.obs.dtype.kind == "f"
        is_slow = emission.relative_cost > 1 and self.obs.size >= 16 * _TABULATED
        if semiring.termwise and are_counts and is_slow:
            return _tabulated(evidence, self.obs.dtype)
        return evidence

    def sweep(self, keep: Keep = lambda step: None, resumable: bool = False, is_open: bool = False) -> Swept:
        """Sweep from where each row starts. With `is_open`, the rows are not known to end where they stop."""
        chain = self.chain if is_open or resumable else self.ended_chain
        run = loops.sweep if self.semiring.looped else sweep
        return run(chain, self.start, self.obs, self.lengths, keep, resumable)

    @property
    def ended_chain(self) -> Chain:
        """The chain for which it is evidence that a sequence ends where it does."""
        return self.chain._replace(last_step=self.last_step) if self.model.dynamics.has_end else self.chain

    @property
    def start(self) -> Array:
        chain, dynamics = self.chain, self.model.dynamics
        initial = dynamics.entered(self.semiring.numbers(self.model.initial_law), self.semiring.zero)
        start = jnp.broadcast_to(chain.moves.first(initial), (len(self.lengths), self.num_substates))
        if (before := self.rows.before) is not None:
            start = jnp.where(jnp.isnan(before), start, self.semiring.from_log(before))
        return self.semiring.arrange(start)

    @property
    def last_step(self) -> Array:
        """The step at which each sequence ends, or -1 if the row is a piece of one that goes on."""
        after = self.rows.after
        return self.lengths - 1 if after is None else jnp.where(after.any(1), -1, self.lengths - 1)

    def after(self, swept: Swept) -> Array | None:
        """Return the smoothed belief one step past each row's end, `[n, d]`."""
        return self.rows.after

    def result(self, swept: Swept, **outputs: PyTree) -> Result:
        """Return a verb's outputs with what its sweep found."""

        def edge(beliefs: Array) -> Array:
            return self.semiring.to_log(self.semiring.arrange(beliefs).astype(jnp.float64))

        last = None if swept.filtered is None else edge(swept.filtered)
        return Result(swept.log_likelihood, last=last, end=edge(swept.predicted), **outputs)

    def probabilities(self, beliefs: Array) -> Array:
        """Convert the semiring's beliefs to `[..., n, d]` probabilities."""
        return self.semiring.arrange(self.semiring.to_probability(beliefs))

    def by_state(self, beliefs: Array) -> Array:
        """Convert the semiring's beliefs to probabilities of the user's states, in the same layout."""
        return self.model.dynamics.by_state(self.semiring.to_probability(beliefs), self.semiring.state_axis)

    def active(self, extra: int = 0) -> Bool[Array, "T n"]:
        """Mark the steps that lie within each row, for an output with `extra` more steps than the data."""
        steps = jnp.arange(len(self.obs) + extra, dtype=jnp.int32)
        return steps[:, None] < self.lengths[None] + extra

    @staticmethod
    def clear_padding(values: Array, active: Array, padding: float = 0) -> Array:
        """Overwrite the padding, whatever it holds. `active` must broadcast against `values`."""
        return jnp.where(active, values, padding)

    def batch_first(self, steps: Array) -> Array:
        """Turn steps in the semiring's layout into `[n, T, d]`, by a bare transpose, which is the fastest."""
        if not self.semiring.rows_last:
            return steps.swapaxes(0, 1)
        matrix = lax.optimization_barrier(lax.collapse(steps, 0, 2)).T
        if on_cpu():  # There, a second barrier would cost a second pass.
            return compiled.apart(lambda matrix: matrix.reshape(-1, *steps.shape[:2]))(matrix)
        return lax.optimization_barrier(matrix).reshape(-1, *steps.shape[:2])

    def time_first(self, values: Array) -> Array:
        """Undo `batch_first`."""
        if not self.semiring.rows_last:
            return values.swapaxes(0, 1)
        return lax.optimization_barrier(lax.collapse(values, 1, 3).T).reshape(*values.shape[1:], -1)

    def by_step(self, values: Array, padding: float = 0) -> Array:
        """Turn `[T, n, ...]` values into an output: batch first, in the model's dtype, padding cleared."""
        active = jnp.expand_dims(self.active().T, range(2, values.ndim))
        values = parameters.cast(values, self.dtype).swapaxes(0, 1)
        return self.clear_padding(values, active, padding)


class Job(NamedTuple):
    """A verb and how to run it. Without `edges` or `outputs`, the work that only they need is dropped."""

    verb: Verb
    semiring: Semiring
    edges: bool = False
    outputs: bool = True

    def effort(self, model: HMM) -> Effort:
        return Effort.SOME if model.dynamics.regressors.width else Effort.FULL

    def __call__(self, model: HMM, rows: Rows) -> Result:
        return fused.either(self.semiring, lambda semiring: self._run(Tile(model, rows, semiring)))

    def _run(self, tile: Tile) -> Result:
        result = self.verb.run(tile)._replace(invalid=tile.invalid)
        if not self.outputs:
            result = result._replace(by_step=None, by_row=None, totals=None)
        if not (self.edges or self.verb.needs_edges):
            result = result._replace(first=None, last=None, end=None)
        return result
