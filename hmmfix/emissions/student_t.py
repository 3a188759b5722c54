"""Reals with heavy tails, such as returns, or measurements with outliers."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from hmmfix import newton
from hmmfix.constraints import POSITIVE, REAL
from hmmfix.emissions import stirling
from hmmfix.emissions.base import Weights
from hmmfix.emissions.columns import state_sums
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.moments import least_variance
from hmmfix.emissions.univariate import Univariate
from hmmfix.kernels import logarithm
from hmmfix.parameters import Reals
from hmmfix.part import Limits, Units

# With fewer degrees of freedom, a spike on a few tied values could pay for all the rest of a state's data.
# With more, the law is normal.
_FEWEST, _MOST = 0.2, 1e8


class StudentT(Univariate):
    """`locations[d] + scales[d] * t`, where t has `degrees[d]` of freedom."""

    saved_as = "student-t"
    fit_names = {"student-t": {}}
    relative_cost = 4
    example = 0.0
    constraints = {"locations": REAL, "scales": POSITIVE, "degrees": POSITIVE}
    _locations: Reals
    _scales: Reals

    def __init__(self, locations: ArrayLike, scales: ArrayLike, degrees: ArrayLike) -> None:
        super().__init__(locations=locations, scales=scales, degrees=degrees)

    def _distances(self, x: Array) -> tuple[Array, Array, Array]:
        """Return `[d, n]` distances in scales, their squares, and `log(1 + square / degrees)`."""
        _, scales, degrees = (array[:, None] for array in self.widened())
        high, low = (array.astype(scales.dtype)[:, None] for array in self._locations)
        distances = (x.astype(scales.dtype)[None] - high - jax.lax.stop_gradient(low)) / scales
        squares = distances**2
        return distances, squares, logarithm.log_ratio(degrees + squares, degrees, squares)

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        _, scales, degrees = (array[:, None] for array in self.widened())
        log_peak = _log_peak(degrees / 2) - jnp.log(scales)
        return (log_peak - (degrees + 1) / 2 * self._distances(x)[2]).T

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        locations, scales, degrees = (array[states] for array in self.widened())
        return locations + scales * jax.random.t(key, degrees, states.shape, scales.dtype)

    def laws(self, steps: np.ndarray) -> list[Law]:
        locations, scales, degrees = self.on_host()
        return [SciPyLaw("t", degrees, loc=locations, scale=scales)]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """With at most one degree of freedom there is no mean, and the location stands for it."""
        locations, scales, degrees = (array[:, None] for array in self.on_host())
        with np.errstate(divide="ignore"):
            return locations, scales**2 * degrees / np.maximum(degrees - 2, 0)

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        def medians(values: np.ndarray) -> np.ndarray:
            return np.quantile(values, 0.5, 0, weights=weights, method="inverted_cdf")

        locations = medians(np.broadcast_to(x[:, None], weights.shape))
        scales = 1.4 * medians(abs(x[:, None] - locations))
        least = 0.03 * (np.median(scales) or x.std() or 1)
        return cls(locations, np.maximum(scales, least), np.full(len(scales), 6.0))

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, ...]:
        """Return moments in which far values count less, and the derivatives by the degrees of freedom."""
        degrees, seen = self.widened()[2][:, None], weights.T * ~jnp.isnan(x)[None]
        distances, squares, logs = self._distances(jnp.nan_to_num(x))
        precisions, share = (degrees + 1) / (degrees + squares), squares / (degrees + squares)
        slope = (share * (1 + 1 / degrees) - logs) / 2
        curvature = share * (share * (degrees + 1) - 2) / (2 * degrees**2)
        moments = (precisions, precisions * distances, precisions * squares)
        return tuple(state_sums(seen, jnp.ones_like(squares), *moments, slope, curvature))

    def expected_log_likelihood(self, statistics: tuple[Array, ...]) -> Array:
        (weight, _, first, second, slope, _), (locations, scales, degrees) = statistics, self.widened()
        linear = (
            first * locations / jax.lax.stop_gradient(scales) + second * jnp.log(scales) + slope * degrees
        )
        return jnp.sum(linear + weight * (_log_peak(degrees / 2) - jnp.log(scales)))

    @property
    def has_m_step(self) -> bool:
        return False  # The statistics hold only at the parameters that they were taken at.

    def maximise(self, statistics: tuple[Array, ...], limits: Limits) -> Self:
        weight, precision, first, second, slope, curvature = statistics
        locations, scales, degrees = self.widened()
        shift = 0 * first if "locations" in limits.frozen else first / precision
        locations += scales * shift
        # Dividing by the precisions rather than the weights has the same fixed point, and reaches it sooner
        # (Kent, Tyler and Vardi, 1994).
        variances = scales**2 * (second / precision - shift**2)
        variances = jnp.maximum(variances, least_variance(limits.variance_floor, locations))
        of_peak = _derivatives_of_log_peak(degrees / 2)
        slope, curvature = slope + weight * of_peak[0] / 2, curvature + weight * of_peak[1] / 4
        degrees = newton.step_in_logarithm(degrees, slope, curvature).clip(_FEWEST, _MOST)
        return self.updated(weight > 0, locations=locations, scales=jnp.sqrt(variances), degrees=degrees)

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        if "scales" in limits.frozen:
            return 0
        return Gaussian.unchecked(*self.widened()[:2]).is_degenerate(visits, atoms, limits)

    def lower_bounds(self, params: dict[str, Array], limits: Limits) -> dict[str, np.ndarray]:
        least = {"scales": np.log(limits.variance_floor) / 2, "degrees": np.log(_FEWEST)}
        return super().lower_bounds(params, limits) | {
            k: np.full(self.num_states, v) for k, v in least.items()
        }

    def units_of(self, values: np.ndarray) -> Units:
        return Units.of(values)

    def rescaled(self, units: Units) -> Self:
        scales = Reals(*(array * units.scale for array in self._scales))
        return self.evolve(_locations=self._locations.mapped(*units), _scales=scales)


def _log_peak(half: Array) -> Array:
    """Return the standard law's log-density at 0, given half its degrees of freedom."""
    remainders = stirling.error(half + 0.5) - stirling.error(half)
    return half * jnp.log1p(0.5 / half) - 0.5 + remainders - stirling.HALF_LOG_2PI


def _derivatives_of_log_peak(half: Array) -> tuple[Array, Array]:
    first, second = (stirling.error(half + 0.5, order) - stirling.error(half, order) for order in (1, 2))
    return first + jnp.log1p(0.5 / half) - 0.5 / (half + 0.5), second - 0.25 / (half * (half + 0.5) ** 2)
