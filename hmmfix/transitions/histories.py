"""A chain's last few states as one state, for emissions that depend on earlier states too."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import parameters
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.semirings import Semiring, einsum
from hmmfix.part import Estimate, Layout, Limits, require_keys
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced
from hmmfix.transitions.base import Transition
from hmmfix.transitions.dense import Dense
from hmmfix.transitions.mixing import Mixing

MOST_HISTORIES = 4096


class _Sums(NamedTuple):
    of_chain: PyTree
    arrivals: Float[Array, " histories"]


class _HistoryMoves(Moves):
    """A history is laid out as `[now, between, oldest]`, and the one after it as `[next, now, between]`."""

    def __init__(self, semiring: Semiring, histories: "Histories", covariates: Array | None) -> None:
        super().__init__(semiring)
        self.histories, self.d = histories, histories.chain.num_states
        self.of_chain = histories.chain.moves(semiring, covariates)

    def split(self, beliefs: Array, *shape: int) -> Array:
        """Turn the semiring's beliefs into `[*shape, rows]`."""
        beliefs = self.semiring.arrange(beliefs).T
        return beliefs.reshape(*shape, beliefs.shape[1])

    def joined(self, values: Array) -> Array:
        return self.semiring.arrange(values.reshape(-1, values.shape[-1]).T)

    def summed(self, values: Array, axis: int) -> Array:
        return functools.reduce(self.semiring.plus, jnp.unstack(values, axis=axis))

    def _step(self, t: StepNumber) -> Float[Array, "next now 1 #rows"]:
        return self.of_chain.after(t).T[:, :, None]

    def after(self, t: StepNumber) -> Array:
        return self.histories.spread(self.of_chain.after(t), self.semiring.zero)

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        recent = self.summed(self.split(beliefs, self.d, -1, self.d), 2)
        return self.joined(self.semiring.times(self._step(t), recent[None]))

    def backward(self, t: StepNumber, values: Array) -> Array:
        recent = self.summed(self.semiring.times(self._step(t), self.split(values, self.d, self.d, -1)), 0)
        return self.joined(recent[:, :, None].repeat(self.d, 2))

    def first(self, initial: Array) -> Array:
        if not self.histories.sets_initial:
            return super().first(initial)
        states = self.histories.states
        is_steady = (states == states[:, :1]).all(1)[None]
        return jnp.where(is_steady, self.of_chain.first(initial)[:, states[:, 0]], self.semiring.zero)


