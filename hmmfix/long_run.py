"""The long-run shares of time of a sparse chain, with no dense matrix."""

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

# The factors of a large, well-connected graph fill in, but such a chain soon settles under iteration.
_MOST_TO_FACTOR, _MOST_ITERATIONS = 2000, 2000


def shares_of_time(moves: scipy.sparse.csr_array, initial: np.ndarray) -> np.ndarray:
    """Return the share of each emitting state, starting from `initial`. Any further states are silent."""
    size, states = moves.shape[0], len(initial)
    # Going by the moves to other states keeps the digits that one minus a sticky diagonal would lose.
    others = scipy.sparse.csr_array(scipy.sparse.triu(moves, 1) + scipy.sparse.tril(moves, -1))
    others.eliminate_zeros()
    leaving = np.where(others.sum(1) > 0, others.sum(1), 1)
    jumps = scipy.sparse.csr_array(scipy.sparse.diags_array(1 / leaving) @ others)

    count, classes = csgraph.connected_components(jumps, connection="strong")
    sources, targets = jumps.nonzero()
    is_transient = np.isin(classes, classes[sources[classes[sources] != classes[targets]]])
    start = np.pad(initial, (0, size - states))
    absorbed = start + _visits(jumps, is_transient, start) @ jumps
    weights = np.bincount(classes, absorbed * ~is_transient, count)

    time = _stationary_jumps(jumps, classes, ~is_transient) / leaving
    time[states:] = 0
    totals = np.bincount(classes, time, count)
    return (time * (weights / np.where(totals > 0, totals, 1))[classes])[:states]


def _stationary_jumps(
    jumps: scipy.sparse.csr_array, classes: np.ndarray, is_closed: np.ndarray
) -> np.ndarray:
    """Return how often each state of a closed class is jumped to, up to a factor for each class."""
    if len(classes) > _MOST_TO_FACTOR:
        law, is_absorbing = is_closed * 1.0, jumps.sum(1) == 0
        for _ in range(_MOST_ITERATIONS):
            law, earlier = (law + law @ jumps + law * is_absorbing) / 2, law
            if (abs(law - earlier) <= 1e-14 * law).all():
                return law
    # Count the visits between two visits to one state of each class.
    is_anchor = np.zeros(len(classes), bool)
    is_anchor[np.unique(classes, return_index=True)[1]] = True
    is_anchor &= is_closed
    return is_anchor + _visits(jumps, is_closed & ~is_anchor, is_anchor @ jumps)


def _visits(jumps: scipy.sparse.csr_array, is_within: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the expected visits to some states, from `start` until the chain first leaves them."""
    within, visits = np.flatnonzero(is_within), np.zeros(len(start))
    if len(within):
        staying = scipy.sparse.eye_array(len(within)) - jumps[within][:, within]
        visits[within] = linalg.spsolve(scipy.sparse.csc_array(staying.T), start[within])
    return np.maximum(visits, 0)
