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
from hmmfix.kernels.forms import Form, Normal, Table
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import COARSE_LOG_DENSITY, MaxPlus, Mixer, Scaled, Semiring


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
    form: Form | None = None  # The same evidence, as a GPU kernel scores it.

    @property
    def semiring(self) -> Semiring:
        return self.moves.semiring

    @property
    def is_fused(self) -> bool:
        """Whether its recurrences run as GPU kernels."""
        return self.moves.matrix is not None and fused.has_loops(self.semiring, len(self.moves.matrix))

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
    # Whether the step lies within the row's length; or None, if the beliefs past it are already zeros.
    active: Bool[Array, " rows"] | None


Keep = Callable[[FilterStep], PyTree]


class Swept(NamedTuple):
    """A row's `log_likelihood` is NaN if this semiring could not vouch for it."""

    log_likelihood: Float[Array, " rows"]
    predicted: Array
    filtered: Array | None
    kept: PyTree


class Flushed(NamedTuple):
    """An upper bound on the belief that underflow has dropped, and its peak, in units of sqrt(tiny)."""

    bound: Array
    peak: Array

    @staticmethod
    def at_start(semiring: Scaled) -> float:
        return 2 * semiring.negligible / semiring.tiny**0.5

    @staticmethod
    def each_product(semiring: Scaled, states: int) -> float:
        return 4 * states * semiring.tiny**0.5

    def advance(self, semiring: Scaled, likelihood: Array, evidence: Array, mix: Mixer) -> "Flushed":
        # What was dropped evolves like the belief itself, and each product may drop a little more.
        fresh = self.each_product(semiring, likelihood.shape[semiring.state_axis])
        filtered = (self.bound * likelihood + fresh) / evidence
        return Flushed(mix(filtered) + fresh, jnp.maximum(self.peak, filtered))

    def is_harmless(self, semiring: Scaled, end: Array, negligible: float) -> Bool[Array, " rows"]:
        rounding, unit = float(np.finfo(semiring.dtype).eps), semiring.tiny**0.5
        at_end = jnp.all(self.bound <= end * (rounding / unit) + negligible / unit, semiring.state_axis)
        return at_end & (semiring.total(self.peak) <= rounding / unit)


def guard_of(semiring: Semiring) -> Scaled | None:
    return semiring if isinstance(semiring, Scaled) and semiring.guarded else None


def log_term(semiring: Semiring, p: Array, evidence: Evidence, active: Array) -> Array:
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
    swept, flushed = (_by_kernel if chain.is_fused else _by_scan)(chain, start, obs, lengths, keep, resumable)
    if not (guard := guard_of(chain.semiring)):
        return swept
    harmless = flushed.is_harmless(guard, swept.predicted, 0.0 if resumable else guard.negligible)
    return swept._replace(log_likelihood=jnp.where(harmless, swept.log_likelihood, jnp.nan))


def _by_scan(
    chain: Chain, start: Array, obs: Array, lengths: Array, keep: Keep, resumable: bool
) -> tuple[Swept, PyTree]:
    semiring, guard = chain.semiring, guard_of(chain.semiring)

    def advance(carry: PyTree, step: tuple[Array, Array]) -> PyTree:
        (total, before), (t, x) = carry, step
        nu, flushed, _ = before
        mix = functools.partial(chain.moves.forward, t)
        evidence = chain.with_ending(t, chain.evidence(x), t < lengths)
        joint = semiring.times(nu, evidence.likelihood)
        p = semiring.total(joint)
        filtered = semiring.divide(joint, semiring.spread(p))
        predicted = mix(filtered)
        log_p = log_term(semiring, p, evidence, t < lengths)
        if guard:
            # Past the end of such a sequence no belief may be left, which is no cause for doubt.
            p = p if chain.moves.end is None else jnp.where(t < lengths, p, jnp.inf)
            flushed = flushed.advance(guard, evidence.likelihood, semiring.spread(p), mix)

        after = (predicted, flushed, filtered if resumable else None)
        if resumable:
            active = semiring.spread(t < lengths)
            after = jax.tree.map(lambda new, old: jnp.where(active, new, old), after, before)
        return (total + log_p, after), keep(FilterStep(filtered, predicted, log_p, t < lengths))

    unharmed = Flushed(*[jnp.full_like(start, Flushed.at_start(guard))] * 2) if guard else None
    carry: PyTree = (jnp.zeros(len(lengths), jnp.float64), (start, unharmed, start if resumable else None))
    (total, (end, flushed, last)), kept = semiring.scan(advance, carry, (step_numbers(obs), obs), lengths)
    return Swept(total, end, last, kept), flushed


