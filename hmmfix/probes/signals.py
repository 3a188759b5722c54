"""Attention read backward from a test function, as signals y."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Readings(NamedTuple):
    """A transformer's and an HMM's accounts of one prediction: that `symbol` follows `tokens`."""

    tokens: np.ndarray  # [T]
    symbol: int
    attention: np.ndarray  # [blocks, T], from the last position, averaged over heads
    contributions: np.ndarray  # [T], the HMM's exact terms
    layer: int
    attention_signals: np.ndarray  # [T, width], y_1 to y_T of block `layer`
    hmm_signals: np.ndarray  # [T + 1, d], y_0 to y_T of the backward equation


def attention_signals(attention: ArrayLike, value: ArrayLike, mix: ArrayLike, test: ArrayLike) -> np.ndarray:
    """Return y[s] = sum_h attention[h, s] (L^h)^T f, where L^h is head h's value map followed by `mix`.

    `attention` is the row `[heads, s]` of one position t and `test` is f. Biases aside, the sublayer's
    output at t, tested against f, is the sum over s of its input at s tested against y[s].
    """
    attention, value, mix, test = (np.asarray(array, np.float64) for array in (attention, value, mix, test))
    width = len(mix)
    if test.shape != (width,):
        raise ValueError(f"the test function must be [{width}], not {list(test.shape)}")
    if attention.ndim != 2 or width % len(attention):
        raise ValueError(f"attention must be one position's row [heads, s], not {list(attention.shape)}")
    heads = len(attention)
    pulled_back = np.einsum("chv,hv->hc", value.reshape(width, heads, -1), (mix @ test).reshape(heads, -1))
    return attention.T @ pulled_back
