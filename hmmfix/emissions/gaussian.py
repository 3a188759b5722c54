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
from hmmfix.emissions import moments
from hmmfix.emissions.base import Emission, Limits, Scorer, sum_over_columns
from hmmfix.kernels.semirings import einsum
from hmmfix.pytree import is_traced

LOG_2PI = math.log(2 * math.pi)
# Up to this many, whitening is faster term by term than as a matrix product for each state.
_FEW_COLUMNS = 4


class Gaussian(Emission):
    """Normal emissions: `means[d]` with variances `[d]`, or `means[d, D]` with `[d, D]` or `[d, D, D]`.

    With `tied`, the states share one covariance, given without the first axis.
    """

    static = ("tied",)
    covariances: Array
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
        self.covariances = parameters.store(covariances)
        # A mean is the sum of two floats, so that 1e9 + 0.5 keeps its 0.5 in float32.
        self._means = parameters.store(means)
        rest = jnp.zeros_like(means) if is_traced(means) else means - np.asarray(self._means)
        self._means_rest = parameters.store(rest)
        if not is_traced(covariances):
            self.check_covariances(covariances)

    def check_covariances(self, given: np.ndarray) -> None:
        """Refuse covariances that are not positive definite, as given or as stored."""
        _check_covariances(given, np.asarray(self.covariances), self.is_full)

    def __repr__(self) -> str:
        return f"Gaussian(means={self.means!r}, covariances={self.covariances!r}, tied={self.tied})"

    @property
    def means(self) -> Any:
        """The means; outside a trace, a float64 NumPy array with all the digits that are stored."""
        if is_traced(self._means):
            return self._means + self._means_rest
        return np.asarray(self._means, np.float64) + np.asarray(self._means_rest)

    @property
    def num_states(self) -> int:
        return len(self._means)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._means.shape[1:]

    @property
    def is_full(self) -> bool:
        """Whether the covariances are matrices."""
        return self.covariances.ndim + self.tied == 3

    @property
    def covariances_by_state(self) -> Array:
        """The covariances, with a tied one repeated for each state."""
        if self.tied:
            return jnp.broadcast_to(self.covariances, (self.num_states, *self.covariances.shape))
        return self.covariances

    def _deviations(self, x: Float[Array, "n D"]) -> Float[Array, "d D n"]:
        """Return `x - means` at the precision of `x`, with 0 for a missing entry."""
        columns = lax.optimization_barrier(x.T)[None]
        return _deviation(columns, self._means[..., None], self._means_rest[..., None])

    def scorer(self) -> Scorer:
        return self._full_scorer() if self.is_full else self._diagonal_scorer()

    def _diagonal_scorer(self) -> Scorer:
        variances = self.covariances_by_state
        tables = (
            self._means,
            self._means_rest,
            lax.rsqrt(2 * variances),
            -(jnp.log(variances) + LOG_2PI) / 2,
        )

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
        noise = jax.random.normal(key, states.shape + self.event_shape, self._means.dtype)
        if self.is_full:
            noise = einsum("...ij,...j->...i", jnp.linalg.cholesky(self.covariances_by_state)[states], noise)
        else:
            noise = noise * jnp.sqrt(self.covariances_by_state)[states]
        return self._means[states].astype(parameters.widest_float()) + (self._means_rest[states] + noise)

    def gradient(self, x: Array, weights: Float[Array, "n d"]) -> tuple[Self, Array | None]:
        if self.is_full:
            return super().gradient(x, weights)
        wide = parameters.cast(self, parameters.widest_float())
        centred, shape = wide.shifted(-wide.origin), (self.num_states, -1)

        def expected_log_density(emission: Self, sums: moments.Moments) -> Array:
            means, variances = emission._means.reshape(shape), emission.covariances_by_state.reshape(shape)
            return -jnp.sum(sums.weight * jnp.log(variances) + sums.scatter(means) / variances) / 2

        def from_moments() -> Any:
            sums = moments.of_columns(x - wide.origin[None], weights)
            return jax.grad(expected_log_density)(centred, sums)

        def directly() -> Any:
            return Emission.gradient(wide, x, weights)[0]

        # Moments are one matrix product, but they cancel if the states are 30,000 deviations apart.
        are_close = jnp.all(centred._means**2 < 1e9 * wide.covariances_by_state)
        return lax.cond(are_close, from_moments, directly), super().gradient(x, weights)[1]

    @property
    def origin(self) -> Array:
        """A point among the data, which every dtype holds exactly."""
        return self._means[0]

    def shifted(self, offset: Array) -> Self:
        """Return the family of `x + offset`, losing no digit that the two floats of a mean can hold."""
        moved = self._means + offset[None] + self._means_rest
        rest = self._means - (moved - offset[None]) + self._means_rest
        return self.evolve(_means=moved, _means_rest=rest)

    def statistics(self, x: Array, weights: Float[Array, "n d"]) -> moments.Moments:
        """Return moments about zero, so that they add up across models. Fitting centres the data first."""
        if not self.is_full:
            return moments.of_columns(x, weights)
        return moments.of_vectors(x, weights, self._means + self._means_rest, self.covariances_by_state)

    def maximise(self, statistics: moments.Moments, limits: Limits) -> Self:
        previous = (self._means + self._means_rest).reshape(self.num_states, -1)
        means = previous if "means" in limits.frozen else statistics.means(previous)
        covariances = self.covariances
        if "covariances" not in limits.frozen:
            covariances = statistics.covariances(means, covariances, self.tied, limits.variance_floor)
        means = means.reshape(self._means.shape)
        return self.evolve(_means=means, _means_rest=jnp.zeros_like(means), covariances=covariances)

    def to_unconstrained(self) -> dict[str, Array]:
        params = {"means": self._means, "mean_shifts": self._means_rest}
        if not self.is_full:
            return params | {"log_scales": jnp.log(self.covariances) / 2}
        # Dividing each row by its diagonal entry leaves the rest of the factor free of units.
        factor = jnp.linalg.cholesky(self.covariances)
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
        rest = lax.stop_gradient(params["mean_shifts"] - (means - params["means"]))
        return self.evolve(_means=means, _means_rest=rest, covariances=covariances)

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
