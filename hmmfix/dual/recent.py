"""Explaining the end of a long sequence from its recent past.

In a chain that forgets, the backward equation's solution fades, and once it has, no earlier symbol can
contribute. What comes before then only has to be filtered, which the block solver does at a batch's speed.
"""

from typing import Any

import numpy as np

from hmmfix.alphabet import MISSING
from hmmfix.data.batch import Group
from hmmfix.dual.attribution import Explanation, Question
from hmmfix.dual.inputs import last_steps, run_group
from hmmfix.engine import verbs
from hmmfix.engine.tile import Result
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_WINDOWS = (128, 1024, 16384, 262144)
# Under this many steps in all, three calls cost more than one that explains everything.
_WORTH_A_WINDOW = 4096


def _from_window(model: HMM, group: Group, function: Any, window: int) -> Result | None:
    """Explain the last steps of each row, or return None if what came before them still counts."""
    values = np.asarray(group.values)
    recent, starts, index = last_steps(group, window)
    seen, unseen = (
        run_group(verbs.Continue(), model, group._replace(values=earlier, lengths=starts))
        for earlier in (values, np.full(values.shape, MISSING, np.promote_types(values.dtype, np.int8)))
    )
    try:
        found = run_group(
            Explanation(), model, recent, by_row=Question(function, unseen.end), before=seen.end
        )
    except ValueError:
        return None  # A bad value is better reported by its position in the whole sequence.
    if (found.by_row.reach > np.finfo(model.dtype).eps ** 2 * abs(function).max(1)).any():
        return None
    contributions = np.zeros(values.shape, model.dtype)
    contributions[index] = found.by_step
    return found._replace(by_step=contributions, log_likelihood=seen.log_likelihood + found.log_likelihood)


def explain_group(model: HMM, group: Group, function: Any) -> Result:
    """Explain the expected value of `function[n, d]` after each row."""
    if group.values.size >= _WORTH_A_WINDOW and not is_traced((model, group.values, group.lengths, function)):
        for window in _WINDOWS:
            if group.values.shape[1] >= 4 * window and (
                found := _from_window(model, group, function, window)
            ):
                return found
    return run_group(Explanation(), model, group, by_row=Question(function))
