"""Running a recurrence as one GPU kernel, where a scan would launch several for each step."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from hmmfix import backend
from hmmfix.kernels.semirings import MaxPlus, Scaled, Semiring
from hmmfix.sizes import round_up

T = TypeVar("T")

# The transition matrix lives in registers.
MOST_STATES = 128
_STEPS_FETCHED_AHEAD = 6


@functools.cache
def _works() -> bool:
    """Try a small sweep: jax-triton, Triton, JAX and the GPU can each be too old for another."""
    if importlib.util.find_spec("jax_triton") is None:
        return False
    matrix, start, ones = (
        np.array([[0.5, 0.5], [0, 1]], "f4"),
        np.eye(2, dtype="f4"),
        np.ones((8, 2, 2), "f4"),
    )
    like = ones, ones, ones[..., 0], start, start
    sweep = jax.jit(lambda *given: run("forward", Scaled(ones.dtype), given, like, BOUND=0, FRESH=0)[1])
    try:
        with backend.eagerly(), jax.set_mesh(None):
            predicted = np.asarray(sweep(matrix, start, ones, np.full(2, 8, np.int32)))
        np.testing.assert_allclose(predicted[-1], np.linalg.matrix_power(matrix, 8), rtol=1e-5)
    except Exception as error:  # They share no narrower kind.
        warnings.warn(f"jax-triton cannot run here, so hmmfix uses slower scans: {error!r}", stacklevel=1)
        return False
    return True


def is_available(states: int) -> bool:
    return states <= MOST_STATES and backend.platform() == "gpu" and _works()


def choose(semiring: Semiring, by_kernel: Callable[[], T], by_scan: Callable[[], T]) -> T:
    """Use the kernel if the semiring asks for it and the arrays turn out to lie on an NVIDIA GPU."""
    return lax.platform_dependent(cuda=by_kernel, default=by_scan) if semiring.fused else by_scan()


def _shape_of_program(width: int, itemsize: int) -> tuple[int, int]:
    """Return a program's rows and warps: a thread for each belief, and few of the matrix's numbers each."""
    return max(32 // width, 1), max(width * width * itemsize // 8192, 1)


def _call(name: str, arrays: tuple[Array, ...], sizes: tuple[int, int], **options: object) -> list[Array]:
    import jax_triton

    from hmmfix.kernels import triton_loops

    options["backend_options"] = {"enable_fp_fusion": True}  # Newer Tritons warn if it is left open.
    return jax_triton.triton_call(*arrays, *sizes, kernel=getattr(triton_loops, name), name=name, **options)


def run(
    name: str,
    semiring: Semiring,
    arrays: tuple[Array, ...],
    outputs: Sequence[Array | np.ndarray | jax.ShapeDtypeStruct],
    **constants: object,
) -> tuple[Array, ...]:
    """Run a program of `triton_loops`, whose third array is `[T, rows, d]`, for results like `outputs`.

    It can be mapped over, but not differentiated.
    """
    steps, rows, states = arrays[2].shape
    width = round_up(states)
    each, warps = _shape_of_program(width, np.dtype(semiring.dtype).itemsize)
    kind = "plain" if isinstance(semiring, Scaled) else "max" if isinstance(semiring, MaxPlus) else "log"
    constants |= {"SUM": kind, "TINY": float(np.finfo(semiring.dtype).tiny), "D": states, "WIDTH": width}
    constants |= {"ROWS": each, "AHEAD": _STEPS_FETCHED_AHEAD}
    shapes = [(output.shape, output.dtype) for output in outputs]

    @custom_vmap
    def for_each_model(*arrays: Array) -> list[Array]:
        models = len(arrays[0])
        like = [jax.ShapeDtypeStruct((models, *shape), dtype) for shape, dtype in shapes]
        grid = (-(-rows // each), models)
        return _call(name, arrays, (steps, rows), out_type=like, grid=grid, num_warps=warps, **constants)

    @for_each_model.def_vmap
    def as_more_models(size: int, is_batched: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        whole = (
            array if has_axis else jnp.broadcast_to(array, (size, *array.shape))
            for array, has_axis in zip(arrays, is_batched, strict=True)
        )
        found = for_each_model(*(lax.collapse(array, 0, 2) for array in whole))
        return [array.reshape(size, -1, *array.shape[1:]) for array in found], [True] * len(found)

    return tuple(array[0] for array in for_each_model(*(array[None] for array in arrays)))
