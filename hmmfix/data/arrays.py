"""One array of observations, whatever library made it, as NumPy holds it."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix import backend, memory

# NumPy's outside a trace and on the CPU, and otherwise JAX's.
AnyArray = np.ndarray | jax.Array
_FEW_NUMBERS = 1 << 20


def namespace(arrays: Sequence[object]) -> ModuleType:
    """Return `jax.numpy` if any of these is being traced, and otherwise NumPy."""
    return jnp if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, arrays))) else np


def is_small(array: AnyArray) -> bool:
    """Tell whether reshaping an array on the host beats compiling a program for its shape on the device."""
    return array.size < _FEW_NUMBERS


def fetched_if_small(array: AnyArray) -> AnyArray:
    """Bring a small, concrete array from its one device to the host."""
    is_on_one = (
        isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and len(array.devices()) == 1
    )
    return np.asarray(array) if is_on_one and is_small(array) else array


# Jitted, since indexing on the device takes longer to dispatch than a kernel does to run.
_as_one_row, _only_row = jax.jit(lambda array: array[None]), jax.jit(lambda array: array[0])


def as_one_row(array: AnyArray) -> AnyArray:
    return _reshaped(_as_one_row, array, None)


def only_row(array: AnyArray) -> AnyArray:
    return _reshaped(_only_row, array, 0)


def _reshaped(program: Callable[[AnyArray], AnyArray], array: AnyArray, index: int | None) -> AnyArray:
    if type(array) is np.ndarray or isinstance(array, jax.core.Tracer):
        return array[index]
    if isinstance(array := fetched_if_small(array), np.ndarray):
        return array[index]
    with backend.eagerly():
        return program(array)


def is_plain(obs: object) -> bool:
    return type(obs) is np.ndarray and obs.dtype.kind in "biuf"


def is_table(obs: object) -> bool:
    """Tell a data frame or a dict of columns."""
    return hasattr(obs, "columns") or (hasattr(obs, "keys") and not hasattr(obs, "ndim"))


def as_array(obs: Any) -> np.ndarray:
    """Return numbers as they are and labels as objects, with None or NaN for each kind of gap."""
    if isinstance(obs, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in obs[:1]):
        obs = np.ma.stack(obs)
    if isinstance(obs, np.ma.MaskedArray):
        return np.ma.filled(obs.astype(float if obs.dtype.kind in "biuf" else object), np.nan)
    try:
        values = np.asarray(obs)
    except ValueError as error:
        raise ValueError(f"expected a sequence, a batch or a list of sequences: {error}") from None
    if hasattr(obs, "isna") and values.dtype == object:
        return np.where(np.asarray(obs.isna()), np.array(None), values)
    if values.dtype == jnp.bfloat16:
        return values.astype(np.float32)
    if values.dtype.kind not in "biufOUT":
        raise ValueError(f"observations must be numbers or labels, not {values.dtype}")
    # NumPy would turn the NaN of ["a", NaN] into the label "nan".
    return values if values.dtype.kind in "biuf" else np.asarray(obs, object)


def named_columns(table: Any, names: Sequence[str]) -> np.ndarray:
    """Return these columns of a data frame, a dict or one of their rows, side by side."""
    if absent := [name for name in names if name not in table]:
        raise ValueError(f"the column {absent[0]!r} is absent")
    columns = []
    for name in names:
        try:
            columns.append(as_array(table[name]))
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}; drop it, or make it the index") from None
    return np.stack(columns, -1)


def stack(rows: list[Any], length: int) -> AnyArray:
    """Pad sequences with zeros to one length, and stack them."""
    trailing = rows[0].shape[1:]
    if namespace(rows) is jnp:
        return jnp.stack([jnp.pad(row, [(0, length - len(row))] + [(0, 0)] * len(trailing)) for row in rows])
    dtype = np.result_type(*({row.dtype for row in rows if len(row)} or {rows[0].dtype}))
    size = len(rows) * length * int(np.prod(trailing)) * dtype.itemsize
    memory.require(size, "a padded copy of obs", "pass fewer sequences at a time")
    stacked = np.zeros((len(rows), length, *trailing), dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked
