"""The backward pass that smoothing, EM and the exact gradient share.

It carries the smoothed belief itself, `gamma_t = filtered_t * (A @ (gamma_{t+1} / predicted_t))`.
That map is stochastic, so it cannot overflow or amplify an error, and it needs no emissions.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix.kernels import fused
from hmmfix.kernels.semirings import Scaled, einsum, outer_sum
from hmmfix.kernels.sweep import Chain


class Past(NamedTuple):
    """What a sweep found at some consecutive steps."""

    steps: Int[Array, " T"]
    filtered: Array
    predicted: Array


class Future(NamedTuple):
    """The smoothed belief one step later; or zeros, and the step at which the sequence ends."""

    smoothed: Array
    last_step: Int[Array, " paths"]


class Posterior(NamedTuple):
    """P(X_t = i, X_{t+1} = j given all) is `filtered[t, i] * A[i, j] * ratio[t, j]`."""

    steps: Int[Array, " T"]
    filtered: Array
    smoothed: Array
    ratio: Array


def smooth_back(chain: Chain, past: Past, future: Future) -> Posterior:
    """Smooth the beliefs of a sweep. Those past a sequence's end come out as zeros."""
    semiring, mixer_after = chain.semiring, chain._replace(transition=chain.transition.mT).mixers()

    def retreat(later: Array, step: Past) -> Any:
        t, filtered, predicted = step
        ratio = semiring.divide(later, predicted)
        # At the last step of a sequence, nothing later favours any state.
        least = jnp.where(t == future.last_step, semiring.one, semiring.zero).astype(ratio.dtype)
        evidence = jnp.maximum(mixer_after(t)(ratio), semiring.spread(least))
        joint = semiring.times(filtered, evidence)
        smoothed = semiring.divide(joint, semiring.spread(semiring.total(joint)))
        return smoothed, (smoothed, ratio)

    def by_kernel() -> Any:
        given = (chain.transition.T, future.smoothed, *past[1:], future.last_step - past.steps[0])
        return fused.run("backward", semiring, given, past[1:])

    smoothed, ratio = fused.choose(
        semiring, by_kernel, lambda: lax.scan(retreat, future.smoothed, past, reverse=True)[1]
    )
    return Posterior(past.steps, past.filtered, smoothed, ratio)


def _pairs(chain: Chain, t: Array, filtered: Array, ratio: Array) -> Float[Array, "paths d d"]:
    semiring = chain.semiring
    leaving = semiring.times(semiring.arrange(filtered)[:, :, None], chain.transition_after(t)[None])
    return semiring.to_probability(semiring.times(leaving, semiring.arrange(ratio)[:, None, :]))


def pair_posteriors(chain: Chain, posterior: Posterior) -> Float[Array, "T paths d d"]:
    """Return P(X_t = i, X_{t+1} = j given all) for each step."""
    steps = (posterior.steps, posterior.filtered, posterior.ratio)
    return lax.map(lambda step: _pairs(chain, *step), steps)


def transition_counts(chain: Chain, posterior: Posterior, weights: Array | None) -> Array:
    """Sum the pair posteriors over time, without storing them.

    The result is `[paths, d, d]`; or, with a weight for each path, their weighted sum, shaped like A.
    """
    semiring, varying = chain.semiring, chain.transition.ndim == 3
    if isinstance(semiring, Scaled) and not varying:
        filtered, ratio = semiring.arrange(posterior.filtered), semiring.arrange(posterior.ratio)
        if weights is None:
            return einsum("tni,tnj->nij", filtered, ratio) * chain.transition[None]
        return outer_sum(filtered * weights[None, :, None], ratio) * chain.transition

    def add(total: Array, step: Any) -> tuple[Array, None]:
        pairs = _pairs(chain, *step)
        if weights is None:
            return total + pairs, None
        summed = einsum("n,nij->ij", weights, pairs)
        return total.at[step[0]].add(summed, mode="drop") if varying else total + summed, None

    paths, d = semiring.arrange(posterior.ratio).shape[1:]
    zeros = jnp.zeros((paths, d, d) if weights is None else chain.transition.shape, jnp.float64)
    return lax.scan(add, zeros, (posterior.steps, posterior.filtered, posterior.ratio))[0]
