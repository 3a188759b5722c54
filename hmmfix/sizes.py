"""The few array sizes that get compiled, and padding to them."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

# Up to this many steps, float32 keeps the accuracy promise however slowly the chain forgets.
SHORT = 1024
_WORTH_ALIGNING = 1 << 16


def round_up(size: int, steps_per_doubling: int = 1) -> int:
    """Round up to a grid with this many (1, 2 or 4) sizes between one power of two and the next."""
    unit = max(1, (1 << max(size - 1, 0).bit_length()) // (2 * steps_per_doubling))
    return max(1, -(-size // unit) * unit)


def padded_length(length: int, paths: int, states: int) -> int:
    """Round a length up: coarsely where compiling would cost more than the padding, finely elsewhere."""
    is_small = length * max(paths * states, 16) * max(states // 16, 1) < 1 << 20
    return round_up(max(length, 16), 1 if is_small else 4)


def aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate on a 64-byte boundary, from which JAX takes an array over without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = allocate(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)


def pad_axes(array: Any, *sizes: int) -> Any:
    """Add zeros until the leading axes have these sizes. A NumPy array stays one."""
    leading = array.shape[: len(sizes)]
    if leading == sizes:
        return array
    if not isinstance(array, np.ndarray):
        widths = [(0, size - length) for size, length in zip(sizes, leading, strict=True)]
        return jnp.pad(array, widths + [(0, 0)] * (array.ndim - len(sizes)))
    shape = sizes + array.shape[len(sizes) :]
    padded = (
        np.zeros(shape, array.dtype)
        if array.nbytes < _WORTH_ALIGNING
        else aligned(np.zeros, shape, array.dtype)
    )
    padded[tuple(map(slice, leading))] = array
    return padded
