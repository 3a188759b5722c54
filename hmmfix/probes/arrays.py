"""The checks that every probe makes of its input."""

import numpy as np
from numpy.typing import ArrayLike


def as_hidden(hidden: ArrayLike) -> np.ndarray:
    """Return hidden states as `[sequences, positions, layers, channels]`; one sequence may lack the first."""
    hidden = np.asarray(hidden)
    if hidden.ndim not in (3, 4) or hidden.size == 0:
        raise ValueError(
            f"hidden states must be [sequences, positions, layers, channels], not {list(hidden.shape)}"
        )
    if not np.isfinite(hidden).all():
        where = np.argwhere(~np.isfinite(hidden))[0]
        raise ValueError(f"the hidden state at {where.tolist()} is {hidden[tuple(where)]}")
    return hidden if hidden.ndim == 4 else hidden[None]


def as_tokens(tokens: ArrayLike, hidden: np.ndarray) -> np.ndarray:
    """Return the tokens behind checked hidden states, as `[sequences, positions]`."""
    tokens = np.atleast_2d(tokens)
    if tokens.shape != hidden.shape[:2] or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"tokens must be integers {list(hidden.shape[:2])}, like the hidden states, "
            f"not {tokens.dtype} {list(tokens.shape)}"
        )
    return tokens
