"""Chains that move only to nearby states, at a cost that follows the width of the band."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.probabilities import Probabilities
from hmmfix.transitions.base import Tabular
from hmmfix.transitions.graph import Graph, OnGraph


class Banded(OnGraph, Tabular):
    """`probs[i, k]` is the probability of moving from state i to state `i + offsets[k]`.

    A move that would leave the range of states must have probability 0.
    """

    static = ("offsets",)
    saved_as = "banded"
    fit_names = {"banded": {"offsets": (-1, 0, 1)}, "left-to-right": {"offsets": (0, 1)}}

    def __init__(self, probs: Any, offsets: Sequence[int]) -> None:
        probs = parameters.as_real("transition", probs)
        self.offsets = tuple(int(offset) for offset in offsets)
        if sorted(set(self.offsets)) != sorted(offsets) or probs.shape[1:] != (len(self.offsets),):
            raise ValueError(
                "offsets must be different whole numbers, one for each column of the probabilities, "
                f"but they are {tuple(offsets)} for the shape {probs.shape}"
            )
        leaves = ~_places(len(probs), self.offsets)[1] & (probs != 0)
        parameters.reject("transition", probs, leaves, "that move would leave the range of states")
        self._probs = Probabilities.of("transition", probs)

    def __repr__(self) -> str:
        return f"Banded(probs={self.probs!r}, offsets={self.offsets})"

    @property
    def probs(self) -> Float[Array, "d width"]:
        return self._probs.values

    @property
    def graph(self) -> Graph:  # type: ignore[override]
        return _graph(self.probs.shape[-2], self.offsets)

    def options(self) -> dict[str, Any]:
        return {"offsets": self.offsets}

    def entries(self, dense: ArrayLike) -> ArrayLike:
        return jnp.take_along_axis(jnp.asarray(dense), _places(self.num_states, self.offsets)[0], 1)

    @classmethod
    def from_moves(cls, moves: np.ndarray, offsets: Sequence[int] = (-1, 0, 1)) -> Self:  # type: ignore[override]
        targets, is_state = _places(len(moves), tuple(offsets))
        band = np.take_along_axis(moves, targets, 1) * is_state
        return cls(band / band.sum(1, keepdims=True), offsets)

    def numbering(self, guess: np.ndarray, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Line the states up in time if the chain cannot go back, and otherwise by their values."""
        keys, d = times if min(self.offsets) >= 0 else values, self.num_states
        means = np.bincount(guess, keys, d) / np.maximum(np.bincount(guess, minlength=d), 1)
        return np.argsort(np.argsort(means))


@functools.lru_cache(maxsize=16)
def _graph(states: int, offsets: tuple[int, ...]) -> Graph:
    targets, is_state = _places(states, offsets)
    return Graph(states, 0, [np.arange(states)], [np.where(is_state, targets, -1)])


def _places(states: int, offsets: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the state that each entry of the band leads to, and whether there is such a state."""
    targets = np.arange(states)[:, None] + offsets
    return targets.clip(0, states - 1), (targets >= 0) & (targets < states)
