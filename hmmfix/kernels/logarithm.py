"""A float64 logarithm that vectorises. On the CPU, JAX 0.10 calls the C library once for each number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_ROOT_OF_HALF = np.sqrt(0.5).view(np.int64)
_MANTISSA_BITS = np.int64(52)


def log(x: Array) -> Array:
    """Return the logarithm of finite numbers, none of them negative. A subnormal float64 counts as 0."""
    return _log_double(x) if x.dtype == np.float64 else jnp.log(x)


def log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """Return `log(top / bottom)`, to full relative precision also near 0, given `top - bottom` exactly."""
    ratio = top / bottom
    # Dropping the rounding error of the ratio would be log(1 + x) in place of log1p(x).
    lost = jnp.where(abs(difference) < bottom / 2, difference / bottom - (ratio - 1), 0)
    return log(ratio) + lax.stop_gradient(lost / ratio)


@jax.custom_jvp
def _log_double(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_OF_HALF) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float64)
    # log(m) = 2 artanh(z), and |z| < 0.18, so eleven terms of the series reach the last digit.
    z = (mantissa - 1) / (mantissa + 1)
    series = functools.reduce(lambda total, power: total * (z * z) + 2 / power, range(21, 0, -2), 0 * z)
    found = exponent.astype(jnp.int32).astype(jnp.float64) * np.log(2) + z * series
    return found + jnp.where(x < np.finfo(np.float64).tiny, -jnp.inf, 0 * x)


@_log_double.defjvp
def _log_double_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Reverse mode inlines this call in a scan, and a second derivative would then meet the bare bits.
    return jnp.log(*primals), tangents[0] / primals[0]
