"""Gaussian vectors with one variance for all the columns of a state."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.moments import Moments, least_variance
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Limits, Units


class SphericalGaussian(Gaussian):
    """Normal vectors with `means[d, D]`, whose independent columns all have variance `covariances[d]`."""

    saved_as = "gaussian-spherical"
    fit_names = {"gaussian-spherical": {}}

    def __init__(self, means: ArrayLike, covariances: ArrayLike) -> None:
        means, variances = parameters.as_real("means", means), parameters.as_real("covariances", covariances)
        if np.ndim(means) not in (1, 2) or variances.shape != np.shape(means)[:1]:
            raise ValueError(
                "means must have shape [states, columns] and covariances [states], "
                f"not {np.shape(means)} and {variances.shape}"
            )
        checked = Gaussian(0 * variances, variances)
        self.tied, self._means, self._covariances = False, Reals.of(means), checked._covariances

    def __repr__(self) -> str:
        return f"SphericalGaussian(means={self.means!r}, covariances={self.covariances!r})"

    @property
    def covariances_by_state(self) -> Float[Array, "d D"]:
        return jnp.broadcast_to(self._per_column(super().covariances_by_state), self._means.high.shape)

    def _per_column(self, by_state: Array) -> Array:
        return by_state.reshape(-1, *[1] * len(self.event_shape))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means = self._means.on_host().reshape(self.num_states, -1)
        return means, np.broadcast_to(self._covariances.on_host()[:, None], means.shape)

    def estimates(self) -> dict[str, Estimate]:
        found = super().estimates()
        return found | {name: found[name]._replace(labels=()) for name in ("variances", "deviations")}

    def maximise(self, statistics: Moments, limits: Limits) -> Self:
        previous = self._means.widened().reshape(self.num_states, -1)
        means = previous if "means" in limits.frozen else statistics.means(previous)
        least = statistics.weight * least_variance(limits.variance_floor, means)
        scatter = jnp.maximum(statistics.scatter(means).sum(1), least.sum(1))
        variances = parameters.ratio(scatter, statistics.weight.sum(1), self._covariances.widened())
        return self.evolve(
            _means=Reals.plain(means.reshape(self._means.high.shape)), _covariances=Reals.plain(variances)
        )

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        means, variances = Gaussian.from_weights(x, weights).moments()
        return cls(means.reshape(len(means), *x.shape[1:]), variances.mean(1))

    def options(self) -> dict[str, object]:
        return {}

    def of_columns(self, params: dict[str, np.ndarray], chosen: np.ndarray) -> dict[str, np.ndarray]:
        of_means = super().of_columns({key: params[key] for key in ("means", "mean_shifts")}, chosen)
        return of_means | {"log_scales": np.full(self.num_states, chosen.all())}

    def units_of(self, values: np.ndarray) -> Units:
        """The columns share a scale, or the sphere would become an ellipsoid."""
        shift, scale = Units.of(values)
        return Units(shift, np.full_like(scale, np.median(scale)))

    def rescaled(self, units: Units) -> Self:
        shift, scale = (array.reshape(1, *self.event_shape) for array in units)
        variances = Reals(*(array * scale.ravel()[0] ** 2 for array in self._covariances))
        return self.evolve(_means=self._means.mapped(shift, scale), _covariances=variances)
