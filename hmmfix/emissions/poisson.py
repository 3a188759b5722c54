"""Counts."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.emissions.base import Counted, Limits, Scorer, column_sums, not_whole_below, ratio


class Poisson(Counted):
    """Counts with mean `rates[d]`, or vectors of independent counts with means `rates[d, D]`."""

    rates: Float[Array, "d *D"]

    def __init__(self, rates: Any) -> None:
        rates = parameters.as_real("rates", rates)
        if rates.ndim not in (1, 2):
            raise ValueError(f"rates must have shape [states] or [states, columns], not {rates.shape}")
        parameters.reject("rates", rates, rates < 0, "a rate cannot be negative")
        self.rates = parameters.store(rates)

    @property
    def num_states(self) -> int:
        return len(self.rates)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.rates.shape[1:]

    def scorer(self) -> Scorer:
        # The three terms are each about x log x and nearly cancel, which float32 cannot afford.
        rates = self.rates.reshape(1, self.num_states, -1).astype(parameters.widest_float())
        log_rates = jnp.log(jnp.where(rates > 0, rates, 1))

        def score(x: Array) -> Array:
            x = x.reshape(len(x), 1, -1).astype(rates.dtype)
            counts = jnp.nan_to_num(x)
            logs = counts * log_rates - rates - jax.lax.lgamma(counts + 1)
            logs = jnp.where((rates == 0) & (counts > 0), -jnp.inf, logs)
            return jnp.where(jnp.isnan(x), 0, logs).sum(-1)

        return score

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return jax.random.poisson(key, self.rates[states])

    def statistics(self, x: Array, weights: Float[Array, "n d"]) -> tuple[Array, ...]:
        return column_sums(weights, ~jnp.isnan(x), x)

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        weight, total = (sums.reshape(self.rates.shape) for sums in statistics)
        # A state that has seen only zeros must not make a later count impossible.
        least = jnp.where(self.rates > 0, limits.smoothing / jnp.maximum(weight, 1) / 1e3, 0)
        return self.evolve(rates=jnp.maximum(ratio(total, weight, self.rates), least))

    def to_unconstrained(self) -> Array:
        return jnp.maximum(parameters.safe_log(self.rates), parameters.ZERO_LOGIT)

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(rates=jnp.exp(params))

    @property
    def support(self) -> str:
        return "a count (0, 1, 2, ...), or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(not_whole_below(x, jnp.inf))
