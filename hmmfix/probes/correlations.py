"""How the channels' series correlate with each other and with themselves."""

import numpy as np
import scipy.fft
from numpy.typing import ArrayLike

from hmmfix.extras import import_extra

from .arrays import as_hidden

# Float64 copies are made a piece at a time, so that memory stays near the size of the input.
_ROWS_AT_ONCE, _CHANNELS_AT_ONCE = 4096, 16


def _series(hidden: ArrayLike) -> np.ndarray:
    """Return A[i, channel], where i = (sequence * positions + position) * layers + layer."""
    hidden = as_hidden(hidden)
    return hidden.reshape(-1, hidden.shape[-1])


def coherence(hidden: ArrayLike) -> np.ndarray:
    """Return C[j, k] = sum_i A[i, j] A[i, k], neither centred nor scaled."""
    series = _series(hidden)
    total = np.zeros((series.shape[1],) * 2)
    for start in range(0, len(series), _ROWS_AT_ONCE):
        rows = series[start : start + _ROWS_AT_ONCE].astype(np.float64)
        total += rows.T @ rows
    return total


def cross_terms(matrix: np.ndarray) -> np.ndarray:
    """Return a coherence matrix's entry for each pair of different channels: what its histogram counts."""
    return matrix[np.tril_indices(len(matrix), -1)]


def autocorrelation(hidden: ArrayLike, max_delay: int | None = None) -> np.ndarray:
    """Return R[j, d] = sum_i A[i, j] A[i + d, j], with A zero past its end, for d up to `max_delay`."""
    series = _series(hidden)
    if max_delay is not None and max_delay < 0:
        raise ValueError(f"max_delay must not be negative, but is {max_delay}")
    delays = len(series) if max_delay is None else min(max_delay + 1, len(series))
    size = scipy.fft.next_fast_len(len(series) + delays - 1, real=True)  # Long enough not to wrap around.
    result = np.empty((series.shape[1], delays))
    for start in range(0, len(result), _CHANNELS_AT_ONCE):
        channels = slice(start, start + _CHANNELS_AT_ONCE)
        spectrum = scipy.fft.rfft(np.ascontiguousarray(series[:, channels].T, np.float64), size)
        result[channels] = scipy.fft.irfft(spectrum.real**2 + spectrum.imag**2, size)[:, :delays]
    return result


def channel_map(curves: ArrayLike, seed: int = 0) -> np.ndarray:
    """Return a t-SNE map `[channels, 2]` of autocorrelation curves `[channels, delays]`."""
    curves = np.asarray(curves)
    if curves.ndim != 2 or min(curves.shape) < 2:
        raise ValueError(f"a map needs at least 2 channels by 2 delays, not {list(curves.shape)}")
    spread = curves.std(0).max()
    if spread == 0:
        return np.zeros((len(curves), 2))  # t-SNE divides by the spread.
    perplexity = min(30.0, max(1.0, (len(curves) - 1) / 3))
    # Channels are few, and the approximate method's OpenMP threads crawl when the cores are busy.
    tsne = import_extra("sklearn.manifold").TSNE(perplexity=perplexity, method="exact", random_state=seed)
    return tsne.fit_transform(curves / spread)
