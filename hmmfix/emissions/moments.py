"""The weighted moments from which EM estimates Gaussians."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.emissions.columns import column_sums
from hmmfix.kernels.semirings import einsum
from hmmfix.parameters import ratio

# A floor also rises to what float64 moments about zero, and a float32 matrix, can resolve.
_OF_SQUARED_MEAN = 1e-3
OF_DIAGONAL = 2e-6


def least_variance(floor: Any, means: Array) -> Array:
    return floor * (1 + _OF_SQUARED_MEAN * means**2)


class Moments(NamedTuple):
    """Sums of 1, x and x squared for each state; for full covariances, the last holds outer products."""

    weight: Float[Array, "d D"]
    first: Float[Array, "d D"]
    second: Float[Array, "d D *D"]

    def means(self, previous: Float[Array, "d D"]) -> Float[Array, "d D"]:
        return ratio(self.first, self.weight, previous)

    def scatter(self, means: Float[Array, "d D"]) -> Float[Array, "d D"]:
        """Return the weighted squared distances from `means`; for full covariances, outer products."""
        if self.second.ndim == 2:
            return self.second - means * (2 * self.first - self.weight * means)
        weight, cross = self.weight[:, :, None], self.first[:, :, None] * means[:, None, :]
        return self.second - cross - cross.mT + weight * means[:, :, None] * means[:, None, :]

    def expected_log_density(self, means: Float[Array, "d D"], covariances: Array) -> Array:
        """Return the weighted log-density of each state's Gaussian, less a constant."""
        scatter, covariances = self.scatter(means), covariances.reshape(self.second.shape)
        if scatter.ndim == 2:
            return -jnp.sum(self.weight * jnp.log(covariances) + scatter / covariances) / 2
        factor = jnp.linalg.cholesky(covariances)
        log_scales = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2))
        whitened = jnp.trace(cho_solve((factor, True), scatter), axis1=1, axis2=2)
        return -jnp.sum(self.weight * log_scales) - whitened.sum() / 2

    def covariances(self, means: Float[Array, "d D"], previous: Array, tied: bool, floor: Any) -> Array:
        """Return the covariances about `means`, kept above the floor."""
        is_full = self.second.ndim == 3
        least = least_variance(floor, means)
        if is_full:
            weight, scatter = self.weight[:, :, None], self.scatter(means)
            identity = jnp.eye(means.shape[1], dtype=scatter.dtype)[None]
            scatter += identity * (weight * least[:, :, None] + OF_DIAGONAL * (floor > 0) * abs(scatter))
        else:
            weight = self.weight
            scatter = jnp.maximum(self.scatter(means), weight * least)
        if tied:
            scatter, weight = scatter.sum(0), weight.sum(0)
        return ratio(scatter, weight, previous.reshape(scatter.shape)).reshape(previous.shape)


def of_columns(x: Array, weights: Float[Array, "n d"]) -> Moments:
    """Return the moments of independent columns, each over the steps at which it was seen."""
    x = x.astype(parameters.widest_float())
    return Moments(*column_sums(weights, ~jnp.isnan(x), x, x**2))


def of_vectors(
    x: Float[Array, "n D"], weights: Float[Array, "n d"], means: Array, covariances: Array
) -> Moments:
    """Return the moments of vectors, with each missing entry integrated out given the rest."""
    x, weights, means, covariances = parameters.cast(
        (x, weights, means, covariances), parameters.widest_float()
    )
    seen, size = ~jnp.isnan(x), x.shape[1]
    is_whole, x = seen.all(1), jnp.where(seen, x, 0)
    is_partial, of_whole = seen.any(1) & ~is_whole, jnp.where(is_whole[:, None], weights, 0)
    weighted = of_whole[:, :, None] * x[:, None, :]
    sums = einsum("nd,ni->di", of_whole, x), einsum("ndi,nj->dij", weighted, x)

    def add_completed(row: Array, sums: Any) -> Any:
        known = jnp.where(jnp.outer(seen[row], seen[row])[None], covariances, jnp.eye(size)[None])
        gain = cho_solve((jnp.linalg.cholesky(known), True), covariances * seen[row][None, :, None]).mT
        filled = means + einsum("dij,dj->di", gain, x[row][None] - means)
        spread = covariances - einsum("dij,djk->dik", gain, covariances)
        second, weight = spread + filled[:, :, None] * filled[:, None, :], weights[row][:, None]
        return sums[0] + weight * filled, sums[1] + weight[..., None] * second

    def add_partial(sums: Any) -> Any:
        # Each such row takes a factorisation for each state, so the loop visits no other.
        (rows,) = jnp.nonzero(is_partial, size=len(x))
        return lax.fori_loop(0, is_partial.sum(), lambda at, sums: add_completed(rows[at], sums), sums)

    first, second = lax.cond(is_partial.any(), add_partial, lambda sums: sums, sums)
    weight = jnp.where(seen.any(1)[:, None], weights, 0).sum(0)
    return Moments(jnp.broadcast_to(weight[:, None], first.shape), first, second)
