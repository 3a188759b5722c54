"""Tables of probabilities that mean in float32 what the user gave in float64."""

import functools
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from hmmfix import parameters
from hmmfix.pytree import is_traced

TINY = 1e-30
SUM_TOLERANCE = 2e-5
# A finite logit stands for a structural zero, because -inf turns to NaN in differences and products.
ZERO_LOGIT = -1e9
_UNDERFLOWS_FLOAT64 = 1e-300
_FLOAT32_SLACK = 2e-7


class Role(IntEnum):
    """What an unconstrained coordinate is to a model. The free ones are minimal and identifiable."""

    FREE = 0
    REDUNDANT = 1  # The others can do all that it does, as for the reference category of a softmax.
    ZERO = 2  # It stands for a structural zero, and never moves.


class Probabilities(NamedTuple):
    """Distributions along the last axis: the `values` as given, and a `tail` with what they leave out.

    For a positive entry under 1e-30 the tail is its logarithm, so that 1e-50 stays possible. For any other it
    is the correction that gives the exact entry of a row that sums to 1. Without it, the rounding of a
    diagonal like 1 - 1e-7 would add up over a long sequence to evidence for one state.
    """

    values: Array
    tail: Array

    @classmethod
    def of(cls, name: str, given: Any) -> "Probabilities":
        """Check and store distributions that have passed `parameters.as_real`."""
        if is_traced(given):
            return cls(given, lax.stop_gradient(given / given.sum(-1, keepdims=True) - given))
        parameters.reject(name, given, given < 0, "probabilities cannot be negative")
        sums = given.sum(-1, dtype=np.float64)
        parameters.reject(f"the sum of {name}", sums, abs(sums - 1) > SUM_TOLERANCE, "it must be 1")
        # Rows that are right to rounding are not divided, so that saving and loading changes no bit.
        exact = given / np.where(abs(sums - 1) < 1e-13, 1, sums)[..., None]
        values, is_tiny = parameters.store(given), (exact > 0) & (exact < TINY)
        tail = np.where(is_tiny, np.log(np.where(is_tiny, exact, 1)), exact - np.asarray(values))
        return cls(values, parameters.store(tail.astype(values.dtype)))

    @classmethod
    def plain(cls, values: Array) -> "Probabilities":
        """Wrap distributions that a computation gave."""
        return cls(values, jnp.log(jnp.where((values > 0) & (values < TINY), values, 1)))

    # Jitted, since outside `jit` a gradient takes a millisecond for each operation.
    @classmethod
    @functools.partial(jax.jit, static_argnums=0)
    def from_logits(cls, logits: Array) -> "Probabilities":
        logs = jax.nn.log_softmax(logits)
        is_tiny = (logs < np.log(TINY).item()) & (logs > 1e-4 * ZERO_LOGIT)
        return cls(jax.nn.softmax(logits), jnp.where(is_tiny, logs, 0))

    def _is_tiny(self) -> Array:
        return (self.tail < -1) & (self.values < 2 * TINY)

    def _corrected(self) -> Array:
        return self.values + lax.stop_gradient(jnp.where((self.tail > -1) & (self.values > 0), self.tail, 0))

    def linear(self) -> Array:
        """Return the probabilities, with the tiny ones restored as far as their dtype reaches."""
        return jnp.where(self._is_tiny(), jnp.exp(self.tail), self._corrected())

    def logs(self) -> Array:
        is_tiny = self._is_tiny()
        return jnp.where(is_tiny, self.tail, parameters.safe_log(jnp.where(is_tiny, 1, self._corrected())))

    def logits(self) -> Array:
        """Return finite logits from which `from_logits` recovers the probabilities, zeros included."""
        return jnp.maximum(self.logs(), ZERO_LOGIT)

    def on_host(self) -> np.ndarray:
        """Return the exact distributions as a float64 NumPy array."""
        exact = self._unnormalised_on_host()
        return exact / exact.sum(-1, keepdims=True)

    def _unnormalised_on_host(self) -> np.ndarray:
        values, tail = np.asarray(self.values, np.float64), np.asarray(self.tail, np.float64)
        corrected = values + np.where((tail > -1) & (values > 0), tail, 0)
        return np.where((tail < -1) & (values < 2 * TINY), np.exp(tail), corrected)

    def astype(self, dtype: DTypeLike) -> "Probabilities":
        """Convert to another precision. Widened rows sum to 1 in it, however they were made."""
        converted = parameters.cast(self, dtype)
        if converted.values.dtype.itemsize <= self.values.dtype.itemsize:
            return converted
        exact = converted._corrected()
        exact = exact / lax.stop_gradient(exact.sum(-1, keepdims=True))
        return Probabilities(exact, jnp.where(converted._is_tiny(), converted.tail, 0))

    def take(self, index: Any) -> "Probabilities":
        return Probabilities(self.values[index], self.tail[index])

    def reestimated(self, counts: Array, pseudo_counts: ArrayLike) -> "Probabilities":
        """The M-step. Zeros stay zeros, and a row with no counts stays as it is."""
        previous, is_used = self.linear(), counts.sum(-1, keepdims=True) > 0
        counts = jnp.where(previous > 0, counts + pseudo_counts, 0)
        shares = parameters.ratio(counts, counts.sum(-1, keepdims=True), 0)
        return Probabilities.plain(jnp.where(is_used, shares, previous))

    def log_likelihood(self, counts: ArrayLike) -> Array:
        """Return `sum(counts * logs)` over the possible outcomes; for pseudo-counts, their log-prior."""
        logs = self.logs()
        return jnp.sum(counts * jnp.where(jnp.isfinite(logs), logs, 0))

    def roles(self) -> np.ndarray:
        """Return the `Role` of each logit. The likeliest outcome of a row is its reference category."""
        values = np.asarray(self.values)
        roles = np.where((values > 0) | (np.asarray(self.tail) < -1), Role.FREE, Role.ZERO)
        np.put_along_axis(roles, values.argmax(-1)[..., None], Role.REDUNDANT, -1)
        return roles

    def require_distributions(self, name: str) -> None:
        """Refuse a table that an optimiser has moved directly, since that bypasses the checks of `of`."""
        if is_traced(self):
            return
        rows = np.asarray(self.values)
        # Loose enough to let finite differences through.
        if not (rows.min(initial=0) >= 0 and abs(rows.sum(-1) - 1).max(initial=0) < 0.01):
            raise ValueError(
                f"the model's {name} no longer holds probabilities that sum to 1: "
                "optimise hf.to_unconstrained(model), not the model itself"
            )

    def to_layout(self, name: str) -> dict[str, np.ndarray]:
        """Return the keys of a model file: the table, and the logarithms of entries too small for float64."""
        exact, values, tail = self._unnormalised_on_host(), np.asarray(self.values), np.asarray(self.tail)
        # A row that was given with some slack is written as given.
        is_as_given = ((exact.astype(values.dtype) == values) | (tail < -1)).all(-1, keepdims=True)
        layout = {name: np.where(is_as_given | (tail < -1), exact, values)}
        is_lost = (exact < _UNDERFLOWS_FLOAT64) & (tail < -1)
        return layout | ({f"log_{name}": np.where(is_lost, tail, 0).astype(float)} if is_lost.any() else {})

    @classmethod
    def from_layout(cls, layout: Mapping[str, Any], name: str) -> "Probabilities":
        given = parameters.as_real(name, layout[name])
        table = cls.of(name, given)
        if f"log_{name}" not in layout:
            return table
        logs = parameters.as_real(f"log_{name}", layout[f"log_{name}"])
        if logs.shape != given.shape or ((logs != 0) & ((logs > -690) | (given > _UNDERFLOWS_FLOAT64))).any():
            raise ValueError(f"log_{name} must be shaped like {name}, and 0 except for entries under 1e-300")
        tail = np.where(logs < 0, logs, table.tail).astype(table.tail.dtype)
        return table._replace(tail=parameters.store(tail))


