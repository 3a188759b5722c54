"""Checking parameters, and storing them in float32 without losing the digits that the user gave."""

from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from hmmfix import backend
from hmmfix.pytree import is_traced


def as_real(name: str, values: Any) -> Any:
    """Return a traced array, or a finite NumPy array of floats that has lost none of the given digits."""
    if is_traced(values):
        array = jnp.asarray(values)
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
    try:
        host = np.asarray(values)
        host = host if host.dtype == np.float32 else host.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers") from error
    if host.size == 0:
        raise ValueError(f"{name} is empty: its shape is {host.shape}")
    reject(name, host, ~np.isfinite(host), "parameters must be finite")
    return host


def reject(name: str, values: Any, wrong: Any, rule: str) -> None:
    """Raise an error that names the first entry where `wrong` holds. Traced values cannot be checked."""
    if not is_traced(wrong) and np.any(wrong):
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(f"{name}{list(index) or ''} is {values[index]:.8g}, but {rule}")


def require_whole(name: str, value: object, least: int = 0) -> int:
    """Return a count of states, steps or the like, which under `jit` must be static."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but it must be a whole number of at least {least}")
    return int(value)


def store(values: Any) -> Array:
    """Put an array on the device, as float32 unless it is float64 and x64 is on."""
    if is_traced(values):
        return values
    backend.claim()
    with jax.core.eval_context():
        return jax.device_put(np.array(values))


class Reals(NamedTuple):
    """Numbers as the sum of two floats, so that 1e9 + 0.5 keeps its 0.5 in float32, also inside `jit`."""

    high: Array
    low: Array

    @classmethod
    def of(cls, values: Any) -> "Reals":
        """Store the result of `as_real`."""
        if is_traced(values):
            return cls.plain(values)
        high = store(values)
        return cls(high, store(values - np.asarray(high)))

    @classmethod
    def plain(cls, values: Array) -> "Reals":
        """Wrap the result of a computation, which has no digits beyond its dtype's."""
        return cls(values, jnp.zeros_like(values))

    def widened(self) -> Array:
        """Return the numbers in the widest floats at hand. Derivatives go to `high` alone."""
        wide = widest_float()
        return self.high.astype(wide) + lax.stop_gradient(self.low).astype(wide)

    def on_host(self) -> np.ndarray:
        return np.asarray(self.high, np.float64) + np.asarray(self.low)

    def mapped(self, shift: Any, scale: Any) -> "Reals":
        """Return `shift + scale * self`, keeping what the addition rounds away."""
        high, low = self.high * scale, self.low * scale
        moved = high + shift + low
        return Reals(moved, high - (moved - shift) + low)


def safe_log(values: Array) -> Array:
    """Return the logarithm, with derivative 0 rather than NaN at 0."""
    zero = values == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, values)))


def ratio(total: Array, weight: Array, otherwise: Any) -> Array:
    """Return a weighted mean, or `otherwise` where there is no weight."""
    return jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1), otherwise)


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Convert each floating-point array of a pytree."""

    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(convert, tree)


def widest_float() -> np.dtype:
    """Return float64 where x64 is on, which it always is inside the engine, and float32 elsewhere."""
    return jax.dtypes.canonicalize_dtype(np.float64)
