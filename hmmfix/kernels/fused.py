"""Running a recurrence as one GPU kernel, where a scan would launch several for each step."""

import functools
import importlib
import importlib.util
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import Array

from hmmfix import backend
from hmmfix.kernels.semirings import MaxPlus, Scaled, Semiring
from hmmfix.sizes import round_up

Like = tuple[tuple[int, ...], DTypeLike]

# The transition matrix stays on chip.
MOST_STATES = 128
# So do the counts of moves, and those of symbols if they take no more than this many registers a thread.
_REGISTERS_TO_COUNT = 32
# A product on the tensor cores has at least this many rows and columns,
_LEAST_TILE = 16
# and is fastest with four times the rows, if that leaves most of a large GPU a program to run.
_MANY_ROWS = 8192
# An array that a kernel does not touch in this build.
UNUSED: Like = ((1,), np.float32)


class CannotBuild(Exception):
    """jax-triton, Triton, JAX and the GPU can each be too old for another, or the GPU too small."""


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("jax_triton") is not None


def is_available() -> bool:
    return backend.platform() == "gpu" and _is_installed()


def has_loops(semiring: Semiring, states: int) -> bool:
    """Tell whether whole recurrences run as kernels. With more states, only single products do."""
    return semiring.fused and states <= MOST_STATES


def on_tensor_cores(semiring: Semiring, states: int) -> bool:
    return isinstance(semiring, Scaled) and semiring.dtype == np.float32 and 2 * states > _LEAST_TILE


def choose[T](by_kernel: Callable[[], T], by_scan: Callable[[], T]) -> T:
    """Use the kernels if they can be built, and if the arrays turn out to lie on an NVIDIA GPU."""
    try:
        return lax.platform_dependent(cuda=by_kernel, default=by_scan)
    except CannotBuild:
        return by_scan()


