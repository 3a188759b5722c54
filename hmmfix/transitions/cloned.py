"""Cloned models (Dedieu and others, 2019): the states fall into groups, and a symbol tells which is alive."""

from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import backend, memory, parameters
from hmmfix.clones import Groups, Indices
from hmmfix.constraints import PROBABILITY
from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.data.batch import Batch, Group
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.block_moves import ANY, PAST_END, AllMoves, Counts, Factors, LiveMoves
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.paths import cumulative, draw
from hmmfix.kernels.semirings import Semiring
from hmmfix.part import Estimate, Layout, Limits, require_keys
from hmmfix.probabilities import TINY, LargeTable, Probabilities
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors
from hmmfix.threads import side_by_side
from hmmfix.transitions.base import Inputs, StandIn, Transition
from hmmfix.transitions.mixing import Mixing

if TYPE_CHECKING:
    from hmmfix.emissions.clustered import Clustered
    from hmmfix.engine.tile import Result, Verb
    from hmmfix.model import HMM

_MOST_TO_EXPAND = 512
_MOST_ITERATIONS = 3000
_STEPS_AT_ONCE = 1 << 15


class _Bounded(Mixing):
    """Every move is at least so likely, but a block may keep the past as well as a permutation does."""

    may_be_dense = True

    def __init__(self, least: Array | np.floating) -> None:
        super().__init__()
        self._least = least

    @property
    def least(self) -> Array | np.floating:
        return self._least


