"""Log-likelihoods that the user computed."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from hmmfix.emissions.base import Emission, Scorer


class LogLikelihoods(Emission):
    """Each observation is its own log-likelihood in each of the states: `obs` is `[..., T, d]`.

    Gradients flow back into `obs`, so a network can produce it.
    """

    static = ("_num_states",)

    def __init__(self, num_states: int) -> None:
        self._num_states = num_states

    def __repr__(self) -> str:
        return f"LogLikelihoods({self._num_states})"

    @property
    def num_states(self) -> int:
        return self._num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self._num_states,)

    def scorer(self) -> Scorer:
        return lambda x: jnp.where(jnp.isnan(x), 0, x)

    @property
    def support(self) -> str:
        return "a log-likelihood below +inf for each state, or all NaN"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(x == jnp.inf) | self._partly_missing(x)
