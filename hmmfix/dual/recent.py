"""Explaining the end of a long sequence from its recent past.

In a chain that forgets, the backward equation's solution fades, and once it has, no earlier step can
contribute. What comes before then only has to be filtered, which the block solver does at a batch's speed.
"""

import numpy as np

from hmmfix.alphabet import MISSING
from hmmfix.data.arrays import AnyArray
from hmmfix.data.batch import Group
from hmmfix.dual.attribution import Contributions, Question
from hmmfix.dual.inputs import run_rows
from hmmfix.engine import cutting, verbs
from hmmfix.engine.tile import Result, Rows
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_WINDOWS = (128, 1024, 16384, 262144)
# Under this many steps in all, three calls cost more than one that explains everything.
_WORTH_A_WINDOW = 4096


def _from_window(model: HMM, group: Group, function: AnyArray, window: int) -> Result | None:
    """Explain the last steps of each row, or return None if what came before them still counts."""
    values = np.asarray(group.values)
    recent, index = cutting.last_steps(Rows(values, group.lengths), window)
    gap = np.int8(MISSING) if model.emission.as_categorical() else np.float32(np.nan)
    seen, unseen = (
        run_rows(verbs.Continue(), model, Rows(earlier, group.lengths - recent.lengths), group)
        for earlier in (values, np.full(values.shape, gap, np.promote_types(values.dtype, gap.dtype)))
    )
    recent = recent._replace(by_row=Question(function, unseen.end), before=seen.end)
    try:
        found = run_rows(Contributions(), model, recent)
    except ValueError:
        return None  # A bad value is better reported by its position in the whole sequence.
    if (found.by_row.reach > np.finfo(model.dtype).eps ** 2 * np.abs(function).max(1)).any():
        return None
    contributions = np.zeros(values.shape[:2], model.dtype)
    contributions[index] = found.by_step
    return found._replace(by_step=contributions, log_likelihood=seen.log_likelihood + found.log_likelihood)


def explain_group(model: HMM, group: Group, function: AnyArray) -> Result:
    """Explain the expected value of `function[n, d]` after each row."""
    rows, (count, steps) = (
        Rows(group.values, group.lengths, by_row=Question(function)),
        group.values.shape[:2],
    )
    if count * steps >= _WORTH_A_WINDOW and not is_traced((model, rows)):
        for window in _WINDOWS:
            if steps >= 4 * window and (found := _from_window(model, group, function, window)):
                return found
    return run_rows(Contributions(), model, rows, group)
