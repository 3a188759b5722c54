"""Proportions, strictly between 0 and 1."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from hmmfix.constraints import POSITIVE, PROBABILITY
from hmmfix.emissions import stirling
from hmmfix.emissions.base import Weights
from hmmfix.emissions.columns import column_sums, weighted_means
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.univariate import Univariate
from hmmfix.part import Estimate, Limits

# At this sum of the two shapes, the state has shrunk onto one value.
_MOST_PRECISE = 1e10


class Beta(Univariate):
    """Beta laws with shapes `alphas[d]` and `betas[d]`, so with means `alphas / (alphas + betas)`."""

    saved_as = "beta"
    fit_names = {"beta": {}}
    example = 0.5
    constraints = {"alphas": POSITIVE, "betas": POSITIVE}

    def __init__(self, alphas: ArrayLike, betas: ArrayLike) -> None:
        super().__init__(alphas=alphas, betas=betas)

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        a, b = (array[None] for array in self.widened())
        x = x.astype(a.dtype)[:, None]
        left, right = jnp.log(x), jnp.log1p(-x)
        remainders = stirling.error(a + b) - stirling.error(a) - stirling.error(b)
        log_peak = jnp.log(a * b / (a + b)) / 2 - stirling.HALF_LOG_2PI + remainders
        return a * (left + jnp.log1p(b / a)) + b * (right + jnp.log1p(a / b)) - left - right + log_peak

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        a, b = (array[states] for array in self.widened())
        limits = jnp.finfo(a.dtype)  # Small shapes round to 0 and 1.
        return jax.random.beta(key, a, b, dtype=a.dtype).clip(limits.tiny, 1 - limits.epsneg)

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [SciPyLaw("beta", *self.on_host())]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        a, b = (array[:, None] for array in self.on_host())
        return a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))

    def estimates(self) -> dict[str, Estimate]:
        a, b = self.widened()
        natural = {"means": Estimate(a / (a + b), PROBABILITY), "precisions": Estimate(a + b, POSITIVE)}
        return natural | super().estimates()

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        means, rest = weighted_means(x, weights), weighted_means(1 - x, weights)
        variances = (weights * (x[:, None] - means) ** 2).sum(0) / weights.sum(0)
        precisions = np.maximum(1 / np.maximum(variances / (means * rest), 1e-5 * means * rest) - 1, 0.1)
        return cls(means * precisions, rest * precisions)

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, ...]:
        x = x.astype(self.widened()[0].dtype)
        return column_sums(weights, ~jnp.isnan(x), jnp.log(x), jnp.log1p(-x))

    def expected_log_likelihood(self, statistics: tuple[Array, ...]) -> Array:
        (weight, left, right), (a, b) = (sums[:, 0] for sums in statistics), self.widened()
        return jnp.sum(a * left + b * right + weight * (gammaln(a + b) - gammaln(a) - gammaln(b)))

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        weight, *sums = (sums[:, 0] for sums in statistics)
        logs = jnp.stack(sums) / weight[None]
        # The geometric means of x and 1 - x fall short of adding up to 1 by about 1 / (2 (a + b)).
        geometric = jnp.exp(logs)
        shortfall = -jnp.expm1(logs.max(0)) - geometric.min(0)
        rough = 0.5 + geometric / (2 * jnp.maximum(shortfall, 0.5 / _MOST_PRECISE))[None]

        # Solve digamma(shape) - digamma(a + b) = logs by Newton's method.
        def improve(_: int, shapes: Array) -> Array:
            every = jnp.concatenate([shapes, shapes.sum(0, keepdims=True)])
            gaps, slopes = stirling.digamma_gap(every)
            miss = gaps[2:] - gaps[:2] - jnp.log1p(shapes[::-1] / shapes) - logs
            own = (1 / every - slopes)[:2]
            # The Hessian is diagonal but for one constant, and its determinant is written not to cancel.
            excess = -slopes / (1 / every - slopes) * every
            pull = (miss / own).sum(0, keepdims=True) / (excess[:2].sum(0, keepdims=True) - excess[2:])
            return jnp.maximum(shapes - (miss + pull) / own, shapes / 4)

        solved = jax.lax.fori_loop(0, 20, improve, rough)
        shapes = jnp.where((shortfall > 0.5 / _MOST_PRECISE)[None], solved, rough)
        return self.updated(weight > 0, alphas=shapes[0], betas=shapes[1])

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        a, b = self.widened()
        return Gaussian.unchecked(a / (a + b), jax.lax.rsqrt(1 + a + b)).is_degenerate(visits, atoms, limits)

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.log(column) - np.log1p(-column)

    @property
    def support(self) -> str:
        return "a number strictly between 0 and 1"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return (x <= 0) | (x >= 1)
