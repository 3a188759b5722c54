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
_WINDOWS_OF_MANY_STATES = (256, 1024, 4096, 16384, 262144)  # A model of text remembers for longer.
# Under this many steps in all, three calls cost more than one that explains everything.
_WORTH_A_WINDOW = 4096
_MANY_STATES, _GAPS_AT_ONCE = 1024, 32


def _unseen(model: HMM, values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the log of the state's law after this many gaps."""
    gap = np.int8(MISSING) if model.emission.as_categorical() else np.float32(np.nan)
    steps = values.shape[1] if model.num_states < _MANY_STATES else _GAPS_AT_ONCE
    gaps = np.full((len(values), steps, *values.shape[2:]), gap, np.promote_types(values.dtype, gap.dtype))
    law, runs = np.full((len(values), model.dynamics.num_substates), np.nan), -(-lengths // steps)
    # With many states a gap costs far more than a symbol, so this stops once a run of them changes nothing.
    for run in range(max(runs.max(), 1)):
        taken = np.where(run < runs, steps if run else lengths - (runs - 1) * steps, 0).astype(lengths.dtype)
        earlier, rows = law, Rows(gaps, taken, before=law if run else None)
        law = run_rows(verbs.Continue(), model, rows).end
        change = abs(np.exp(law) - np.exp(earlier)).sum(1)
        if (change * runs < np.finfo(model.dtype).eps).all():
            break
    return law


def _from_window(model: HMM, group: Group, function: AnyArray, window: int) -> Result | None:
    """Explain the last steps of each row, or return None if what came before them still counts."""
    values = np.asarray(group.values)
    recent, index = cutting.last_steps(Rows(values, group.lengths), window)
    earlier = group.lengths - recent.lengths
    seen = run_rows(verbs.Continue(), model, Rows(values, earlier), group)
    recent = recent._replace(by_row=Question(function, _unseen(model, values, earlier)), before=seen.end)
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
    is_large = model.num_states >= _MANY_STATES
    if (is_large or count * steps >= _WORTH_A_WINDOW) and not is_traced((model, rows)):
        for window in _WINDOWS_OF_MANY_STATES if is_large else _WINDOWS:
            if steps >= (2 if is_large else 4) * window and (
                found := _from_window(model, group, function, window)
            ):
                return found
    return run_rows(Contributions(), model, rows, group)
