"""Checking parameters, and storing probabilities that are too small for float32.

A table of probabilities is kept as two arrays: the probabilities, and a `tail` that holds the logarithm of
each positive entry under 1e-30 and 0 elsewhere. So 1e-50 stays possible in float32, also inside `jit`.
"""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hmmfix.pytree import is_traced

TAIL_BELOW = 1e-30
SUM_TOLERANCE = 2e-5
# A finite logit stands for a structural zero, because -inf turns to NaN in differences and products.
ZERO_LOGIT = -1e9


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


def require_whole(name: str, value: Any, least: int = 0) -> int:
    """Return a count of states, steps or the like, which under `jit` must be static."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but it must be a whole number of at least {least}")
    return int(value)


def store(values: Any) -> Array:
    """Put an array on the device, as float32 unless it is float64 and x64 is on."""
    with jax.core.eval_context():
        return values if is_traced(values) else jax.device_put(np.array(values))


def store_probabilities(name: str, values: Any) -> tuple[Array, Array]:
    """Check that the last axis of `as_real`'s result holds distributions; return them and their tail."""
    if is_traced(values):
        return values, jnp.zeros_like(values)
    reject(name, values, values < 0, "probabilities cannot be negative")
    sums = values.sum(-1, dtype=np.float64)
    reject(f"the sum of {name}", sums, abs(sums - 1) > SUM_TOLERANCE, "it must be 1")
    return store(values), store(np.log(np.where((values > 0) & (values < TAIL_BELOW), values, 1)))


def safe_log(values: Array) -> Array:
    """Return the logarithm, with derivative 0 rather than NaN at 0."""
    zero = values == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, values)))


def _in_tail(probabilities: Any, tail: Any) -> Any:
    return (tail < 0) & (probabilities < 2 * TAIL_BELOW)


def log_with_tail(probabilities: Array, tail: Array) -> Array:
    """Return the logarithms of stored probabilities."""
    in_tail = _in_tail(probabilities, tail)
    return jnp.where(in_tail, tail, safe_log(jnp.where(in_tail, 1, probabilities)))


def with_tail(probabilities: Array, tail: Array) -> Array:
    """Return stored probabilities, with the tiny ones restored as far as their dtype reaches."""
    return jnp.where(_in_tail(probabilities, tail), jnp.exp(tail), probabilities)


def on_host(probabilities: Any, tail: Any) -> np.ndarray:
    """Return stored probabilities as a float64 NumPy array, tiny ones included."""
    probabilities, tail = np.asarray(probabilities, np.float64), np.asarray(tail, np.float64)
    return np.where(_in_tail(probabilities, tail), np.exp(tail), probabilities)


def to_logits(probabilities: Array, tail: Array) -> Array:
    """Return finite logits from which `from_logits` recovers the probabilities, zeros included."""
    return jnp.maximum(log_with_tail(probabilities, tail), ZERO_LOGIT)


def from_logits(logits: Array) -> tuple[Array, Array]:
    """Return the softmax over the last axis, and its tail."""
    logs = jax.nn.log_softmax(logits)
    in_tail = (logs < np.log(TAIL_BELOW).item()) & (logs > 1e-4 * ZERO_LOGIT)
    return jax.nn.softmax(logits), jnp.where(in_tail, logs, 0)


def cast(tree: Any, dtype: Any) -> Any:
    """Convert each floating-point array of a pytree."""
    return jax.tree.map(
        lambda leaf: (
            jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf
        ),
        tree,
    )


def widest_float() -> Any:
    """Return float64 where x64 is on, which it always is inside the engine, and float32 elsewhere."""
    return jax.dtypes.canonicalize_dtype(np.float64)
