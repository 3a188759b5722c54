"""A safeguarded step of Newton's method, for M-steps with no closed form (Lange's EM gradient algorithm)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

# Directions with less than this share of the largest curvature are flat, and get no step.
_FLAT = 1e-11


class Expansion(NamedTuple):
    """The derivatives of an expected log-likelihood, and the weight of its observations. All add up."""

    gradient: Float[Array, " P"]
    hessian: Float[Array, "P P"]
    weight: Float[Array, ""]


def expand(function: Callable[[PyTree], Array], params: PyTree, weight: Array) -> Expansion:
    flat, unflatten = ravel_pytree(params)
    slope = jax.grad(lambda flat: function(unflatten(flat)))
    # Reverse mode twice, since a density with a `custom_vjp` has no forward mode.
    hessian, gradient = jax.jacrev(lambda flat: (slope(flat),) * 2, has_aux=True)(flat)
    return Expansion(gradient, hessian, weight)


def step(params: PyTree, expansion: Expansion, is_frozen: PyTree | None = None) -> PyTree:
    """Move uphill, even where the function is not concave, and by at most half a nat an observation."""
    flat, unflatten = ravel_pytree(params)
    curvature = abs(jnp.diagonal(expansion.hessian))
    moves = curvature > 0 if is_frozen is None else (curvature > 0) & ~ravel_pytree(is_frozen)[0]
    # In these units every coordinate has curvature 1, so that one threshold serves all.
    unit = jnp.where(moves, jax.lax.rsqrt(jnp.where(moves, curvature, 1)), 0)
    sizes, directions = jnp.linalg.eigh(expansion.hessian * jnp.outer(unit, unit))
    sizes, slopes = abs(sizes), (unit * expansion.gradient) @ directions
    is_curved = sizes > _FLAT * sizes.max(initial=0)
    lengths = jnp.where(is_curved, slopes / jnp.where(is_curved, sizes, 1), 0)
    trust = jnp.sqrt(expansion.weight / jnp.maximum(lengths @ slopes, expansion.weight + 1e-30))
    return unflatten(flat + (trust * unit * (directions @ lengths)).astype(flat.dtype))


def step_in_logarithm(values: Array, slope: Array, curvature: Array) -> Array:
    """Move each positive value uphill by at most a factor of e, given the derivatives by that value."""
    bend = -values * (slope + values * curvature)
    rise = values * slope
    return values * jnp.exp(rise / jnp.maximum(jnp.maximum(bend, abs(rise)), 1e-300))
