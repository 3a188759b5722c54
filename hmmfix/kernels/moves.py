"""A transition in the numbers of a semiring: all that the recursions ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hmmfix.kernels.semirings import Semiring

StepNumber = Int[Array, ""]


class Moves(ABC):
    """The move from step t to the next, for each row. Beliefs are in the semiring's layout.

    A subclass needs only `after`. One with structure overrides the rest, so that a step costs what it needs.
    """

    # The one matrix of all steps and rows, if there is one. Matrix products and GPU kernels want it whole.
    matrix: Float[Array, "d d"] | None = None
    # The probability that a sequence ends after each state, if sequences end by chance.
    end: Float[Array, " d"] | None = None
    # If there are few, the states from which each is entered, in rising order, and the moves' weights.
    ways_in: tuple[Int[Array, "d k"], Float[Array, "d k"]] | None = None

    # If `forward` reaches only the states that can emit the next symbol: that symbol's law, `[rows, V]`, from
    # a step's number and its filtered probabilities, `[rows, d]`.
    next_symbols: Callable[[StepNumber, Array], Array] | None = None

    def __init__(self, semiring: Semiring) -> None:
        self.semiring = semiring

    @abstractmethod
    def after(self, t: StepNumber) -> Float[Array, "#rows d d"]:
        """Return the transition matrix of each row, or one for all."""

    def first(self, initial: Float[Array, " d"]) -> Float[Array, "#rows d"]:
        """Return the belief that each row starts from, given the model's initial law."""
        return initial[None]

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        """Return `beliefs @ A`."""
        return self._contract(self.after(t).mT, beliefs)

    def backward(self, t: StepNumber, values: Array) -> Array:
        """Return `A @ values`."""
        return self._contract(self.after(t), values)

    def whole(self, is_forward: bool, values: Array) -> Array:
        """`forward` or `backward` in a constant chain, for values that no state is without."""
        return (self.forward if is_forward else self.backward)(jnp.int32(0), values)

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        """Return `A[:, state]` for each row's state."""
        columns = jnp.take_along_axis(self.after(t), states[:, None, None], 2, mode="clip")
        return self.semiring.arrange(columns[..., 0])

    def _contract(self, matrices: Array, vectors: Array) -> Array:
        semiring = self.semiring
        terms = semiring.times(semiring.arrange(matrices.swapaxes(0, 1)), vectors[None])
        return semiring.arrange(semiring.total(terms).T)


class MatrixMoves(Moves):
    """One matrix for all steps and rows."""

    matrix: Float[Array, "d d"]

    def __init__(self, semiring: Semiring, matrix: Float[Array, "d d"]) -> None:
        super().__init__(semiring)
        self.matrix = matrix
        # Prepared here, outside the loop over steps.
        self._forward, self._backward = semiring.mixer(matrix), semiring.mixer(matrix.T)

    def after(self, t: StepNumber) -> Array:
        return self.matrix[None]

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        return self._forward(beliefs)

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self._backward(values)

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        return self.semiring.rows(self.matrix.T, states)
