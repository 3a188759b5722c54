"""Known states, which become one more column of the observations: each state emits its own number."""

from typing import Any

import numpy as np

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.batch import Batch, as_array
from hmmfix.learn.survey import present


def attach(batch: Batch, labels: Any, states: int) -> tuple[Batch, tuple[str, ...] | None]:
    """Return the widened batch, and the states' names in order if the labels are names."""
    rows = [_array(row) for row in labels] if batch.form == "list" else [_array(labels)]
    known = present(np.concatenate([row.ravel() for row in rows]))
    names = None
    if known.dtype == object:
        names = tuple(sorted({str(label) for label in known.tolist() if label != MISSING}))
        if len(names) > states:
            raise ValueError(f"labels name {len(names)} states, but num_states is {states}")
        alphabet = Alphabet(names)
        rows = [alphabet.encode(row.ravel()).reshape(row.shape) for row in rows]
    numbers = [row.astype(np.float64) for row in rows]
    aligned = batch.align("labels", numbers if batch.form == "list" else numbers[0], ())
    groups = []
    for group, column in zip(batch.groups, aligned, strict=True):
        is_known = (np.arange(column.shape[1]) < group.lengths[:, None]) & ~np.isnan(column)
        column = np.where(is_known, column, MISSING)
        if (wrong := ~np.isin(column, np.arange(MISSING, states))).any():
            row, position = np.argwhere(wrong)[0]
            raise ValueError(
                f"sequence {group.numbers[row]}, position {position}: "
                f"the label is {column[row, position]:g}, "
                f"but it must be a state from 0 to {states - 1}, or -1 where unknown"
            )
        groups.append(group._replace(values=np.dstack([group.values, column])))
    return batch._replace(groups=groups), names


def _array(labels: Any) -> np.ndarray:
    return as_array(list(labels) if isinstance(labels, str) else labels)
