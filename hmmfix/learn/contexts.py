"""Starts for symbols, from the company that they keep.

Symbols with like neighbours share a class. A frequent class gets several states, told apart by what
the two symbols before it say about the one after.
"""

import numpy as np

from hmmfix.kmeans import k_means, nearest
from hmmfix.learn.tuning import CLONES_LEFT_TO_EM, CONTEXT_SYMBOLS, MANY_STATES


def pair_counts(first: np.ndarray, second: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return (
        np.bincount(first * columns + second, minlength=rows * columns).reshape(rows, columns).astype(float)
    )


def cluster(rng: np.random.Generator, counts: np.ndarray, k: int) -> np.ndarray:
    """Group rows of counts by Hellinger's distance, with each row shrunk toward the mean."""
    sizes = counts.sum(1)
    points = np.sqrt((counts + 2 * counts.sum(0) / sizes.sum()) / (sizes[:, None] + 2))
    return nearest(points, k_means(rng, points, k, sizes))


def _coarse(symbols: np.ndarray) -> np.ndarray:
    """Rank symbols by frequency, with all the rare ones sharing the last rank."""
    ranks = np.argsort(np.argsort(-np.bincount(symbols), kind="stable"))
    return np.minimum(ranks, CONTEXT_SYMBOLS - 1)[symbols]


def states_by_context(rng: np.random.Generator, symbols: np.ndarray, states: int) -> np.ndarray:
    """Assign a state to each of `symbols`, none of which is missing."""
    size, coarse = int(symbols.max()) + 1, _coarse(symbols)
    earlier, later = np.roll(coarse, 1), np.roll(coarse, -1)
    company = np.hstack([pair_counts(symbols, near, size, CONTEXT_SYMBOLS) for near in (earlier, later)])
    share = 1 if states <= 4 else rng.uniform(0.5, 1) if states <= MANY_STATES else rng.uniform(0.33, 0.42)
    used, count = len(np.unique(symbols)), int(np.ceil(share * states))
    classes = symbols if count >= used else cluster(rng, company, count)[symbols]
    classes = np.unique(classes, return_inverse=True)[1]

    claims = np.bincount(classes) ** 0.7
    copies = np.ones(len(claims), int)
    for _ in range(states - len(claims)):
        copies[np.argmax(claims / (copies + 0.5))] += 1
    assigned = (np.cumsum(copies) - copies)[classes]
    if states > CLONES_LEFT_TO_EM * len(claims):
        return assigned + rng.integers(copies[classes])
    histories = earlier * CONTEXT_SYMBOLS + np.roll(coarse, 2)
    for group in np.flatnonzero(copies > 1):
        places = np.flatnonzero(classes == group)
        contexts = np.unique(histories[places], return_inverse=True)[1]
        following = pair_counts(contexts, later[places], contexts.max() + 1, CONTEXT_SYMBOLS)
        assigned[places] += cluster(rng, following, copies[group])[contexts]
    return assigned
