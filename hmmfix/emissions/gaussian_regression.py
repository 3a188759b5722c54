"""Linear regression and (vector) autoregression with Gaussian noise."""

import math
from collections.abc import Collection
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import linear
from hmmfix.data.arrays import AnyArray
from hmmfix.emissions.base import Weights
from hmmfix.emissions.gaussian import LOG_2PI, Gaussian
from hmmfix.emissions.laws import Law, Normal
from hmmfix.emissions.moments import Moments
from hmmfix.emissions.regression import Declared, Regression, design_of
from hmmfix.kernels.semirings import einsum
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Layout, Limits, Units
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors


class GaussianRegression(Regression):
    """In state i, an observation is `intercepts[i] + slopes[i] @ regressors` plus Gaussian noise.

    For numbers, `intercepts` is `[d]`, `slopes` is `[d, K]` and `covariances` holds `[d]` variances. For
    vectors they are `[d, D]`, `[d, D, K]`, and `[d, D]` or `[d, D, D]`. The regressors are the last `lags`
    observations, latest first, and then the covariates, which `covariates` may name. What `shared` names
    must be given the same for each state.
    """

    saved_as = "gaussian-regression"
    fit_names = {name: Gaussian.fit_names[name] for name in ("gaussian", "gaussian-full", "gaussian-tied")}
    spread_names = ("spread", "variance", "variances", "covariance", "covariances")
    m_step_can_freeze = True
    is_linear_in_lags = True

    def __init__(
        self,
        intercepts: Any,
        slopes: Any,
        covariances: Any,
        *,
        covariates: Declared = None,
        lags: int = 0,
        shared: Collection[str] = (),
    ) -> None:
        coefficients = linear.stored(intercepts, slopes)
        self._covariances = Gaussian(intercepts, covariances)._covariances
        self._declare(coefficients, covariates, lags, shared)
        if self.tied and not is_traced(covariances):
            self._require_equal("variance", self._covariances.on_host())

    @property
    def covariances(self) -> AnyArray:
        return linear.exact(self._covariances)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._coefficients.high.shape[1:-1]

    @property
    def is_full(self) -> bool:
        return self._covariances.high.ndim == 3

    def _noise(self) -> Gaussian:
        """Return the law of the residuals, which knows how to check, rescale and free a covariance."""
        zeros = np.zeros(self._coefficients.high.shape[:-1], self._covariances.high.dtype)
        own = Reals(*(array[0] for array in self._covariances)) if self.tied else self._covariances
        return Gaussian.assemble(
            _means=linear.wrapped(zeros), _covariances=own, tied=self.tied, names=self.names
        )

    def _with_covariances(self, covariances: AnyArray, states: int) -> Self:
        """Take the covariances of `_noise`, of which a tied one has no axis for the states."""
        return self.evolve(
            _covariances=linear.wrapped(covariances[None].repeat(states, 0) if self.tied else covariances)
        )

    def _means(self, covariates: Array) -> Float[Array, "d D n"]:
        return self.predictor(covariates).reshape(self.num_states, -1, len(covariates))

    def _variances(self) -> Float[Array, "d D 1"]:
        covariances = self._covariances.widened()
        variances = jnp.diagonal(covariances, axis1=1, axis2=2) if self.is_full else covariances
        return variances.reshape(self.num_states, -1, 1)

    def log_prob(self, x: Array, covariates: Array) -> Float[Array, "n d"]:  # type: ignore[override]
        residuals = x.reshape(len(x), -1).T[None] - self._means(covariates)
        if not self.is_full:
            variances = self._variances()
            return -0.5 * (residuals**2 * (1 / variances) + (jnp.log(variances) + LOG_2PI)).sum(1).T
        factor = jnp.linalg.cholesky(self._covariances.widened())
        whitened = einsum("dij,djn->din", jnp.linalg.inv(factor), residuals)
        log_scales = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2))[..., None]
        return -(0.5 * (whitened**2 + LOG_2PI) + log_scales).sum(1).T

    def laws(self, steps: np.ndarray) -> list[Law]:
        means = self._predictor_on_host(steps).reshape(len(steps), self.num_states, -1)
        return list(
            map(Normal, np.moveaxis(means, -1, 0), np.sqrt(self._noise().moments()[1]).T, strict=True)
        )

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        means = self._means(regressors)[states, :, jnp.arange(len(states))]
        return means.reshape(len(states), *self.event_shape) + self._noise().sample(key, states)

    def statistics(self, x: Array, weights: Weights) -> Float[Array, "d Q Q"]:
        """Return the weighted products of 1, the regressors and the observation with each other."""
        x, covariates, seen = self._filled(x)
        rows = jnp.concatenate(
            [seen[None].astype(x.dtype), self._columns(covariates), x.reshape(len(x), -1).T]
        )
        return einsum("din,jn->dij", weights.T[:, None].astype(x.dtype) * rows[None], rows)

    def _residual_moments(self, statistics: Array, coefficients: Float[Array, "d D P"]) -> Moments:
        d, columns = coefficients.shape[:2]
        to_residuals = jnp.concatenate(
            [-coefficients, jnp.broadcast_to(jnp.eye(columns), (d, columns, columns))], 2
        )
        scatter = einsum("diq,djq->dij", einsum("dip,dpq->diq", to_residuals, statistics), to_residuals)
        scatter = (scatter + scatter.mT) / 2 if self.is_full else jnp.diagonal(scatter, axis1=1, axis2=2)
        return Moments(jnp.broadcast_to(statistics[:, 0, :1], (d, columns)), jnp.zeros((d, columns)), scatter)

    def expected_log_likelihood(self, statistics: Float[Array, "d Q Q"]) -> Array:
        coefficients = self._coefficients.widened().reshape(self.num_states, -1, len(self.terms))
        residuals = self._residual_moments(statistics, coefficients)
        return residuals.expected_log_density(residuals.first, self._covariances.widened())

    def maximise(self, statistics: Float[Array, "d Q Q"], limits: Limits) -> Self:
        """Weighted least squares, and then the residuals' covariance."""
        d, terms = self.num_states, len(self.terms)
        coefficients = self._coefficients.widened().reshape(d, -1, terms)
        if "coefficients" not in limits.frozen:
            gram = statistics[:, :terms, :terms]
            coefficients += self._change(
                gram, statistics[:, :terms, terms:] - einsum("dpq,diq->dpi", gram, coefficients)
            )
        residuals = self._residual_moments(statistics, coefficients)
        covariances = residuals.covariances(
            residuals.first, self._noise()._covariances.widened(), self.tied, limits.variance_floor
        )
        fitted = self.evolve(_coefficients=Reals.plain(coefficients.reshape(self._coefficients.high.shape)))
        return fitted._with_covariances(covariances, d)

    def _change(self, gram: Float[Array, "d P P"], slack: Float[Array, "d P D"]) -> Float[Array, "d D P"]:
        """Solve the normal equations `gram @ change = slack`, with one change for a shared coefficient."""
        # A state with too few steps to settle a coefficient leaves it as it is.
        gram = gram + (1e-13 * gram + 1e-100) * jnp.eye(gram.shape[1])[None]
        if not self.shared_terms:
            return jnp.linalg.solve(gram, slack).mT
        own, shared, columns = np.array(self._own_terms, int), np.array(self.shared_terms), slack.shape[2]
        # Eliminate each state's own coefficients, and pool what is left, weighted by the precisions.
        system = jnp.concatenate([gram[:, :, shared], slack], 2)
        eliminated = jnp.linalg.solve(gram[:, own][:, :, own], system[:, own])
        left = system[:, shared] - einsum("dso,dok->dsk", gram[:, shared][:, :, own], eliminated)
        covariances = self._covariances.widened()
        precisions = (
            jnp.linalg.inv(covariances) if self.is_full else jnp.eye(columns)[None] / self._variances()
        )
        pooled = einsum("dst,dij->sitj", left[..., :-columns], precisions).reshape(len(shared) * columns, -1)
        pull = einsum("dsj,dij->si", left[..., -columns:], precisions)
        common = jnp.linalg.solve(pooled, pull.ravel()).reshape(pull.shape)
        each = eliminated[..., -columns:] - einsum("dos,si->doi", eliminated[..., :-columns], common)
        return self._interleaved(each.mT, common.T[None])

    @classmethod
    def from_weights(  # type: ignore[override]
        cls,
        x: np.ndarray,
        weights: np.ndarray,
        covariates: np.ndarray,
        regressors: Regressors | None = None,
        shared: Collection[str] = (),
        full: bool = False,
        tied: bool = False,
    ) -> Self:
        regressors, sizes = regressors or Regressors(covariates.shape[1]), weights.sum(0)
        design, points = design_of(covariates, regressors), x.reshape(len(x), -1)
        coefficients = linear.least_squares(design, points, weights).reshape(len(sizes), *x.shape[1:], -1)
        fitted = cls.assemble(_coefficients=linear.wrapped(coefficients), regressors=regressors)
        fitted = fitted._sharing([*shared, *["spread"] * tied], sizes)
        residuals = points.T - fitted.coefficients.reshape(len(sizes), -1, design.shape[1]) @ design.T
        scatter = (residuals * weights.T[:, None]) @ residuals.swapaxes(1, 2)
        pooled = scatter.sum(0) / sizes.sum()
        covariances = np.tile(pooled, (len(sizes), 1, 1)) if fitted.tied else scatter / sizes[:, None, None]
        covariances += np.diag(1e-3 * np.where(np.diagonal(pooled) > 1e-20, np.diagonal(pooled), 1))
        if not ((full or tied) and x.ndim == 2):
            covariances = np.diagonal(covariances, axis1=1, axis2=2).reshape(len(sizes), *x.shape[1:])
        return fitted.evolve(_covariances=linear.wrapped(covariances))

    def options(self) -> dict[str, Any]:
        # A tied diagonal goes by "gaussian" with a shared variance, since "gaussian-tied" is a full matrix.
        is_named_tied = self.tied and (self.is_full or not self.event_shape)
        return super().options() | {"full": self.is_full, "tied": is_named_tied}

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> Any:
        # Each coefficient that a state has to itself can fit one of its steps exactly.
        spare = jnp.where(visits > 1e-3, jnp.maximum(visits - len(self._own_terms) + 1, 0.5), visits)
        return self._noise().is_degenerate(spare, jnp.full_like(atoms, jnp.nan), limits)

    def check(self) -> None:
        self._noise().check()

    def estimates(self) -> dict[str, Estimate]:
        of_noise = self._noise().estimates()
        return super().estimates() | {name: found for name, found in of_noise.items() if name != "means"}

    def _output_labels(self) -> tuple[tuple[str, ...], ...]:
        return tuple(self.names or tuple(map(str, range(size))) for size in self.event_shape)

    def sort_keys(self, x: np.ndarray) -> list[np.ndarray]:
        return [*super().sort_keys(x), np.asarray(self.covariances).reshape(self.num_states, -1)[:, 0]]

    def units_of(self, values: np.ndarray) -> Units:
        units, columns = super().units_of(values), math.prod(self.event_shape)
        units.shift[:columns], units.scale[:columns] = Units.of(values[:, :columns])
        return units

    def rescaled(self, units: Units) -> Self:
        columns = math.prod(self.event_shape)
        shift, scale = (array[:columns].reshape(1, *self.event_shape) for array in units)
        coefficients = super().rescaled(units).coefficients * scale[..., None]
        factor = (scale.T * scale)[None] if self.is_full else scale**2
        return self.evolve(
            _coefficients=linear.wrapped(linear.joined(coefficients[..., 0] + shift, coefficients[..., 1:])),
            _covariances=linear.wrapped(self.covariances * factor),
        )

    def to_unconstrained(self) -> dict[str, PyTree]:
        return super().to_unconstrained() | self._of_noise(self._noise().to_unconstrained())

    def _of_noise(self, params: dict[str, PyTree]) -> dict[str, PyTree]:
        return {key: params[key] for key in ("log_scales", "shears") if key in params}

    def from_unconstrained(self, params: dict[str, PyTree]) -> Self:
        noise = Gaussian.assemble().from_unconstrained(
            self._of_noise(params) | dict.fromkeys(("means", "mean_shifts"), jnp.zeros(()))
        )
        return super().from_unconstrained(params)._with_covariances(noise.covariances, len(params["own"]))

    def roles(self) -> dict[str, np.ndarray]:
        return super().roles() | self._of_noise(self._noise().roles())

    def lower_bounds(self, params: dict[str, Array], limits: Limits) -> dict[str, np.ndarray]:
        return self._noise().lower_bounds(params, limits)

    def of_columns(self, params: PyTree, chosen: np.ndarray) -> PyTree:
        marks = super().of_columns(params, chosen)
        return marks | self._noise().of_columns(self._of_noise(params), chosen)

    def to_layout(self) -> Layout:
        return super().to_layout() | {"covariances": self.covariances}

    @property
    def support(self) -> str:
        if not self.event_shape:
            return "finite, or NaN where missing"
        return "a vector of finite numbers, or all NaN; for partly missing ones, give each column a family"
