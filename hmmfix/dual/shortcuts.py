"""The backward equation and N on long sequences, where a sweep would take one step at a time.

An arbitrary guess gives no bound on how an error grows. So each shortcut checks that it has changed no
more than rounding would, and otherwise returns None. The guess is in `rows.by_step`.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import PyTree

from hmmfix import memory
from hmmfix.alphabet import MISSING
from hmmfix.dual.inputs import run_rows
from hmmfix.engine import cutting, plan, strategy
from hmmfix.engine.tile import Recursion, Result, Rows, Tile, Verb
from hmmfix.model import HMM

_ROUNDING_STEPS = 32
_WINDOWS = (1024, 16384)
_ADVICE = "pass fewer or shorter sequences at a time"


@dataclass(frozen=True)
class _Validate(Verb):
    """Nothing but the check of the observations that comes with every verb."""

    recursion = Recursion.UNCHECKED

    def run(self, tile: Tile) -> Result:
        return Result()


def can_take(model: HMM, rows: Rows) -> bool:
    """Leave a bad value to the sweep, which names it by its position in the whole sequence."""
    values, guess = rows.values, rows.by_step
    if not (values.size and np.abs([guess.min(), guess.max()]).max() <= np.finfo(model.dtype).max):
        return False
    if (symbols := model.emission.as_categorical()) is not None and values.dtype.kind in "iu":
        return bool(values.min() >= MISSING and values.max() < symbols.num_symbols)
    try:
        run_rows(_Validate(), model, Rows(values, rows.lengths))
    except ValueError:
        return False
    return True


def map_in_blocks(verb: Verb, model: HMM, rows: Rows) -> PyTree:
    """Apply N to overlapping blocks side by side, and join them if they agree where they meet."""
    if not strategy.forgets_quickly(model):  # What slips through each join would add up.
        return None
    (count, steps), d = rows.values.shape[:2], model.num_states
    for blocks in filter(None, (plan.blocks(count, steps, d, slow) for slow in (False, True))):
        overlap = 2 * blocks.run_up
        memory.require(4 * rows.by_step.size * model.dtype.itemsize, "N(beliefs) in blocks", _ADVICE)
        found = run_rows(verb, model, cutting.cut(rows, blocks.length, overlap))
        nu = np.asarray(found.by_step).reshape(count, -1, blocks.length + overlap, d)
        ended, begun = nu[:, :-1, -1], nu[:, 1:, overlap - 1]
        rounding = _ROUNDING_STEPS * np.finfo(nu.dtype).eps * (abs(ended) @ np.asarray(model.transition))
        if np.isfinite(found.by_row).all() and (abs(begun - ended) <= rounding).all():
            return cutting.join(nu, steps, overlap)
    return None


def solve_recent(verb: Verb, model: HMM, rows: Rows) -> PyTree:
    """Solve the last steps alone, if y has become constant within them: it then stays so, with no control."""
    count, steps = rows.values.shape[:2]
    for window in (window for window in _WINDOWS if steps >= 8 * window):
        recent, index = cutting.last_steps(rows, window)
        found, starts = run_rows(verb, model, recent), np.asarray(rows.lengths - recent.lengths)
        is_done = (found.by_row == 0) | ((starts == 0) & np.isfinite(found.by_row))
        if is_done.all():
            memory.require((rows.by_step.size + count * steps) * model.dtype.itemsize, "`y`", _ADVICE)
            y = np.zeros((count, steps + 1, model.num_states), model.dtype)
            u = np.zeros((count, steps), model.dtype)
            u[index] = found.by_step.u
            for row, start, solved in zip(y, starts, np.asarray(found.by_step.y), strict=True):
                row[:start], row[start : start + len(solved)] = solved[0], solved
            return found.by_step._make((y, u))
    return None
