"""Any state may follow any other."""

from typing import Any, Self

import numpy as np

from hmmfix import parameters
from hmmfix.probabilities import Probabilities
from hmmfix.transitions.base import Tabular


class Dense(Tabular):
    """One `[d, d]` matrix for every step."""

    saved_as = "dense"
    fit_names = {"dense": {}}
    is_exchangeable = True
    is_bare_array = True

    def __init__(self, probs: Any) -> None:
        probs = parameters.as_real("transition", probs)
        if probs.ndim != 2 or len(probs) != probs.shape[1]:
            raise ValueError(f"transition must have shape [states, states], not {probs.shape}")
        self._probs = Probabilities.of("transition", probs)

    def __repr__(self) -> str:
        return repr(self._probs.values)

    @classmethod
    def from_moves(cls, moves: np.ndarray, **options: Any) -> Self:
        return cls(moves)

    def permuted(self, order: np.ndarray) -> Self:
        return self.evolve(_probs=self._probs.take(np.ix_(order, order)))
