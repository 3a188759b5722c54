"""Real numbers and vectors."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.constraints import CORRELATION, POSITIVE
from hmmfix.emissions.base import Emission, Scorer, Weights
from hmmfix.emissions.columns import sum_over_columns, weighted_means
from hmmfix.emissions.laws import Law, Normal
from hmmfix.emissions.moments import OF_DIAGONAL, Moments, least_variance, of_columns, of_vectors
from hmmfix.kernels import forms
from hmmfix.kernels.semirings import einsum
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Limits, Units
from hmmfix.probabilities import Role
from hmmfix.pytree import is_traced

LOG_2PI = math.log(2 * math.pi)
# Up to this many, whitening is faster term by term than as a matrix product for each state.
_FEW_COLUMNS = 4
# A GPU kernel takes the columns in turn, so more than this many are better scored for all steps at once.
_MOST_IN_A_KERNEL = 16
# A variance within this factor of its floor has collapsed.
_NEAR_FLOOR = 4
# So has one that rests on few points, is under this share of the typical variance, and lies within another.
_FEW_POINTS, _SHARP = 10, 0.1


class Gaussian(Emission):
    """Normal emissions: `means[d]` with variances `[d]`, or `means[d, D]` with `[d, D]` or `[d, D, D]`.

    With `tied`, the states share one covariance, given without the first axis.
    """

    static = ("tied",)
    saved_as = "gaussian"
    fit_names = {
        "gaussian": {"full": False, "tied": False},
        "gaussian-full": {"full": True, "tied": False},
        "gaussian-tied": {"tied": True},
    }
    m_step_can_freeze = True
    example = 0.0
    tied: bool

    def __init__(self, means: Any, covariances: Any, tied: bool = False) -> None:
        means = parameters.as_real("means", means)
        covariances = parameters.as_real("covariances", covariances)
        if means.ndim not in (1, 2):
            raise ValueError(f"means must have shape [states] or [states, columns], not {means.shape}")
        diagonal = means.shape[1:] if tied else means.shape
        shapes = dict.fromkeys([diagonal, diagonal + means.shape[1:]])
        if covariances.shape not in shapes:
            raise ValueError(
                f"with means of shape {means.shape} and tied={tied}, covariances must have shape "
                f"{' or '.join(map(str, shapes))}, not {covariances.shape}"
            )
        self.tied = tied
        self._means, self._covariances = Reals.of(means), Reals.of(covariances)
        if not is_traced(covariances):
            _check_covariances(covariances, np.asarray(self.covariances), self.is_full)

    @classmethod
    def unchecked(cls, means: Array, deviations: Array) -> Self:
        """Wrap the result of a computation, for a family that builds on this one."""
        return cls.assemble(tied=False, _means=Reals.plain(means), _covariances=Reals.plain(deviations**2))

    def check(self) -> None:
        _check_covariances(self._covariances.on_host(), np.asarray(self.covariances), self.is_full)

    def __repr__(self) -> str:
        return f"Gaussian(means={self.means!r}, covariances={self.covariances!r}, tied={self.tied})"

    @property
    def means(self) -> Any:
        """The means; outside a trace, a float64 NumPy array with all the digits that are stored."""
        return self._means.high + self._means.low if is_traced(self._means) else self._means.on_host()

    @property
    def covariances(self) -> Array:
        return self._covariances.high

    @property
    def num_states(self) -> int:
        return len(self._means.high)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._means.high.shape[1:]

    @property
    def is_full(self) -> bool:
        """Whether the covariances are matrices."""
        return self.covariances.ndim + self.tied == 3

    @property
    def covariances_by_state(self) -> Array:
        """The covariances, with a tied one repeated for each state."""
        covariances = self._covariances.high + lax.stop_gradient(self._covariances.low)
        return (
            jnp.broadcast_to(covariances, (self.num_states, *covariances.shape)) if self.tied else covariances
        )

    def _deviations(self, x: Float[Array, "n D"]) -> Float[Array, "d D n"]:
        """Return `x - means` at the precision of `x`, with 0 for a missing entry."""
        columns = lax.optimization_barrier(x.T)[None]
        return _deviation(columns, self._means.high[..., None], self._means.low[..., None])

    def scorer(self) -> Scorer:
        return self._full_scorer() if self.is_full else self._diagonal_scorer()

    def kernel_form(self) -> forms.Normal | None:
        is_plain = type(self).scorer is Gaussian.scorer and not self.is_full
        return self._coefficients() if is_plain and math.prod(self.event_shape) <= _MOST_IN_A_KERNEL else None

    def _coefficients(self) -> forms.Normal:
        variances = self.covariances_by_state
        return forms.Normal(*self._means, lax.rsqrt(2 * variances), -(jnp.log(variances) + LOG_2PI) / 2)

    def _diagonal_scorer(self) -> Scorer:
        tables = self._coefficients()

        def term(x: Array, means: Array, rest: Array, scale: Array, log_peak: Array) -> Array:
            distance = _deviation(x, means, rest).astype(scale.dtype) * scale
            return log_peak * _seen(x, scale.dtype) - distance**2

        return lambda x: sum_over_columns(term, x, *tables)

    def _full_scorer(self) -> Scorer:
        # Correlated columns make the whitening cancel, so it gets the widest floats.
        wide = parameters.cast(self, parameters.widest_float())
        covariances = wide.covariances_by_state
        identity = jnp.broadcast_to(
            jnp.eye(covariances.shape[-1], dtype=covariances.dtype), covariances.shape
        )

        def log_density(whitened: Array, factor: Array, columns: Any) -> Array:
            log_volume = jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
            return -(jnp.sum(whitened**2, 1) + columns * LOG_2PI) / 2 - log_volume[:, None]

        factor = jnp.linalg.cholesky(covariances)
        whiten = solve_triangular(factor, identity, lower=True)

        def score_whole(x: Array) -> Array:
            deviations = wide._deviations(x)
            if x.shape[1] <= _FEW_COLUMNS:
                terms = (whiten[..., j, None] * deviations[:, None, j] for j in range(x.shape[1]))
                whitened = functools.reduce(jnp.add, terms)
            else:
                whitened = einsum("dij,djn->din", whiten, deviations)
            return (log_density(whitened, factor, x.shape[1]) * _seen(x[:, 0], factor.dtype)[None]).T

        @jax.checkpoint
        def score_marginal(x: Array) -> Array:
            seen = ~jnp.isnan(x)
            factor = jnp.linalg.cholesky(jnp.where(jnp.outer(seen, seen)[None], covariances, identity))
            whitened = solve_triangular(factor, wide._deviations(x[None]), lower=True)
            return log_density(whitened, factor, seen.sum(dtype=factor.dtype))[:, 0]

        def score_marginals(x: Array) -> Array:
            return lax.map(score_marginal, x, batch_size=64)

        return lambda x: lax.cond(self._partly_missing(x).any(), score_marginals, score_whole, x)

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        noise = jax.random.normal(key, states.shape + self.event_shape, self.covariances.dtype)
        if self.is_full:
            noise = einsum("...ij,...j->...i", jnp.linalg.cholesky(self.covariances_by_state)[states], noise)
        else:
            noise = noise * jnp.sqrt(self.covariances_by_state)[states]
        return self._means.widened()[states] + noise

    def laws(self, steps: np.ndarray) -> list[Law]:
        means, variances = self.moments()
        return list(map(Normal, means.T, np.sqrt(variances).T, strict=True))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, spread = self._means.on_host(), self._covariances.on_host()
        variances = np.broadcast_to(np.diagonal(spread, 0, -2, -1) if self.is_full else spread, means.shape)
        return means.reshape(len(means), -1), variances.reshape(len(means), -1)

    def estimates(self) -> dict[str, Estimate]:
        spread = self._covariances.widened()
        variances = jnp.diagonal(spread, 0, -2, -1) if self.is_full else spread
        deviations = jnp.sqrt(variances)
        by_column = tuple(self.names or tuple(map(str, range(size))) for size in self.event_shape)
        found = {
            "means": Estimate(self._means.widened(), labels=by_column),
            "variances": Estimate(variances, POSITIVE, by_column),
            "deviations": Estimate(deviations, POSITIVE, by_column),
        }
        if self.is_full and self.event_shape[0] > 1:
            names = self.names or [f"column{index + 1}" for index in range(self.event_shape[0])]
            first, second = np.triu_indices(len(names), 1)
            pairs = tuple(f"{names[i]} & {names[j]}" for i, j in zip(first, second, strict=True))
            correlations = spread[..., first, second] / (deviations[..., first] * deviations[..., second])
            found["correlations"] = Estimate(correlations, CORRELATION, (pairs,))
        return found

    def gradient(self, x: Array, weights: Weights) -> tuple[Self, Array | None]:
        if self.is_full:
            return super().gradient(x, weights)
        wide = parameters.cast(self, parameters.widest_float())
        centre = wide.centre()
        centred = wide.rescaled(Units(-centre, jnp.ones_like(centre)))

        def from_moments() -> Gaussian:
            return jax.grad(Gaussian.expected_log_likelihood)(centred, of_columns(x - centre[None], weights))

        def directly() -> Gaussian:
            return Emission.gradient(wide, x, weights)[0]

        # Moments are one matrix product, but they cancel if the states are 30,000 deviations apart.
        are_close = jnp.all(centred._means.high**2 < 1e9 * wide.covariances_by_state)
        return lax.cond(are_close, from_moments, directly), super().gradient(x, weights)[1]

    def centre(self) -> Array:
        return self._means.high[0]

    def statistics(self, x: Array, weights: Weights) -> Moments:
        """Return moments about zero, so that they add up across models. Fitting centres the data first."""
        if not self.is_full:
            return of_columns(x, weights)
        return of_vectors(x, weights, self._means.widened(), self.covariances_by_state)

    def expected_log_likelihood(self, statistics: Moments) -> Array:
        means = self._means.widened().reshape(self.num_states, -1)
        return statistics.expected_log_density(means, self.covariances_by_state)

    def maximise(self, statistics: Moments, limits: Limits) -> Self:
        previous = self._means.widened().reshape(self.num_states, -1)
        means = previous if "means" in limits.frozen else statistics.means(previous)
        covariances = statistics.covariances(
            means, self._covariances.widened(), self.tied, limits.variance_floor
        )
        return self.evolve(
            _means=Reals.plain(means.reshape(self._means.high.shape)), _covariances=Reals.plain(covariances)
        )

    @classmethod
    def from_weights(  # type: ignore[override]
        cls, x: np.ndarray, weights: np.ndarray, full: bool = False, tied: bool = False
    ) -> Self:
        means, points, sizes = weighted_means(x, weights), x.reshape(len(x), -1), weights.sum(0)
        deviations = [points - mean for mean in means.reshape(len(means), -1)]
        variances = np.stack(
            [w @ away**2 for w, away in zip(weights.T / sizes[:, None], deviations, strict=True)]
        )
        typical = sizes @ variances / sizes.sum()
        floor = 1e-3 * np.where(typical > 1e-20 * (points**2).mean(0), typical, 1)
        if (full or tied) and x.ndim == 2:
            scatter = [(away.T * w) @ away for w, away in zip(weights.T, deviations, strict=True)]
            covariances = np.stack(scatter) / sizes[:, None, None] + np.diag(floor + 1e-5 * variances.max(0))
        else:
            covariances = np.maximum(variances, floor).reshape(means.shape)
        return cls(means, np.tensordot(sizes / sizes.sum(), covariances, 1) if tied else covariances, tied)

    def options(self) -> dict[str, Any]:
        return {"full": self.is_full, "tied": self.tied}

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> Any:
        if "covariances" in limits.frozen:
            return 0
        weights, means, few = visits[:, None], self._means.widened().reshape(len(visits), -1), _FEW_POINTS
        variances = marginal = self.covariances_by_state
        if self.is_full:  # The variance of each column given the earlier ones.
            marginal, few = marginal.diagonal(axis1=1, axis2=2), few + means.shape[1]
            given = jnp.linalg.cholesky(variances).diagonal(axis1=1, axis2=2) ** 2
            variances = given - 2 * OF_DIAGONAL * marginal
        variances, marginal = variances.reshape(means.shape), marginal.reshape(means.shape)
        floor = _NEAR_FLOOR * least_variance(limits.variance_floor, means)
        is_on_atom = ((means[None] - atoms[:, None]) ** 2 < floor[None]).any(0) & (marginal < floor)
        typical = (weights * variances).sum(0, keepdims=True) / weights.sum()
        is_within = ((means[:, None] - means[None]) ** 2 < 16 * variances[None]).all(-1)
        is_chance = (weights < few) & (variances < _SHARP * typical) & (is_within.sum(1, keepdims=True) > 1)
        return ((is_chance | (variances < floor)) & ~is_on_atom & (weights > 1e-3)).sum()

    def of_columns(self, params: dict[str, np.ndarray], chosen: np.ndarray) -> dict[str, np.ndarray]:
        by_key = {"shears": chosen[:, None] | chosen}
        chosen = chosen.reshape(self.event_shape)
        return {key: np.broadcast_to(by_key.get(key, chosen), leaf.shape) for key, leaf in params.items()}

    def permuted(self, order: np.ndarray) -> Self:
        moved = super().permuted(order)
        return moved.evolve(_covariances=self._covariances) if self.tied else moved

    def units_of(self, values: np.ndarray) -> Units:
        return Units.of(values)

    def rescaled(self, units: Units) -> Self:
        shift, scale = (array.reshape(1, *self.event_shape) for array in units)
        factor = (scale.T * scale)[None] if self.is_full else scale**2
        covariances = Reals(*(array * (factor[0] if self.tied else factor) for array in self._covariances))
        return self.evolve(_means=self._means.mapped(shift, scale), _covariances=covariances)

    def to_unconstrained(self) -> dict[str, Array]:
        params = {"means": self._means.high, "mean_shifts": self._means.low}
        covariances = self._covariances.high + self._covariances.low
        if not self.is_full:
            return params | {"log_scales": jnp.log(covariances) / 2}
        # Dividing each row by its diagonal entry leaves the rest of the factor free of units.
        factor = jnp.linalg.cholesky(covariances)
        scales = jnp.diagonal(factor, axis1=-2, axis2=-1)
        return params | {"log_scales": jnp.log(scales), "shears": jnp.tril(factor / scales[..., None], -1)}

    def from_unconstrained(self, params: dict[str, Array]) -> Self:
        scales = jnp.exp(params["log_scales"])
        covariances = scales**2
        if "shears" in params:
            diagonal = jnp.broadcast_to(jnp.eye(scales.shape[-1], dtype=bool), params["shears"].shape)
            factor = jnp.where(diagonal, 1, jnp.tril(params["shears"])) * scales[..., None]
            covariances = einsum("...ik,...jk->...ij", factor, factor)
        means = params["means"] + params["mean_shifts"]
        low = lax.stop_gradient(params["mean_shifts"] - (means - params["means"]))
        return self.evolve(_means=Reals(means, low), _covariances=Reals.plain(covariances))

    def roles(self) -> dict[str, np.ndarray]:
        roles = super().roles()
        roles["mean_shifts"][...] = Role.REDUNDANT
        if self.is_full:
            roles["shears"][..., ~np.tri(self.event_shape[0], k=-1, dtype=bool)] = Role.REDUNDANT
        return roles

    def lower_bounds(self, params: dict[str, Array], limits: Limits) -> dict[str, np.ndarray]:
        least = np.full(params["log_scales"].shape, np.log(limits.variance_floor) / 2)
        return super().lower_bounds(params, limits) | {"log_scales": least}

    @property
    def support(self) -> str:
        return "finite, or NaN where missing"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(jnp.isinf(x))


def _seen(x: Array, dtype: Any) -> Array:
    """Return 1 or 0 for each entry. A product with it vectorises on the CPU, where a `where` does not."""
    return (~jnp.isnan(x)).astype(dtype)


def _deviation(x: Array, means: Array, rest: Array) -> Array:
    difference = jnp.where(jnp.isnan(x), 0, x) - means - lax.stop_gradient(rest)
    return difference * _seen(x, difference.dtype)


def _check_covariances(given: np.ndarray, stored: np.ndarray, is_full: bool) -> None:
    variances = np.diagonal(given, axis1=-2, axis2=-1) if is_full else given
    parameters.reject("the variance", variances, variances <= 0, "it must be positive")
    limits = np.finfo(stored.dtype)
    out_of_range = (variances < 4 * limits.tiny) | (variances > limits.max / 4)
    parameters.reject(
        "the variance", variances, out_of_range, f"{stored.dtype} cannot hold it: rescale the data"
    )
    if is_full:
        scales = np.sqrt(variances.astype(np.float64))
        correlations = stored / scales[..., None] / scales[..., None, :]
        asymmetric = abs(correlations - correlations.swapaxes(-1, -2)) > 1e-5
        parameters.reject("covariances", given, asymmetric, "the matrix must be symmetric")
        least = np.linalg.eigvalsh(correlations)[..., 0]
        rule = f"the matrix must be positive definite in {stored.dtype}"
        parameters.reject("the least eigenvalue of the correlations in covariances", least, least <= 0, rule)
