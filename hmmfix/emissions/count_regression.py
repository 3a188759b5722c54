"""Poisson and negative binomial regression, with a log link."""

from collections.abc import Collection
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import linear, parameters
from hmmfix.constraints import POSITIVE
from hmmfix.data.arrays import AnyArray
from hmmfix.emissions import negative_binomial
from hmmfix.emissions.glm import Derivatives, GeneralisedLinear
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.poisson import draw_counts, log_factorial
from hmmfix.emissions.regression import Declared
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Layout, Limits
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors

# A mean stays where its square is finite. The counts that it then makes unlikely are impossible anyway.
_LARGEST_LOG_MEAN = 300.0
# Counts that vary less than Poisson's send the size to infinity. It stops here.
_LARGEST_SIZE = 1e10


class PoissonRegression(GeneralisedLinear):
    """In state i, a count has the mean `exp(intercepts[i] + slopes[i] @ regressors + offset)`.

    `intercepts` is `[d]` and `slopes` is `[d, K]`, for the lags and then the covariates. `offset` is the name
    or number of a covariate that has no slope, such as the logarithm of an exposure.
    """

    saved_as = "poisson-regression"
    fit_names = {"poisson": {}}
    example = 1.0

    def log_density(self, x: Array, predictors: Array) -> Array:
        return x[None] * predictors[:, 0] - jnp.exp(predictors[:, 0]) - log_factorial(x)[None]

    def derivatives(self, x: Array, predictors: Array) -> tuple[Array, Array]:
        means = jnp.exp(predictors)
        return x[None, None] - means, means[:, None]

    def linked(self, x: np.ndarray) -> np.ndarray:
        return np.log(x + 0.5)

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.sqrt(column)

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        return draw_counts(key, jnp.exp(self._of_states(states, regressors)[:, 0]))

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [SciPyLaw("poisson", self._means_on_host(steps))]

    def _means_on_host(self, steps: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(self._predictor_on_host(steps), _LARGEST_LOG_MEAN))

    @property
    def support(self) -> str:
        return "a count (0, 1, 2, ...), or -1 for a missing one"


class NegativeBinomialRegression(PoissonRegression):
    """As `PoissonRegression`, but in state i the variance is `mean + mean**2 / sizes[i]`."""

    saved_as = "negative-binomial-regression"
    fit_names = {"negative-binomial": {}}
    spread_names = ("spread", "size", "sizes")

    def __init__(
        self,
        intercepts: ArrayLike,
        slopes: ArrayLike,
        sizes: ArrayLike,
        *,
        covariates: Declared = None,
        lags: int = 0,
        shared: Collection[str] = (),
        offset: str | int | None = None,
    ) -> None:
        super().__init__(intercepts, slopes, covariates=covariates, lags=lags, shared=shared, offset=offset)
        given = parameters.as_real("sizes", sizes)
        if given.shape != (self.num_states,):
            raise ValueError(
                f"sizes must have shape ({self.num_states},), as intercepts has, not {given.shape}"
            )
        parameters.reject("sizes", given, given <= 0, POSITIVE.rule)
        if self.tied and not is_traced(given):
            self._require_equal("size", given)
        self._sizes = Reals.of(given)

    @property
    def sizes(self) -> AnyArray:
        return linear.exact(self._sizes)

    def _predictors(self, covariates: Array) -> Float[Array, "d 2 n"]:
        """The logarithm of the size counts as a second predictor, which has only an intercept."""
        of_mean = self.predictor(covariates)
        return jnp.stack(
            [of_mean, jnp.broadcast_to(jnp.log(self._sizes.widened())[:, None], of_mean.shape)], 1
        )

    def _all_coefficients(self) -> Array:
        of_size = jnp.pad(jnp.log(self._sizes.widened())[:, None], ((0, 0), (0, len(self.terms) - 1)))
        return jnp.stack([self._coefficients.widened(), of_size], 1)

    def _means(self, predictor: Array) -> Array:
        return jnp.exp(predictor.clip(-_LARGEST_LOG_MEAN, _LARGEST_LOG_MEAN))

    def log_prob(self, x: Array, covariates: Array) -> Float[Array, "n d"]:  # type: ignore[override]
        means, sizes = self._means(self.predictor(covariates)), self._sizes.widened()[:, None]
        return negative_binomial.log_pmf(x.astype(means.dtype)[None], means, sizes).T

    def derivatives(self, x: Array, predictors: Array) -> tuple[Array, Array]:
        counts, means, sizes = x[None], self._means(predictors[:, 0]), self._sizes.widened()[:, None]
        slope, curvature = negative_binomial.derivatives_by_size(counts, means, sizes)
        of_size, of_mean = sizes / (means + sizes), means / (means + sizes)
        across = of_size * of_mean * (means - counts)
        rows = [
            [of_size * of_mean * (counts + sizes), across],
            [across, -sizes * (slope + sizes * curvature)],
        ]
        return jnp.stack([of_size * (counts - means), sizes * slope], 1), jnp.stack(
            [jnp.stack(row, 1) for row in rows], 1
        )

    def maximise(self, statistics: Derivatives, limits: Limits) -> Self:
        moved = super().maximise(statistics, limits)
        return moved.evolve(_sizes=Reals.plain(jnp.minimum(moved._sizes.high, _LARGEST_SIZE)))

    def _roughly_fitted(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        covariates: np.ndarray,
        regressors: Regressors | None,
        shared: Collection[str],
    ) -> Self:
        fitted = super()._roughly_fitted(x, weights, covariates, regressors, shared)
        means = fitted._means_on_host(np.column_stack([x, covariates]))
        weights = weights / weights.sum(0)
        sums = [(weights * term).sum(0) for term in (means**2, (x[:, None] - means) ** 2 - means)]
        sizes = (sums[0] / np.maximum(sums[1], 0.05 * sums[0] + 1e-100)).clip(0.2)
        return fitted.evolve(
            _sizes=linear.wrapped(np.full_like(sizes, sizes.min()) if fitted.tied else sizes)
        )

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        return negative_binomial.draw(key, *jnp.exp(self._of_states(states, regressors)).T)

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [negative_binomial.law(self._means_on_host(steps), np.asarray(self.sizes))]

    def estimates(self) -> dict[str, Estimate]:
        sizes = self._sizes.widened()
        return super().estimates() | {"sizes": Estimate(sizes[0] if self.tied else sizes, POSITIVE)}

    def to_unconstrained(self) -> dict[str, PyTree]:
        logs = jnp.log(self._sizes.high + self._sizes.low)
        return super().to_unconstrained() | {"log_sizes": logs[:1] if self.tied else logs}

    def from_unconstrained(self, params: dict[str, PyTree]) -> Self:
        sizes = jnp.broadcast_to(jnp.exp(params["log_sizes"]), len(params["own"]))
        return super().from_unconstrained(params).evolve(_sizes=Reals.plain(sizes))

    def to_layout(self) -> Layout:
        return super().to_layout() | {"sizes": self.sizes}
