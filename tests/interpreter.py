"""A stand-in for a GPU: Triton's interpreter runs the kernels, rounding as tensor cores do.

It also checks what the interpreter alone would let pass: that every load and store stays within its array.
"""

import os
import threading

import jax
import numpy as np
import pytest
from jax import lax

from hmmfix import backend
from hmmfix.kernels import fused

HAS_GPU = backend.platform() == "gpu"
_ONE_AT_A_TIME = threading.Lock()
_arrays: list[np.ndarray] = []


class _Buffer:
    """What the interpreter needs of a tensor."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def _unwritten(shape, dtype):
    return np.full(shape, np.nan if dtype.kind == "f" else 77, dtype)


def _interpret(build, arrays, shapes, grid):
    # Arrays cross as bytes, since a callback would narrow float64.
    def run(*given):
        typed = [np.array(data).view(like.dtype)[..., 0] for data, like in zip(given, arrays, strict=True)]
        inputs, outputs = typed[: 1 + len(build.inputs)], typed[1 + len(build.inputs) :]
        outputs = outputs or list(map(_unwritten, shapes, build.outputs, strict=True))
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            _arrays[:] = inputs + outputs
            build.kernel()[(grid,)](*map(_Buffer, _arrays), **dict(build.constants))
        return [output[..., None].view(np.uint8) for output in outputs]

    dtypes = build.outputs
    like = [
        jax.ShapeDtypeStruct((*s, dtype.itemsize), np.uint8) for s, dtype in zip(shapes, dtypes, strict=True)
    ]
    found = jax.pure_callback(run, like, *(lax.bitcast_convert_type(array, np.uint8) for array in arrays))
    return list(map(lax.bitcast_convert_type, found, dtypes, strict=True))


def _eleven_bits(values, rounding=0):
    return ((np.ascontiguousarray(values).view(np.int32) + rounding) & -0x2000).view(np.float32)


def _tensor_core(a, b, sums):
    """Cut the factors to 11 bits, and round the sum towards zero after every 8 terms."""
    a, b = _eleven_bits(a).astype(np.float64), _eleven_bits(b).astype(np.float64)
    for k in range(0, len(b), 8):
        exact = sums + a[:, k : k + 8] @ b[k : k + 8]
        nearest = exact.astype(np.float32)
        sums = np.where(abs(nearest) > abs(exact), np.nextafter(nearest, np.float32(0)), nearest)
    return sums


def _dot(_, a, b, sums, precision, *__):
    assert min(*a.data.shape, *b.data.shape) >= 16
    if precision.name == "TF32":
        return type(sums)(_tensor_core(a.data, b.data, sums.data), sums.dtype.scalar)
    a_high, b_high, found = _eleven_bits(a.data, 0x1000), _eleven_bits(b.data, 0x1000), 0 * sums.data
    for pair in (a.data - a_high, b_high), (a_high, b.data - b_high), (a_high, b_high):
        found = _tensor_core(*pair, found)
    return type(sums)(found + sums.data, sums.dtype.scalar)


def _within_an_array(access, mask_at):
    def checked(builder, pointers, *rest, **options):
        used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
        is_inside = (
            (used >= array.ctypes.data) & (used < array.ctypes.data + array.nbytes) for array in _arrays
        )
        assert sum(is_inside).all(), "a kernel reached outside its arrays"
        return access(builder, pointers, *rest, **options)

    return checked


def use_kernels(monkeypatch):
    """Send calls the GPU's way. Return a list that gains the name of each kernel that is traced."""
    if not HAS_GPU:
        monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")
    pytest.importorskip("jax_triton" if HAS_GPU else "triton")
    call, seen = fused._call if HAS_GPU else _interpret, []
    monkeypatch.setattr(fused, "_call", lambda build, *rest: seen.append(build.name) or call(build, *rest))
    if not HAS_GPU:
        from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

        monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda _, *given: given)
        monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
        monkeypatch.setattr(InterpreterBuilder, "create_dot", _dot)
        for name, mask_at in ("create_masked_load", 0), ("create_masked_store", 1):
            monkeypatch.setattr(
                InterpreterBuilder, name, _within_an_array(getattr(InterpreterBuilder, name), mask_at)
            )
        monkeypatch.setattr(backend, "platform", lambda: "gpu")
        monkeypatch.setattr(fused, "_is_installed", lambda: True)
        monkeypatch.setattr(fused, "_can_build", lambda build: True)
        monkeypatch.setattr(lax, "platform_dependent", lambda cuda, default: cuda())
    return seen


def use_scans(monkeypatch):
    """Send calls the way of a GPU without jax-triton."""
    monkeypatch.setattr(backend, "platform", lambda: "gpu")
    monkeypatch.setattr(fused, "_is_installed", lambda: False)
