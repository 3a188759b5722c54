"""Counts that vary more than Poisson's do."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from hmmfix import newton
from hmmfix.constraints import POSITIVE
from hmmfix.emissions import stirling
from hmmfix.emissions.base import Scorer, Weights
from hmmfix.emissions.columns import Counted, column_sums, not_whole_below, state_sums, weighted_means
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.poisson import draw_counts
from hmmfix.emissions.univariate import Univariate
from hmmfix.kernels import logarithm
from hmmfix.part import Limits

# Data that varies less than Poisson's sends the size to infinity. At this multiple of the mean, it is there.
POISSON_LIKE = 1e8
_LEAST = 1e-8


class NegativeBinomial(Univariate, Counted):
    """Counts with `means[d]` and variances `means + means**2 / sizes`. A large size is Poisson's law."""

    saved_as = "negative-binomial"
    fit_names = {"negative-binomial": {}}
    relative_cost = 5
    example = 1.0
    constraints = {"means": POSITIVE, "sizes": POSITIVE}

    def __init__(self, means: ArrayLike, sizes: ArrayLike) -> None:
        super().__init__(means=means, sizes=sizes)

    def scorer(self) -> Scorer:
        means, sizes = (array[:, None] for array in self.widened())
        of_state = _terms_without_counts(means, sizes)

        def score(x: Array) -> Float[Array, "n d"]:
            counts = jnp.where(x >= 0, x, 0).astype(means.dtype)[None]
            return (_log_pmf(counts, means, sizes, of_state) * ~jnp.isnan(x)[None]).T

        return score

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return draw(key, *(array[states] for array in self.widened()))

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [law(*self.on_host())]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, sizes = (array[:, None] for array in self.on_host())
        return means, means + means**2 / sizes

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        means = np.maximum(weighted_means(x, weights), 1e-4)
        variances = (weights * (x[:, None] - means) ** 2).sum(0) / weights.sum(0)
        return cls(means, means**2 / np.maximum(variances - means, 0.1 * means))

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, ...]:
        """Return the sums that give the means, and the derivatives by the sizes."""
        means, sizes = (array[:, None] for array in self.widened())
        counts, seen = jnp.nan_to_num(x).astype(means.dtype)[None], weights.T * ~jnp.isnan(x)[None]
        weight, total, positive = (sums[:, 0] for sums in column_sums(weights, ~jnp.isnan(x), x, x > 0))
        slope, curvature = state_sums(seen, *_varying_derivatives(counts, means, sizes))
        return weight, total, *_completed(slope, curvature, positive, sizes[:, 0])

    @property
    def has_m_step(self) -> bool:
        return False  # The statistics hold only at the parameters that they were taken at.

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        """The best mean is the same for any size, so only the size needs a step of Newton's method."""
        weight, total, slope, curvature = statistics
        means, sizes = jnp.maximum(total / weight, _LEAST), self.widened()[1]
        sizes = newton.step_in_logarithm(sizes, slope, curvature)
        return self.updated(weight > 0, means=means, sizes=sizes.clip(_LEAST, POISSON_LIKE * (1 + means)))

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.sqrt(column)

    @property
    def support(self) -> str:
        return "a count (0, 1, 2, ...), or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return not_whole_below(x, jnp.inf)


def log_pmf(counts: Array, means: Array, sizes: Array) -> Array:
    """Return the log-probabilities, with no cancellation however large the arguments, which broadcast."""
    return _log_pmf(counts, means, sizes, _terms_without_counts(means, sizes))


def _terms_without_counts(means: Array, sizes: Array) -> Array:
    return stirling.error(sizes) + jnp.log1p(means / sizes) / 2 + stirling.HALF_LOG_2PI


def _log_pmf(counts: Array, means: Array, sizes: Array, without_counts: Array) -> Array:
    some, total, both = jnp.maximum(counts, 1), means + sizes, counts + sizes
    of_size = logarithm.log_ratio(both, total, counts - means)
    of_count = logarithm.log_ratio(means * both, some * total, sizes * (means - counts))
    only_counts = stirling.error_from_one(some) + jnp.log(some) / 2
    rest = stirling.error_from_one(some + sizes) - of_size / 2 - only_counts - without_counts
    return sizes * of_size + (counts > 0) * (counts * of_count + rest)


def derivatives_by_size(counts: Array, means: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the first two derivatives of `log_pmf`."""
    return _completed(*_varying_derivatives(counts, means, sizes), counts > 0, sizes)


def _varying_derivatives(counts: Array, means: Array, sizes: Array) -> tuple[Array, Array]:
    both, excess = counts + sizes, (counts - means) / (means + sizes)
    least, share = jnp.maximum(both, 1), 1 / (sizes * both)
    slope = stirling.error_from_one(least, 1) + 0.5 * counts * share
    curvature = stirling.error_from_one(least, 2) - 0.5 * counts * (both + sizes) * share**2
    return (
        logarithm.log_ratio(both, means + sizes, counts - means) - excess + (counts > 0) * slope,
        excess**2 * sizes * share + (counts > 0) * curvature,
    )


def _completed(slope: Array, curvature: Array, positive: Array, sizes: Array) -> tuple[Array, Array]:
    """Add the terms that are the same for every positive count, of which there are `positive`."""
    return slope - positive * stirling.error(sizes, 1), curvature - positive * stirling.error(sizes, 2)


def draw(key: Array, means: Array, sizes: Array) -> Array:
    """Draw a count for each mean: Poisson's, at a rate with a gamma law."""
    rate_key, count_key = jax.random.split(key)
    gamma = jax.random.gamma(rate_key, sizes, jnp.broadcast_shapes(means.shape, sizes.shape), means.dtype)
    return draw_counts(count_key, means * gamma / sizes)


def law(means: np.ndarray, sizes: np.ndarray) -> Law:
    # SciPy takes `sizes / (sizes + means)`, which rounds to 1 before the law stops being Poisson's.
    sizes = np.minimum(sizes, POISSON_LIKE * means * (1 + means))
    return SciPyLaw("nbinom", sizes, sizes / (sizes + means))
