"""The graph of the moves that a chain allows, and what every transition that keeps to one shares."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix import memory
from hmmfix.constraints import PROBABILITY
from hmmfix.kernels import paths
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.moves import MatrixMoves, Moves, StepNumber
from hmmfix.kernels.semirings import LogSum, Mixer, Semiring, einsum, lookup
from hmmfix.kernels.sparse import AddUp, Closure, Index, Product, indicator, sum_of
from hmmfix.part import Estimate, Limits
from hmmfix.probabilities import TINY, Probabilities
from hmmfix.transitions.base import Transition
from hmmfix.transitions.mixing import Mixing

if TYPE_CHECKING:
    import scipy.sparse

# Up to this many ways into a state, the trace back looks at those alone.
_FEW_SOURCES = 6


class Graph:
    """Where each entry of some tables of probabilities leads. It is hashable, and keys the compiled code.

    Row r of table k holds the moves out of node `owners[k][r]`, to the nodes `leads_to[k][r]`, with -1 for
    padding. The nodes are the emitting states, then the silent ones, and last the end.
    """

    def __init__(self, states: int, silent: int, owners: Sequence[Index], leads_to: Sequence[Index]) -> None:
        self.states, self.silent, self.end = states, silent, states + silent
        self.owners, self.shapes = owners, tuple(table.shape for table in leads_to)
        # These go by slot, which is an entry's place in all the tables laid end to end.
        self.targets = np.concatenate([table.ravel() for table in leads_to]).astype(np.int32)
        widths = [np.repeat(rows, shape[1]) for rows, shape in zip(owners, self.shapes, strict=True)]
        self.sources = np.concatenate(widths).astype(np.int32)
        # Indices that outlive a call are int32: JAX may reuse an int64 array's conversion after x64 is off.
        order = np.lexsort((self.targets, self.sources)).astype(np.int32)
        self.slots = order[self.targets[order] >= 0]  # Those that hold a move, by source and then target.
        self.has_end = bool((self.targets == self.end).any())
        self._key = (states, silent, self.shapes, self.sources.tobytes(), self.targets.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._key == other._key)

    def in_tables(self, by_slot: Array | np.ndarray) -> list[Array | np.ndarray]:
        stops = np.cumsum([rows * width for rows, width in self.shapes])
        return [
            by_slot[stop - rows * width : stop].reshape(rows, width)
            for stop, (rows, width) in zip(stops, self.shapes, strict=True)
        ]

    @cached_property
    def blocks(self) -> dict[tuple[str, str], tuple[Index, Product]]:
        """The slots and the product of the moves from one kind of node to another."""
        kinds = {
            "state": (0, self.states),
            "silent": (self.states, self.end),
            "end": (self.end, self.end + 1),
        }
        found = {}
        for origin, (first, stop) in list(kinds.items())[:2]:
            for goal, (low, high) in kinds.items():
                is_within = (self.sources >= first) & (self.sources < stop)
                slots = np.flatnonzero(is_within & (self.targets >= low) & (self.targets < high))
                if first < stop and low < high and (goal != "end" or self.has_end):
                    ends = self.sources[slots] - first, self.targets[slots] - low
                    found[origin, goal] = slots.astype(np.int32), Product(*ends, (stop - first, high - low))
        return found

    @cached_property
    def closure(self) -> Closure:
        among = self.blocks["silent", "silent"][1]
        return Closure(among.sources, among.targets, self.silent)

    @cached_property
    def ways_in(self) -> Index | None:
        """The slots that lead into each state, by rising source and padded with -1, if there are few."""
        slots = self.blocks["state", "state"][0]
        slots = slots[np.lexsort((self.sources[slots], self.targets[slots]))]
        sizes = np.bincount(self.targets[slots], minlength=self.states)
        if self.silent or not 0 < sizes.max() <= _FEW_SOURCES:
            return None
        ranks = np.arange(sizes.max())
        return np.where(
            ranks < sizes[:, None], slots.take((sizes.cumsum() - sizes)[:, None] + ranks, mode="clip"), -1
        )

    @cached_property
    def step_width(self) -> int:
        products = [product for _, product in self.blocks.values()] + (
            self.closure.factors if self.silent else []
        )
        tables = [table for product in products for table in product.tables + product.transposed.tables]
        return max(self.states, self.silent, *(entries.size for _, entries in tables))

    @cached_property
    def goes_one_way(self) -> bool:
        steps = (self.targets - self.sources)[self.slots]
        return self.states > 1 and not self.silent and bool(steps.min() >= 0 or steps.max() <= 0)


class GraphMoves(Moves):
    """The moves between emitting states, directly or through any silent ones."""

    def __init__(self, semiring: Semiring, graph: Graph, weights: Float[Array, " slots"]) -> None:
        super().__init__(semiring)
        self.graph, self.weights = graph, weights
        self._onward: dict[tuple[str, str], Mixer] = {}
        self._back: dict[tuple[str, str], Mixer] = {}
        for kinds, (slots, product) in graph.blocks.items():
            own = self._of(slots)
            if kinds == ("silent", "silent"):
                self._onward[kinds], self._back[kinds] = graph.closure.mixers(semiring, own)
            else:
                self._onward[kinds] = product.mixer(semiring, own)
                self._back[kinds] = product.transposed.mixer(semiring, own)
        if graph.has_end:
            self.end = self._pulled_back("end", jnp.full((1, 1), semiring.one, weights.dtype)).ravel()
        if (ways := graph.ways_in) is not None:
            self.ways_in = (
                jnp.asarray(graph.sources[ways]),
                jnp.where(ways < 0, semiring.zero, self._of(ways)),
            )

    def _of(self, slots: Index) -> Array:
        return lookup(self.weights, lax.optimization_barrier(jnp.asarray(slots.clip(0), jnp.int32)))

    def passing(self, beliefs: Array) -> Array:
        """Return how much of the beliefs passes through each silent state."""
        return self._onward["silent", "silent"](self._onward["state", "silent"](beliefs))

    def _worth(self, kind: str, values: Array) -> Array:
        """Return what each silent state is worth, given the values of the nodes of one kind."""
        return self._back["silent", "silent"](self._back["silent", kind](values))

    def _pulled_back(self, kind: str, values: Array) -> Array:
        direct = self._back["state", kind](values)
        if not self.graph.silent:
            return direct
        return sum_of(self.semiring, [direct, self._back["state", "silent"](self._worth(kind, values))])

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        direct = self._onward["state", "state"](beliefs)
        if not self.graph.silent:
            return direct
        return sum_of(self.semiring, [direct, self._onward["silent", "state"](self.passing(beliefs))])

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self._pulled_back("state", values)

    def into(self, t: StepNumber, states: Int[Array, " rows"]) -> Array:
        return self.backward(t, indicator(self.semiring, states, self.graph.states))

    def after(self, t: StepNumber) -> Array:
        states = self.graph.states
        return self.semiring.arrange(self.forward(t, indicator(self.semiring, jnp.arange(states), states)))[
            None
        ]

    def counts(self, posterior: Posterior, add_up: AddUp) -> Float[Array, "... slots"]:
        """Add up the probability that each move was made."""
        semiring, graph = self.semiring, self.graph
        leaving, arriving = {"state": posterior.filtered}, {"state": posterior.ratio}
        if self.end is not None:
            # The belief at a sequence's last step already holds its ending, and no state comes after it.
            is_last = semiring.spread(semiring.largest(posterior.ratio) == semiring.zero)
            before_ending = semiring.divide(posterior.smoothed, semiring.arrange(self.end[None]))
            leaving["state"] = jnp.where(is_last, before_ending, posterior.filtered)
            arriving["end"] = jnp.where(is_last, semiring.one, semiring.zero).astype(self.end.dtype)
        if graph.silent:
            leaving["silent"] = self.passing(leaving["state"])
            arriving["silent"] = sum_of(semiring, [self._worth(*each) for each in arriving.items()])
        found = [
            product.flows(semiring, self._of(slots), leaving[origin], arriving[goal], add_up)
            for (origin, goal), (slots, product) in graph.blocks.items()
        ]
        slots = np.concatenate([slots for slots, _ in graph.blocks.values()])
        places = np.full(len(graph.targets), len(slots), np.int32)
        places[slots] = np.arange(len(slots))
        padded = jnp.concatenate([*found, jnp.zeros((*found[0].shape[:-1], 1), found[0].dtype)], -1)
        return lookup(padded, lax.optimization_barrier(jnp.asarray(places)), padded.ndim - 1)


def _is_table(node: object) -> bool:
    return isinstance(node, Probabilities)


class OnGraph(Transition):
    """A transition whose probabilities, one table or a tuple of them, lie on a `graph`."""

    _probs: PyTree
    graph: Graph

    @property
    def num_states(self) -> int:
        return self.graph.states

    @property
    def has_end(self) -> bool:
        return self.graph.has_end

    @property
    def step_width(self) -> int:
        return self.graph.step_width

    def _each_table(self, function: Callable[..., PyTree], *others: PyTree) -> PyTree:
        return jax.tree.map(function, self._probs, *others, is_leaf=_is_table)

    def _by_slot(self, tables: PyTree) -> Array:
        """Lay arrays that are shaped like the tables end to end."""
        arrays = [array.ravel() for array in jax.tree.leaves(tables)]
        return (np if isinstance(arrays[0], np.ndarray) else jnp).concatenate(arrays)

    def _like_tables(self, by_slot: Array | np.ndarray) -> PyTree:
        return jax.tree.unflatten(
            jax.tree.structure(self._probs, is_leaf=_is_table), self.graph.in_tables(by_slot)
        )

    def _spread(self, by_slot: Array) -> Float[Array, "... d d"]:
        """Lay the direct moves between emitting states out as a matrix."""
        (slots, product), d = self.graph.blocks["state", "state"], self.num_states
        shape = (*by_slot.shape[:-1], d, d)
        memory.require(16 * int(np.prod(shape)), f"a matrix of all {d:,} states", "use `dynamics.to_scipy()`")
        if not isinstance(by_slot, np.ndarray):
            return (
                jnp.zeros(shape, by_slot.dtype)
                .at[..., product.sources, product.targets]
                .set(by_slot[..., slots])
            )
        matrix = np.zeros(shape, by_slot.dtype)
        matrix[..., product.sources, product.targets] = by_slot[..., slots]
        return matrix

    def matrix(self) -> Probabilities:
        if not self.graph.silent:
            parts = (self._each_table(lambda table, at=at: table[at]) for at in range(2))
            return Probabilities(*(self._spread(self._by_slot(each)) for each in parts))
        memory.require(64 * self.graph.end**2, "a matrix of all the states", "use `dynamics.to_scipy()`")
        return _summed_over_silent_routes(self)

    def to_scipy(self) -> "scipy.sparse.csr_array":
        """Return the moves among all states, silent ones included, in float64."""
        import scipy.sparse

        graph, probs = self.graph, self._by_slot(self._each_table(Probabilities.on_host))
        slots = graph.slots[graph.targets[graph.slots] < graph.end]
        return scipy.sparse.csr_array(
            (probs[slots], (graph.sources[slots], graph.targets[slots])), (graph.end,) * 2
        )

    def estimates(self) -> dict[str, Estimate]:
        graph, probs = self.graph, self._by_slot(self._each_table(Probabilities.linear))
        slots = graph.slots
        ends = zip(graph.sources[slots].tolist(), graph.targets[slots].tolist(), strict=True)
        labels = tuple(f"{source}, {'end' if target == graph.end else target}" for source, target in ends)
        return {"probs": Estimate(probs[slots], PROBABILITY, (labels,))}

    def mixing(self) -> Mixing:
        return Mixing(may_forget=not self.graph.goes_one_way)

    def moves(self, semiring: Semiring, covariates: Array | None) -> GraphMoves:
        weights = self._each_table(lambda table: semiring.numbers(table.astype(semiring.dtype)))
        return GraphMoves(semiring, self.graph, jnp.asarray(self._by_slot(weights)))

    def walk(self, starts: Array, uniform: Array) -> Array:
        cdfs = self._by_slot(self._each_table(lambda table: paths.cumulative(table.linear())))
        return _walk(self.graph, cdfs, starts, uniform)

    def dwell_times(self) -> np.ndarray:
        if self.graph.silent:
            return super().dwell_times()
        graph, probs = self.graph, self._by_slot(self._each_table(Probabilities.on_host))
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / np.bincount(graph.sources, probs * (graph.sources != graph.targets), graph.states)

    def long_run(self, initial: np.ndarray) -> np.ndarray:
        from hmmfix.long_run import shares_of_time

        return shares_of_time(self.to_scipy(), initial)

    def statistics(self, moves: GraphMoves, posterior: Posterior, weights: Array) -> PyTree:  # type: ignore[override]
        return self._like_tables(moves.counts(posterior, lambda pairs: einsum("tni,n->i", pairs, weights)))

    def sums_by_row(self, moves: GraphMoves, posterior: Posterior) -> Array:  # type: ignore[override]
        if self.graph.silent:
            return super().counts_by_row(_as_matrix(moves), posterior)
        return moves.counts(posterior, lambda pairs: pairs.sum(0, dtype=jnp.float64))

    def counts_of(self, sums: Array) -> Array:
        return sums if self.graph.silent else self._spread(sums)

    def counts_by_row(self, moves: GraphMoves, posterior: Posterior) -> Array:  # type: ignore[override]
        return self.counts_of(self.sums_by_row(moves, posterior))

    def pairs(self, moves: Moves, posterior: Posterior) -> Array:
        return super().pairs(_as_matrix(moves), posterior)

    def empty_statistics(self) -> PyTree:
        return self._each_table(lambda table: jnp.zeros(table.values.shape))

    def move_counts(self, statistics: PyTree) -> Array:
        return self._spread(self._by_slot(statistics))

    def arrivals(self, statistics: PyTree) -> Array:
        counts, graph = self._by_slot(statistics), self.graph
        nodes = np.where(graph.targets < 0, graph.end, graph.targets)
        if isinstance(counts, np.ndarray):
            return np.bincount(nodes, counts, graph.end + 1)[: graph.states]
        return jax.ops.segment_sum(counts, nodes, graph.end + 1)[: graph.states]

    def expected_log_likelihood(self, statistics: PyTree) -> Array:
        return jax.tree.reduce(jnp.add, self._each_table(Probabilities.log_likelihood, statistics))

    def pseudo_counts(self, each: np.ndarray, sticky: float) -> np.ndarray:
        sources, targets, d = self.graph.sources, self.graph.targets, self.num_states
        if each.ndim:  # It names only the direct moves between emitting states.
            each = np.where(np.maximum(sources, targets) < d, each[sources % d, targets % d], each.min())
        return each + sticky * (sources == targets)

    def _prior_tables(self, limits: Limits) -> PyTree:
        return self._like_tables(jnp.broadcast_to(limits.pseudo_count, self.graph.targets.shape))

    def maximise(self, statistics: PyTree, limits: Limits) -> Self:
        return self.evolve(
            _probs=self._each_table(Probabilities.reestimated, statistics, self._prior_tables(limits))
        )

    def log_prior(self, limits: Limits) -> Array:
        return self.expected_log_likelihood(self._prior_tables(limits))

    def to_unconstrained(self) -> PyTree:
        return self._each_table(Probabilities.logits)

    def from_unconstrained(self, params: PyTree) -> Self:
        return self.evolve(_probs=jax.tree.map(Probabilities.from_logits, params))

    def roles(self) -> PyTree:
        return self._each_table(Probabilities.roles)


def _as_matrix(moves: Moves) -> MatrixMoves:
    return MatrixMoves(moves.semiring, moves.after(jnp.int32(0))[0])


@jax.jit
def _summed_over_silent_routes(transition: OnGraph) -> Probabilities:
    dtype = jax.tree.leaves(transition)[0].dtype
    logs = transition.moves(LogSum(dtype), None).after(jnp.int32(0))[0]
    return Probabilities(jnp.exp(logs), jnp.where((logs < np.log(TINY).item()) & (logs > -jnp.inf), logs, 0))


def _walk(graph: Graph, cdfs: Float[Array, " slots"], starts: Array, uniform: Array) -> Int[Array, "T rows"]:
    """Sample the chain, by bisection among the moves out of each node."""
    # The end is one more node, whose only move leads back to it.
    sources, targets = (np.concatenate([nodes, [graph.end]]) for nodes in (graph.sources, graph.targets))
    _, first, width = np.unique(sources, return_index=True, return_counts=True)
    firsts, lasts, leads_to = (jnp.asarray(each, jnp.int32) for each in (first, first + width - 1, targets))
    cdfs = jnp.append(cdfs, 1)

    def move(node: Array, uniform: Array) -> tuple[Array, Array]:
        start = slot = lookup(firsts, node)
        for power in reversed(range(int(width.max() - 1).bit_length())):
            probe = jnp.minimum(slot + (2**power - 1), lookup(lasts, node))
            slot = jnp.where(lookup(cdfs, probe) <= uniform, slot + 2**power, slot)
        low = jnp.where(slot > start, lookup(cdfs, jnp.maximum(slot - 1, 0)), 0)
        # Where the draw fell within its outcome is uniform too, and serves for the next move.
        left = (uniform - low) / (lookup(cdfs, slot) - low)
        return lookup(leads_to, slot), jnp.minimum(left, 1 - jnp.finfo(left.dtype).epsneg)

    def is_silent(node: Array) -> Array:
        return (node >= graph.states) & (node < graph.end)

    def pass_through(at: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(lambda new, old: jnp.where(is_silent(at[0]), new, old), move(*at), at)

    def advance(node: Array, uniform: Array) -> tuple[Array, Array]:
        at = move(node, uniform)
        at = lax.while_loop(lambda at: is_silent(at[0]).any(), pass_through, at) if graph.silent else at
        return at[0], at[0]

    begin = paths.draw(paths.cumulative(starts), jnp.arange(len(starts), dtype=jnp.int32), uniform[0])
    nodes = jnp.concatenate([begin[None], lax.scan(advance, begin, uniform[1:])[1]])
    return jnp.where(nodes == graph.end, -1, nodes)
