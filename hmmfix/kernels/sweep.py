"""The sweep: the map N with each gain taken from the belief just computed, which is the Bayes filter."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from hmmfix.kernels import fused
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import MaxPlus, Mixer, Scaled, Semiring


def step_numbers(steps: Array) -> Int[Array, " T"]:
    """Number the steps, to scan over: a counter in the carry would add two operations to each."""
    return jnp.arange(len(steps), dtype=jnp.int32)


class Evidence(NamedTuple):
    """One step's likelihood of each state, which is `likelihood * exp(log_scale)`."""

    likelihood: Array
    log_scale: Float[Array, " rows"] | float
    observed: Bool[Array, " rows"]


class Chain(NamedTuple):
    """A model in the numbers of a semiring."""

    moves: Moves
    evidence: Callable[[Array], Evidence]
    last_step: Int[Array, " rows"] | None = None  # Where the ending of a sequence counts as evidence.

    @property
    def semiring(self) -> Semiring:
        return self.moves.semiring

    def with_ending(self, t: Array, evidence: Evidence, active: Array) -> Evidence:
        """In a chain that ends by chance, both ending and going on through a gap have a probability."""
        if (end := self.moves.end) is None:
            return evidence
        semiring, likelihood = self.semiring, evidence.likelihood
        if self.last_step is not None:
            ended = semiring.times(likelihood, semiring.arrange(end[None]))
            likelihood = jnp.where(semiring.spread(t == self.last_step), ended, likelihood)
        return Evidence(likelihood, evidence.log_scale, active)


class FilterStep(NamedTuple):
    """What the sweep knows after one observation, for `keep` to choose from."""

    filtered: Array
    predicted: Array
    log_likelihood: Float[Array, " rows"]
    active: Bool[Array, " rows"]  # Whether the step lies within the row's length.


Keep = Callable[[FilterStep], PyTree]


class Swept(NamedTuple):
    """A row's `log_likelihood` is NaN if this semiring could not vouch for it."""

    log_likelihood: Float[Array, " rows"]
    predicted: Array
    filtered: Array | None
    kept: PyTree


class _Flushed(NamedTuple):
    """An upper bound on the belief that underflow has dropped, and its peak, in units of sqrt(tiny)."""

    bound: Array
    peak: Array

    @staticmethod
    def at_start(semiring: Scaled) -> float:
        return 2 * semiring.negligible / semiring.tiny**0.5

    @staticmethod
    def each_product(semiring: Scaled, states: int) -> float:
        return 4 * states * semiring.tiny**0.5

    def advance(self, semiring: Scaled, likelihood: Array, evidence: Array, mix: Mixer) -> "_Flushed":
        # What was dropped evolves like the belief itself, and each product may drop a little more.
        fresh = self.each_product(semiring, likelihood.shape[semiring.state_axis])
        filtered = (self.bound * likelihood + fresh) / evidence
        return _Flushed(mix(filtered) + fresh, jnp.maximum(self.peak, filtered))

    def is_harmless(self, semiring: Scaled, end: Array, negligible: float) -> Bool[Array, " rows"]:
        rounding, unit = float(np.finfo(semiring.dtype).eps), semiring.tiny**0.5
        at_end = jnp.all(self.bound <= end * (rounding / unit) + negligible / unit, semiring.state_axis)
        return at_end & (semiring.total(self.peak) <= rounding / unit)


def _guard(semiring: Semiring) -> Scaled | None:
    return semiring if isinstance(semiring, Scaled) and semiring.guarded else None


def _log_of(semiring: Semiring, p: Array, evidence: Evidence, active: Array) -> Array:
    """Return a step's term of the log-likelihood, from the total `p` of the belief times the evidence."""
    log_p = semiring.to_log(p).astype(jnp.float64) + evidence.log_scale
    # A gap has probability exactly 1, but the best path through it still pays for its transitions.
    counts = active if isinstance(semiring, MaxPlus) else evidence.observed
    return jnp.where(counts, jnp.where(semiring.is_doubtful(p), jnp.nan, log_p), 0)