class Scored(NamedTuple):
    """Observations as the kernels take them, with the rows first. `symbols` is -1 in any family's gaps."""

    form: str
    entries: int
    table: Array | None
    symbols: Int[Array, "rows T"]
    values: Array | None
    log_scale: Float[Array, "rows T"] | None = None

    @classmethod
    def of(cls, chain: Chain, obs: Array) -> "Scored":
        form, obs = chain.form, obs.swapaxes(0, 1)
        if isinstance(form, Table):
            table = symbol_rows(chain.semiring, form)
            return cls("table", len(table), table, obs, None)
        if isinstance(form, Normal):
            values = obs.reshape(*obs.shape[:2], -1)
            table = jnp.stack([part.reshape(len(part), -1).T for part in form], 1)
            return cls("normal", len(table), table, -jnp.isnan(values).all(2).astype(jnp.int32), values)
        likelihood, log_scale, observed = chain.evidence(lax.collapse(obs, 0, 2))
        shape, log_scale = obs.shape[:2], jnp.where(observed, log_scale, 0).astype(jnp.float64)
        symbols = observed.astype(jnp.int32).reshape(shape) - 1
        return cls("given", 0, None, symbols, likelihood.reshape(*shape, -1), log_scale.reshape(shape))


def symbol_rows(semiring: Semiring, table: Table) -> Float[Array, "V+1 d"]:
    """Return each symbol's likelihoods, after a row for a gap."""
    return jnp.pad(semiring.numbers(table.probs).T, ((1, 0), (0, 0)), constant_values=semiring.one)


def _is_kept(keep: Keep, beliefs: Array) -> list[bool]:
    """Tell which of `filtered`, `predicted` and `log_likelihood` are read, so that no other is stored."""
    like = beliefs, beliefs, jnp.zeros(len(beliefs), jnp.float64)
    jaxpr = jax.make_jaxpr(lambda *step: keep(FilterStep._make((*step, None))))(*like).jaxpr
    read = {id(name) for names in (jaxpr.outvars, *(line.invars for line in jaxpr.eqns)) for name in names}
    return [id(name) in read for name in jaxpr.invars]


def _by_kernel(
    chain: Chain, start: Array, obs: Array, lengths: Array, keep: Keep, resumable: bool
) -> tuple[Swept, PyTree]:
    semiring, guard, (steps, rows), d = (
        chain.semiring,
        guard_of(chain.semiring),
        obs.shape[:2],
        start.shape[1],
    )
    scored, is_kept, is_single = Scored.of(chain, obs), _is_kept(keep, start), start.dtype == np.float32
    layout = fused.Layout.of(
        semiring, d, rows, scored.form, scored.entries, "heavy" if guard or resumable else "light"
    )
    belief, beliefs = (start.shape, start.dtype), ((rows, steps, d), start.dtype)
    by_step: list[tuple[tuple[int, ...], np.dtype]] = [
        beliefs,
        beliefs,
        ((rows, steps), np.dtype(np.float64)),
    ]
    total, end, last, bound, peak, *stored = fused.run(
        "exact.forward",
        (chain.moves.matrix, scored.table, scored.symbols, scored.values, start, lengths.astype(jnp.int32)),
        [((rows,), np.dtype(np.float64)), belief, belief, belief, ((rows, 1), start.dtype)]
        + [like if wanted else fused.UNUSED for like, wanted in zip(by_step, is_kept, strict=True)],
        (rows, steps),
        layout.programs(rows),
        layout.warps,
        K=layout,
        LEAST=semiring.least_evidence if isinstance(semiring, Scaled) and not guard else 0.0,
        COARSE=COARSE_LOG_DENSITY if is_single else np.inf,
        BOUND=Flushed.at_start(guard) if guard else 0.0,
        FRESH=Flushed.each_product(guard, d) if guard else 0.0,
        RESUMABLE=resumable,
        **dict(zip(("FILTERED", "PREDICTED", "TERMS"), is_kept, strict=True)),
    )
    if scored.log_scale is not None:
        total, stored[2] = total + scored.log_scale.sum(1), stored[2] + scored.log_scale
    step = [
        array if wanted else unread
        for array, wanted, unread in zip(stored, is_kept, (start, start, total), strict=True)
    ]
    axes = tuple(1 if wanted else None for wanted in is_kept)
    # The arrays keep the rows first in memory, so a verb that swaps the axes back moves nothing.
    kept = jax.vmap(lambda *step: keep(FilterStep._make((*step, None))), axes, 1, axis_size=steps)(*step)
    kept = jax.tree.map(lambda array: array.swapaxes(0, 1), kept)
    return Swept(total, end, last if resumable else None, kept), Flushed(bound, peak) if guard else None
