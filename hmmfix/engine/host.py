"""Running tiles from Python, on every CPU core, with NumPy between them."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from hmmfix import memory
from hmmfix.engine import plan
from hmmfix.engine.tile import Job, Result, Rows
from hmmfix.model import HMM
from hmmfix.sizes import padded_length, round_up

_POOL = ThreadPoolExecutor(plan.THREADS, "hmmfix")


class Host:
    """The executor for concrete values on the CPU. It compiles only the tiles that it comes to need."""

    xp = np

    def map(self, job: Job, model: HMM, rows: Rows) -> Result:
        """Run a job over any number of rows."""
        count, steps = rows.values.shape[:2]
        padded = padded_length(steps, count, model.num_states)
        paths = plan.tile_paths(job, model, count, padded, plan.THREADS)
        paths = round_up(paths, 4 if paths * padded * model.num_states >= 1 << 20 else 1)
        starts = range(0, max(count, 1), paths)
        working = 2 * min(len(starts), plan.THREADS) * paths * plan.bytes_per_path(job, model, padded)
        memory.require(working, f"sweeping {steps:,} steps in one piece", "cut them into shorter sequences")

        leaves, signature = model.memo("signature", lambda: _signature(model))
        first = _tile(rows, 0, paths, padded)
        program = _compile(job, signature, _signature(first)[1], jax.default_matmul_precision.value)

        def run(tile: Rows) -> Result:
            with jax.enable_x64(True):
                return program(leaves, tile)

        if len(starts) == 1:
            return _trim(jax.tree.map(np.array, run(first)), count, padded - steps)

        shapes = program.out_info._replace(totals=None)
        whole = jax.tree.map(
            lambda out: _empty((count, *out.shape[1:]), out.dtype), shapes._replace(by_step=None)
        )
        whole = whole._replace(
            by_step=jax.tree.map(
                lambda out: _empty((count, out.shape[1] - padded + steps, *out.shape[2:]), out.dtype),
                shapes.by_step,
            )
        )

        def fill(start: int) -> Any:
            result = jax.tree.map(np.asarray, run(_tile(rows, start, paths, padded) if start else first))
            kept = _trim(result._replace(totals=None), min(paths, count - start), padded - steps)
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(kept), strict=True):
                target[start : start + paths] = part
            return result.totals

        return whole._replace(totals=functools.reduce(_add, _POOL.map(fill, starts)))

    def repeat(self, step: Callable[[Any], Any], state: Any, again: Callable[[Any, Any], Any]) -> Any:
        """Run `state, result = step(state)`, and go on while `again(state, result)`."""
        while True:
            state, result = step(state)
            if not again(state, result):
                return state, result
            del result

    def retry(self, result: Result | None, applies: Any, run: Callable[[Rows], Result], rows: Rows) -> Any:
        """Run the rows that have no answer yet, if this way of running them applies."""
        if not applies:
            return result
        doubted = None if result is None else np.flatnonzero(np.isnan(result.log_likelihood))
        if result is None or doubted is None:
            return run(rows)
        if len(doubted) == len(rows.lengths):
            return run(rows)
        if len(doubted):
            redone = run(jax.tree.map(lambda array: array[doubted], rows))
            parts = (jax.tree.leaves(found._replace(totals=None)) for found in (result, redone))
            for target, part in zip(*parts, strict=True):
                target[doubted] = part
            return result._replace(totals=_add(result.totals, redone.totals))
        return result

    def is_settled(self, result: Result | None) -> bool:
        """Tell whether every row is known to have its answer."""
        return result is not None and not np.isnan(result.log_likelihood).any()


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(np.add, a, b)


def _signature(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(tree)
    leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
    return leaves, (structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))


@functools.lru_cache(maxsize=512)
def _compile(job: Job, model_signature: Any, rows_signature: Any, _precision: Any) -> Any:
    """Compile ahead of time: the program then runs at once even while the caller is being traced."""
    (model_structure, model_leaves), (rows_structure, rows_leaves) = model_signature, rows_signature

    def tile(leaves: list[Any], rows: Rows) -> Result:
        return job(model_structure.unflatten(leaves), rows)

    with jax.enable_x64(True):
        rows = rows_structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in rows_leaves)
        return jax.jit(tile).lower([jax.ShapeDtypeStruct(*leaf) for leaf in model_leaves], rows).compile()


def _tile(rows: Rows, start: int, paths: int, steps: int) -> Rows:
    def cut(array: np.ndarray, *sizes: int) -> np.ndarray:
        part = array[start : start + paths]
        if part.shape[: len(sizes)] == sizes:
            return part
        padded = np.zeros(sizes + part.shape[len(sizes) :], part.dtype)
        padded[tuple(map(slice, part.shape[: len(sizes)]))] = part
        return padded

    timed = jax.tree.map(lambda array: cut(array, paths, steps), (rows.values, rows.by_step))
    lengths, *rest = jax.tree.map(lambda array: cut(array, paths), (rows.lengths, *rows[3:]))
    return Rows(timed[0], lengths, timed[1], *rest)


def _trim(result: Result, count: int, extra_steps: int) -> Result:
    by_step = jax.tree.map(lambda array: array[:count, : array.shape[1] - extra_steps], result.by_step)
    rest = jax.tree.map(lambda array: array[:count], result._replace(by_step=None, totals=None))
    return rest._replace(by_step=by_step, totals=result.totals)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate on a 64-byte boundary, from which JAX takes an array over without copying it."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory.require(size, f"a result of shape {shape}", "pass fewer sequences at a time")
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)
