"""Explicit durations: semi-Markov chains, run as Markov chains on pairs of a state and its age.

A path of states fixes every age, so sums and best paths over the pairs are those over the user's states.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import backend, parameters
from hmmfix.constraints import POSITIVE, PROBABILITY
from hmmfix.kernels import paths
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.semirings import Semiring, einsum, lookup
from hmmfix.kernels.sparse import indicator, shifted, sum_of
from hmmfix.part import Estimate, Layout, Limits
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced
from hmmfix.transitions.base import Transition
from hmmfix.transitions.mixing import Mixing

# The columns of a table of hazards.
LEAVE, STAY = 0, 1


class AgeCounts(NamedTuple):
    """The expected jumps between states, and how often a state of each age was left and was stayed in."""

    jumps: Float[Array, "d d"]
    by_age: Float[Array, "d ages 2"]


class _AgeMoves(Moves):
    def __init__(
        self, semiring: Semiring, jumps: Float[Array, "d d"], hazards: Float[Array, "d ages 2"]
    ) -> None:
        super().__init__(semiring)
        self.jumps, (self.states, self.ages) = jumps, hazards.shape[:2]
        self.size = self.states * self.ages
        age, stay = np.arange(self.size) % self.ages, hazards[..., STAY].ravel()
        is_oldest = age == self.ages - 1
        laid_out = (hazards[..., LEAVE].ravel(), jnp.where(is_oldest, semiring.zero, stay))
        self.leave, self.grow, self.linger, self.is_new = (
            semiring.arrange(jnp.asarray(each)[None])
            for each in (*laid_out, jnp.where(is_oldest, stay, semiring.zero), age == 0)
        )

    def _by_age(self, values: Array) -> Array:
        """Split the state axis into the states and, where that axis was, their ages."""
        at = values.ndim + self.semiring.state_axis
        return values.reshape(*values.shape[:at], self.states, self.ages, *values.shape[at + 1 :])

    def leaving(self, beliefs: Array) -> Array:
        return self.semiring.total(self._by_age(self.semiring.times(beliefs, self.leave)))

    def newly(self, values: Array) -> Array:
        return lax.index_in_dim(self._by_age(values), 0, self.semiring.state_axis, keepdims=False)

    def _jumped(self, values: Array, jumps: Float[Array, "to from"]) -> Array:
        # Written out, since a compiled loop cannot call the library that multiplies matrices.
        semiring = self.semiring
        weights = jumps[..., None] if semiring.rows_last else jumps
        return semiring.total(semiring.times(jnp.expand_dims(values, semiring.state_axis - 1), weights))

    def _for_each_age(self, values: Array) -> Array:
        return values.repeat(self.ages, self.semiring.state_axis)

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        semiring = self.semiring
        older = shifted(semiring, semiring.times(beliefs, self.grow), 1, self.size)
        moved = jnp.where(
            self.is_new, self._for_each_age(self._jumped(self.leaving(beliefs), self.jumps.T)), older
        )
        return sum_of(semiring, [moved, semiring.times(beliefs, self.linger)])

    def outcomes(self, values: Array) -> tuple[Array, Array]:
        """Return `A @ values` in two parts: by leaving, and by staying."""
        semiring, times = self.semiring, self.semiring.times
        by_leaving = times(self._for_each_age(self._jumped(self.newly(values), self.jumps)), self.leave)
        by_growing = times(shifted(semiring, values, -1, self.size), self.grow)
        # One of the two is always zero.
        return by_leaving, jnp.maximum(by_growing, times(values, self.linger))

    def backward(self, t: StepNumber, values: Array) -> Array:
        return sum_of(self.semiring, self.outcomes(values))

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        return jnp.maximum(*self.outcomes(indicator(self.semiring, states, self.size)))

    def after(self, t: StepNumber) -> Array:
        return self.semiring.arrange(
            self.forward(t, indicator(self.semiring, jnp.arange(self.size), self.size))
        )[None]

    def flows(self, posterior: Posterior) -> tuple[Float[Array, "T rows d d"], list[Array]]:
        """Return the probability of each jump after each step, and of leaving and staying at each age."""
        semiring, (_, filtered, _, ratio) = self.semiring, posterior
        leaving, arriving = semiring.arrange(self.leaving(filtered)), semiring.arrange(self.newly(ratio))
        jumps = semiring.times(semiring.times(leaving[..., None], self.jumps), arriving[..., None, :])
        by_age = [semiring.arrange(semiring.times(filtered, each)) for each in jax.vmap(self.outcomes)(ratio)]
        return jax.tree.map(semiring.to_probability, (jumps, by_age))


class SemiMarkov(Transition):
    """A state lasts for a time drawn from its own law, and then jumps to another. A subclass gives the law.

    A sequence starts with a new visit, and may stop in the middle of one.
    """

    static: ClassVar[tuple[str, ...]] = ("final",)
    _jumps: Probabilities
    final: tuple[bool, ...]  # Whether each state jumps only to itself, and so is never left.

    def _set_jumps(self, jumps: Any) -> None:
        jumps = parameters.as_real("jumps", jumps)
        if is_traced(jumps):
            raise ValueError("build durations outside jit and grad, and move them by hf.to_unconstrained")
        if jumps.ndim != 2 or len(jumps) != jumps.shape[1]:
            raise ValueError(f"jumps must have shape [states, states], not {jumps.shape}")
        self._jumps = Probabilities.of("jumps", jumps)
        is_final = np.count_nonzero(jumps, 1) == 1
        is_final &= np.diagonal(jumps) > 0
        rule = (
            "a state's durations say how long it stays, so it must be 0, or 1 for a state that is never left"
        )
        parameters.reject("jumps", jumps, np.diag((np.diagonal(jumps) > 0) & ~is_final), rule)
        self.final = tuple(is_final.tolist())

    @property
    def num_ages(self) -> int:
        """How many ages are told apart. From the last on, the chance of leaving stays the same."""
        raise NotImplementedError

    def hazards(self, dtype: DTypeLike) -> Probabilities:
        """Return `[d, ages, 2]`: the probabilities of leaving and of staying after each step of a visit."""
        raise NotImplementedError

    @property
    def num_states(self) -> int:
        return len(self.final)

    @property
    def num_substates(self) -> int:
        return self.num_states * self.num_ages

    @property
    def step_width(self) -> int:
        return max(self.num_substates, self.num_states**2)

    @property
    def jumps(self) -> Float[Array, "d d"]:
        """The probability that a visit to state i is followed by one to state j."""
        return self._jumps.values

    @property
    def means(self) -> Float[np.ndarray, " d"]:
        """The mean number of steps in a visit to each state."""
        return np.where(self.final, np.inf, self._on_host(lambda own: own._moments()[0]))

    @property
    def deviations(self) -> Float[np.ndarray, " d"]:
        """The standard deviation of that number."""
        return np.where(self.final, np.inf, self._on_host(lambda own: own._moments()[1]))

    def probabilities(self, longest: int) -> Float[np.ndarray, "d longest"]:
        """Return the probability that a visit to each state lasts 1, 2, ..., `longest` steps."""
        ages = np.minimum(np.arange(parameters.require_whole("longest", longest, 1)), self.num_ages - 1)
        hazards = self._on_host(lambda own: own.hazards(np.float64).linear())[:, ages]
        survival = np.cumprod(hazards[:, :-1, STAY], 1)
        return hazards[..., LEAVE] * np.pad(survival, ((0, 0), (1, 0)), constant_values=1)

    def _on_host(self, function: Callable[["SemiMarkov"], Array]) -> np.ndarray:
        with backend.eagerly():
            return np.asarray(function(self))

    @jax.jit
    def _moments(self) -> tuple[Array, Array]:
        """Return the durations' means and deviations, with 1 for a state that is never left."""
        hazards = self.hazards(parameters.widest_float()).linear()
        hazards = jnp.where(np.array(self.final)[:, None, None], jnp.array([1.0, 0.0]), hazards)

        def retreat(later: tuple[Array, Array], hazard: Array) -> tuple[tuple[Array, Array], None]:
            (mean, variance), leave, stay = later, hazard[:, LEAVE], hazard[:, STAY]
            return (1 + stay * mean, stay * variance + stay * leave * mean**2), None

        leave, stay = jnp.maximum(hazards[:, -1, LEAVE], 1e-15), hazards[:, -1, STAY]
        geometric = (1 / leave, stay / leave**2)
        mean, variance = lax.scan(retreat, geometric, hazards[:, :-1].swapaxes(0, 1), reverse=True)[0]
        return mean, jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)

    def __repr__(self) -> str:
        moments = "..." if is_traced(self) else f"means={self.means!r}, deviations={self.deviations!r}"
        return f"{type(self).__name__}(jumps={self.jumps!r}, {moments})"

    def estimates(self) -> dict[str, Estimate]:
        left = np.flatnonzero(~np.array(self.final))
        (means, deviations), labels = self._moments(), (tuple(map(str, left)),)
        return {
            "jumps": Estimate(self._jumps.linear(), PROBABILITY),
            "duration_means": Estimate(means[left], POSITIVE, labels),
            "duration_deviations": Estimate(deviations[left], POSITIVE, labels),
        }

    @jax.jit
    def matrix(self) -> Probabilities:
        """Return the Markov chain with the same jumps and mean durations, and so the same long run."""
        leave, jumps = 1 / self._moments()[0][:, None], self._jumps.linear()
        return Probabilities.plain(((1 - leave) * jnp.eye(len(jumps)) + leave * jumps).astype(jumps.dtype))

    def dwell_times(self) -> np.ndarray:
        return self.means

    def dwell_deviations(self) -> np.ndarray:
        return self.deviations

    def mixing(self) -> Mixing:
        return Mixing(may_forget=not any(self.final))

    def moves(self, semiring: Semiring, covariates: Array | None) -> _AgeMoves:
        jumps, hazards = self._jumps.astype(semiring.dtype), self.hazards(semiring.dtype)
        return _AgeMoves(semiring, semiring.numbers(jumps), semiring.numbers(hazards))

    def walk(self, starts: Array, uniform: Array) -> Array:
        ages, cdfs = self.num_ages, paths.cumulative(self._jumps.linear())
        leave = self.hazards(uniform.dtype).linear()[..., LEAVE].ravel()

        def advance(pair: Array, uniform: Array) -> tuple[Array, Array]:
            hazard = lookup(leave, pair)
            # Given that the draw falls under the hazard it is uniform there, and so picks the jump too.
            jumped = paths.draw(cdfs, pair // ages, jnp.where(uniform < hazard, uniform / hazard, 0))
            pair = jnp.where(uniform < hazard, jumped * ages, pair + (pair % ages < ages - 1))
            return pair, pair

        first = paths.draw(paths.cumulative(starts), jnp.arange(len(starts), dtype=jnp.int32), uniform[0])
        return jnp.concatenate([first[None], lax.scan(advance, first, uniform[1:])[1]]) // ages

    def statistics(self, moves: _AgeMoves, posterior: Posterior, weights: Array) -> AgeCounts:  # type: ignore[override]
        jumps, by_age = moves.flows(posterior)
        counts = jnp.stack([einsum("tni,n->i", each, weights) for each in by_age], -1)
        return AgeCounts(einsum("tnij,n->ij", jumps, weights), counts.reshape(self.num_states, -1, 2))

    def pairs(self, moves: _AgeMoves, posterior: Posterior) -> Array:  # type: ignore[override]
        jumps, by_age = moves.flows(posterior)
        return jumps + self.by_state(by_age[STAY])[..., None] * jnp.eye(self.num_states, dtype=jumps.dtype)

    def counts_by_row(self, moves: _AgeMoves, posterior: Posterior) -> Array:  # type: ignore[override]
        return self.pairs(moves, posterior).sum(0, dtype=jnp.float64)

    def empty_statistics(self) -> AgeCounts:
        d = self.num_states
        return AgeCounts(jnp.zeros((d, d)), jnp.zeros((d, self.num_ages, 2)))

    def move_counts(self, statistics: AgeCounts) -> Array:
        return statistics.jumps + statistics.by_age[..., STAY].sum(1) * np.eye(self.num_states)

    def expected_log_likelihood(self, statistics: AgeCounts) -> Array:
        of_ages = self.hazards(statistics.by_age.dtype).log_likelihood(statistics.by_age)
        return self._jumps.log_likelihood(statistics.jumps) + of_ages

    def log_prior(self, limits: Limits) -> ArrayLike:
        return self._jumps.log_likelihood(limits.pseudo_count)

    def fit_name(self) -> str:
        return f"{self.duration_name} durations"


class Durations(SemiMarkov):
    """Durations of any law: `probs[i][k]` is the probability that a visit to state i lasts k + 1 steps.

    `jumps[i, j]` is the probability that state j comes next. The laws may differ in length. Given `hazards`
    instead, `hazards[i][k]` is the probability of leaving after k + 1 steps, and the last holds from then on.
    """

    static = ("lengths",)
    saved_as = "durations"
    duration_name = "free"

    def __init__(
        self, jumps: Any, probs: Sequence[Any] | None = None, *, hazards: Sequence[Any] | None = None
    ) -> None:
        self._set_jumps(jumps)
        name, laws = ("hazards", hazards) if probs is None else ("probs", probs)
        if laws is None or (probs is not None and hazards is not None):
            raise ValueError("give the durations as either probs or hazards")
        if not hasattr(laws, "__len__") or len(laws) != self.num_states:
            raise ValueError(
                f"jumps has {self.num_states} states, so {name} must hold a list for each of them"
            )
        tables = []
        for state, (law, is_final) in enumerate(zip(laws, self.final, strict=True)):
            law = parameters.as_real(f"{name}[{state}]", law)
            if law.ndim != 1:
                raise ValueError(f"{name}[{state}] must be a list of numbers, but its shape is {law.shape}")
            table = (_from_hazards if probs is None else _from_law)(f"{name}[{state}]", law)
            tables.append(np.array([[0.0, 1.0]]) if is_final else table)
        self.lengths = tuple(map(len, tables))
        self._hazards = Probabilities.of("hazards", np.concatenate(tables))

    @property
    def num_ages(self) -> int:
        return max(self.lengths)

    def _rows(self) -> Int[np.ndarray, "d ages"]:
        """Return the row of the stored table that holds for each state and age."""
        lengths = np.array(self.lengths)[:, None]
        return np.cumsum(lengths, 0) - lengths + np.minimum(np.arange(self.num_ages), lengths - 1)

    def hazards(self, dtype: DTypeLike) -> Probabilities:
        return self._hazards.astype(dtype).take(self._rows())

    def maximise(self, statistics: AgeCounts, limits: Limits) -> Self:
        counts = jax.ops.segment_sum(
            statistics.by_age.reshape(-1, 2), self._rows().ravel(), sum(self.lengths)
        )
        return self.evolve(
            _jumps=self._jumps.reestimated(statistics.jumps, limits.pseudo_count),
            _hazards=self._hazards.reestimated(counts, jnp.min(limits.pseudo_count)),
        )

    def log_prior(self, limits: Limits) -> ArrayLike:
        return super().log_prior(limits) + self._hazards.log_likelihood(jnp.min(limits.pseudo_count))

    def to_unconstrained(self) -> PyTree:
        return {"jumps": self._jumps.logits(), "hazards": self._hazards.logits()}

    def from_unconstrained(self, params: PyTree) -> Self:
        return self.evolve(
            **{f"_{name}": Probabilities.from_logits(logits) for name, logits in params.items()}
        )

    def roles(self) -> PyTree:
        return {"jumps": self._jumps.roles(), "hazards": self._hazards.roles()}

    def _hazards_by_state(self) -> list[np.ndarray]:
        return np.split(self._hazards.on_host(), np.cumsum(self.lengths)[:-1])

    def permuted(self, order: np.ndarray) -> Self:
        tables = self._hazards_by_state()
        return type(self)(
            self._jumps.on_host()[np.ix_(order, order)], hazards=[tables[i][:, LEAVE] for i in order]
        )

    def to_layout(self) -> Layout:
        return {
            "jumps": self._jumps.on_host(),
            "hazards": [t[:, LEAVE].copy() for t in self._hazards_by_state()],
        }


def _from_hazards(name: str, hazards: np.ndarray) -> Float[np.ndarray, "ages 2"]:
    parameters.reject(name, hazards, (hazards < 0) | (hazards > 1), "it must lie between 0 and 1")
    return np.stack([hazards, 1 - hazards], 1)


def _from_law(name: str, probs: np.ndarray) -> Float[np.ndarray, "ages 2"]:
    dtype, probs = probs.dtype, np.trim_zeros(Probabilities.of(name, probs).on_host(), "b")
    # Summed from the far end, so that a thin tail keeps its digits.
    survival = np.cumsum(probs[::-1])[::-1]
    return (np.stack([probs, np.pad(survival[1:], (0, 1))], 1) / survival[:, None]).astype(dtype)
