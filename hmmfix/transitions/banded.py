"""Chains that move only to nearby states, at a cost that follows the width of the band."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from hmmfix import parameters
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.semirings import Semiring, einsum
from hmmfix.probabilities import Probabilities
from hmmfix.transitions.base import Tabular
from hmmfix.transitions.mixing import Mixing


class _BandedMoves(Moves):
    def __init__(self, semiring: Semiring, banded: "Banded") -> None:
        super().__init__(semiring)
        self.banded, self.offsets = banded, banded.offsets
        self.diagonals = [semiring.arrange(column[None]) for column in semiring.numbers(banded._probs).T]

    def shifted(self, values: Array, offset: int) -> Array:
        """Move each state's entry `offset` states up, filling in with zeros."""
        widths = [(0, 0, 0)] * values.ndim
        widths[self.semiring.state_axis] = (offset, -offset, 0)
        return lax.pad(values, jnp.array(self.semiring.zero, values.dtype), widths)

    def _sum(self, term: Any) -> Array:
        return functools.reduce(self.semiring.plus, map(term, self.offsets, self.diagonals))

    def after(self, t: StepNumber) -> Array:
        return self.semiring.numbers(self.banded.matrix())[None]

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        return self._sum(lambda offset, probs: self.shifted(self.semiring.times(beliefs, probs), offset))

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self._sum(lambda offset, probs: self.semiring.times(self.shifted(values, -offset), probs))

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        semiring = self.semiring
        is_state = jnp.arange(self.banded.num_states, dtype=states.dtype)[None] == states[:, None]
        indicator = jnp.where(is_state, semiring.one, semiring.zero).astype(semiring.dtype)
        return self.backward(t, semiring.arrange(indicator))


class Banded(Tabular):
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

    def options(self) -> dict[str, Any]:
        return {"offsets": self.offsets}

    def _spread(self, band: Any) -> Any:
        """Lay a table shaped like `probs` out as a `[d, d]` matrix."""
        targets, is_state = _places(self.num_states, self.offsets)
        is_target = (targets[..., None] == np.arange(self.num_states)) & is_state[..., None]
        return (band[..., None] * is_target).sum(-2)

    def matrix(self) -> Probabilities:
        return Probabilities(*map(self._spread, self._probs))

    def entries(self, dense: ArrayLike) -> ArrayLike:
        targets = _places(self.num_states, self.offsets)[0]
        return jnp.take_along_axis(jnp.asarray(dense), targets, 1) if np.ndim(dense) else dense

    def pseudo_counts(self, each: np.ndarray, sticky: float) -> np.ndarray:
        each = np.take_along_axis(each, _places(self.num_states, self.offsets)[0], 1) if each.ndim else each
        return np.broadcast_to(each + sticky * (np.array(self.offsets) == 0), self.probs.shape)

    def mixing(self) -> Mixing:
        return Mixing(may_forget=min(self.offsets) < 0 < max(self.offsets))

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        return _BandedMoves(semiring, self)

    def statistics(self, moves: _BandedMoves, posterior: Posterior, weights: Array) -> Array:  # type: ignore[override]
        semiring = moves.semiring

        def count(offset: int, probs: Array) -> Array:
            leaving = semiring.times(posterior.filtered, probs[None])
            pairs = semiring.to_probability(semiring.times(leaving, moves.shifted(posterior.ratio, -offset)))
            return einsum("tni,n->i", semiring.arrange(pairs), weights)

        return jnp.stack(list(map(count, self.offsets, moves.diagonals)), 1)

    def move_counts(self, statistics: Array) -> Array:
        return self._spread(statistics)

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


def _places(states: int, offsets: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the state that each entry of the band leads to, and whether there is such a state."""
    targets = np.arange(states)[:, None] + offsets
    return targets.clip(0, states - 1), (targets >= 0) & (targets < states)