class Cloned(Transition):
    """The first `clones[0]` states are group 0, the next `clones[1]` group 1, and so on.

    State s, which is clone i of group g, moves to clone j of group h with probability
    `leaving[s, h] * blocks[block_of[g, h], i, j]`. Blocks are padded with zeros to the largest group's size.
    Pairs with the same target may share a block; by default each has its own, and `blocks` is `[G, G, c, c]`.
    """

    static = ("clones", "_block_of")
    saved_as = "cloned"
    fit_names = {"cloned": {}}

    def __init__(self, clones: Any, leaving: Any, blocks: Any, block_of: Any = None) -> None:
        self.clones = Groups.in_runs("clones", clones)
        (count, c), blocks = self.clones.is_filled.shape, parameters.as_real("blocks", blocks)
        if block_of is None and blocks.shape[:2] == (count, count) and blocks.ndim == 4:
            blocks, block_of = blocks.reshape(-1, *blocks.shape[2:]), np.arange(count**2).reshape(count, -1)
        if block_of is None or blocks.shape[1:] != (c, c):
            raise ValueError(
                f"blocks must be {(count, count, c, c)}, or [K, {c}, {c}] with block_of, not {blocks.shape}"
            )
        self._block_of, leaving = Indices("block_of", block_of, 2), parameters.as_real("leaving", leaving)
        if leaving.shape != (self.num_states, count):
            raise ValueError(
                f"leaving must be {(self.num_states, count)}, states by groups, not {leaving.shape}"
            )
        if self.block_of.shape != (count, count) or not np.array_equal(
            np.unique(self.block_of), np.arange(len(blocks))
        ):
            raise ValueError(f"block_of must be {(count, count)}, and name each of the {len(blocks)} blocks")
        if (self._targets()[self.block_of] != np.arange(count)).any():
            raise ValueError("pairs of groups can share a block only if they have the same target")
        self._leaving = Probabilities.of("leaving", leaving)
        self._blocks = LargeTable.of("blocks", self._with_idle_rows(blocks))

    def _targets(self) -> np.ndarray:
        """Return the group that each block leads into."""
        targets = np.zeros(self.block_of.max() + 1, int)
        targets[self.block_of] = np.arange(self.clones.count)
        return targets

    def _is_used(self) -> np.ndarray:
        """Mark the `[K, c]` rows of the blocks that some state has."""
        sizes = np.zeros(self.block_of.max() + 1, int)
        np.maximum.at(sizes, self.block_of, self.clones.sizes[:, None])
        return np.arange(self.clones.width) < sizes[:, None]

    def _with_idle_rows(self, blocks: AnyArray) -> AnyArray:
        """Give the rows of padding a law that has no parameter, so that all rows are distributions."""
        xp, is_target = namespace([blocks]), self.clones.is_filled[self._targets()]
        first = np.eye(1, self.clones.width, dtype=blocks.dtype)
        blocks = xp.where(self._is_used()[..., None], blocks, first[None])
        parameters.reject(
            "blocks", blocks, ~is_target[:, None] & (blocks != 0), "its target has no such clone"
        )
        return blocks

    def __repr__(self) -> str:
        blocks = " x ".join(map(str, self.blocks.shape))
        return f"Cloned({self.num_states} states, {self.clones.count} groups, blocks {blocks})"

    @property
    def num_states(self) -> int:
        return len(self.clones.group)

    @property
    def leaving(self) -> Float[Array, "d groups"]:
        return self._leaving.values

    @property
    def blocks(self) -> Float[Array, "K c c"]:
        return self._blocks.values

    @property
    def block_of(self) -> Int[np.ndarray, "groups groups"]:
        return self._block_of.array

    @property
    def _factors(self) -> Factors:
        return Factors(self.clones, self.block_of, self._leaving, self._blocks)

    def matrix(self) -> Probabilities:
        d, (group, slot) = self.num_states, (self.clones.group, self.clones.slot)
        memory.require(40 * d**2, f"the {d:,} x {d:,} transition matrix", "no verb needs it; see `dynamics`")
        within = self._blocks.take((self.block_of[group[:, None], group], slot[:, None], slot[None]))
        leaving, dtype = self._leaving.take((slice(None), group)), self.leaving.dtype
        values, logs = leaving.linear() * within.linear(dtype), leaving.logs() + within.logs(dtype)
        return Probabilities(values, jnp.where((logs < np.log(TINY).item()) & (logs > -jnp.inf), logs, 0))

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        return AllMoves(semiring, self._factors, None)

    def mixing(self) -> Mixing:
        xp, clones = jnp if is_traced(self) else np, self.clones
        is_target = clones.is_filled[self._targets()][:, None]
        least = xp.min(xp.asarray(self.blocks), 2, where=is_target, initial=1)
        return _Bounded(
            (xp.asarray(self.leaving) * least[self.block_of[clones.group], clones.slot[:, None]]).min()
        )

    def stand_in(self, model: "HMM", batch: Batch, verb: "Verb", inputs: Inputs) -> StandIn | None:
        symbols: Any = model.emission.as_categorical()
        if verb.by_state == "any" or getattr(symbols, "clones", None) != self.clones or not batch.groups:
            return None
        groups = [_with_groups(group, symbols.clusters, verb.continues) for group in batch.groups]
        is_known = not is_traced(groups) and not any(
            (g.values[..., 1] == ANY - PAST_END).any() for g in groups
        )
        is_live = is_known and not verb.continues and "before" not in inputs

        def build() -> "HMM":
            given = vars(self) | {"regressors": Regressors(1), "_symbols": symbols.without_labels()}
            if not is_live:
                return model.evolve(dynamics=_Guided.assemble(**given))
            with backend.eagerly():
                unused = Probabilities.plain(jnp.full(self.clones.width, 1 / self.clones.width, model.dtype))
            dynamics = _Live.assemble(**given, _initial=model.initial_law)
            emission = symbols.on_live_clones()
            return model.evolve(initial_law=unused, dynamics=dynamics, emission=emission, state_names=None)

        def lift(result: "Result", group: Group) -> "Result":
            if not is_live:
                return result
            return self._lifted(result, verb, np.asarray(_groups_of(group, symbols.clusters)))

        return StandIn(model.memo(("stand-in", is_live), build), batch._replace(groups=groups), inputs, lift)

    def _lifted(self, result: "Result", verb: "Verb", groups: np.ndarray) -> "Result":
        """Turn the slots of each step's group into the model's states."""
        clones = self.clones

        def spread(beliefs: AnyArray, groups: np.ndarray) -> AnyArray:
            if not isinstance(beliefs, np.ndarray):
                return jnp.where(
                    groups[..., None] == jnp.expand_dims(clones.group, range(groups.ndim)),
                    beliefs[..., clones.slot],
                    0,
                )
            # Pages of zeros that are never written to take no memory.
            found = np.zeros((groups.size, self.num_states), beliefs.dtype)
            of_steps, slots = groups.ravel(), beliefs.reshape(groups.size, clones.width)

            def fill(start: int) -> None:
                part = of_steps[start : start + _STEPS_AT_ONCE]
                for group in np.flatnonzero(np.bincount(part[part >= 0])):
                    first, size = clones.members[group, 0], clones.sizes[group]
                    at = start + np.flatnonzero(part == group)
                    found[at, first : first + size] = slots.take(at, 0)[:, :size]

            side_by_side(fill, range(0, groups.size, _STEPS_AT_ONCE))
            return found.reshape(*groups.shape, self.num_states)

        by_step, totals, first = result.by_step, result.totals, None
        if verb.path:
            by_step = by_step + (by_step >= 0) * clones.members[groups.clip(0), 0]
        elif verb.by_state == "beliefs":
            by_step = jax.tree.map(lambda beliefs: spread(beliefs, groups), by_step)
        if totals is not None:
            totals = (totals[0]._replace(starts=None), totals[1])
            first = spread(result.first, np.pad(groups, ((0, 0), (0, 1)), constant_values=PAST_END)[:, 0])
        return result._replace(by_step=by_step, totals=totals, first=first)

    def walk(self, starts: Float[Array, "rows d"], uniform: Float[Array, "T rows"]) -> Int[Array, "T rows"]:
        clones, rows = self.clones, jnp.arange(len(starts), dtype=jnp.int32)
        group, slot, members, block_of = map(
            jnp.asarray, (clones.group, clones.slot, clones.members, self.block_of)
        )
        cdfs = cumulative(self._leaving.linear())

        def advance(state: Array, uniform: Array) -> tuple[Array, Array]:
            target = draw(cdfs, state, uniform)
            # Where the draw fell within its group's share is uniform again.
            below = jnp.where(target > 0, cdfs[state, target - 1], 0)
            again = jnp.minimum(
                (uniform - below) / (cdfs[state, target] - below), 1 - jnp.finfo(cdfs.dtype).epsneg
            )
            law = self._blocks.take((block_of[group[state], target], slot[state])).linear(cdfs.dtype)
            state = members[target, draw(cumulative(law), rows, again)]
            return state, state

        first = draw(cumulative(starts), rows, uniform[0])
        return jnp.concatenate([first[None], lax.scan(advance, first, uniform[1:])[1]])

    def long_run(self, initial: np.ndarray) -> np.ndarray | None:
        if self.num_states <= _MOST_TO_EXPAND:
            return None
        law = initial[None]
        for _ in range(_MOST_ITERATIONS):
            # The lazy chain has the same long run, and no period.
            law, earlier = 0.1 * law + 0.9 * np.asarray(_advanced(self, law)), law
            law /= law.sum()
            if abs(law - earlier).sum() < 1e-8:
                return law[0]
        return None

    def dwell_times(self) -> np.ndarray:
        group, slot = self.clones.group, self.clones.slot
        leaving, is_same = self._leaving.on_host(), group[:, None] == np.arange(self.clones.count)
        rows = np.asarray(self.blocks)[self.block_of[group, group], slot].astype(float)
        to_sibling = (rows * (slot[:, None] != np.arange(self.clones.width))).sum(1, keepdims=True)
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / (leaving * np.where(is_same, to_sibling, 1)).sum(1)

    def statistics(self, moves: LiveMoves, posterior: Posterior, weights: Array) -> Counts:  # type: ignore[override]
        return moves.counts(posterior, weights)

    def empty_statistics(self) -> Counts:
        return Counts(jnp.zeros(self.leaving.shape), jnp.zeros(self.blocks.shape))

    def expected_log_likelihood(self, statistics: Counts) -> Array:
        of_blocks = self._blocks.table(self.leaving.dtype).log_likelihood(statistics.blocks)
        return self._leaving.log_likelihood(statistics.leaving) + of_blocks

    def move_counts(self, statistics: Counts) -> Array:
        raise ValueError(
            "the counts of a cloned model go by block: hf.smooth(counts=True) gives them by state"
        )

    def arrivals(self, statistics: Counts) -> Array:
        by_slot = jax.ops.segment_sum(statistics.blocks.sum(1), self._targets(), self.clones.count)
        return by_slot[self.clones.group, self.clones.slot]

    def pseudo_counts(self, each: np.ndarray, sticky: float) -> np.ndarray:
        if np.ndim(each) or np.any(sticky):
            raise ValueError("a cloned model's prior on transitions is one number, and not sticky")
        return np.asarray(each)

    def maximise(self, statistics: Counts, limits: Limits) -> Self:
        blocks = self._blocks.table(self.leaving.dtype).reestimated(statistics.blocks, limits.pseudo_count)
        return self.evolve(
            _leaving=self._leaving.reestimated(statistics.leaving, limits.pseudo_count),
            _blocks=parameters.cast(LargeTable(*blocks), self.blocks.dtype),
        )

    def log_prior(self, limits: Limits) -> Array:
        return self.expected_log_likelihood(Counts(limits.pseudo_count, limits.pseudo_count))  # type: ignore[arg-type]

    def to_unconstrained(self) -> tuple[Array, Array]:
        return self._leaving.logits(), self._blocks.table(self.leaving.dtype).logits()

    def from_unconstrained(self, params: PyTree) -> Self:
        leaving, blocks = map(Probabilities.from_logits, params)
        return self.evolve(_leaving=leaving, _blocks=LargeTable(*blocks))

    def roles(self) -> tuple[np.ndarray, np.ndarray]:
        return self._leaving.roles(), self._blocks.table(self.blocks.dtype).roles()

    def estimates(self) -> dict[str, Estimate]:
        """The moves between states, or for a large model those into each group."""
        if self.num_states <= _MOST_TO_EXPAND:
            return {"transition": Estimate(self.matrix().linear(), PROBABILITY)}
        return {"leaving": Estimate(self._leaving.linear(), PROBABILITY)}

    def permuted(self, order: np.ndarray) -> Self:
        raise ValueError("the states of a cloned model lie group by group, so they cannot be reordered")

    def to_layout(self) -> Layout:
        shape = {"clones": self.clones.sizes, "block_of": self.block_of}
        return shape | self._leaving.to_layout("leaving") | self._blocks.to_layout("blocks")

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(
            layout, "cloned", ["clones", "leaving", "blocks"], ["block_of", "log_leaving", "log_blocks"]
        )
        found = cls(layout["clones"], layout["leaving"], layout["blocks"], layout.get("block_of"))
        found = found.evolve(_leaving=Probabilities.from_layout(layout, "leaving"))
        if "log_blocks" not in layout:
            return found
        return found.evolve(_blocks=LargeTable(*Probabilities.from_layout(layout, "blocks")))


