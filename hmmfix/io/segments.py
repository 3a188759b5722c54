"""Runs of one state."""

from typing import NamedTuple

import numpy as np


class Segments(NamedTuple):
    """Each run's sequence, its steps from `start` up to but not including `end`, and its state."""

    sequence: np.ndarray
    start: np.ndarray
    end: np.ndarray
    state: np.ndarray


def segments(path: np.ndarray, bounds: np.ndarray | None = None) -> Segments:
    """Return the runs of a path, or of several laid end to end and cut at `bounds`, counted from 0."""
    path = np.asarray(path)
    bounds = np.array([0, len(path)]) if bounds is None else bounds
    edges = np.union1d(np.flatnonzero(path[1:] != path[:-1]) + 1, bounds)
    sequence = np.searchsorted(bounds, edges[:-1], "right") - 1
    return Segments(sequence, edges[:-1] - bounds[sequence], edges[1:] - bounds[sequence], path[edges[:-1]])
