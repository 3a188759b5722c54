"""The backward equation and N on long sequences, where a sweep would take one step at a time.

An arbitrary guess gives no bound on how an error grows. So each shortcut checks that it has changed no
more than rounding would, and otherwise returns None.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hmmfix import memory
from hmmfix.alphabet import MISSING
from hmmfix.data.batch import Group
from hmmfix.dual.inputs import last_steps
from hmmfix.engine import plan, strategy
from hmmfix.engine.tile import Result
from hmmfix.model import HMM
from hmmfix.sizes import pad_axes

Solve = Callable[[Group, np.ndarray], Result]
_ROUNDING_STEPS = 32
_WINDOWS = (1024, 16384)
_ADVICE = "pass fewer or shorter sequences at a time"


def can_take(model: HMM, values: np.ndarray, guess: np.ndarray) -> bool:
    """Leave a bad value to the sweep, which names it by its position in the whole sequence."""
    if values.dtype.kind not in "iu" or not values.size:
        return False
    are_symbols = values.min() >= MISSING and values.max() < model.require_symbols("N").num_symbols
    return are_symbols and np.abs([guess.min(), guess.max()]).max() <= np.finfo(model.dtype).max


def map_in_blocks(solve: Solve, model: HMM, group: Group, guess: np.ndarray) -> Any:
    """Apply N to overlapping blocks side by side, and join them if they agree where they meet."""
    if not strategy.forgets_quickly(model):  # What slips through each join would add up.
        return None
    (count, steps), d = group.values.shape, model.num_states
    for blocks in filter(None, (plan.blocks(count, steps, d, slow) for slow in (False, True))):
        length, run_up = blocks.length, 2 * blocks.run_up
        starts = np.arange(0, steps - run_up, length, dtype=np.int32)
        memory.require(4 * guess.size * model.dtype.itemsize, "N(beliefs) in blocks", _ADVICE)
        values, guesses = (_overlapping(a, len(starts), length, run_up) for a in (group.values, guess))
        lengths = np.clip(group.lengths[:, None] - starts, 0, length + run_up)
        found = solve(Group(values, lengths.ravel(), range(len(values))), guesses)
        nu = np.asarray(found.by_step).reshape(count, len(starts), -1, d)
        ended, begun = nu[:, :-1, -1], nu[:, 1:, run_up - 1]
        rounding = _ROUNDING_STEPS * np.finfo(nu.dtype).eps * (abs(ended) @ np.asarray(model.transition))
        if np.isfinite(found.by_row).all() and (abs(begun - ended) <= rounding).all():
            joined = np.empty((count, run_up + len(starts) * length, d), nu.dtype)
            joined[:, :run_up] = nu[:, 0, :run_up]
            for row, blocks_of_row in zip(joined, nu, strict=True):
                row[run_up:].reshape(-1, length, d)[:] = blocks_of_row[:, run_up:]
            return joined[:, :steps]
    return None


def _overlapping(array: np.ndarray, pieces: int, length: int, run_up: int) -> np.ndarray:
    padded = pad_axes(array, len(array), pieces * length + run_up)
    windows = np.moveaxis(sliding_window_view(padded, length + run_up, 1)[:, ::length], -1, 2)
    return windows.reshape(-1, *windows.shape[2:])


def solve_recent(solve: Solve, model: HMM, group: Group, guess: np.ndarray) -> Any:
    """Solve the last steps alone, if y has become constant within them: it then stays so, with no control."""
    count, steps = group.values.shape
    for window in (window for window in _WINDOWS if steps >= 8 * window):
        recent, starts, index = last_steps(group, window)
        found = solve(recent, guess[index])
        is_done = (found.by_row == 0) | ((starts == 0) & np.isfinite(found.by_row))
        if is_done.all():
            memory.require((guess.size + count * steps) * model.dtype.itemsize, "`y`", _ADVICE)
            y = np.zeros((count, steps + 1, model.num_states), model.dtype)
            u = np.zeros((count, steps), model.dtype)
            u[index] = found.by_step.u
            for row, start, solved in zip(y, starts, np.asarray(found.by_step.y), strict=True):
                row[:start], row[start : start + len(solved)] = solved[0], solved
            return found.by_step._make((y, u))
    return None