_advanced = jax.jit(lambda dynamics, laws: dynamics.advanced(laws))


def _groups_of(group: Group, clusters: Groups) -> AnyArray:
    """Return the group of each step. A value that is no symbol gets any, since the engine will refuse it."""
    given = (group.values, group.lengths)
    xp = jnp if is_traced(given) else np
    values, lengths = map(xp.asarray, given)
    symbols = xp.nan_to_num(values, nan=-1) if values.dtype.kind == "f" else values
    found = xp.asarray(clusters.group).take(
        xp.minimum(symbols, len(clusters.group)).astype(np.int32), mode="clip"
    )
    is_inside = np.arange(values.shape[1])[None] < lengths[:, None]
    return xp.where(is_inside, xp.where(symbols == -1, ANY, found), PAST_END)


def _with_groups(group: Group, clusters: Groups, goes_on: bool) -> Group:
    """Add each step's group and the next one's as covariates, such that padding with 0 means `PAST_END`."""
    groups = _groups_of(group, clusters)
    xp = namespace([groups])
    following = xp.pad(groups, ((0, 0), (0, 1)), constant_values=PAST_END)[:, 1:]
    if goes_on:
        following = xp.where((following == PAST_END) & (groups != PAST_END), ANY, following)
    values = xp.asarray(group.values)
    values = xp.stack([values, groups - PAST_END, following - PAST_END], -1)
    return group._replace(values=values, lengths=xp.asarray(group.lengths))


