"""The sweep: the map N with each gain taken from the belief just computed, which is the Bayes filter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from hmmfix.kernels import fused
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

    @staticmethod
    def at_start(algebra: Scaled) -> float:
        return 2 * algebra.negligible / algebra.tiny**0.5

    @staticmethod
    def each_product(algebra: Scaled, states: int) -> float:
        return 4 * states * algebra.tiny**0.5

    def advance(self, algebra: Scaled, likelihood: Array, evidence: Array, mix: Mixer) -> "_Flushed":
        # What was dropped evolves like the belief itself, and each product may drop a little more.
        fresh = self.each_product(algebra, likelihood.shape[algebra.state_axis])
        filtered = (self.bound * likelihood + fresh) / evidence
        return _Flushed(mix(filtered) + fresh, jnp.maximum(self.peak, filtered))

    def is_harmless(self, algebra: Scaled, end: Array, negligible: float) -> Bool[Array, " paths"]:
        rounding, unit = float(np.finfo(algebra.dtype).eps), algebra.tiny**0.5
        at_end = jnp.all(self.bound <= end * (rounding / unit) + negligible / unit, algebra.state_axis)
        return at_end & (algebra.total(self.peak) <= rounding / unit)


def _guard(algebra: Algebra) -> Scaled | None:
    return algebra if isinstance(algebra, Scaled) and algebra.guarded else None


def _log_of(algebra: Algebra, p: Array, evidence: Evidence, active: Array) -> Array:
    """Return a step's term of the log-likelihood, from the total `p` of the belief times the evidence."""
    log_p = algebra.to_log(p).astype(jnp.float64) + evidence.log_scale
    # A gap has probability exactly 1, but the best path through it still pays for its transitions.
    counts = active if isinstance(algebra, MaxPlus) else evidence.observed
    return jnp.where(counts, jnp.where(algebra.is_doubtful(p), jnp.nan, log_p), 0)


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
    given = (chain, start, obs, lengths, keep, resumable)
    swept, flushed = fused.choose(chain.algebra, lambda: _by_kernel(*given), lambda: _by_scan(*given))
    if not (guard := _guard(chain.algebra)):
        return swept
    harmless = flushed.is_harmless(guard, swept.predicted, 0.0 if resumable else guard.negligible)
    return swept._replace(log_likelihood=jnp.where(harmless, swept.log_likelihood, jnp.nan))


def _by_scan(chain: Chain, start: Array, obs: Array, lengths: Array, keep: Any, resumable: bool) -> Any:
    algebra, mixer_after, guard = chain.algebra, chain.mixers(), _guard(chain.algebra)

    def advance(carry: Any, step: Any) -> Any:
        (total, before), (t, x) = carry, step
        nu, flushed, _ = before
        mix, evidence = mixer_after(t), chain.evidence(x)
        joint = algebra.times(nu, evidence.likelihood)
        p = algebra.total(joint)
        filtered = algebra.divide(joint, algebra.spread(p))
        predicted = mix(filtered)
        log_p = _log_of(algebra, p, evidence, t < lengths)
        if guard:
            flushed = flushed.advance(guard, evidence.likelihood, algebra.spread(p), mix)

        after = (predicted, flushed, filtered if resumable else None)
        if resumable:
            active = algebra.spread(t < lengths)
            after = jax.tree.map(lambda new, old: jnp.where(active, new, old), after, before)
        return (total + log_p, after), keep(Step(filtered, predicted, log_p, t < lengths))

    unharmed = _Flushed(*[jnp.full_like(start, _Flushed.at_start(guard))] * 2) if guard else None
    carry: Any = (jnp.zeros(len(lengths), jnp.float64), (start, unharmed, start if resumable else None))
    (total, (end, flushed, last)), kept = lax.scan(advance, carry, (step_numbers(obs), obs))
    return Swept(total, end, last, kept), flushed


def _by_kernel(chain: Chain, start: Array, obs: Array, lengths: Array, keep: Any, resumable: bool) -> Any:
    """Leave only the recurrence to the kernel, and do the rest for all steps at once."""
    algebra, guard, (steps, paths) = chain.algebra, _guard(chain.algebra), obs.shape[:2]
    evidence = jax.tree.map(
        lambda part: part.reshape(steps, paths, *part.shape[1:]) if jnp.ndim(part) else part,
        chain.evidence(lax.collapse(obs, 0, 2)),
    )
    likelihood, stops = evidence.likelihood, lengths if resumable else jnp.full_like(lengths, steps)
    filtered, predicted, p, *flushed = fused.run(
        "forward",
        algebra,
        (chain.transition, start, likelihood, stops),
        (likelihood, likelihood, likelihood[..., 0], start, start),
        BOUND=_Flushed.at_start(guard) if guard else 0,
        FRESH=_Flushed.each_product(guard, start.shape[1]) if guard else 0,
    )
    active = step_numbers(obs)[:, None] < lengths[None]
    log_p = _log_of(algebra, p, evidence, active)

    def at_length(beliefs: Array) -> Array:
        reached = beliefs[jnp.clip(lengths - 1, 0, steps - 1), jnp.arange(paths)]
        return jnp.where(lengths[:, None] > 0, reached, start)

    end, last = (at_length(predicted), at_length(filtered)) if resumable else (predicted[-1], None)
    kept = jax.vmap(keep)(Step(filtered, predicted, log_p, active))
    return Swept(log_p.sum(0), end, last, kept), _Flushed(*flushed) if guard else None
