"""The arithmetics that one forward and one backward recursion run in.

Beliefs are `[rows, d]`, or `[d, rows]` when the rows fill vector registers better than the states.
A semiring hides both that layout and whether numbers are probabilities or their logarithms.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from hmmfix.backend import on_cpu
from hmmfix.kernels import compiled
from hmmfix.probabilities import Probabilities
from hmmfix.sizes import pad_axes

# Up to this many states, a matrix product is faster written out term by term.
_FEW_STATES = 6
# For a table this short, selecting among its entries is faster than a gather along the batch axis.
_SHORT_TABLE = 8
# From this many rows on, the batch axis fills the vector registers.
MANY_PATHS = 32
# From this many columns on, the tensor cores save more on outer products than splitting the factors costs.
_WORTH_SPLITTING = 1024
# Past this, float32's spacing between log-densities would show in the beliefs.
COARSE_LOG_DENSITY = 64.0

Mixer = Callable[[Array], Array]


def einsum(spec: str, *operands: ArrayLike) -> Array:
    """`jnp.einsum` at full precision, unless `jax.default_matmul_precision` opts for less in float32."""
    is_opted = jax.default_matmul_precision.value and jnp.result_type(*operands) != np.float64
    return jnp.einsum(spec, *operands, precision=None if is_opted else lax.Precision.HIGHEST)


def outer_sum(a: Float[Array, "... i"], b: Float[Array, "... j"]) -> Float[Array, "i j"]:
    """Add up the outer products of rows."""
    if on_cpu():
        return einsum("...i,...j->ij", a, b)
    # An accelerator takes all steps at once, which is too many for float32 and too narrow for one product.
    is_wide = a.dtype == b.dtype == np.float32 and min(a.shape[-1], b.shape[-1]) >= _WORTH_SPLITTING
    a, b = lax.collapse(a, 0, -1), lax.collapse(b, 0, -1)
    size = 2048 if is_wide else max(512, 4 * b.shape[-1])
    a, b = (pad_axes(rows, len(a) + -len(a) % size).reshape(-1, size, rows.shape[1]) for rows in (a, b))
    if is_wide:
        a, b = in_three_parts(a, 1, is_left=True), in_three_parts(b, 1, is_left=False)
    sums = (functools.partial(jnp.einsum, precision=lax.Precision.HIGH) if is_wide else einsum)(
        "cni,cnj->cij", a, b
    )
    return sums.sum(0, dtype=jax.dtypes.canonicalize_dtype(np.float64))


def in_three_parts(factor: Array, axis: int, is_left: bool) -> Array:
    """Lay a float32 factor out along the axis of a product, so that tensor cores lose none of its digits.

    They keep 11 bits, so each number is split in two. The product of the low halves is too small to count.
    """
    high = lax.reduce_precision(factor, 8, 10)
    low = lax.reduce_precision(factor - high, 8, 10)
    return jnp.concatenate([low, high, high] if is_left else [high, low, high], axis)


def lookup(table: Array, index: Array, axis: int = 0) -> Array:
    """Gather slices of a table by indices that are known to be in range."""
    where = (slice(None),) * axis + (index,)
    return table.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclass(frozen=True)
class Semiring(ABC):
    """Sums and products of beliefs."""

    dtype: np.dtype
    rows_last: bool = False
    guarded: bool = False
    fused: bool = False  # Whether GPU kernels do the work. They have no derivative.
    looped: bool = False  # Whether the CPU runs the recurrences as compiled loops. Nor have those.
    # Whether sums over states are written out term by term, so that the CPU can compile a whole scan.
    termwise: bool = False
    lean: bool = False  # Whether other scans too skip padding and work in place, which leaves no derivative.
    zero: ClassVar[float]
    one: ClassVar[float]
    # From this many states on, they fill the registers well enough, and a gather moves whole rows.
    many_states: ClassVar[int] = 64

    def laid_out(self, states: int, rows: int) -> Self:
        """Return this semiring in the layout that is faster for beliefs of this size."""
        is_wide = self.termwise or (rows >= MANY_PATHS and states < self.many_states)
        return replace(self, rows_last=not (self.fused or self.looped) and (states <= _FEW_STATES or is_wide))

    def plain(self, dtype: np.dtype) -> "Scaled":
        """Return ordinary arithmetic in this semiring's layout."""
        return Scaled(dtype, self.rows_last, termwise=self.termwise)

    def scan[C](
        self,
        step: compiled.Step[C],
        carry: C,
        steps: PyTree,
        stops: Array,
        reverse: bool = False,
        in_place: bool = False,
    ) -> tuple[C, PyTree]:
        """Do as `lax.scan`. Steps that lie past every row's stop may be skipped, leaving zeros.

        With `in_place`, the one output may overwrite the last array of `steps`, and keep its skipped steps.
        """
        if self.termwise or self.lean:
            return compiled.scan_until(step, carry, steps, stops.max(), reverse, in_place, self.termwise)
        return lax.scan(step, carry, steps, reverse=reverse)

    @property
    def state_axis(self) -> int:
        return -2 if self.rows_last else -1

    def arrange(self, beliefs: Array) -> Array:
        """Turn `[..., rows, d]` into this semiring's layout, or back."""
        return jnp.swapaxes(beliefs, -1, -2) if self.rows_last else beliefs

    def spread(self, per_row: Array) -> Array:
        """Give one number a row the shape that broadcasts over states."""
        return jnp.expand_dims(per_row, self.state_axis)

    def rows(self, table: Array, index: Array) -> Array:
        """Return `table[index]` in this semiring's layout."""
        if not self.rows_last:
            return lookup(table, index)
        if len(table) > _SHORT_TABLE:
            # This bound is taken on whole vectors, and lets LLVM drop the gather's own from every entry.
            return lookup(table.T, jnp.minimum(index.astype(jnp.uint32), len(table) - 1), axis=1)
        return self._choose(table, index)

    def _choose(self, table: Array, index: Array) -> Array:
        chosen = jnp.broadcast_to(table[0][:, None], (table.shape[1], len(index)))
        for row in range(1, len(table)):
            chosen = jnp.where(index[None] == row, table[row][:, None], chosen)
        return chosen

    def largest(self, beliefs: Array) -> Array:
        return _over_states(jnp.maximum, beliefs) if self.termwise else jnp.max(beliefs, self.state_axis)

    def is_doubtful(self, evidence: Array) -> Array | bool:
        """Tell where one step's total is beyond what this semiring can vouch for."""
        return False

    @abstractmethod
    def plus(self, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def times(self, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def divide(self, a: Array, b: Array) -> Array:
        """Divide, with 0 / 0 = 0."""

    @abstractmethod
    def total(self, beliefs: Array) -> Array:
        """Sum over states."""

    @abstractmethod
    def mixer(self, matrix: Array) -> Mixer:
        """Return the function `beliefs @ matrix`. Made outside a loop, it prepares the matrix only once."""

    @abstractmethod
    def numbers(self, table: Probabilities) -> Array:
        """Return stored probabilities as elements of this semiring."""

    @abstractmethod
    def from_log(self, logs: Array) -> Array: ...

    @abstractmethod
    def to_log(self, values: Array) -> Array: ...

    @abstractmethod
    def to_probability(self, values: Array) -> Array: ...


@dataclass(frozen=True)
class Scaled(Semiring):
    """Probabilities, renormalised at each step: fast, but a state far behind the best is flushed to 0.

    With `guarded`, the sweep bounds the harm done by that. Without it, every transition must be `dense`.
    """

    zero = 0.0
    one = 1.0

    @property
    def tiny(self) -> float:
        return float(np.finfo(self.dtype).tiny)

    @property
    def dense(self) -> float:
        """Transitions this large (1e-11 in float32) refill each state with far more than is flushed..."""
        return self.tiny**0.29

    @property
    def least_evidence(self) -> float:
        """...provided that each observation had at least this probability (1e-17)."""
        return self.tiny**0.45

    @property
    def negligible(self) -> float:
        """The absolute error (1e-29) that the guard allows for in the belief a sweep starts from."""
        return self.tiny**0.76

    def is_doubtful(self, evidence: Array) -> Array | bool:
        return not self.guarded and evidence < self.least_evidence

    def _choose(self, table: Array, index: Array) -> Array:
        # Products stay vectorised in whatever they are fused with, where a chain of `where` may not.
        terms = (row[:, None] * (index == at).astype(row.dtype)[None] for at, row in enumerate(table))
        return functools.reduce(jnp.add, terms)

    def plus(self, a: Array, b: Array) -> Array:
        return a + b

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def divide(self, a: Array, b: Array) -> Array:
        return a / (b + (b < self.tiny).astype(b.dtype))

    def total(self, beliefs: Array) -> Array:
        return _over_states(jnp.add, beliefs) if self.termwise else jnp.sum(beliefs, self.state_axis)

    def mixer(self, matrix: Array) -> Mixer:
        if self.termwise or (self.rows_last and len(matrix) <= _FEW_STATES):
            return _by_terms(self, matrix)
        # The barrier keeps XLA from folding a transpose into the product, which would halve its speed.
        operand = lax.optimization_barrier(self.arrange(matrix))
        if self.rows_last:
            return lambda beliefs: einsum("ji,in->jn", operand, beliefs)
        return lambda beliefs: einsum("ni,ij->nj", beliefs, operand)

    def numbers(self, table: Probabilities) -> Array:
        return table.linear()

    def from_log(self, logs: Array) -> Array:
        return jnp.exp(logs).astype(self.dtype)

    def to_log(self, values: Array) -> Array:
        return jnp.log(values)

    def to_probability(self, values: Array) -> Array:
        return values


@dataclass(frozen=True)
class Logarithmic(Semiring):
    """What the two semirings of logarithms share."""

    zero = -np.inf
    one = 0.0

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def divide(self, a: Array, b: Array) -> Array:
        return a - jnp.where(b == -jnp.inf, 0, b)

    def numbers(self, table: Probabilities) -> Array:
        return table.logs()

    def from_log(self, logs: Array) -> Array:
        return logs.astype(self.dtype)

    def to_log(self, values: Array) -> Array:
        return values

    def to_probability(self, values: Array) -> Array:
        return jnp.exp(values)


@dataclass(frozen=True)
class LogSum(Logarithmic):
    """Log-probabilities: nothing underflows, at the price of d^2 exponentials a step."""

    def plus(self, a: Array, b: Array) -> Array:
        return log_sum(jnp.stack([a, b]), 0)

    def total(self, beliefs: Array) -> Array:
        return log_sum(beliefs, self.state_axis)

    def mixer(self, matrix: Array) -> Mixer:
        @jax.checkpoint  # Otherwise a gradient would store d^2 numbers a step.
        def mixed(beliefs: Array, matrix: Array) -> Array:
            if self.rows_last:
                return log_sum(beliefs[:, None, :] + matrix[:, :, None], 0)
            return log_sum(beliefs[:, :, None] + matrix[None], 1)

        return lambda beliefs: mixed(beliefs, matrix)


@dataclass(frozen=True)
class MaxPlus(Logarithmic):
    """Log-probabilities with the maximum for a sum, which makes the sweep Viterbi's forward pass."""

    many_states = 80

    def is_doubtful(self, evidence: Array) -> Array | bool:
        return self.dtype == np.float32 and abs(evidence) > COARSE_LOG_DENSITY

    def plus(self, a: Array, b: Array) -> Array:
        return _larger(a, b)

    def total(self, beliefs: Array) -> Array:
        return self.largest(beliefs)

    def mixer(self, matrix: Array) -> Mixer:
        if self.rows_last:
            return _by_terms(self, matrix)
        return lambda beliefs: jnp.max(beliefs[:, :, None] + matrix[None], axis=1)


def _larger(a: Array, b: Array) -> Array:
    # One instruction, where `maximum` spends three on passing NaN along.
    return lax.select(a > b, a, b)


def _over_states(add: Callable[[Array, Array], Array], beliefs: Array) -> Array:
    return compiled.apart(lambda beliefs: functools.reduce(add, jnp.unstack(beliefs, axis=-2)))(beliefs)


def _by_terms(semiring: Semiring, matrix: Array) -> Mixer:
    def mix(beliefs: Array, matrix: Array) -> Array:
        terms = (semiring.times(matrix[i][:, None], beliefs[i][None]) for i in range(len(matrix)))
        return functools.reduce(semiring.plus, terms)

    return lambda beliefs: (compiled.apart(mix) if semiring.termwise else mix)(beliefs, matrix)


def log_sum(logs: Array, axis: int) -> Array:
    """A log-sum-exp whose derivative is 0 rather than NaN where every term is -inf."""
    peak = lax.stop_gradient(jnp.max(logs, axis, keepdims=True))
    empty = peak == -jnp.inf
    total = jnp.sum(jnp.exp(logs - jnp.where(empty, 0, peak)), axis, keepdims=True)
    return jnp.squeeze(peak + jnp.log(jnp.where(empty, 1, total)), axis)
