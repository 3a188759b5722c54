"""The weighted moments from which EM estimates Gaussians."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.emissions.base import column_sums, ratio
from hmmfix.kernels.algebra import einsum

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
        """Return the weighted squared distances of independent columns from `means`."""
        return self.second - means * (2 * self.first - self.weight * means)

    def covariances(self, means: Float[Array, "d D"], previous: Array, tied: bool, floor: Any) -> Array:
        """Return the covariances about `means`, kept above the floor."""
        is_full = self.second.ndim == 3
        least = least_variance(floor, means)
        if is_full:
            weight, cross = self.weight[:, :, None], self.first[:, :, None] * means[:, None, :]
            scatter = self.second - cross - cross.mT + weight * means[:, :, None] * means[:, None, :]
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
    weights, x = jnp.where(seen.any(1)[:, None], weights, 0), jnp.where(seen, x, 0)

    def whole() -> tuple[Array, Array]:
        return einsum("nd,ni->di", weights, x), einsum("ndi,nj->dij", weights[:, :, None] * x[:, None, :], x)

    def add_completed(sums: Any, step: Any) -> Any:
        x, seen, weight = step
        known = jnp.where(jnp.outer(seen, seen)[None], covariances, jnp.eye(size, dtype=x.dtype)[None])
        gain = jnp.linalg.solve(known, covariances * seen[None, :, None]).mT
        filled = means + einsum("dij,dj->di", gain, x[None] - means)
        spread = covariances - einsum("dij,djk->dik", gain, covariances)
        second = spread + filled[:, :, None] * filled[:, None, :]
        return (sums[0] + weight[:, None] * filled, sums[1] + weight[:, None, None] * second), None

    def completed() -> tuple[Array, Array]:
        return lax.scan(
            add_completed, (jnp.zeros_like(means), jnp.zeros_like(covariances)), (x, seen, weights)
        )[0]

    first, second = lax.cond((seen.any(1) & ~seen.all(1)).any(), completed, whole)
    return Moments(jnp.broadcast_to(weights.sum(0)[:, None], first.shape), first, second)
