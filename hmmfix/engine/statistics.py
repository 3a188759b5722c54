"""What an E-step finds, from which both EM and the exact gradient follow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from hmmfix.model import HMM


class Statistics(NamedTuple):
    """Expected sums over the data. After the verb `Gradient`, `emission` holds the emission's gradient."""

    initial: Float[Array, " d"]
    transition: PyTree
    emission: PyTree

    def surrogate(self, model: HMM, by_gradient: bool = True) -> Array:
        """Return a function of the model that has the log-likelihood's gradient, by Fisher's identity."""
        of_emission: ArrayLike
        if by_gradient:
            of_emission = sum(jax.tree.leaves(jax.tree.map(_inner_product, self.emission, model.emission)))
        else:
            of_emission = model.emission.expected_log_likelihood(self.emission)
        of_transition = model.dynamics.expected_log_likelihood(self.transition)
        if model.dynamics.sets_initial:
            return of_transition + of_emission
        return model.initial_law.log_likelihood(self.initial) + of_transition + of_emission


def _inner_product(gradient: Array, parameter: Array) -> Array:
    return jnp.sum(gradient * parameter)
