"""The lens: read every layer as if it were the last."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from .arrays import as_hidden

_POSITIONS_AT_ONCE = 64  # GPT-2 has 50,257 logits for each position and layer.


class Lens(NamedTuple):
    kl_by_layer: np.ndarray  # [layers], the mean of KL(last layer || this layer) in nats
    next_token: np.ndarray  # [layers, V], each layer's distribution after the very last position

    @property
    def monotone(self) -> bool:
        """Whether no layer is further from the last than the one before it."""
        return bool(np.all(self.kl_by_layer[1:] <= self.kl_by_layer[:-1]))


def lens(hidden: ArrayLike, read: Callable[[np.ndarray], ArrayLike]) -> Lens:
    """Compare each layer's next-token distribution with the last's; `read` turns states into logits."""
    hidden = as_hidden(hidden)
    states = hidden.reshape(-1, *hidden.shape[2:])
    total = np.zeros(states.shape[1])
    for start in range(0, len(states), _POSITIONS_AT_ONCE):
        log_p = log_softmax(np.asarray(read(states[start : start + _POSITIONS_AT_ONCE]), np.float64), axis=-1)
        last = log_p[:, -1:]
        # A token that the last layer rules out adds nothing, even where another layer does so too.
        gap = np.subtract(last, log_p, out=np.zeros_like(log_p), where=last > -np.inf)
        total += np.einsum("tv,tlv->l", np.exp(last[:, 0]), gap)
    return Lens(total / len(states), np.exp(log_p[-1]))
