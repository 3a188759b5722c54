"""Counts."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.constraints import POSITIVE
from hmmfix.emissions.base import Scorer, Weights
from hmmfix.emissions.columns import Counted, column_sums, not_whole_below, sum_over_columns, weighted_means
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.kernels.semirings import lookup
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Limits
from hmmfix.probabilities import ZERO_LOGIT, Role

_LARGE_RATE = 1e4
_LARGEST_RATE = 2.0**53  # Float64 holds every whole number up to here.
_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(1024)])


class Poisson(Counted):
    """Counts with mean `rates[d]`, or vectors of independent counts with means `rates[d, D]`."""

    saved_as = "poisson"
    fit_names = {"poisson": {}}
    example = 1.0

    def __init__(self, rates: Any) -> None:
        rates = parameters.as_real("rates", rates)
        if rates.ndim not in (1, 2):
            raise ValueError(f"rates must have shape [states] or [states, columns], not {rates.shape}")
        parameters.reject("rates", rates, rates < 0, "a rate cannot be negative")
        parameters.reject("rates", rates, rates > _LARGEST_RATE, "counts past 2^53 overflow")
        self._rates = Reals.of(rates)

    def __repr__(self) -> str:
        return f"Poisson(rates={self.rates!r})"

    @property
    def rates(self) -> Float[Array, "d *D"]:
        return self._rates.high

    @property
    def num_states(self) -> int:
        return len(self.rates)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.rates.shape[1:]

    def scorer(self) -> Scorer:
        # The three terms are each about x log x and nearly cancel, which float32 cannot afford.
        rates = self._rates.widened()
        log_rates = jnp.log(jnp.where(rates > 0, rates, 1))

        def term(x: Array, rates: Array, log_rates: Array) -> Array:
            counts = jnp.nan_to_num(x).astype(rates.dtype)
            logs = counts * log_rates - rates * ~jnp.isnan(x) - log_factorial(counts)
            return logs + jnp.where((rates == 0) & (counts > 0), -jnp.inf, 0)

        return lambda x: sum_over_columns(term, x, rates, log_rates)

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return draw_counts(key, self._rates.widened()[states])

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [SciPyLaw("poisson", rates) for rates in self.moments()[0].T]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        rates = self._rates.on_host().reshape(self.num_states, -1)
        return rates, rates

    def estimates(self) -> dict[str, Estimate]:
        return {"rates": Estimate(self._rates.widened(), POSITIVE, (self.names,) if self.names else ())}

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, ...]:
        return column_sums(weights, ~jnp.isnan(x), x)

    def expected_log_likelihood(self, statistics: tuple[Array, ...]) -> Array:
        weight, total = (sums.reshape(self.rates.shape) for sums in statistics)
        rates = self._rates.widened()
        return jnp.sum(total * jnp.log(jnp.where(rates > 0, rates, 1)) - weight * rates)

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        weight, total = (sums.reshape(self.rates.shape) for sums in statistics)
        # A state that has seen only zeros must not make a later count impossible.
        least = jnp.where(self.rates > 0, limits.smoothing / jnp.maximum(weight, 1) / 1e3, 0)
        rates = parameters.ratio(total, weight, self._rates.widened())
        return self.evolve(_rates=Reals.plain(jnp.maximum(rates, least)))

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        # EM never leaves a rate of 0.
        return cls(np.maximum(weighted_means(x, weights), 1e-4))

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.sqrt(column)

    def to_unconstrained(self) -> Array:
        return jnp.maximum(parameters.safe_log(self._rates.high + self._rates.low), ZERO_LOGIT)

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(_rates=Reals.plain(jnp.exp(params)))

    def roles(self) -> np.ndarray:
        return np.where(np.asarray(self.rates) > 0, Role.FREE, Role.ZERO)

    @property
    def support(self) -> str:
        return "a count (0, 1, 2, ...), or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(not_whole_below(x, jnp.inf))


def draw_counts(key: Array, rates: Array) -> Array:
    """Draw a Poisson count for each rate."""
    small = jax.random.poisson(key, jnp.minimum(rates, _LARGE_RATE))
    # JAX's sampler cancels in float32 at large rates, where a normal with the right skew is as good.
    z = jax.random.normal(jax.random.fold_in(key, 1), rates.shape, rates.dtype)
    large = jnp.round(rates + jnp.sqrt(rates) * z + (z**2 - 1) / 6)
    return jnp.where(rates <= _LARGE_RATE, small, large.astype(small.dtype))


def log_factorial(counts: Array) -> Array:
    """Look small counts up, since `lgamma` takes three times as long as the rest of a filter's step."""
    return jax.lax.cond(
        ((counts >= 0) & ~not_whole_below(counts, len(_LOG_FACTORIALS))).all(),
        lambda: lookup(jnp.asarray(_LOG_FACTORIALS, counts.dtype), counts.astype(jnp.int32)),
        lambda: jax.lax.lgamma(counts + 1),
    )
