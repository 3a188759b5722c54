"""Yes or no."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.emissions.base import (
    Counted,
    Limits,
    Scorer,
    column_sums,
    log_dirichlet,
    normalised_counts,
    not_whole_below,
    sum_over_columns,
)
from hmmfix.pytree import is_traced


class Bernoulli(Counted):
    """A 1 with probability `probs[d]`, or a vector of independent bits with `probs[d, D]`."""

    def __init__(self, probs: Any) -> None:
        probs = parameters.as_real("probs", probs)
        if probs.ndim not in (1, 2):
            raise ValueError(f"probs must have shape [states] or [states, columns], not {probs.shape}")
        parameters.reject("probs", probs, (probs < 0) | (probs > 1), "a probability lies between 0 and 1")
        # Both outcomes are stored, since 1 - 1e-9 is 1 in float32.
        outcomes = (jnp if is_traced(probs) else np).stack([1 - probs, probs], -1)
        self._outcomes, self._tail = parameters.store_probabilities("probs", outcomes)

    def __repr__(self) -> str:
        return f"Bernoulli(probs={self.probs!r})"

    @property
    def probs(self) -> Float[Array, "d *D"]:
        return self._outcomes[..., 1]

    @property
    def stored(self) -> tuple[Array, Array]:
        """The probabilities of 0 and of 1 and their tail, as `hmmfix.parameters` takes them."""
        return self._outcomes, self._tail

    @property
    def num_states(self) -> int:
        return len(self._outcomes)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._outcomes.shape[1:-1]

    def scorer(self) -> Scorer:
        logs = parameters.log_with_tail(*self.stored)

        def term(x: Array, log_no: Array, log_yes: Array) -> Array:
            return jnp.where(x == 1, log_yes, 0) + jnp.where(x == 0, log_no, 0)

        return lambda x: sum_over_columns(term, x, logs[..., 0], logs[..., 1])

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return jax.random.bernoulli(key, self.probs[states]).astype(jnp.int32)

    def statistics(self, x: Array, weights: Float[Array, "n d"]) -> Float[Array, "d *D 2"]:
        return jnp.stack(column_sums(weights, x == 0, x == 1), -1).reshape(self._outcomes.shape)

    def maximise(self, statistics: Float[Array, "d *D 2"], limits: Limits) -> Self:
        outcomes, tail = normalised_counts(statistics, limits.pseudo_counts(2), self.stored)
        return self.evolve(_outcomes=outcomes, _tail=tail)

    def log_prior(self, limits: Limits) -> Array:
        return log_dirichlet(limits.pseudo_counts(2), parameters.log_with_tail(*self.stored))

    def to_unconstrained(self) -> Array:
        return parameters.to_logits(*self.stored)

    def from_unconstrained(self, params: Array) -> Self:
        outcomes, tail = parameters.from_logits(params)
        return self.evolve(_outcomes=outcomes, _tail=tail)

    @property
    def support(self) -> str:
        return "0 or 1, or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(not_whole_below(x, 2))
