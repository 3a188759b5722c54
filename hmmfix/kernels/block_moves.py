"""Moves between groups of states, where each pair of groups has a small block of the transition matrix.

While one group holds all of a belief and one is to come, a step costs one block. Beside a gap it costs a row
or a column of blocks, and between two gaps all of them.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.backend import on_cpu
from hmmfix.clones import Groups
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.semirings import MaxPlus, Scaled, Semiring, einsum, lookup
from hmmfix.parameters import safe_log, widest_float
from hmmfix.probabilities import LargeTable, Probabilities

# In place of a step's group: it may be any, or the step lies past the end of its sequence.
ANY, PAST_END = -1, -2
# From this width on, the CPU is faster on one row's block at a time than on a gathered copy of them all.
_WIDE_BLOCK = 24


class Factors(NamedTuple):
    """Clone i of g moves to clone j of h with `leaving[state, h] * blocks[block_of[g, h], i, j]`."""

    clones: Groups
    block_of: np.ndarray
    leaving: Probabilities
    blocks: LargeTable


class Counts(NamedTuple):
    leaving: Float[Array, "d groups"]
    blocks: Float[Array, "K c c"]
    starts: Float[Array, " d"] | None = None


class LiveMoves(Moves):
    """Beliefs are over the c slots of each step's group. `groups[t, row]` holds that group and the next."""

    opening: Float[Array, "rows c"] | None = None  # The initial law, at the slots of each row's first group.

    def __init__(self, semiring: Semiring, factors: Factors, groups: Int[Array, "T rows 2"] | None) -> None:
        super().__init__(semiring)
        self.factors, self.clones, self.groups = factors, factors.clones, groups
        self.block_of = jnp.asarray(factors.block_of)
        # As [g, h, slot].
        self.leaving = self.by_slot(semiring.numbers(factors.leaving.astype(semiring.dtype)).T).swapaxes(0, 1)

    def by_slot(self, values: Float[Array, "... d"]) -> Float[Array, "... groups c"]:
        is_filled = jnp.expand_dims(self.clones.is_filled, range(values.ndim - 1))
        return jnp.where(is_filled, values[..., self.clones.members], self.semiring.zero)

    def pair_at(self, t: StepNumber) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
        assert self.groups is not None
        return tuple(lax.dynamic_index_in_dim(self.groups, t, keepdims=False).T)

    def each(self, function: Callable[..., Array], *arguments: Array) -> Array:
        if on_cpu() and self.clones.width >= _WIDE_BLOCK:
            return lax.map(lambda one: function(*one), arguments)
        return jax.vmap(function)(*arguments)

    def _block(self, g: Array, h: Array, semiring: Semiring) -> Array:
        block, dtype = self.factors.blocks.take(self.block_of[g, h]), semiring.dtype
        return block.linear(dtype) if isinstance(semiring, Scaled) else block.logs(dtype)

    def pushed(self, g: Array, h: Array, belief: Float[Array, " c"]) -> Float[Array, " c"]:
        """Move a belief over the slots of group g into group h."""
        semiring, leaving = self.semiring, self.semiring.times(belief, self.leaving[g, h])
        if isinstance(semiring, Scaled):
            return einsum("i,ij->j", leaving, self._block(g, h, semiring))

        def in_logs() -> Array:
            return replace(semiring, rows_last=True).total(leaving[:, None] + self._block(g, h, semiring))

        if not isinstance(semiring, MaxPlus) or self.clones.width < _WIDE_BLOCK or not on_cpu():
            return in_logs()
        # A block's logarithms cost far more than its products, which do as well unless one underflows.
        wide, peak = np.dtype(widest_float()), lax.stop_gradient(jnp.nan_to_num(leaving.max(), neginf=0))
        best = (jnp.exp((leaving - peak).astype(wide))[:, None] * self._block(g, h, Scaled(wide))).max(0)
        is_sound = ((best > np.finfo(wide).tiny ** 0.8) | ~jnp.asarray(self.clones.is_filled)[h]).all()
        return lax.cond(is_sound, lambda: safe_log(best).astype(semiring.dtype) + peak, in_logs)

    def pulled(self, g: Array, h: Array, values: Float[Array, " c"]) -> Float[Array, " c"]:
        """Take values at the slots of group h back to group g."""
        semiring, block = replace(self.semiring, rows_last=False), self._block(g, h, self.semiring)
        is_linear = isinstance(semiring, Scaled)
        total = einsum("ij,j->i", block, values) if is_linear else semiring.total(block + values[None])
        return semiring.times(total, self.leaving[g, h])

    def _column(self, g: Array, h: Array, slot: Array) -> Float[Array, " c"]:
        index = (self.block_of[g, h], slice(None), slot)
        semiring, blocks = self.semiring, self.factors.blocks
        column = blocks.take(index)
        numbers = column.linear if isinstance(semiring, Scaled) else column.logs
        return semiring.times(numbers(semiring.dtype), self.leaving[g, h])

    def _step(self, move: Callable[..., Array], g: Array, h: Array, rows: Array) -> Array:
        # Past the end, beliefs stand still, so that padding can raise no doubt about a row.
        return jnp.where((h == PAST_END)[:, None], rows, self.each(move, g.clip(0), h.clip(0), rows))

    def first(self, initial: Array) -> Array:
        return super().first(initial) if self.opening is None else self.opening

    def after(self, t: StepNumber) -> Array:
        raise NotImplementedError("the live clones of two steps have no matrix in common")

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        return self.semiring.arrange(
            self._step(self.pushed, *self.pair_at(t), self.semiring.arrange(beliefs))
        )

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self.semiring.arrange(self._step(self.pulled, *self.pair_at(t), self.semiring.arrange(values)))

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        g, h = self.pair_at(t)
        return self.semiring.arrange(jax.vmap(self._column)(g.clip(0), h.clip(0), states))

    def spread_out(self, t: StepNumber, beliefs: Float[Array, "rows c"]) -> Float[Array, "rows groups c"]:
        """Return the probabilities one step later, in every group."""
        everywhere, count = AllMoves(Scaled(beliefs.dtype), self.factors, None), self.clones.count

        def spread(g: Array, belief: Array) -> Array:
            return self.each(lambda h: everywhere.pushed(g, h, belief), jnp.arange(count, dtype=g.dtype))

        return self.each(spread, self.pair_at(t)[0].clip(0), beliefs)

    def next_groups(self, t: StepNumber, beliefs: Float[Array, "rows c"]) -> Float[Array, "rows groups"]:
        """Return the law of the next step's group, which needs no block."""
        leaving = self.semiring.to_probability(lookup(self.leaving, self.pair_at(t)[0].clip(0)))
        return einsum("nhi,ni->nh", leaving, beliefs)

    def _counted(
        self, totals: Counts, g: Array, h: Array, filtered: Array, ratio: Array, weights: Array
    ) -> Counts:
        """Add the posterior of each row's move, from its beliefs over the slots of its two groups."""
        semiring, members = self.semiring, jnp.asarray(self.clones.members)

        def add(totals: Counts, row: PyTree) -> tuple[Counts, None]:
            g, h, filtered, ratio, weight = row
            leaving = semiring.times(filtered, self.leaving[g, h])[..., None]
            pairs = semiring.times(semiring.times(leaving, self._block(g, h, semiring)), ratio[..., None, :])
            pairs = (semiring.to_probability(pairs) * weight[..., None, None]).astype(totals.blocks.dtype)
            leaves = totals.leaving.at[members[g], h[..., None]].add(pairs.sum(-1))
            return Counts(leaves, totals.blocks.at[self.block_of[g, h]].add(pairs)), None

        rows = (g.clip(0), h.clip(0), filtered, ratio, weights)
        is_serial = on_cpu() and self.clones.width >= _WIDE_BLOCK
        return (lax.scan(add, totals, rows) if is_serial else add(totals, rows))[0]

    def _count_step(
        self, totals: Counts, t: StepNumber, filtered: Array, ratio: Array, weights: Array
    ) -> Counts:
        return self._counted(totals, *self.pair_at(t), filtered, ratio, weights)

    def counts(self, posterior: Posterior, weights: Float[Array, " rows"]) -> Counts:
        def add(totals: Counts, step: PyTree) -> tuple[Counts, None]:
            filtered, ratio = map(self.semiring.arrange, step[1:])
            return self._count_step(totals, step[0], filtered, ratio, weights), None

        tables = (self.factors.leaving, self.factors.blocks)
        zeros = Counts(*(jnp.zeros(table.values.shape, widest_float()) for table in tables))
        return lax.scan(add, zeros, (posterior.steps, posterior.filtered, posterior.ratio))[0]


