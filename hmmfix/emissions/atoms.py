"""Finding the values that repeat exactly because they are a regime of their own.

A pump that is off reads exactly 0, and a state may rightly shrink onto that. A heap that rounding has made
inside a cluster looks the same to the likelihood, but is no state. Only the data around it tells which.
"""

import numpy as np

MOST_ATOMS = 32
# Fewer ties than this can come about by chance.
_LEAST_COUNT = 5
# A value stands apart on one side if the gap there is wider than the stretch that holds this many points.
_NEIGHBOURS = 10
# At the edge of a cluster, it must be this many times commoner than the values next to it.
_DOMINANCE = 4
# A value is held if it is followed by itself this often.
_HELD = 0.75


def find_atoms(column: np.ndarray, states: int) -> np.ndarray:
    """Return the values that may get a state, commonest first. The column is in time order, NaN in gaps."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")
    if len(values) <= states:
        return values[commonest[:MOST_ATOMS]]
    is_repeat = column[1:] == column[:-1]
    repeated = values.searchsorted(column[1:][is_repeat])
    repeats = np.bincount(repeated, minlength=len(values))
    is_held = repeats >= _HELD * counts
    if len(values) <= 2 * states and is_held.all():  # A few set points, however they are spaced.
        return values[commonest[:MOST_ATOMS]]

    def is_atom(at: int) -> bool:
        near = slice(max(at - _NEIGHBOURS, 0), at + _NEIGHBOURS + 1)
        resolution = np.median(np.diff(values[near]))
        sides = [(values[at:], counts[at:]), (-values[at::-1], counts[at::-1])]
        crowded = [side[1][1:4].max() for side in sides if not _stands_apart(*side, resolution)]
        if len(crowded) == 2:  # Inside a cluster, only a stuck reading among values that never tie.
            return bool(is_held[at] and max(crowded) <= 2)
        return all(counts[at] >= _DOMINANCE * count for count in crowded)

    candidates = commonest[: 4 * MOST_ATOMS]
    return values[
        [at for at in candidates.tolist() if counts[at] >= _LEAST_COUNT and is_atom(at)][:MOST_ATOMS]
    ]


def _stands_apart(values: np.ndarray, counts: np.ndarray, resolution: float) -> bool:
    """Tell whether the first of these rising values is well clear of the others."""
    if len(values) == 1:
        return True
    reach = int(np.searchsorted(np.cumsum(counts[1 : _NEIGHBOURS + 2]), _NEIGHBOURS + 1))
    reach = min(reach + 1, len(values) - 1)
    return bool(values[1] - values[0] > max(values[reach] - values[1], 1.5 * resolution))
