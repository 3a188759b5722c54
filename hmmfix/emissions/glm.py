"""Generalised linear models: regressions of counts and symbols, whose M-step is a step of Newton's method."""

from collections.abc import Collection
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from hmmfix import linear, newton
from hmmfix.emissions.base import Weights
from hmmfix.emissions.columns import not_whole_below
from hmmfix.emissions.regression import Declared, Regression, design_of
from hmmfix.kernels.semirings import einsum
from hmmfix.part import Limits
from hmmfix.regressors import Regressors


class Derivatives(NamedTuple):
    """Of each state's expected log-likelihood, by the coefficients of its `O` predictors."""

    gradient: Float[Array, "d O P"]
    information: Float[Array, "d O P O P"]
    weight: Float[Array, " d"]


class GeneralisedLinear(Regression):
    """A subclass gives its `log_density` and `derivatives` at the linear predictors, and `linked`."""

    is_discrete = True
    takes_offset: ClassVar[bool] = True

    def __init__(
        self,
        intercepts: ArrayLike,
        slopes: ArrayLike,
        *,
        covariates: Declared = None,
        lags: int = 0,
        shared: Collection[str] = (),
        offset: str | int | None = None,
    ) -> None:
        if np.ndim(intercepts) != 1:
            raise ValueError(f"intercepts must have shape [states], not {np.shape(intercepts)}")
        self._declare(linear.stored(intercepts, slopes), covariates, lags, shared, offset)

    def log_density(self, x: Array, predictors: Float[Array, "d O n"]) -> Float[Array, "d n"]:
        raise NotImplementedError

    def linked(self, x: np.ndarray) -> Float[np.ndarray, "n *outputs"]:
        """Return the predictor that each observation suggests by itself, kept finite."""
        raise NotImplementedError

    def _predictors(self, covariates: Array) -> Float[Array, "d O n"]:
        return self.predictor(covariates).reshape(self.num_states, -1, len(covariates))

    def _all_coefficients(self) -> Float[Array, "d O P"]:
        """The coefficients of `_predictors`, which must be linear in the unconstrained parameters."""
        return self._coefficients.widened().reshape(self.num_states, -1, len(self.terms))

    def log_prob(self, x: Array, covariates: Array) -> Float[Array, "n d"]:  # type: ignore[override]
        predictors = self._predictors(covariates)
        return self.log_density(x.astype(predictors.dtype), predictors).T

    def derivatives(
        self, x: Array, predictors: Array
    ) -> tuple[Float[Array, "d O n"], Float[Array, "d O O n"]]:
        """Return the log-density's gradient by the predictors, and its Hessian negated."""
        raise NotImplementedError

    def statistics(self, x: Array, weights: Weights) -> Derivatives:
        x, covariates, seen = self._filled(x)
        shares, terms = weights.T * seen[None], linear.with_ones(self._columns(covariates))
        is_used = shares[:, None] > 0  # A state that cannot have emitted a step may overflow there.
        slope, curvature = self.derivatives(x, jnp.where(is_used, self._predictors(covariates), 0))
        return Derivatives(
            einsum("don,pn->dop", slope * shares[:, None], terms),
            einsum("doun,pqn->dopuq", curvature * shares[:, None, None], terms[:, None] * terms[None]),
            shares.sum(1),
        )

    def expected_log_likelihood(self, statistics: Derivatives) -> Array:
        return jnp.vdot(statistics.gradient, self._all_coefficients())

    def maximise(self, statistics: Derivatives, limits: Limits) -> Self:
        params = self.to_unconstrained()
        flat, unflatten = ravel_pytree(params)
        # This sums the states' derivatives by a shared coefficient.
        spread = jax.jacfwd(lambda flat: self.from_unconstrained(unflatten(flat))._all_coefficients())(flat)
        expansion = newton.Expansion(
            einsum("dop,dopf->f", statistics.gradient, spread),
            einsum("duqf,duqg->fg", einsum("dopuq,dopf->duqf", statistics.information, spread), spread),
            statistics.weight.sum(),
        )
        is_frozen = self.coordinates_of(limits.frozen) if limits.frozen else None
        return self.from_unconstrained(newton.step(params, expansion, is_frozen))

    def separated(
        self, statistics: Derivatives, values: np.ndarray
    ) -> list[tuple[int | None, tuple[str, ...]]]:
        coefficients = np.asarray(self.coefficients).reshape(self.num_states, -1, len(self.terms))
        outputs, design = coefficients.shape[1], design_of(self.split(values)[1], self.regressors)
        information = np.asarray(statistics.information)[:, :outputs, :, :outputs]
        blocks: list[tuple[int | None, tuple[int, ...], np.ndarray]] = [
            (state, self._own_terms, information[state])
            for state in np.flatnonzero(statistics.weight >= 0.5).tolist()
        ]
        found = []
        for state, terms, block in [*blocks, (None, self.shared_terms, information.sum(0))]:
            chosen = np.array(terms, int)
            if (flat := linear.runaway(block[:, chosen][..., chosen], design[:, chosen])) is not None:
                found.append(
                    (state, linear.named_by_size(self.terms, chosen[flat].tolist(), coefficients[state or 0]))
                )
        return found

    @property
    def has_m_step(self) -> bool:
        return False

    @classmethod
    def from_weights(  # type: ignore[override]
        cls,
        x: np.ndarray,
        weights: np.ndarray,
        covariates: np.ndarray,
        regressors: Regressors | None = None,
        shared: Collection[str] = (),
    ) -> Self:
        return cls.assemble()._roughly_fitted(x, weights, covariates, regressors, shared)

    def _roughly_fitted(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        covariates: np.ndarray,
        regressors: Regressors | None,
        shared: Collection[str],
    ) -> Self:
        regressors = regressors or Regressors(covariates.shape[1])
        targets = self.linked(x) - self.offsets(covariates, regressors)
        found = linear.least_squares(design_of(covariates, regressors), targets.reshape(len(x), -1), weights)
        coefficients = linear.wrapped(found.reshape(len(found), *targets.shape[1:], -1))
        return self.evolve(_coefficients=coefficients, regressors=regressors)._sharing(shared, weights.sum(0))

    def _of_states(self, states: Array, covariates: Array) -> Float[Array, "n O"]:
        return self._predictors(covariates)[states, :, jnp.arange(len(states))]

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        is_wrong = not_whole_below(self.split(x)[0], self.num_outcomes)
        return (is_wrong.any(-1) if self.event_shape else is_wrong) | self._any_entry(jnp.isinf(x))
