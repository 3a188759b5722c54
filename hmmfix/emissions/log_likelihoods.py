"""Log-likelihoods that the user computed."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool

from hmmfix.emissions.base import Emission, Scorer
from hmmfix.part import Layout, Limits, require_keys


class LogLikelihoods(Emission):
    """Each observation is its own log-likelihood in each of the states: `obs` is `[..., T, d]`.

    Gradients flow back into `obs`, so a network can produce it.
    """

    static = ("_num_states",)
    saved_as = "log-likelihoods"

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

    def statistics(self, x: Array, weights: Array) -> tuple[()]:
        return ()

    def maximise(self, statistics: tuple[()], limits: Limits) -> Self:
        return self

    def to_layout(self) -> Layout:
        return {"states": self._num_states}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "log-likelihoods", ["states"], [])
        return cls(int(layout["states"]))

    @property
    def support(self) -> str:
        return "a log-likelihood below +inf for each state, or all NaN"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(x == jnp.inf) | self._partly_missing(x)
