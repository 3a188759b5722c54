"""Can a linear map read the exact beliefs from a layer? Scored on sequences that the map never saw."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .arrays import as_hidden, as_tokens


class BeliefProbe(NamedTuple):
    """Held-out R^2 of each reading of the beliefs: 1 is exact, 0 is no better than their mean."""

    r2_by_layer: np.ndarray
    r2_all_layers: float  # one map from every layer at once
    r2_untrained_by_layer: np.ndarray | None
    r2_recent_linear: float  # a linear map from the last `recent` tokens
    r2_recent_table: float  # the mean belief after the same last `recent` tokens: any function of them
    recent: int
    exact: np.ndarray  # [held-out positions, d]
    decoded: np.ndarray  # the same positions, as read from the last layer


def _halves(array: np.ndarray) -> list[np.ndarray]:
    """Split by sequence, never by position, since neighbouring positions share their past."""
    return [half.reshape(half.shape[0] * half.shape[1], -1) for half in np.array_split(array, 2)]


def _r2(decoded: np.ndarray, exact: np.ndarray) -> float:
    return float(1 - ((decoded - exact) ** 2).sum() / ((exact - exact.mean(0)) ** 2).sum())


def _decode_linear(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    seen, unseen = _halves(features.astype(np.float64))
    centre = seen.mean(0)
    seen, unseen = seen - centre, unseen - centre
    # The cut drops directions that hold only float32 rounding, such as the one that a layer norm removes.
    slope = np.linalg.pinv(seen.T @ seen, rcond=1e-12, hermitian=True) @ (seen.T @ known)
    return unseen @ slope + known.mean(0)


def _decode_table(recent: np.ndarray, known: np.ndarray) -> np.ndarray:
    cases, index = np.unique(recent.reshape(-1, recent.shape[-1]), axis=0, return_inverse=True)
    seen, unseen = np.split(index.ravel(), [len(known)])
    totals = np.zeros((len(cases), known.shape[1]))
    np.add.at(totals, seen, known)
    counts = np.bincount(seen, minlength=len(cases))[:, None]
    return np.where(counts > 0, totals / np.maximum(counts, 1), known.mean(0))[unseen]


def probe_beliefs(
    hidden: ArrayLike,
    beliefs: ArrayLike,
    tokens: ArrayLike,
    untrained: ArrayLike | None = None,
    recent: int = 3,
) -> BeliefProbe:
    """Fit `beliefs` `[sequences, positions, d]` on the first half of the sequences and score on the second.

    The controls are the hidden states of an `untrained` model and the last `recent` tokens alone.
    """
    hidden, beliefs = as_hidden(hidden), np.asarray(beliefs, np.float64)
    tokens = as_tokens(tokens, hidden)
    if len(hidden) < 2:
        raise ValueError("at least 2 sequences are needed: one to fit on and one to hold out")
    if beliefs.ndim != 3 or beliefs.shape[:2] != tokens.shape or not np.isfinite(beliefs).all():
        raise ValueError(f"beliefs must be finite and {[*tokens.shape, 'd']}, not {list(beliefs.shape)}")
    if recent < 1:
        raise ValueError(f"recent must be at least 1, not {recent}")
    known, exact = _halves(beliefs)
    if np.ptp(exact, axis=0).max() < 1e-6:
        raise ValueError("the beliefs never change, so there is nothing for a probe to find")

    def score(features: np.ndarray) -> float:
        return _r2(_decode_linear(features, known), exact)

    def by_layer(states: np.ndarray) -> np.ndarray:
        as_tokens(tokens, states)
        return np.array([score(layer) for layer in np.moveaxis(states, 2, 0)])

    padded = np.pad(tokens.astype(np.int64), ((0, 0), (recent - 1, 0)), constant_values=-1)
    last_tokens = np.lib.stride_tricks.sliding_window_view(padded, recent, axis=1)
    return BeliefProbe(
        by_layer(hidden),
        score(hidden),
        None if untrained is None else by_layer(as_hidden(untrained)),
        score(last_tokens[..., None] == np.unique(tokens)),
        _r2(_decode_table(last_tokens, known), exact),
        recent,
        exact,
        _decode_linear(hidden[:, :, -1], known),
    )
