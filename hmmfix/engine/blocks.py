"""The block fixed-point solver, which runs a long sequence at the speed of a batch.

Blocks run side by side from guessed boundaries, hand their ends to their neighbours, and repeat. The filter
never expands Hilbert's projective distance, nor the backward pass the L1 distance, so the sum of the
mismatches at the boundaries bounds the error.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from hmmfix.data.arrays import AnyArray
from hmmfix.engine import cutting, transfer
from hmmfix.engine.executor import Executor
from hmmfix.engine.plan import Blocks
from hmmfix.engine.tile import ByState, Job, Result, Rows
from hmmfix.engine.verbs import Score
from hmmfix.kernels.semirings import Scaled
from hmmfix.model import HMM

# Passes go on only while each cuts the error to this share, so a chain that never forgets wastes two.
_PROGRESS = 0.7


class _State(NamedTuple):
    before: AnyArray
    after: ByState
    error: AnyArray
    earlier_error: AnyArray
    passes: AnyArray | np.int32


def solve_in_blocks(executor: Executor, job: Job, model: HMM, rows: Rows, blocks: Blocks) -> Result:
    """Run a job by blocks. A sequence whose boundaries do not settle gets a NaN log-likelihood."""
    xp, d = executor.xp, model.dynamics.num_substates
    count, steps = rows.values.shape[:2]
    pieces = -(-steps // blocks.length)
    cut = cutting.cut(rows, blocks.length)
    in_use = cut.lengths.reshape(count, pieces) > 0
    start = xp.full((count, d), np.nan) if rows.before is None else rows.before
    tolerance = 1e-5 if model.dtype == np.float32 else 1e-12
    # Boundaries from transfer matrices have float64's digits, so what float32 loses in a block stays in it.
    roundings = 4 * blocks.length if job.semiring.dtype == np.float32 and not blocks.run_up else 16

    def by_sequence(array: AnyArray) -> AnyArray:
        return array.reshape(count, pieces, *array.shape[1:])

    def pass_forward(ends: AnyArray) -> AnyArray:
        return xp.concatenate([start[:, None], by_sequence(ends)[:, :-1]], 1).reshape(-1, d)

    def pass_backward(firsts: AnyArray) -> AnyArray:
        return xp.concatenate([by_sequence(firsts)[:, 1:], xp.zeros((count, 1, d))], 1).reshape(-1, d)

    def run_up(job: Job, start: int, before: AnyArray) -> Result:
        return executor.map(job, model, cutting.window(cut, start, blocks.run_up)._replace(before=before))

    def one_pass(state: _State) -> tuple[_State, Result]:
        result = executor.map(
            job._replace(edges=True), model, cut._replace(before=state.before, after=state.after)
        )
        before, after = pass_forward(result.end), None
        gaps = _projective_distance(xp, job, by_sequence(before)[:, 1:], by_sequence(state.before)[:, 1:])
        if job.verb.looks_back:
            after = pass_backward(result.first)
            gaps = gaps + by_sequence(xp.abs(after - state.after).sum(1))[:, :-1]
        rounding = (1 + job.verb.looks_back) * roundings * np.finfo(job.semiring.dtype).eps.item()
        error = xp.where(in_use[:, 1:], xp.maximum(gaps - rounding, 0), 0).sum(1)
        error = xp.where(xp.isfinite(by_sequence(result.log_likelihood)).all(1), error, np.nan)
        return _State(before, after, error, state.error, state.passes + 1), result

    def again(state: _State, _: Result) -> ArrayLike:
        improving = (state.error > tolerance) & (state.error < _PROGRESS * state.earlier_error)
        return improving.any() & (state.passes < blocks.most_passes)

    def guess_by_run_ups() -> tuple[AnyArray, AnyArray | None]:
        uniform = xp.full((count * pieces, d), -np.log(d))
        before = pass_forward(
            run_up(Job(Score(), job.semiring, True), blocks.length - blocks.run_up, uniform).end
        )
        if not job.verb.looks_back:
            return before, None
        return before, pass_backward(run_up(job._replace(edges=True, outputs=False), 0, before).first)

    before, after = (
        guess_by_run_ups() if blocks.run_up else transfer.boundaries(executor, job, model, cut, start)
    )
    unknown = xp.full(count, np.inf)
    guessed = _State(before, after, unknown, unknown, np.int32(0))
    state, result = (
        one_pass(guessed) if blocks.most_passes == 1 else executor.repeat(one_pass, guessed, again)
    )

    totals, within = result.totals, state.error <= tolerance
    # Totals cannot be taken apart by sequence, so all stand or fall together.
    settled = within if totals is None else within.all()
    if totals is not None:
        totals = jax.tree.map(lambda total: xp.where(settled, total, 0), totals)
    parts = jax.tree.map(by_sequence, result._replace(totals=None))
    final = xp.maximum(in_use.sum(1) - 1, 0)
    first, last, end = None, None, None
    if job.verb.needs_edges:
        first = jax.tree.map(lambda array: array[:, 0], parts.first)
        last, end = jax.tree.map(lambda array: array[xp.arange(count), final], (parts.last, parts.end))
    return Result(
        xp.where(settled, parts.log_likelihood.sum(1), np.nan),
        jax.tree.map(lambda array: cutting.join(array, steps), parts.by_step),
        jax.tree.map(lambda array: array.sum(1, dtype=np.float64).astype(array.dtype), parts.by_row),
        totals,
        first,
        last,
        end,
        parts.invalid.any(1),
    )


def _projective_distance(xp: ModuleType, job: Job, a: AnyArray, b: AnyArray) -> AnyArray:
    """Bound Hilbert's distance between log-beliefs. Shared zeros agree; a one-sided zero is far."""
    if isinstance(job.semiring, Scaled):  # The sweep's guard answers for what lies under this floor.
        floor = np.log(job.semiring.negligible)
        a, b = xp.maximum(a, floor), xp.maximum(b, floor)
    gap = xp.where(a == b, 0, a) - xp.where(a == b, 0, b)
    # A state that is far behind has a large logarithm, and as large a rounding error in any sweep.
    gap = xp.where((a < -50) & (abs(gap) < -1e-12 * a), 0, gap)
    return xp.clip(gap.max(-1), 0, 50) - xp.clip(gap.min(-1), -50, 0)
