"""A first guess at each step's clone: contexts that predict alike share one."""

import numpy as np
from scipy import sparse

from hmmfix.learn import tuning
from hmmfix.learn.cloned.design import Design
from hmmfix.learn.cloned.kneser_ney import Level

_ROUNDS = 6


def guess_clones(
    rng: np.random.Generator, text: np.ndarray, grams: list[Level], design: Design
) -> np.ndarray:
    """Cluster each group's contexts by the law of the two groups that follow. Return a slot for each step."""
    contexts, offset = text, int(text.max()) + 1
    for ending_at, _ in grams[1:]:
        counts = np.bincount(ending_at)
        contexts = np.where(counts[ending_at] >= tuning.LEAST_CONTEXT_COUNT, offset + ending_at, contexts)
        offset += len(counts)
    groups, count = design.symbols.group[text], design.clones.count
    following = np.roll(groups, -1)
    futures = np.stack([following, (following + 1) * count + np.roll(groups, -2)], 1)
    slots, stops = np.zeros(len(text), np.int32), np.bincount(groups).cumsum()
    for places, size in zip(
        np.split(np.argsort(groups, kind="stable"), stops), design.clones.sizes, strict=False
    ):
        if len(places):
            rows = np.unique(contexts[places], return_inverse=True)[1]
            columns = np.unique(futures[places].ravel(), return_inverse=True)[1]
            counts = sparse.csr_array((np.ones(len(columns), np.float32), (rows.repeat(2), columns)))
            slots[places] = _cluster(rng, counts, size)[rows]
    return slots


def _cluster(rng: np.random.Generator, counts: sparse.csr_array, most: int) -> np.ndarray:
    """Spherical k-means on the roots of each row's shares, which is k-means by Hellinger's distance."""
    weights, rows = counts.sum(1), np.arange(counts.shape[0])
    points, count = (sparse.diags_array(1 / weights) @ counts).sqrt(), min(most, len(rows))
    centres = _seeds(rng, points, weights, count)
    for _ in range(_ROUNDS):
        nearest = (points @ centres.T).argmax(1)
        centres = (sparse.csr_array((weights, (nearest, rows)), (count, len(rows))) @ points).toarray()
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-9
    return nearest


def _seeds(rng: np.random.Generator, points: sparse.csr_array, weights: np.ndarray, count: int) -> np.ndarray:
    """Draw centres as k-means++ does, so that few are alike."""
    centres, distances = np.zeros((count, points.shape[1]), np.float32), np.ones(len(weights))
    for centre in centres:
        odds = (weights * distances.clip(1e-6)).cumsum()
        own = slice(*points.indptr[np.searchsorted(odds, rng.random() * odds[-1]) :][:2])
        centre[points.indices[own]] = points.data[own]
        distances = np.minimum(distances, 1 - points @ centre)
    return centres