class AllMoves(LiveMoves):
    """Beliefs are over all d states. Without `groups`, they show by their zeros which groups are alive."""

    def by_state(self, slots: Float[Array, "... groups c"]) -> Float[Array, "... d"]:
        return slots[..., self.clones.group, self.clones.slot]

    def _only_group(self, slots: Float[Array, "rows groups c"]) -> Int[Array, " rows"]:
        is_alive = (slots != self.semiring.zero).any(2)
        return jnp.where(is_alive.sum(1) > 1, ANY, lax.argmax(is_alive, 1, jnp.int32))

    def _between(
        self, is_forward: bool, slots: Float[Array, "groups c"], source: Array | None, target: Array | None
    ) -> Float[Array, "groups c"]:
        """Carry a row from a group to a group, forward or back. None stands for all the groups."""
        semiring, every = replace(self.semiring, rows_last=True), jnp.arange(len(slots), dtype=jnp.int32)

        def move(source: Array, target: Array) -> Array:
            row = slots[source]
            return self.pushed(source, target, row) if is_forward else self.pulled(target, source, row)

        @jax.checkpoint
        def into(target: Array) -> Array:
            if source is not None:
                return move(source, target)
            return semiring.total(self.each(lambda source: move(source, target), every))

        if target is not None:
            return jnp.where((every == target)[:, None], into(target)[None], semiring.zero)
        return lax.map(into, every) if source is None else self.each(into, every)

    def _carried(self, is_forward: bool, t: StepNumber, values: Array) -> Array:
        slots = self.by_slot(self.semiring.arrange(values))
        if self.groups is None:
            sources, targets = self._only_group(slots), jnp.full(len(slots), ANY, jnp.int32)
        else:
            sources, targets = self.pair_at(t)[:: 1 if is_forward else -1]
        between, is_over = (
            functools.partial(self._between, is_forward),
            jnp.minimum(sources, targets) == PAST_END,
        )
        sources, targets = jnp.where(is_over, 0, sources), jnp.where(is_over, 0, targets)

        def by_row(row: PyTree) -> Array:
            slots, source, target = row
            cases = [functools.partial(between, slots, s, t) for s in (source, None) for t in (target, None)]
            return lax.switch(2 * (source == ANY) + (target == ANY), cases)

        rows = (slots, sources, targets)
        if on_cpu() and self.clones.width >= _WIDE_BLOCK:
            moved = lax.map(by_row, rows)
        else:
            has_gap = (jnp.minimum(sources, targets) == ANY).any()
            moved = lax.cond(has_gap, lambda: lax.map(by_row, rows), lambda: jax.vmap(between)(*rows))
        return self.semiring.arrange(self.by_state(jnp.where(is_over[:, None, None], slots, moved)))

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        return self._carried(True, t, beliefs)

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self._carried(False, t, values)

    def whole(self, is_forward: bool, values: Array) -> Array:
        slots = self.by_slot(self.semiring.arrange(values))
        moved = jax.vmap(lambda row: self._between(is_forward, row, None, None))(slots)
        return self.semiring.arrange(self.by_state(moved))

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        every = jnp.arange(self.clones.count, dtype=jnp.int32)
        h, slot = jnp.asarray(self.clones.group)[states], jnp.asarray(self.clones.slot)[states]
        columns = jax.vmap(jax.vmap(self._column, (0, None, None)), (None, 0, 0))(every, h, slot)
        return self.semiring.arrange(self.by_state(columns))

    def after(self, t: StepNumber) -> Array:
        return self.into(t, jnp.arange(len(self.clones.group), dtype=jnp.int32))[None].swapaxes(
            1, 1 if self.semiring.rows_last else 2
        )

    def spread_out(self, t: StepNumber, beliefs: Float[Array, "rows d"]) -> Float[Array, "rows groups c"]:
        everywhere = AllMoves(Scaled(beliefs.dtype), self.factors, None)
        return everywhere.by_slot(everywhere.forward(t, beliefs))

    def next_groups(self, t: StepNumber, beliefs: Float[Array, "rows d"]) -> Float[Array, "rows groups"]:
        return einsum("ni,ih->nh", beliefs, self.factors.leaving.astype(beliefs.dtype).linear())

    def _count_step(
        self, totals: Counts, t: StepNumber, filtered: Array, ratio: Array, weights: Array
    ) -> Counts:
        filtered, ratio, count = self.by_slot(filtered), self.by_slot(ratio), self.clones.count
        g, h, rows = self._only_group(filtered), self._only_group(ratio), jnp.arange(len(weights))
        is_plain = (g != ANY) & (h != ANY)
        totals = self._counted(
            totals, g, h, filtered[rows, g], ratio[rows, h], jnp.where(is_plain, weights, 0)
        )
        sources, targets = jnp.where(g == ANY, count, 1), jnp.where(h == ANY, count, 1)
        pairs = jnp.where(is_plain, 0, sources * targets)
        stops = pairs.cumsum()

        def add_pair(number: Array, totals: Counts) -> Counts:
            row = (stops <= number).sum(keepdims=True)
            source, target = jnp.divmod(stops[row] - 1 - number, targets[row])
            source, target = source + g[row].clip(0), target + h[row].clip(0)
            return self._counted(
                totals, source, target, filtered[row, source], ratio[row, target], weights[row]
            )

        return lax.fori_loop(jnp.zeros_like(stops[-1]), stops[-1], add_pair, totals)
