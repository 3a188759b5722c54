"""One tile of work: a verb run over a few rows, in one semiring. This is the unit that gets compiled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from hmmfix import parameters, part
from hmmfix.backend import on_cpu
from hmmfix.emissions import Emission
from hmmfix.kernels.semirings import COARSE_LOG_DENSITY, Scaled, Semiring
from hmmfix.kernels.sweep import Chain, Evidence, Swept, step_numbers, sweep
from hmmfix.model import HMM
from hmmfix.sizes import pad_axes

_TINY = 512


class Rows(NamedTuple):
    """Sequences, or blocks of them, with the batch on the first axis of each array."""

    values: Any
    lengths: Any
    by_step: Any = None  # A verb's own inputs, [n, T, ...]
    by_row: Any = None  # and [n, ...].
    before: Any = None  # The log-belief to start from, or NaN for the model's initial law.
    after: Any = None  # The smoothed belief one step past the end, or zeros where the sequence ends.

    @property
    def has_bad_length(self) -> Any:
        """Mark the lengths that a trace has let through unchecked."""
        return (self.lengths < 0) | (self.lengths > self.values.shape[1])

    def padded(self, count: int, steps: int) -> "Rows":
        """Add empty rows, and steps past every row's length, up to these sizes."""
        by_row = self._replace(values=None, by_step=None)
        values, by_step = jax.tree.map(
            lambda array: pad_axes(array, count, steps), (self.values, self.by_step)
        )
        return jax.tree.map(lambda array: pad_axes(array, count), by_row)._replace(
            values=values, by_step=by_step
        )


class Result(NamedTuple):
    """What a verb found. A NaN `log_likelihood` asks for that row to be redone with more care."""

    log_likelihood: Any = None  # [n], float64
    by_step: Any = None  # [n, T, ...]
    by_row: Any = None  # [n, ...], summed over a sequence's blocks
    totals: Any = None  # summed over rows
    first: Any = None  # [n, d], the smoothed belief at the first step
    last: Any = None  # [n, d], the log of the filtered belief at the last step
    end: Any = None  # [n, d], the log of the belief one step later
    invalid: Any = None  # [n], whether the row has a value outside the model's support

    def first_rows(self, count: int) -> "Result":
        """Drop the rows that were added as padding."""
        kept = jax.tree.map(lambda array: array[:count], self._replace(totals=None))
        return kept._replace(totals=self.totals)


@dataclass(frozen=True)
class Verb:
    """A computation over rows. Subclasses are frozen dataclasses, because they key the compiled code."""

    name: ClassVar[str] = "the result"
    # An exact verb sweeps, and so gets blocks and wider arithmetic as needed; any other runs as it is.
    exact: ClassVar[bool] = True
    looks_back: ClassVar[bool] = False
    maximises: ClassVar[bool] = False
    is_random: ClassVar[bool] = False
    needs_edges: ClassVar[bool] = False
    has_totals: ClassVar[bool] = False
    continues: ClassVar[bool] = False
    flows: ClassVar[bool] = False  # It only looks at the past, and only has outputs by step.
    in_one_piece: ClassVar[bool] = False  # It cannot be cut into blocks.

    def run(self, tile: "Tile") -> Result:
        raise NotImplementedError

    def output_width(self, model: HMM) -> int:
        """How many numbers a step the verb returns."""
        return 0

    def stored_width(self, model: HMM) -> int:
        """How many numbers a step it holds while it runs."""
        return self.output_width(model)


def _clean(emission: Emission, values: Array, lengths: Array) -> tuple[Array, Array]:
    """Return time-major observations, missing where they are padding or invalid, and the invalid rows."""
    if values.size <= _TINY and on_cpu():
        # XLA spares a program the hand-over to another thread if it counts few operations in it, and it
        # counts the body of a loop once.
        steps = jnp.arange(values.shape[1], dtype=jnp.int32)
        obs, wrong = lax.map(
            lambda t: emission.clean(lax.dynamic_slice_in_dim(values, t, 1, 1), lengths, t), steps
        )
        return obs[:, :, 0], wrong.any((0, 2))
    obs, wrong = emission.clean(values, lengths)
    return obs.swapaxes(0, 1), wrong.any(1)


