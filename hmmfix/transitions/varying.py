"""A known matrix for each step."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix import parameters
from hmmfix.kernels import backward
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.semirings import Semiring, einsum
from hmmfix.probabilities import Probabilities
from hmmfix.transitions.base import Tabular


class _VaryingMoves(Moves):
    def __init__(self, semiring: Semiring, matrices: Float[Array, "steps d d"]) -> None:
        super().__init__(semiring)
        self.matrices = matrices

    def after(self, t: StepNumber) -> Array:
        return lax.dynamic_index_in_dim(self.matrices, t)

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        return self.semiring.mixer(self.after(t)[0])(beliefs)

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self.semiring.mixer(self.after(t)[0].T)(values)

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        return self.semiring.rows(self.after(t)[0].T, states)


class Varying(Tabular):
    """`probs[t]` leads from the state behind `obs[t]` to the next, in every sequence."""

    saved_as = "varying"
    is_constant = False
    is_bare_array = True

    def __init__(self, probs: Any) -> None:
        probs = parameters.as_real("transition", probs)
        if probs.ndim != 3 or probs.shape[1] != probs.shape[2]:
            raise ValueError(f"transition must have shape [steps, states, states], not {probs.shape}")
        self._probs = Probabilities.of("transition", probs)

    def __repr__(self) -> str:
        return repr(self._probs.values)

    @property
    def num_moves(self) -> int:
        return self._probs.values.shape[-3]

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        return _VaryingMoves(semiring, semiring.numbers(self._probs))

    def lower_bound(self) -> Any:
        return super().lower_bound().min(0)

    def remaining(self, steps: int) -> Self:
        # The last step needs no matrix, but the sweep must have one.
        first = min(steps, self.num_moves - 1)
        return jax.tree.map(lambda array: np.asarray(array)[first:], self)

    def statistics(self, moves: Moves, posterior: backward.Posterior, weights: Array) -> Array:
        def counts(step: tuple[Array, Array, Array]) -> Array:
            return einsum("n,nij->ij", weights, backward.pairs(moves, *step))

        by_step = lax.map(counts, (posterior.steps, posterior.filtered, posterior.ratio))
        return (
            jnp.zeros(self._probs.values.shape, by_step.dtype).at[posterior.steps].add(by_step, mode="drop")
        )

    def move_counts(self, statistics: Array) -> Array:
        return statistics.sum(0)
