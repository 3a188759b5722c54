"""Tiles compiled ahead of time, which run at once even while the caller is being traced."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from hmmfix import backend, compiling
from hmmfix.compiling import Effort
from hmmfix.data.arrays import AnyArray
from hmmfix.engine.executor import TileFunction
from hmmfix.engine.tile import Job, Result, Rows
from hmmfix.kernels.semirings import MaxPlus, Semiring
from hmmfix.sizes import pad_axes

ROW, STEP, TOTAL = "row", "step", "total"
_FEW_TO_COPY = 24  # NumPy is slow to copy shorter runs of numbers.
# The host has a tile on each core, so XLA need not share a tile's small operations among threads too.
_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}
# Sums over states are short, and there the library that XLA would call is several times slower.
_FOR_SHORT_SUMS = _OPTIONS | {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# It also multiplies a few rows by a large matrix at half the speed of XLA's own product.
_FOR_FEW_ROWS = _OPTIONS | {"xla_cpu_experimental_ynn_fusion_type": ""}


class Signature(NamedTuple):
    """What a pytree's compiled code depends on: its structure, and each leaf's shape and dtype."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    def abstract(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves]


def flatten(tree: PyTree) -> tuple[list[AnyArray], Signature]:
    leaves, structure = jax.tree.flatten(tree)
    leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
    return leaves, Signature(structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))


def _extents(tree: Rows | Result, **special: str) -> list[str]:
    """Tell for each leaf whether it has an entry for each row, for each step too, or is a total."""
    return [special.get(name, ROW) for name, part in tree._asdict().items() for _ in jax.tree.leaves(part)]


def _options(job: TileFunction) -> dict[str, Any]:
    semiring = job.semiring if isinstance(job, Job) else None
    # A best path among many states takes maxima over a whole matrix, which that library does far faster.
    if isinstance(semiring, MaxPlus) and not (semiring.termwise or semiring.looped):
        return _OPTIONS
    return _FOR_FEW_ROWS if semiring and semiring.lean else _FOR_SHORT_SUMS


def _time_first_width(job: TileFunction, model: PyTree) -> tuple[int] | None:
    """Return the shape of a belief, if it is wide and the job sweeps it with the states last."""
    if not isinstance(job, Job):
        return None
    fewest = _FEW_TO_COPY if job.semiring.looped else Semiring.many_states
    return (model.num_states,) if model.num_states >= fewest else None


class Program:
    """A job compiled for one shape of tile. It takes and gives flat lists of arrays."""

    def __init__(self, job: TileFunction, model: Signature, rows: Signature) -> None:
        self._shapes = [shape for shape, _ in rows.leaves]
        self.size, self.steps = self._shapes[0][:2]

        def tile(parameters: list[AnyArray], inputs: list[AnyArray]) -> list[AnyArray]:
            given = model.structure.unflatten(parameters)
            result = job(given, rows.structure.unflatten(inputs))
            self.extents = _extents(result, by_step=STEP, totals=TOTAL)
            outputs, self._structure = jax.tree.flatten(result)
            self.outputs = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]
            # NumPy swaps the steps and the rows for nothing, as it copies the tile out.
            pairs, width = zip(outputs, self.extents, strict=True), _time_first_width(job, given)
            self._swapped = [extent == STEP and output.shape[2:] == width for output, extent in pairs]
            return self._swap(outputs)

        with backend.eagerly(), jax.set_mesh(None), jax.numpy_dtype_promotion("standard"):
            lowered = jax.jit(tile).lower(model.abstract(), rows.abstract())
            like = model.structure.unflatten(model.abstract())
            options = compiling.options(job.effort(like) if hasattr(job, "effort") else Effort.FULL)
            try:
                self._compiled = lowered.compile(options | _options(job))
            except jax.errors.JaxRuntimeError:  # XLA's options come and go, and these only add speed.
                self._compiled = lowered.compile()

    def _swap(self, outputs: list[Any]) -> list[Any]:
        pairs = zip(outputs, self._swapped, strict=True)
        return [output.swapaxes(0, 1) if is_swapped else output for output, is_swapped in pairs]

    def run(self, parameters: list[AnyArray], inputs: list[AnyArray]) -> list[np.ndarray]:
        """Run on inputs that may have fewer rows or steps than the tile, and cut the outputs to match."""
        count, steps = inputs[0].shape[:2]
        with backend.eagerly():
            outputs = self._compiled(
                parameters,
                [pad_axes(array, *shape) for array, shape in zip(inputs, self._shapes, strict=True)],
            )
        cut = []
        outputs = self._swap(list(map(np.asarray, outputs)))
        for output, like, extent in zip(outputs, self.outputs, self.extents, strict=True):
            output = output if extent == TOTAL else output[:count]
            cut.append(output[:, : self.length(like, steps)] if extent == STEP else output)
        return cut

    def length(self, output: jax.ShapeDtypeStruct, steps: int) -> int:
        """An output with a step more than the tile has a step more than the data."""
        return output.shape[1] - self.steps + steps

    def result(self, outputs: Sequence[AnyArray | jax.ShapeDtypeStruct]) -> Result:
        return jax.tree.unflatten(self._structure, outputs)


class _Slot:
    """Threads that need one program wait while the first of them compiles it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.program: Program | None = None


# Each program holds a hundred or more memory mappings, and Linux ends a process at 65,530.
@functools.lru_cache(maxsize=192)
def _slot(job: TileFunction, model: Signature, rows: Signature, _precision: str | None) -> _Slot:
    return _Slot()


@functools.lru_cache(maxsize=4096)
def _tiled(rows: Signature, size: int, steps: int) -> Signature:
    extents = _extents(rows.structure.unflatten(rows.abstract()), values=STEP, by_step=STEP)
    leaves = [
        ((size, steps, *shape[2:]) if extent == STEP else (size, *shape[1:]), dtype)
        for extent, (shape, dtype) in zip(extents, rows.leaves, strict=True)
    ]
    return Signature(rows.structure, tuple(leaves))


def program_for(job: TileFunction, model: Signature, rows: Signature, size: int, steps: int) -> Program:
    """Return the program for tiles of `size` x `steps` cut from such rows."""
    tiled = _tiled(rows, size, steps)
    slot = _slot(job, model, tiled, jax.default_matmul_precision.value)
    with slot.lock:
        slot.program = slot.program or Program(job, model, tiled)
        return slot.program
