"""Running tiles from Python, on every CPU core, with NumPy between them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hmmfix import backend, memory
from hmmfix.data.arrays import AnyArray
from hmmfix.engine import cutting, plan
from hmmfix.engine.executor import Again, Pass, TileFunction
from hmmfix.engine.programs import STEP, TOTAL, Program, Signature, flatten, program_for
from hmmfix.engine.tile import Job, Recursion, Result, Rows
from hmmfix.model import HMM
from hmmfix.sizes import aligned

_POOL = ThreadPoolExecutor(plan.THREADS, "hmmfix")


class Host:
    """The executor for concrete values on the CPU. It compiles only the tiles that it comes to need."""

    xp = np

    def map(self, job: Job, model: HMM, rows: Rows) -> Result:
        """Run a job over any number of rows."""
        count, steps = rows.values.shape[:2]
        work = plan.work(job, model)
        # The underflow guard needs the whole sequence to show that what was flushed stays harmless.
        is_online = job.verb.recursion is Recursion.ONLINE
        can_resume = is_online and model.dynamics.can_be_cut and not job.semiring.guarded
        if can_resume and (shape := plan.time_tile(work, rows.lengths, steps)):
            return _run_in_time_tiles(job, model, rows, *shape)
        size, padded = plan.host_tile(work, count, steps, takes_beliefs=not job.verb.is_exact)
        parameters, model_layout = _flat(model)
        inputs, layout = flatten(rows)
        program = program_for(job, model_layout, layout, size, padded)
        if count <= size:
            return program.result([output.copy() for output in program.run(parameters, inputs)])
        return _run_in_tiles(program, [(parameters, inputs)])[0]

    def map_each(
        self, function: TileFunction, tasks: Sequence[tuple[PyTree, Rows]], size: int
    ) -> list[Result]:
        flat = [(flatten(parameters), flatten(rows)) for parameters, rows in tasks]
        (_, of_parameters), (_, of_rows) = flat[0]
        program = program_for(function, of_parameters, of_rows, size, tasks[0][1].values.shape[1])
        return _run_in_tiles(program, [(parameters[0], rows[0]) for parameters, rows in flat])

    def call[T](self, function: Callable[..., T], *arguments: PyTree) -> T:
        """Run a jitted function now, even while the caller is being traced."""
        with backend.eagerly():
            return jax.tree.map(np.asarray, function(*arguments))

    def repeat[T](self, step: Pass[T], state: T, again: Again[T]) -> tuple[T, Result]:
        """Run `state, result = step(state)`, and go on while `again(state, result)`."""
        while True:
            state, result = step(state)
            if not again(state, result):
                return state, result
            del result

    def retry(
        self, result: Result | None, applies: ArrayLike, run: Callable[[Rows], Result], rows: Rows
    ) -> Result:
        """Run the rows that have no answer yet. A strategy for concrete values always applies."""
        if result is None:
            return run(rows)
        doubted = np.flatnonzero(np.isnan(result.log_likelihood))
        if len(doubted) == len(rows.lengths):
            return run(rows)
        if len(doubted):
            redone = run(jax.tree.map(lambda array: array[doubted], rows))
            parts = (jax.tree.leaves(found._replace(totals=None)) for found in (result, redone))
            for target, part in zip(*parts, strict=True):
                target[doubted] = part
            return result._replace(totals=_add(result.totals, redone.totals))
        return result


def _run_in_tiles(program: Program, tasks: list[tuple[list[AnyArray], list[AnyArray]]]) -> list[Result]:
    """Share the tiles of all tasks, each flat parameters and rows of one shape, among the threads."""
    (count, steps), size = tasks[0][1][0].shape[:2], program.size

    def allocate(output: jax.ShapeDtypeStruct, extent: str) -> np.ndarray:
        if extent == TOTAL:
            return np.zeros(output.shape, output.dtype)
        leading = (count, program.length(output, steps)) if extent == STEP else (count,)
        return _empty(leading + output.shape[len(leading) :], output.dtype)

    def fill(tile: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
        task, start = tile
        (parameters, inputs), totals = tasks[task], []
        outputs = program.run(parameters, [array[start : start + size] for array in inputs])
        for target, output, extent in zip(wholes[task], outputs, program.extents, strict=True):
            if extent == TOTAL:
                totals.append((target, output))
            else:
                target[start : start + size] = output
        return totals

    wholes = [list(map(allocate, program.outputs, program.extents, strict=True)) for _ in tasks]
    tiles = [(task, start) for task in range(len(tasks)) for start in range(0, count, size)]
    backend.claim()  # A forked process would wait for ever on the pool.
    # Totals are added here, in order, so that they do not depend on which thread finishes first.
    for totals in (_POOL.map if len(tiles) > 1 else map)(fill, tiles):
        for target, output in totals:
            target += output
    return list(map(program.result, wholes))


def _run_in_time_tiles(job: Job, model: HMM, rows: Rows, size: int, steps: int) -> Result:
    """Run a forward verb in tiles that are wide and short, each starting where the one before it ended."""
    (count, length), states = rows.values.shape[:2], model.dynamics.num_substates
    ends = np.full((count, states), np.nan) if rows.before is None else rows.before.copy()
    parameters, model_layout = _flat(model)
    layout = flatten(rows._replace(before=ends))[1]
    program = program_for(job._replace(edges=True), model_layout, layout, size, steps)
    shapes = program.result(program.outputs).by_step
    by_step = jax.tree.map(lambda out: _empty((count, length, *out.shape[2:]), out.dtype), shapes)
    targets, totals, invalid = jax.tree.leaves(by_step), np.zeros(count), np.zeros(count, bool)

    def fill(start: int) -> None:
        part = slice(start, start + size)
        share = Rows(rows.values[part], rows.lengths[part])
        stop = length if job.edges else -(-int(share.lengths.max()) // steps) * steps
        for target in targets:
            target[part, stop:] = 0 if target.dtype.kind == "f" else -1
        for step in range(0, stop, steps):
            inputs = jax.tree.leaves(cutting.window(share, step, steps)._replace(before=ends[part]))
            result = program.result(program.run(parameters, inputs))
            for target, output in zip(targets, jax.tree.leaves(result.by_step), strict=True):
                target[part, step : step + steps] = output
            totals[part] += result.log_likelihood
            invalid[part] |= result.invalid
            ends[part] = result.end

    backend.claim()
    list(_POOL.map(fill, range(0, count, size)))
    return Result(totals, by_step, end=ends if job.edges else None, invalid=invalid)


def _flat(model: HMM) -> tuple[list[AnyArray], Signature]:
    """A program runs on the default device, so a model that a mesh has left elsewhere is fetched."""

    def fetch(leaf: AnyArray) -> AnyArray:
        return np.asarray(leaf) if getattr(leaf, "committed", False) else leaf

    def flat() -> tuple[list[AnyArray], Signature]:
        leaves, signature = flatten(model)
        return list(map(fetch, leaves)), signature

    return model.memo("flat", flat)


def _add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(np.add, a, b)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory.require(size, f"a result of shape {shape}", "pass fewer sequences at a time")
    return aligned(np.empty, shape, dtype)
