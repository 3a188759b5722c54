"""The backward pass that smoothing, EM and the exact gradient share.

It carries the smoothed belief itself, `gamma_t = filtered_t * (A @ (gamma_{t+1} / predicted_t))`.
That map is stochastic, so it cannot overflow or amplify an error, and it needs no emissions.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.kernels import fused
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import Scaled, einsum, outer_sum


class Past(NamedTuple):
    """What a sweep found at some consecutive steps."""

    steps: Int[Array, " T"]
    filtered: Array
    predicted: Array


class Future(NamedTuple):
    """The smoothed belief one step later; or zeros, and the step at which the sequence ends."""

    smoothed: Array
    last_step: Int[Array, " rows"]


class Posterior(NamedTuple):
    """P(X_t = i, X_{t+1} = j given all) is `filtered[t, i] * A[i, j] * ratio[t, j]`."""

    steps: Int[Array, " T"]
    filtered: Array
    smoothed: Array
    ratio: Array


def smooth_back(moves: Moves, past: Past, future: Future) -> Posterior:
    """Smooth the beliefs of a sweep. Those past a sequence's end come out as zeros."""
    semiring = moves.semiring

    def retreat(later: Array, step: Past) -> tuple[Array, PyTree]:
        t, filtered, predicted = step
        ratio = semiring.divide(later, predicted)
        # At the last step of a sequence, nothing later favours any state.
        least = jnp.where(t == future.last_step, semiring.one, semiring.zero).astype(ratio.dtype)
        evidence = jnp.maximum(moves.backward(t, ratio), semiring.spread(least))
        joint = semiring.times(filtered, evidence)
        smoothed = semiring.divide(joint, semiring.spread(semiring.total(joint)))
        return smoothed, (smoothed, ratio)

    def by_kernel() -> tuple[Array, ...]:
        given = (
            moves.after(past.steps[0])[0].T,
            future.smoothed,
            *past[1:],
            future.last_step - past.steps[0],
        )
        return fused.run("backward", semiring, given, past[1:])

    smoothed, ratio = fused.choose(
        semiring, by_kernel, lambda: lax.scan(retreat, future.smoothed, past, reverse=True)[1]
    )
    return Posterior(past.steps, past.filtered, smoothed, ratio)


def pairs(moves: Moves, t: Array, filtered: Array, ratio: Array) -> Float[Array, "rows d d"]:
    """Return P(X_t = i, X_{t+1} = j given all) at one step."""
    semiring = moves.semiring
    leaving = semiring.times(semiring.arrange(filtered)[:, :, None], moves.after(t))
    return semiring.to_probability(semiring.times(leaving, semiring.arrange(ratio)[:, None, :]))


def pair_posteriors(moves: Moves, posterior: Posterior) -> Float[Array, "T rows d d"]:
    steps = (posterior.steps, posterior.filtered, posterior.ratio)
    return lax.map(lambda step: pairs(moves, *step), steps)


def transition_counts(moves: Moves, posterior: Posterior, weights: Array | None) -> Array:
    """Sum the pair posteriors over time, without storing them.

    The result is `[rows, d, d]`; or, with a weight for each row, their weighted sum, `[d, d]`.
    """
    semiring = moves.semiring
    if isinstance(semiring, Scaled) and moves.matrix is not None:
        filtered, ratio = semiring.arrange(posterior.filtered), semiring.arrange(posterior.ratio)
        if weights is None:
            return einsum("tni,tnj->nij", filtered, ratio) * moves.matrix[None]
        return outer_sum(filtered * weights[None, :, None], ratio) * moves.matrix

    def add(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        found = pairs(moves, *step)
        return total + (found if weights is None else einsum("n,nij->ij", weights, found)), None

    rows, d = semiring.arrange(posterior.ratio).shape[1:]
    zeros = jnp.zeros((rows, d, d) if weights is None else (d, d), jnp.float64)
    return lax.scan(add, zeros, (posterior.steps, posterior.filtered, posterior.ratio))[0]