class Histories(Transition):
    """The chain whose state is the present state of `chain` and its `lags` earlier ones.

    `states[h, i]` is the state of `chain` i steps ago in history h. `chain` is a matrix or a `Transition`. If
    that sets its own start, it is taken to have been in its first state all along.
    """

    saved_as = "histories"
    static = ("lags",)
    chain: Transition
    lags: int

    def __init__(self, chain: Any, lags: int) -> None:
        self.chain = chain if isinstance(chain, Transition) else Dense(chain)
        self.lags, self.regressors = parameters.require_whole("lags", lags, 1), self.chain.regressors
        if self.chain.num_substates != self.chain.num_states or not self.chain.can_be_cut:
            raise ValueError(f"Histories cannot follow a chain of the kind {type(self.chain).__name__}")
        if self.chain.num_states ** min(self.lags + 1, 64) > MOST_HISTORIES:
            raise ValueError(
                f"{self.chain.num_states} states with {lags} lags have more than {MOST_HISTORIES:,} histories"
            )

    @property
    def num_states(self) -> int:
        return self.chain.num_states ** (self.lags + 1)

    @property
    def states(self) -> Int[np.ndarray, "histories lags+1"]:
        return np.indices([self.chain.num_states] * (self.lags + 1)).reshape(self.lags + 1, -1).T

    def present[A: (Array, np.ndarray)](self, probabilities: A) -> A:
        """Sum the probabilities of histories, on the last axis, to those of the chain's present state."""
        return probabilities.reshape(*probabilities.shape[:-1], self.chain.num_states, -1).sum(-1)

    @property
    def is_constant(self) -> bool:  # type: ignore[override]
        return self.chain.is_constant

    @property
    def sets_initial(self) -> bool:  # type: ignore[override]
        return self.chain.sets_initial

    def spread[A: (Array, np.ndarray)](self, matrix: A, zero: float = 0.0) -> A:
        """Lay the chain's `[..., d, d]` matrix out as that of the histories."""
        d, index, now = self.chain.num_states, np.arange(self.num_states), self.states[:, 0]
        follows = np.expand_dims(
            index[:, None] // d == index[None] % d**self.lags, tuple(range(matrix.ndim - 2))
        )
        xp = jnp if is_traced(matrix) else np
        return xp.where(follows, xp.asarray(matrix)[..., now[:, None], now], zero)

    def matrix(self) -> Probabilities:
        return Probabilities(*map(self.spread, self.chain.matrix()))

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        return _HistoryMoves(semiring, self, covariates)

    def mixing(self) -> Mixing:
        return Mixing()

    def has_zeros(self) -> bool:
        return self.chain.has_zeros()

    def stationary_law(self) -> Array:
        law, states = self.chain.stationary_law(), self.states
        if not self.is_constant:
            return jnp.where((states == states[:, :1]).all(1), law[states[:, 0]], 0)
        return law[states[:, -1]] * self.chain.matrix().values[states[:, 1:], states[:, :-1]].prod(1)

    def started_stationary(self) -> Self:
        return self.evolve(chain=self.chain.started_stationary())

    def empty_statistics(self) -> _Sums:
        return _Sums(self.chain.empty_statistics(), jnp.zeros(self.num_states))

    def statistics(self, moves: _HistoryMoves, posterior: Posterior, weights: Array) -> _Sums:  # type: ignore[override]
        """Hand the chain the moves out of one state at a time, for only those are a belief times a ratio."""
        semiring, d = moves.semiring, moves.d

        def onward(filtered: Array, ratio: Array) -> Float[Array, "now next rows"]:
            recent = moves.summed(moves.split(filtered, d, -1, d), 2)
            terms = semiring.times(recent[None], moves.split(ratio, d, d, -1))
            return semiring.total(semiring.arrange(terms.mT)).swapaxes(0, 1)

        def from_state(state: Array, ratio: Float[Array, "T next rows"]) -> PyTree:
            certain = jnp.where(jnp.arange(d) == state, semiring.one, semiring.zero).astype(ratio.dtype)
            filtered, ratio = jnp.broadcast_to(certain, ratio.mT.shape), ratio.mT
            part = Posterior(posterior.steps, *map(semiring.arrange, (filtered, filtered, ratio)))
            return self.chain.statistics(moves.of_chain, part, weights)

        each = jax.vmap(from_state, (0, 1))(
            jnp.arange(d), jax.vmap(onward)(posterior.filtered, posterior.ratio)
        )
        arrived = semiring.times(
            jax.vmap(moves.forward)(posterior.steps, posterior.filtered), posterior.ratio
        )
        arrivals = einsum("tnh,n->h", semiring.arrange(semiring.to_probability(arrived)), weights)
        return _Sums(jax.tree.map(lambda sums: sums.sum(0), each), arrivals)

    def with_starts(self, statistics: _Sums, moves: _HistoryMoves, first: Array) -> _Sums:  # type: ignore[override]
        of_chain = self.chain.with_starts(statistics.of_chain, moves.of_chain, self.present(first))
        return statistics._replace(of_chain=of_chain)

    def expected_log_likelihood(self, statistics: _Sums) -> Array:
        return self.chain.expected_log_likelihood(statistics.of_chain)

    def arrivals(self, statistics: _Sums) -> Array:
        return statistics.arrivals

    def pseudo_counts(self, each: np.ndarray, sticky: float) -> np.ndarray:
        return self.chain.pseudo_counts(each, sticky)

    def log_prior(self, limits: Limits) -> ArrayLike:
        return self.chain.log_prior(limits)

    def estimates(self) -> dict[str, Estimate]:
        return self.chain.estimates()

    def to_unconstrained(self) -> PyTree:
        return self.chain.to_unconstrained()

    def from_unconstrained(self, params: PyTree) -> Self:
        return self.evolve(chain=self.chain.from_unconstrained(params))

    def roles(self) -> PyTree:
        return self.chain.roles()

    def permuted(self, order: np.ndarray) -> Self:
        raise ValueError("histories have one order: renumber the states of their chain instead")

    def to_layout(self) -> Layout:
        return {"parts": [self.chain], "lags": self.lags}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "histories", ["parts", "lags"], [])
        (chain,) = layout["parts"]
        return cls(chain, layout["lags"])
