"""A sum over one axis of a `[rows, d, d]` array, as a loop. As a reduction, it takes minutes to compile."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_AT_ONCE = 16


def fold(add: Callable[..., Array], total: Array, terms: tuple[Array, ...], padding: float) -> Array:
    """Run `total = add(total, *term)` along the first axis. Terms made of `padding` must add nothing."""

    def in_runs(array: Array) -> Array:
        widths = [(0, -len(array) % _AT_ONCE)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=padding).reshape(-1, _AT_ONCE, *array.shape[1:])

    @jax.checkpoint
    def add_run(total: Array, run: tuple[Array, ...]) -> tuple[Array, None]:
        for term in zip(*run, strict=True):
            total = add(total, *term)
        return total, None

    return lax.scan(add_run, total, tuple(map(in_runs, terms)))[0]