def sweep(
    chain: Chain,
    start: Array,
    obs: Array,
    lengths: Int[Array, " rows"],
    keep: Keep = lambda step: None,
    resumable: bool = False,
) -> Swept:
    """Run `nu <- (nu * e / p) @ A` from `start` over `obs[T, rows, ...]`, stacking what `keep` picks.

    With `resumable`, the final beliefs are those at each row's own length, and even the smallest
    of them are right in relative terms, as they must be if later evidence is to revive a state.
    """
    given = (chain, start, obs, lengths, keep, resumable)
    swept, flushed = fused.choose(chain.semiring, lambda: _by_kernel(*given), lambda: _by_scan(*given))
    if not (guard := _guard(chain.semiring)):
        return swept
    harmless = flushed.is_harmless(guard, swept.predicted, 0.0 if resumable else guard.negligible)
    return swept._replace(log_likelihood=jnp.where(harmless, swept.log_likelihood, jnp.nan))


def _by_scan(
    chain: Chain, start: Array, obs: Array, lengths: Array, keep: Keep, resumable: bool
) -> tuple[Swept, PyTree]:
    semiring, guard = chain.semiring, _guard(chain.semiring)

    def advance(carry: PyTree, step: tuple[Array, Array]) -> PyTree:
        (total, before), (t, x) = carry, step
        nu, flushed, _ = before
        mix = functools.partial(chain.moves.forward, t)
        evidence = chain.with_ending(t, chain.evidence(x), t < lengths)
        joint = semiring.times(nu, evidence.likelihood)
        p = semiring.total(joint)
        filtered = semiring.divide(joint, semiring.spread(p))
        predicted = mix(filtered)
        log_p = _log_of(semiring, p, evidence, t < lengths)
        if guard:
            # Past the end of such a sequence no belief may be left, which is no cause for doubt.
            p = p if chain.moves.end is None else jnp.where(t < lengths, p, jnp.inf)
            flushed = flushed.advance(guard, evidence.likelihood, semiring.spread(p), mix)

        after = (predicted, flushed, filtered if resumable else None)
        if resumable:
            active = semiring.spread(t < lengths)
            after = jax.tree.map(lambda new, old: jnp.where(active, new, old), after, before)
        return (total + log_p, after), keep(FilterStep(filtered, predicted, log_p, t < lengths))

    unharmed = _Flushed(*[jnp.full_like(start, _Flushed.at_start(guard))] * 2) if guard else None
    carry: PyTree = (jnp.zeros(len(lengths), jnp.float64), (start, unharmed, start if resumable else None))
    (total, (end, flushed, last)), kept = lax.scan(advance, carry, (step_numbers(obs), obs))
    return Swept(total, end, last, kept), flushed


def _by_kernel(
    chain: Chain, start: Array, obs: Array, lengths: Array, keep: Keep, resumable: bool
) -> tuple[Swept, PyTree]:
    """Leave only the recurrence to the kernel, and do the rest for all steps at once."""
    semiring, guard, (steps, rows) = chain.semiring, _guard(chain.semiring), obs.shape[:2]
    evidence = jax.tree.map(
        lambda part: part.reshape(steps, rows, *part.shape[1:]) if jnp.ndim(part) else part,
        chain.evidence(lax.collapse(obs, 0, 2)),
    )
    likelihood, stops = evidence.likelihood, lengths if resumable else jnp.full_like(lengths, steps)
    filtered, predicted, p, *flushed = fused.run(
        "forward",
        semiring,
        (chain.moves.after(jnp.int32(0))[0], start, likelihood, stops),
        (likelihood, likelihood, likelihood[..., 0], start, start),
        BOUND=_Flushed.at_start(guard) if guard else 0,
        FRESH=_Flushed.each_product(guard, start.shape[1]) if guard else 0,
    )
    active = step_numbers(obs)[:, None] < lengths[None]
    log_p = _log_of(semiring, p, evidence, active)

    def at_length(beliefs: Array) -> Array:
        reached = beliefs[jnp.clip(lengths - 1, 0, steps - 1), jnp.arange(rows)]
        return jnp.where(lengths[:, None] > 0, reached, start)

    end, last = (at_length(predicted), at_length(filtered)) if resumable else (predicted[-1], None)
    kept = jax.vmap(keep)(FilterStep(filtered, predicted, log_p, active))
    return Swept(log_p.sum(0), end, last, kept), _Flushed(*flushed) if guard else None