class Tile:
    """What a verb works with: the model in the semiring's dtype, and clean, time-major observations."""

    def __init__(self, model: HMM, rows: Rows, semiring: Semiring) -> None:
        self.rows, self.dtype = rows, model.dtype
        self.semiring = semiring.laid_out(model.num_states, len(rows.lengths))
        self.model = part.at_precision(model, semiring.dtype)
        values, self._covariates = model.split(rows.values)
        self.obs, self.invalid = _clean(self.model.emission, values, rows.lengths)

    @cached_property
    def chain(self) -> Chain:
        covariates = self._covariates
        if covariates is not None:
            active = jnp.arange(covariates.shape[1], dtype=jnp.int32)[None] < self.rows.lengths[:, None]
            covariates = jnp.where(active[..., None], covariates, 0).swapaxes(0, 1)
        return Chain(self.model.dynamics.moves(self.semiring, covariates), self._evidence())

    def _evidence(self) -> Any:
        semiring, emission = self.semiring, self.model.emission
        if (symbols := emission.as_categorical()) is not None:
            table = jnp.pad(semiring.numbers(symbols.table).T, ((1, 0), (0, 0)), constant_values=semiring.one)
            return lambda x: Evidence(semiring.rows(table, x + 1), 0.0, emission.observed(x))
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

        return evidence

    def sweep(self, **options: Any) -> Swept:
        """Sweep from where each row starts."""
        initial = self.chain.moves.first(self.semiring.numbers(self.model.initial_law))
        start = jnp.broadcast_to(initial, (len(self.rows.lengths), self.model.num_states))
        if (before := self.rows.before) is not None:
            start = jnp.where(jnp.isnan(before), start, self.semiring.from_log(before))
        return sweep(self.chain, self.semiring.arrange(start), self.obs, self.rows.lengths, **options)

    def after(self, swept: Swept) -> Array | None:
        """Return the smoothed belief one step past each row's end, `[n, d]`."""
        return self.rows.after

    def result(self, swept: Swept, **outputs: Any) -> Result:
        """Return a verb's outputs with what its sweep found."""

        def edge(beliefs: Array) -> Array:
            return self.semiring.to_log(self.semiring.arrange(beliefs).astype(jnp.float64))

        last = None if swept.filtered is None else edge(swept.filtered)
        return Result(swept.log_likelihood, last=last, end=edge(swept.predicted), **outputs)

    def probabilities(self, beliefs: Array) -> Array:
        """Convert the semiring's beliefs to `[..., n, d]` probabilities."""
        return self.semiring.arrange(self.semiring.to_probability(beliefs))

    def visible(self, probabilities: Array, active: Array) -> Array:
        """Make one step of an output for `batch_first`: in the model's dtype, and 0 in the padding."""
        return probabilities.astype(self.dtype) * self.semiring.spread(active.astype(self.dtype))

    def batch_first(self, steps: Array) -> Array:
        """Turn steps in the semiring's layout into `[n, T, d]`, by a bare transpose, which is the fastest."""
        if not self.semiring.paths_last:
            return steps.swapaxes(0, 1)
        matrix = lax.optimization_barrier(lax.collapse(steps, 0, 2))
        return lax.optimization_barrier(matrix.T).reshape(-1, *steps.shape[:2])

    def time_first(self, values: Array) -> Array:
        """Undo `batch_first`."""
        if not self.semiring.paths_last:
            return values.swapaxes(0, 1)
        return lax.optimization_barrier(lax.collapse(values, 1, 3).T).reshape(*values.shape[1:], -1)

    def within(self, steps: Array, stops: Array) -> Array:
        """Clear steps in the semiring's layout from each row's stop on, whatever they hold."""
        return jnp.where(self.semiring.spread(step_numbers(steps)[:, None] < stops[None]), steps, 0)

    def by_step(self, values: Array, padding: float = 0) -> Array:
        """Turn `[T, n, ...]` values into an output: batch first, in the model's dtype, padding cleared."""
        active = step_numbers(values)[None] < self.rows.lengths[:, None]
        values = parameters.cast(values, self.dtype).swapaxes(0, 1)
        return jnp.where(active.reshape(active.shape + (1,) * (values.ndim - 2)), values, padding)


class Job(NamedTuple):
    """A verb and how to run it. Without `edges` or `outputs`, the work that only they need is dropped."""

    verb: Verb
    semiring: Semiring
    edges: bool = False
    outputs: bool = True

    @property
    def has_totals(self) -> bool:
        return self.verb.has_totals

    def __call__(self, model: HMM, rows: Rows) -> Result:
        tile = Tile(model, rows, self.semiring)
        result = self.verb.run(tile)._replace(invalid=tile.invalid)
        if not self.outputs:
            result = result._replace(by_step=None, by_row=None, totals=None)
        if not (self.edges or self.verb.needs_edges):
            result = result._replace(first=None, last=None, end=None)
        return result
