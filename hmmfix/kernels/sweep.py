"""The sweep: the map N with each gain taken from the belief just computed, which is the Bayes filter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from hmmfix.kernels.algebra import Algebra, MaxPlus, Mixer, Scaled


def step_numbers(steps: Array) -> Int[Array, " T"]:
    """Number the steps, to scan over: a counter in the carry would add two operations to each."""
    return jnp.arange(len(steps), dtype=jnp.int32)


class Evidence(NamedTuple):
    """One step's likelihood of each state, which is `likelihood * exp(log_scale)`."""

    likelihood: Array
    log_scale: Float[Array, " paths"] | float
    observed: Bool[Array, " paths"]


class Chain(NamedTuple):
    """A model in the numbers of an algebra."""

    algebra: Algebra
    transition: Float[Array, "*steps d d"]
    evidence: Callable[[Array], Evidence]

    def mixers(self) -> Callable[[Array], Mixer]:
        """Return what gives each step its product by the transition matrix. Call it outside the loop."""
        if self.transition.ndim == 2:
            mix = self.algebra.mixer(self.transition)
            return lambda step: mix
        return lambda step: self.algebra.mixer(self.transition_after(step))

    def transition_after(self, step: Array) -> Float[Array, "d d"]:
        if self.transition.ndim == 2:
            return self.transition
        return lax.dynamic_index_in_dim(self.transition, step, keepdims=False)


class Step(NamedTuple):
    """What the sweep knows after one observation, for `keep` to choose from."""

    filtered: Array
    predicted: Array
    log_likelihood: Float[Array, " paths"]
    active: Bool[Array, " paths"]  # Whether the step lies within the path's length.


class Swept(NamedTuple):
    """A path's `log_likelihood` is NaN if this algebra could not vouch for it."""

    log_likelihood: Float[Array, " paths"]
    predicted: Array
    filtered: Array | None
    kept: Any


class _Flushed(NamedTuple):
    """An upper bound on the belief that underflow has dropped, and its peak, in units of sqrt(tiny)."""

    bound: Array
    peak: Array

    @classmethod
    def at_start(cls, algebra: Scaled, start: Array) -> "_Flushed":
        bound = jnp.full_like(start, 2 * algebra.negligible / algebra.tiny**0.5)
        return cls(bound, bound)

    def advance(self, algebra: Scaled, likelihood: Array, evidence: Array, mix: Mixer) -> "_Flushed":
        # What was dropped evolves like the belief itself, and each product may drop a little more.
        fresh = 4 * likelihood.shape[algebra.state_axis] * algebra.tiny**0.5
        filtered = (self.bound * likelihood + fresh) / evidence
        return _Flushed(mix(filtered) + fresh, jnp.maximum(self.peak, filtered))

    def is_harmless(self, algebra: Scaled, end: Array, negligible: float) -> Bool[Array, " paths"]:
        rounding, unit = float(np.finfo(algebra.dtype).eps), algebra.tiny**0.5
        at_end = jnp.all(self.bound <= end * (rounding / unit) + negligible / unit, algebra.state_axis)
        return at_end & (algebra.total(self.peak) <= rounding / unit)


def sweep(
    chain: Chain,
    start: Array,
    obs: Array,
    lengths: Int[Array, " paths"],
    keep: Callable[[Step], Any] = lambda step: None,
    resumable: bool = False,
) -> Swept:
    """Run `nu <- (nu * e / p) @ A` from `start` over `obs[T, paths, ...]`, stacking what `keep` picks.

    With `resumable`, the final beliefs are those at each path's own length, and even the smallest
    of them are right in relative terms, as they must be if later evidence is to revive a state.
    """
    algebra, mixer_after = chain.algebra, chain.mixers()
    guard = algebra if isinstance(algebra, Scaled) and algebra.guarded else None

    def advance(carry: Any, step: Any) -> Any:
        (total, before), (t, x) = carry, step
        nu, flushed, _ = before
        mix = mixer_after(t)
        e, log_scale, observed = chain.evidence(x)
        joint = algebra.times(nu, e)
        p = algebra.total(joint)
        filtered = algebra.divide(joint, algebra.spread(p))
        predicted = mix(filtered)

        log_p = jnp.where(algebra.is_doubtful(p), jnp.nan, algebra.to_log(p).astype(total.dtype) + log_scale)
        if guard:
            flushed = flushed.advance(guard, e, algebra.spread(p), mix)
        # A gap has probability exactly 1, but the best path through it still pays for its transitions.
        log_p = jnp.where(t < lengths if isinstance(algebra, MaxPlus) else observed, log_p, 0)

        after = (predicted, flushed, filtered if resumable else None)
        if resumable:
            active = algebra.spread(t < lengths)
            after = jax.tree.map(lambda new, old: jnp.where(active, new, old), after, before)
        return (total + log_p, after), keep(Step(filtered, predicted, log_p, t < lengths))

    beliefs: Any = (start, _Flushed.at_start(guard, start) if guard else None, start if resumable else None)
    carry = (jnp.zeros(len(lengths), jnp.float64), beliefs)
    (total, (end, flushed, last)), kept = lax.scan(advance, carry, (step_numbers(obs), obs))
    if guard:
        harmless = flushed.is_harmless(guard, end, 0.0 if resumable else guard.negligible)
        total = jnp.where(harmless, total, jnp.nan)
    return Swept(total, end, last, kept)
