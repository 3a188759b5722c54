"""Dropout whose random bits cost next to nothing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def dropout(key: Array, rate: float, x: Array) -> Array:
    """Zero each element with probability `rate` and scale up the rest, keeping the mean.

    A Threefry draw for each element is slow on a CPU. MurmurHash3's finaliser of the element's index,
    salted with one such draw, fuses into the arithmetic around it and is random enough for a mask.
    """
    offset, salt = jax.random.bits(key, (2,), jnp.uint32)
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + offset
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13) ^ salt) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
