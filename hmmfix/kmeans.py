"""k-means, for the starts."""

import numpy as np


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.argmin((centres**2).sum(1) - 2 * points @ centres.T, 1)


def k_means(
    rng: np.random.Generator, points: np.ndarray, k: int, weights: np.ndarray | None = None, rounds: int = 6
) -> np.ndarray:
    """Return k centres, seeded by the greedy form of k-means++."""
    weights = np.ones(len(points)) if weights is None else weights
    norms, distances, chosen = (points**2).sum(1), np.full(len(points), np.inf), []
    odds = weights
    for number in range(k):
        cumulative = np.cumsum(odds if odds.any() else weights)
        tried = np.searchsorted(cumulative, cumulative[-1] * rng.random(3 if number else 1))
        options = np.clip(norms + norms[tried, None] - 2 * points[tried] @ points.T, 0, distances)
        best = np.argmin(options @ weights)
        distances, odds = options[best], options[best] * weights
        chosen.append(tried[best])
    centres = points[chosen]
    for _ in range(rounds):
        members = (nearest(points, centres) == np.arange(k)[:, None]) * weights
        sizes = members.sum(1, keepdims=True)
        centres = np.where(sizes > 0, members @ points / np.where(sizes > 0, sizes, 1), centres)
    return centres
