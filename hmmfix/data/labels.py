"""Known states, which a fit reads as one more column of the observations: each state emits its own number."""

from typing import Any

import numpy as np

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.data.arrays import as_array
from hmmfix.data.batch import Batch


def attach(
    batch: Batch, labels: Any, states: int, position: int, state_names: tuple[str, ...] | None = None
) -> tuple[Batch, tuple[str, ...] | None]:
    """Insert the labels as the column at `position`. If they are names, return those too, in order.

    The order is that of a start's `state_names`, and otherwise the alphabet's.
    """
    rows = [_array(row) for row in labels] if batch.form == "list" else [_array(labels)]
    known = set().union(*(row.ravel().tolist() for row in rows if row.dtype == object))
    names = None
    if any(isinstance(label, str) for label in known):
        names = tuple(sorted(str(label) for label in known - {None, MISSING} if label == label))
        if state_names and (foreign := set(names) - set(state_names)):
            raise ValueError(f"the label {min(foreign)!r} is none of the start's state names")
        names = state_names or names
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
            row, step = np.argwhere(wrong)[0].tolist()
            raise ValueError(
                f"sequence {group.numbers[row]}, position {step}: the label is {column[row, step]:g}, "
                f"but it must be a state from 0 to {states - 1}, or -1 where unknown"
            )
        values = np.atleast_3d(group.values)
        groups.append(
            group._replace(values=np.dstack([values[..., :position], column, values[..., position:]]))
        )
    return batch._replace(groups=groups), names


def _array(labels: Any) -> np.ndarray:
    return as_array(list(labels) if isinstance(labels, str) else labels)
