"""Positive reals, such as durations and step lengths."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from hmmfix.constraints import POSITIVE
from hmmfix.emissions import stirling
from hmmfix.emissions.base import Weights
from hmmfix.emissions.columns import column_sums, weighted_means
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.univariate import Univariate
from hmmfix.part import Estimate, Limits

# At this shape the deviation is a hundred-thousandth of the mean: the state has shrunk onto one value.
_LARGEST_SHAPE = 1e10
_NEAR = 1 / 8  # Under this, 16 terms of the series for log(1 + u) - u reach the last digits.


class Gamma(Univariate):
    """Gamma laws with `shapes[d]` and `rates[d]`, so with means `shapes / rates`."""

    saved_as = "gamma"
    fit_names = {"gamma": {}}
    example = 1.0
    constraints = {"shapes": POSITIVE, "rates": POSITIVE}

    def __init__(self, shapes: Any, rates: Any) -> None:
        super().__init__(shapes=shapes, rates=rates)

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        shapes, rates = (array[:, None] for array in self.widened())
        x = x.astype(rates.dtype)[None]
        # In terms of x / mean, little cancels at a large shape. Near the mean, a series takes out the rest.
        excess, log_x = x * (rates / shapes) - 1, jnp.log(x)
        small = excess.clip(-_NEAR, _NEAR)
        near = -(small**2) * functools.reduce(
            lambda total, k: 1 / k - total * small, range(17, 1, -1), 0 * small
        )
        shortfall = jnp.where(abs(excess) < _NEAR, near, log_x + jnp.log(rates / shapes) - excess)
        log_peak = jnp.log(shapes) / 2 - stirling.HALF_LOG_2PI - stirling.error(shapes)
        return (log_peak - log_x + shapes * shortfall).T

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        shapes, rates = self.widened()
        drawn = jax.random.gamma(key, shapes[states], dtype=shapes.dtype) / rates[states]
        return jnp.maximum(drawn, jnp.finfo(drawn.dtype).tiny)  # A small shape underflows to 0.

    def laws(self, steps: np.ndarray) -> list[Law]:
        shapes, rates = self.on_host()
        return [SciPyLaw("gamma", shapes, scale=1 / rates)]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        shapes, rates = (array[:, None] for array in self.on_host())
        return shapes / rates, shapes / rates**2

    def estimates(self) -> dict[str, Estimate]:
        shapes, rates = self.widened()
        moments = {"means": shapes / rates, "deviations": jnp.sqrt(shapes) / rates}
        return {name: Estimate(values, POSITIVE) for name, values in moments.items()} | super().estimates()

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        means = weighted_means(x, weights)
        shapes = 0.5 / np.maximum(np.log(means) - weighted_means(np.log(x), weights), 1e-4)
        return cls(shapes, shapes / means)

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, ...]:
        return column_sums(weights, ~jnp.isnan(x), x, jnp.log(x.astype(self.widened()[0].dtype)))

    def expected_log_likelihood(self, statistics: tuple[Array, ...]) -> Array:
        (weight, total, log_total), (shapes, rates) = (sums[:, 0] for sums in statistics), self.widened()
        return jnp.sum(
            weight * (shapes * jnp.log(rates) - gammaln(shapes)) + shapes * log_total - rates * total
        )

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        weight, total, log_total = (sums[:, 0] for sums in statistics)
        gap = jnp.maximum(jnp.log(total / weight) - log_total / weight, 0.5 / _LARGEST_SHAPE)

        # Solve log(a) - digamma(a) = gap by Newton's method on 1 / a (Minka, 2002).
        def improve(_: int, shapes: Array) -> Array:
            found, slope = stirling.digamma_gap(shapes)
            return 1 / (1 / shapes + (found - gap) / (shapes**2 * slope))

        rough = (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
        shapes = jax.lax.fori_loop(0, 4, improve, rough)
        return self.updated(weight > 0, shapes=shapes, rates=shapes * weight / total)

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        """A state that is shrinking onto a few values is as good as normal, here in their logarithms."""
        shapes, rates = self.widened()
        normal = Gaussian.unchecked(jnp.log(shapes / rates), jax.lax.rsqrt(shapes))
        return 0 if "shapes" in limits.frozen else normal.is_degenerate(visits, jnp.log(atoms), limits)

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.log(column)

    @property
    def support(self) -> str:
        return "a positive number"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return jnp.isinf(x) | (x <= 0)
