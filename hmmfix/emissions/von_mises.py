"""Angles, such as an animal's turns."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf, erfinv, i0e, i1e
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from hmmfix.constraints import POSITIVE, REAL
from hmmfix.emissions.base import Weights
from hmmfix.emissions.circular import VonMisesLaw, wrapped
from hmmfix.emissions.columns import column_sums, weighted_means
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.laws import Law
from hmmfix.emissions.univariate import Univariate
from hmmfix.part import Limits

# At this concentration the deviation is 1e-5 radians: the state has shrunk onto one angle.
_MOST_CONCENTRATED = 1e10
_FULL_TURN = 6.3  # With room for angles that were rounded.


class VonMises(Univariate):
    """Angles in radians about `means[d]`. Large `concentrations[d]` are 1 / variance; near 0 is uniform."""

    saved_as = "von-mises"
    fit_names = {"von-mises": {}}
    m_step_can_freeze = True
    example = 0.0
    constraints = {"means": REAL, "concentrations": POSITIVE}

    def __init__(self, means: ArrayLike, concentrations: ArrayLike) -> None:
        super().__init__(means=means, concentrations=concentrations)

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        means, concentrations = (array[None] for array in self.widened())
        half = x.astype(means.dtype)[:, None] / 2
        # 1 - cos(t) would cancel where the concentration is large, and it is 2 sin(t / 2)^2.
        sine = jnp.sin(half) * jnp.cos(means / 2) - jnp.cos(half) * jnp.sin(means / 2)
        return -2 * concentrations * sine**2 - jnp.log(2 * math.pi * i0e(concentrations))

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        """Reject from a truncated normal, which keeps over 60% of its draws at any concentration."""
        means, concentrations = (array[states] for array in self.widened())
        root = jnp.sqrt(2 * concentrations)

        def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (following, own), turns = jax.random.split(carry[0]), carry[1]
            position, chance = jax.random.uniform(own, (2, *states.shape), means.dtype)
            share = erfinv((2 * position - 1) * erf(root)) / root
            # A NaN parameter is accepted too, or the loop would never end.
            is_refused = jnp.log(chance) > root**2 * (share**2 - jnp.sin(math.pi * share / 2) ** 2)
            return following, jnp.where(jnp.isinf(turns) & ~is_refused, math.pi * share, turns)

        first = key, jnp.full(states.shape, jnp.inf, means.dtype)
        return wrapped(means + jax.lax.while_loop(lambda c: jnp.isinf(c[1]).any(), attempt, first)[1])

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [VonMisesLaw(*self.on_host())]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = VonMisesLaw(*self.on_host()).moments()
        return means[:, None], variances[:, None]

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        resultant = weighted_means(np.exp(1j * x), weights)
        return cls(np.angle(resultant), _rough_concentration(abs(resultant).clip(0.02, 1 - 1e-6)))

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, ...]:
        x = x.astype(self.widened()[0].dtype)
        return column_sums(weights, ~jnp.isnan(x), jnp.cos(x), jnp.sin(x))

    def expected_log_likelihood(self, statistics: tuple[Array, ...]) -> Array:
        (weight, cosines, sines), (means, k) = (sums[:, 0] for sums in statistics), self.widened()
        return jnp.sum(
            k * (cosines * jnp.cos(means) + sines * jnp.sin(means) - weight) - weight * jnp.log(i0e(k))
        )

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        weight, cosines, sines = (sums[:, 0] for sums in statistics)
        means = self.widened()[0] if "means" in limits.frozen else jnp.arctan2(sines, cosines)
        length = (cosines * jnp.cos(means) + sines * jnp.sin(means)) / weight
        length = length.clip(1e-10, 1 - 0.5 / _MOST_CONCENTRATED)

        # Solve I1(k) / I0(k) = length by Newton's method.
        def improve(_: int, k: Array) -> Array:
            ratio = i1e(k) / i0e(k)
            return k - (ratio - length) / (1 - ratio / k - ratio**2)

        solved = jax.lax.fori_loop(0, 4, improve, _rough_concentration(length))
        # For a large one the series is exact, and Newton's terms would cancel.
        concentrations = jnp.where(length > 1 - 1e-5, 0.5 / (1 - length) + 0.25, solved)
        return self.updated(weight > 0, means=means, concentrations=concentrations)

    def from_unconstrained(self, params: dict[str, Array]) -> Self:
        return super().from_unconstrained(params | {"means": wrapped(params["means"])})

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        means, concentrations = self.widened()
        normal = Gaussian.unchecked(means, jax.lax.rsqrt(1 + concentrations))
        return (
            0 if "concentrations" in limits.frozen else normal.is_degenerate(visits, wrapped(atoms), limits)
        )

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        """Cut the circle open where it is emptiest."""
        counts, edges = np.histogram(wrapped(column[~np.isnan(column)]), 16, (-math.pi, math.pi))
        emptiest = (counts + np.roll(counts, 1)).argmin()
        return (column - edges[emptiest]) % (2 * math.pi)

    @property
    def support(self) -> str:
        return "an angle in radians, within one turn of 0 (for degrees, multiply by pi / 180)"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return abs(x) > _FULL_TURN


def _rough_concentration[Lengths: (Array, np.ndarray)](length: Lengths) -> Lengths:
    """Approximate the concentration whose mean resultant has this length (Banerjee and others, 2005)."""
    return length * (2 - length**2) / (1 - length**2)
