"""Counts."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.alphabet import MISSING
from hmmfix.emissions.base import (
    Counted,
    Limits,
    Scorer,
    column_sums,
    not_whole_below,
    ratio,
    sum_over_columns,
)
from hmmfix.kernels.semirings import lookup

_LARGE_RATE = 1e4

_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(1024)])


def largest_rate() -> float:
    """Return the rate up to which samples fit in JAX's integers."""
    return 0.99 * jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max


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
        rates = self.rates.astype(parameters.widest_float())
        log_rates = jnp.log(jnp.where(rates > 0, rates, 1))

        def term(x: Array, rates: Array, log_rates: Array) -> Array:
            counts = jnp.nan_to_num(x).astype(rates.dtype)
            logs = counts * log_rates - rates * ~jnp.isnan(x) - _log_factorial(counts)
            return logs + jnp.where((rates == 0) & (counts > 0), -jnp.inf, 0)

        return lambda x: sum_over_columns(term, x, rates, log_rates)

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        rates = self.rates[states]
        small = jax.random.poisson(key, jnp.minimum(rates, _LARGE_RATE))
        # JAX's sampler cancels in float32 at large rates, where a normal with the right skew is as good.
        z, whole = jax.random.normal(jax.random.fold_in(key, 1), rates.shape, rates.dtype), jnp.floor(rates)
        beyond = jnp.round(rates - whole + jnp.sqrt(rates) * z + (z**2 - 1) / 6)
        large = whole.astype(small.dtype) + beyond.astype(small.dtype)
        return jnp.where(rates <= _LARGE_RATE, small, jnp.where(rates <= largest_rate(), large, MISSING))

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


def _log_factorial(counts: Array) -> Array:
    """Look small counts up, since `lgamma` takes three times as long as the rest of a filter's step."""
    return jax.lax.cond(
        ((counts >= 0) & ~not_whole_below(counts, len(_LOG_FACTORIALS))).all(),
        lambda: lookup(jnp.asarray(_LOG_FACTORIALS, counts.dtype), counts.astype(jnp.int32)),
        lambda: jax.lax.lgamma(counts + 1),
    )
