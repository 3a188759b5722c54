"""The logarithm of a ratio near 1."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """Return `log(top / bottom)`, to full relative precision also near 0, given `top - bottom` exactly."""
    ratio = top / bottom
    # Dropping the rounding error of the ratio would be log(1 + x) in place of log1p(x).
    lost = jnp.where(abs(difference) < bottom / 2, difference / bottom - (ratio - 1), 0)
    return jnp.log(ratio) + lax.stop_gradient(lost / ratio)