class LargeTable(NamedTuple):
    """Distributions too many to convert as a whole: `at_precision` leaves them, and a step takes its own.

    Given in float32 they have no further digits, and so no `tail`.
    """

    values: Array
    tail: Array | None

    @classmethod
    def of(cls, name: str, given: Any) -> "LargeTable":
        """Check and store distributions that have passed `parameters.as_real`."""
        if not is_traced(given) and given.dtype == np.float32:
            is_exact = abs(given.sum(-1, dtype=np.float64) - 1).max() < _FLOAT32_SLACK
            if is_exact and given.min() >= 0 and np.min(given, where=given > 0, initial=1) >= TINY:
                return cls(parameters.store(given), None)
        return cls(*Probabilities.of(name, given))

    def take(self, index: Any) -> "LargeTable":
        return jax.tree.map(lambda array: jnp.asarray(array)[index], self)

    def table(self, dtype: DTypeLike) -> Probabilities:
        """Convert to at least this precision. Any entries may have been taken, so no row is renormalised."""
        values = jnp.asarray(self.values, jnp.promote_types(dtype, self.values.dtype))
        return Probabilities(
            values, jnp.zeros_like(values) if self.tail is None else self.tail.astype(values.dtype)
        )

    def linear(self, dtype: DTypeLike) -> Array:
        return (self.values if self.tail is None else self.table(dtype).linear()).astype(dtype)

    def logs(self, dtype: DTypeLike) -> Array:
        return (
            parameters.safe_log(self.linear(dtype))
            if self.tail is None
            else self.table(dtype).logs().astype(dtype)
        )

    def to_layout(self, name: str) -> dict[str, np.ndarray]:
        return (
            {name: np.asarray(self.values)}
            if self.tail is None
            else self.table(self.values.dtype).to_layout(name)
        )