class _Guided(Cloned):
    """The transition that is told each step's group and the next, so that a step costs one block."""

    is_constant = False
    _symbols: "Clustered"
    _moves: type[LiveMoves] = AllMoves

    def stand_in(self, model: "HMM", batch: Batch, verb: "Verb", inputs: Inputs) -> None:
        return None

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        assert covariates is not None
        moves = self._moves(semiring, self._factors, covariates.astype(jnp.int32) + PAST_END)
        clusters, clones = self._symbols.clusters, self.clones

        def next_symbols(t: StepNumber, filtered: Array) -> Array:
            if clusters.width == 1:
                return moves.next_groups(t, filtered)[:, clusters.group]
            return jnp.asarray(
                self._symbols.emitted(moves.spread_out(t, filtered)[:, clones.group, clones.slot])
            )

        moves.next_symbols = next_symbols
        return moves


class _Live(_Guided):
    """The transition between the slots of one step's group and the next's, for a batch with no gap."""

    sets_initial = True
    _initial: Probabilities
    _moves = LiveMoves

    @property
    def num_states(self) -> int:
        return self.clones.width

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        moves: Any = super().moves(semiring, covariates)
        moves.opening = moves.by_slot(semiring.numbers(self._initial))[moves.pair_at(0)[0].clip(0)]
        return moves

    def statistics(self, moves: LiveMoves, posterior: Posterior, weights: Array) -> Counts:  # type: ignore[override]
        return moves.counts(posterior, weights)._replace(starts=jnp.zeros(len(self.clones.group)))

    def with_starts(self, statistics: Counts, moves: LiveMoves, first: Array) -> Counts:  # type: ignore[override]
        states = jnp.asarray(self.clones.members)[moves.pair_at(jnp.int32(0))[0].clip(0)]
        assert statistics.starts is not None
        return statistics._replace(starts=statistics.starts.at[states].add(first))

    def expected_log_likelihood(self, statistics: Counts) -> Array:
        assert statistics.starts is not None
        return super().expected_log_likelihood(statistics) + self._initial.log_likelihood(statistics.starts)
