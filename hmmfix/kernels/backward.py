"""The backward pass that smoothing, EM and the exact gradient share.

It carries the smoothed belief itself, `gamma_t = filtered_t * (A @ (gamma_{t+1} / predicted_t))`.
That map is stochastic, so it cannot overflow or amplify an error, and it needs no emissions.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix.kernels.algebra import Scaled, einsum
from hmmfix.kernels.sweep import Chain


class Posterior(NamedTuple):
    """P(X_t = i, X_{t+1} = j given all) is `filtered[t, i] * A[i, j] * ratio[t, j]`."""

    filtered: Array
    smoothed: Array
    ratio: Array


def smooth_back(
    chain: Chain, filtered: Array, predicted: Array, lengths: Int[Array, " paths"], following: Array
) -> Posterior:
    """Smooth `[T, ...]` beliefs. `following` is the smoothed belief one step later, or zero at an end."""
    algebra = chain.algebra

    def retreat(carry: Any, beliefs: Any) -> Any:
        t, later = carry
        filtered, predicted = beliefs
        ratio = algebra.divide(later, predicted)
        joint = algebra.times(filtered, algebra.mix(ratio, chain.transition_after(t).T))
        total = algebra.spread(algebra.total(joint))
        at_end = jnp.where(algebra.spread(t < lengths), filtered, algebra.zero)
        smoothed = jnp.where(total > algebra.zero, algebra.divide(joint, total), at_end)
        return (t - 1, smoothed), (smoothed, ratio)

    carry = (jnp.int32(len(filtered) - 1), following)
    _, (smoothed, ratio) = lax.scan(retreat, carry, (filtered, predicted), reverse=True)
    return Posterior(filtered, smoothed, ratio)


def _pairs(chain: Chain, t: Array, filtered: Array, ratio: Array) -> Float[Array, "paths d d"]:
    algebra = chain.algebra
    leaving = algebra.times(algebra.arrange(filtered)[:, :, None], chain.transition_after(t)[None])
    return algebra.to_probability(algebra.times(leaving, algebra.arrange(ratio)[:, None, :]))


def pair_posteriors(chain: Chain, posterior: Posterior) -> Float[Array, "T paths d d"]:
    """Return P(X_t = i, X_{t+1} = j given all) for each step."""
    steps = (jnp.arange(len(posterior.ratio)), posterior.filtered, posterior.ratio)
    return lax.map(lambda step: _pairs(chain, *step), steps)


def transition_counts(chain: Chain, posterior: Posterior, weights: Array | None) -> Array:
    """Sum the pair posteriors over time, without storing them.

    The result is `[paths, d, d]`; or, with a weight for each path, their weighted sum, shaped like A.
    """
    algebra, varying = chain.algebra, chain.transition.ndim == 3
    if isinstance(algebra, Scaled) and not varying:
        filtered, ratio = algebra.arrange(posterior.filtered), algebra.arrange(posterior.ratio)
        if weights is None:
            return einsum("tni,tnj->nij", filtered, ratio) * chain.transition[None]
        return einsum("tni,tnj->ij", filtered * weights[None, :, None], ratio) * chain.transition

    def add(total: Array, step: Any) -> tuple[Array, None]:
        pairs = _pairs(chain, *step)
        if weights is None:
            return total + pairs, None
        summed = einsum("n,nij->ij", weights, pairs)
        return total.at[step[0]].add(summed, mode="drop") if varying else total + summed, None

    paths, d = algebra.arrange(posterior.ratio).shape[1:]
    zeros = jnp.zeros((paths, d, d) if weights is None else chain.transition.shape, jnp.float64)
    return lax.scan(add, zeros, (jnp.arange(len(posterior.ratio)), posterior.filtered, posterior.ratio))[0]