def either[S: Semiring, T](semiring: S, run: Callable[[S], T]) -> T:
    """Run with the kernels if the semiring asks for them and `choose` agrees, and otherwise without."""
    if not semiring.fused:
        return run(semiring)
    return choose(lambda: run(semiring), lambda: run(replace(semiring, fused=False)))


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for. `entries` counts the rows of a table, or a normal law's columns."""

    sum: str  # "plain" for probabilities, and "log" or "max" for their logarithms.
    zero: float
    one: float
    tiny: float
    states: int
    width: int
    rows: int
    warps: int
    on_tensor_cores: bool
    form: str  # "table", "normal", or "given" if the likelihoods are passed in.
    entries: int

    @classmethod
    def of(
        cls,
        semiring: Semiring,
        states: int,
        rows: int,
        form: str = "given",
        entries: int = 0,
        load: Literal["light", "heavy", "counting"] = "light",
    ) -> "Layout":
        """Lay out a kernel for this many rows. `load` says how many tiles a step holds in registers."""
        width, is_product = max(round_up(states), 2), on_tensor_cores(semiring, states)
        if not is_product:  # A thread for each belief, and few of the matrix's numbers for each thread.
            each = (64 if width < _LEAST_TILE else 32) // width or 1
            warps = max(width * width * np.dtype(semiring.dtype).itemsize // 8192, 1)
        elif load == "counting" and width > _LEAST_TILE:
            each, warps = {128: (_LEAST_TILE, 8), 64: (32, 8), 32: (32, 4)}[width]
        elif rows >= _MANY_ROWS and (width <= 64 or load == "light"):
            each, warps = 64, 4
        else:  # Chosen, like the above, by the instructions and the spilled registers of the code for sm_90.
            each, warps = {128: (32, 8), 64: (_LEAST_TILE, 4)}.get(width, (_LEAST_TILE, 1))
        kind = "plain" if isinstance(semiring, Scaled) else "max" if isinstance(semiring, MaxPlus) else "log"
        numbers = semiring.zero, semiring.one, float(np.finfo(semiring.dtype).tiny)
        return cls(kind, *numbers, states, width, each, warps, is_product, form, entries)

    def programs(self, rows: int) -> int:
        return -(-rows // self.rows)

    def can_count(self, steps: int) -> bool:
        """Tell whether a program's sums of pairs are smaller than the pairs' factors."""
        return self.width <= steps * self.rows

    def symbols_to_count(self, steps: int, dtype: DTypeLike) -> int:
        """Return the padded number of symbols if a program has room to count them, and otherwise 0."""
        symbols = max(round_up(self.entries - 1), _LEAST_TILE if self.on_tensor_cores else 1)
        size = symbols * self.width * (1 if self.on_tensor_cores else self.rows) * np.dtype(dtype).itemsize
        has_room = size <= 128 * self.warps * _REGISTERS_TO_COUNT and symbols <= steps * self.rows
        return symbols if self.form == "table" and has_room else 0


class _Build(NamedTuple):
    """All that a kernel's machine code depends on. Sizes are passed in an array, so none is among it."""

    name: str
    warps: int
    inputs: tuple[np.dtype, ...]
    outputs: tuple[np.dtype, ...]
    constants: tuple[tuple[str, Hashable], ...]

    def kernel(self) -> object:
        module, name = self.name.split(".")
        return getattr(importlib.import_module(f"hmmfix.kernels.triton.{module}"), name)


def _backend_options() -> dict[str, Hashable]:
    options: dict[str, Hashable] = {"enable_fp_fusion": True}  # Newer Tritons warn if it is left open.
    # Triton writes PTX for its own assembler, but JAX's, which may be older, is the one that reads it.
    is_recent = float(getattr(jax.local_devices()[0], "compute_capability", 9)) >= 10
    return options | {"ptx_version": 90 if is_recent else 87}


def _call(
    build: _Build, arrays: Sequence[Array], shapes: Sequence[tuple[int, ...]], grid: int
) -> list[Array]:
    """`arrays` are the sizes and the inputs, and then any outputs that are to be written over."""
    import jax_triton

    inputs, written = arrays[: 1 + len(build.inputs)], list(map(jax.new_ref, arrays[1 + len(build.inputs) :]))
    fresh = jax_triton.triton_call(
        *inputs,
        *written,
        kernel=build.kernel(),
        out_type=[] if written else list(map(jax.ShapeDtypeStruct, shapes, build.outputs, strict=True)),
        grid=grid,
        name=build.name,
        num_warps=build.warps,
        num_stages=1,
        backend_options=_backend_options(),
        **dict(build.constants),
    )
    return fresh or list(map(jax.freeze, written))


def _launch(
    build: _Build,
    arrays: Sequence[Array | np.ndarray],
    shapes: Sequence[tuple[int, ...]],
    sizes: Sequence[int],
    programs: int,
) -> list[Array]:
    """Launch a kernel for one model, or under `vmap` for many. With no sizes it touches nothing."""

    # This also hides the call from the removal of dead code, which jax-triton 0.4.1 fails on JAX 0.12.
    @custom_vmap
    def for_each_model(*arrays: Array) -> list[Array]:
        models = len(arrays[0])
        all_sizes = jnp.array([models, *sizes] if sizes else [0], jnp.int32)
        return _call(build, (all_sizes, *arrays), [(models, *shape) for shape in shapes], models * programs)

    @for_each_model.def_vmap
    def as_more_models(size: int, is_batched: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        whole = (
            array if has_axis else jnp.broadcast_to(array, (size, *array.shape))
            for array, has_axis in zip(arrays, is_batched, strict=True)
        )
        found = for_each_model(*(lax.collapse(array, 0, 2) for array in whole))
        return [array.reshape(size, -1, *array.shape[1:]) for array in found], [True] * len(found)

    return [array[0] for array in for_each_model(*(array[None] for array in arrays))]


def _idle(build: _Build) -> Callable[[], list[Array]]:
    arrays = [np.zeros(4, dtype) for dtype in build.inputs]
    return lambda: _launch(build, arrays, [(4,)] * len(build.outputs), (), 1)


def _launch_idle(build: _Build) -> None:
    with jax.enable_x64(True):
        jax.block_until_ready(jax.jit(_idle(build))())


@functools.cache
def _can_build(build: _Build) -> bool:
    """Build and launch a kernel now, since inside the caller's program a failure could not be caught.

    The real launch finds the code cached. A new thread has none of the caller's traces, meshes or settings.
    """
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_launch_idle, build).exception()
    if error is not None:
        warnings.warn(
            f"the GPU kernel {build.name} cannot run here, so hmmfix uses slower scans: {error!r:.500}",
            stacklevel=1,
        )
    return error is None


def unset[T](shapes: T) -> T:
    """Return arrays for a loop to overwrite. Zeroing them would cost a GPU as much as filling them."""
    return jax.tree.map(
        lambda leaf: (jnp.zeros if backend.on_cpu() else lax.empty)(leaf.shape, leaf.dtype), shapes
    )


def run(
    name: str,
    arrays: Sequence[Array | None],
    outputs: Sequence[Like],
    sizes: Sequence[int],
    programs: int,
    warps: int,
    into: Sequence[Array] = (),
    /,
    **constants: Hashable,
) -> list[Array]:
    """Run a kernel of `kernels/triton`, or raise `CannotBuild`. It has a `vmap`, but no derivative.

    With `into`, the outputs start from those arrays, and take their memory.
    """
    given = [jnp.zeros(*UNUSED) if array is None else array for array in arrays]
    dtypes = tuple(array.dtype for array in given), tuple(np.dtype(dtype) for _, dtype in outputs)
    build = _Build(name, warps, *dtypes, tuple(constants.items()))
    if not (programs and all(math.prod(shape) for shape, _ in outputs) and _can_build(build)):
        raise CannotBuild(name)
    return _launch(build, [*given, *into], [shape for shape, _ in outputs], sizes, programs)
