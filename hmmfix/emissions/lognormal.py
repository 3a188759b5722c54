"""Positive reals whose logarithms are normal, such as reaction times."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from hmmfix.constraints import POSITIVE, REAL
from hmmfix.emissions.base import Weights
from hmmfix.emissions.gaussian import LOG_2PI, Gaussian
from hmmfix.emissions.laws import Law, Normal
from hmmfix.emissions.moments import Moments
from hmmfix.emissions.univariate import Univariate
from hmmfix.part import Estimate, Limits


class LogNormal(Univariate):
    """Positive numbers whose logarithms have means `log_means[d]` and deviations `log_deviations[d]`."""

    saved_as = "lognormal"
    fit_names = {"lognormal": {}}
    m_step_can_freeze = True
    example = 1.0
    constraints = {"log_means": REAL, "log_deviations": POSITIVE}

    def __init__(self, log_means: ArrayLike, log_deviations: ArrayLike) -> None:
        super().__init__(log_means=log_means, log_deviations=log_deviations)

    def _of_logs(self) -> Gaussian:
        return Gaussian.unchecked(*self.widened())

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        means, deviations = (array[None] for array in self.widened())
        logs = jnp.log(x.astype(means.dtype))[:, None]
        return -(((logs - means) / deviations) ** 2 + LOG_2PI) / 2 - jnp.log(deviations) - logs

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return jnp.exp(self._of_logs().sample(key, states))

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [_LogNormalLaw(*self.on_host())]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return _LogNormalLaw(*(array[:, None] for array in self.on_host())).moments()

    def estimates(self) -> dict[str, Estimate]:
        means, deviations = self.widened()
        natural = {"medians": jnp.exp(means), "means": jnp.exp(means + deviations**2 / 2)}
        return super().estimates() | {name: Estimate(values, POSITIVE) for name, values in natural.items()}

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        means, variances = Gaussian.from_weights(np.log(x), weights).moments()
        return cls(means[:, 0], np.sqrt(variances[:, 0]))

    def statistics(self, x: Array, weights: Weights) -> Moments:
        return self._of_logs().statistics(jnp.log(x.astype(self.widened()[0].dtype)), weights)

    def expected_log_likelihood(self, statistics: Moments) -> Array:
        return self._of_logs().expected_log_likelihood(statistics)

    def maximise(self, statistics: Moments, limits: Limits) -> Self:
        found = self._of_logs().maximise(statistics, _as_gaussians(limits))
        return self.updated(log_means=found.means, log_deviations=jnp.sqrt(found.covariances))

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        return self._of_logs().is_degenerate(visits, jnp.log(atoms), _as_gaussians(limits))

    def lower_bounds(self, params: dict[str, Array], limits: Limits) -> dict[str, np.ndarray]:
        least = np.full(self.num_states, np.log(limits.variance_floor) / 2)
        return super().lower_bounds(params, limits) | {"log_deviations": least}

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.log(column)

    @property
    def support(self) -> str:
        return "a positive number"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return jnp.isinf(x) | (x <= 0)


def _as_gaussians(limits: Limits) -> Limits:
    names = {"log_means": "means", "log_deviations": "covariances"}
    return limits._replace(frozen=frozenset(names[name] for name in limits.frozen if name in names))


class _LogNormalLaw(Normal):
    def standardised(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return super().standardised(np.log(np.maximum(x, 0)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(over="ignore"):
            means = np.exp(self.means + self.deviations**2 / 2)
            return means, means**2 * np.expm1(self.deviations**2)
