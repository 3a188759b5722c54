"""Chains in which each state has few ways to go, with end probabilities and silent states."""

from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float

from hmmfix import parameters
from hmmfix.kernels.sparse import Index, padded_rows
from hmmfix.part import Layout, require_keys
from hmmfix.probabilities import SUM_TOLERANCE, Probabilities
from hmmfix.transitions.graph import Graph, OnGraph


class Sparse(OnGraph):
    """The moves of a SciPy sparse matrix, or of an array with zeros. A step costs the number of non-zeros.

    `end[i]` is the probability that the sequence ends after state i; row i then sums to `1 - end[i]`.
    The last `silent` states emit nothing and take no time. They must form no cycle. The model's initial law,
    its emission and all results are for the other states.
    """

    static = ("graph",)
    saved_as = "sparse"

    def __init__(self, matrix: Any, *, end: Any = None, silent: int = 0) -> None:
        import scipy.sparse

        if not scipy.sparse.issparse(matrix):
            matrix = parameters.as_real("transition", matrix)
        if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"transition must have shape [states, states], not {matrix.shape}")
        if isinstance(matrix, jax.core.Tracer):
            raise ValueError("build a Sparse outside jit and grad, and move it by hf.to_unconstrained")
        entries, size = scipy.sparse.coo_array(matrix, copy=True), matrix.shape[0]
        entries.sum_duplicates()
        sources, targets, probs = entries.row, entries.col, entries.data
        if end is not None:
            if (end := parameters.as_real("end", end)).shape != (size,):
                raise ValueError(f"end must have shape ({size},), one for each state, not {end.shape}")
            sources, targets = np.append(sources, np.arange(size)), np.append(targets, np.full(size, size))
            probs = np.append(probs, end)
        is_used = probs != 0
        self.graph, self._probs = _stored(size, silent, sources[is_used], targets[is_used], probs[is_used])

    def __repr__(self) -> str:
        graph = self.graph
        extras = f", silent={graph.silent}" * bool(graph.silent) + ", end=..." * graph.has_end
        return f"Sparse(<{graph.end:,} states, {len(graph.slots):,} moves>{extras})"

    @classmethod
    def of_matrix(cls, matrix: Probabilities, graph: Graph) -> Self:
        """Pick the entries on a graph out of a dense matrix, which may be traced."""
        xp = jax.numpy if isinstance(matrix.values, jax.core.Tracer) else np
        picked = (xp.asarray(array)[graph.sources, graph.targets] * (graph.targets >= 0) for array in matrix)
        tables = zip(*(graph.in_tables(array) for array in picked), strict=True)
        return cls.assemble(graph=graph, _probs=tuple(Probabilities(*table) for table in tables))

    @property
    def end(self) -> Float[np.ndarray, " states"]:
        """The probability that the sequence ends straight after each state, silent ones included."""
        graph, probs = self.graph, self._by_slot(self._each_table(Probabilities.on_host))
        return np.bincount(graph.sources, probs * (graph.targets == graph.end), graph.end)

    def first_emitting(self, law: Any) -> Float[np.ndarray, " d"]:
        """Turn a law of the first state, silent or not, into that of the first to emit, if one does."""
        law, graph = parameters.as_real("law", law).astype(np.float64), self.graph
        if law.shape != (graph.end,):
            raise ValueError(f"law must have shape ({graph.end},), one for each state, not {law.shape}")
        found, passing, moves = law[: graph.states], law[graph.states :], self.to_scipy()[graph.states :]
        while passing.any():
            onward = passing @ moves
            found, passing = found + onward[: graph.states], onward[graph.states :]
        if not found.any():
            raise ValueError("the sequence would end before any state emits")
        return found / found.sum()

    def permuted(self, order: np.ndarray) -> Self:
        nodes = np.append(order, np.arange(self.num_states, self.graph.end))
        return type(self)(self.to_scipy()[nodes][:, nodes], end=self.end[nodes], silent=self.graph.silent)

    def to_layout(self) -> Layout:
        graph, layouts = self.graph, [table.to_layout("probs") for table in self._probs]
        slots = graph.slots
        layout: Layout = {"states": graph.end, "silent": graph.silent}
        layout |= {"sources": graph.sources[slots], "targets": graph.targets[slots]}
        for key in {key: None for each in layouts for key in each}:
            layout[key] = self._by_slot([each.get(key, 0 * each["probs"]) for each in layouts])[slots]
        return layout

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(
            layout, "sparse transition", ["states", "sources", "targets", "probs"], ["silent", "log_probs"]
        )
        size = parameters.require_whole("states", layout["states"], 1)
        keys = [key for key in ("sources", "targets", "probs", "log_probs") if key in layout]
        sources, targets, *numbers = (parameters.as_real(key, layout[key]) for key in keys)
        if {array.shape for array in (sources, targets, *numbers)} != {
            (sources.size,)
        } or size > sources.size:
            raise ValueError(
                "sources, targets and probs must be lists of one length, with a move out of each state"
            )
        for name, nodes, stop in (("sources", sources, size), ("targets", targets, size + 1)):
            is_wrong = (nodes % 1 != 0) | (nodes < 0) | (nodes >= stop)
            parameters.reject(name, nodes, is_wrong, f"it must be a whole number from 0 to {stop - 1}")
        if len(np.unique(sources.astype(np.int64) * (size + 1) + targets.astype(np.int64))) < len(sources):
            raise ValueError("a move is listed twice")
        graph, tables = _stored(
            size, layout.get("silent", 0), sources.astype(int), targets.astype(int), *numbers
        )
        return cls.assemble(graph=graph, _probs=tables)


def graph_of(size: int, silent: int, sources: Index, targets: Index) -> tuple[Graph, list[Index]]:
    """Return the graph of some moves, and for each of its tables their numbers, with -1 for padding."""
    owners, entries = zip(*padded_rows(sources, size), strict=True)
    return Graph(size - silent, silent, owners, [np.where(at < 0, -1, targets[at]) for at in entries]), list(
        entries
    )


def _stored(
    size: int, silent: int, sources: Index, targets: Index, probs: np.ndarray, logs: np.ndarray | None = None
) -> tuple[Graph, tuple[Probabilities, ...]]:
    """Check the moves, among which the end is node `size`, and lay them out in tables."""
    if parameters.require_whole("silent", silent) >= size:
        raise ValueError(f"silent is {silent}, but at least one of the {size} states must emit")
    if probs.dtype.kind not in "biuf":
        raise ValueError(f"transition must hold real numbers, not {probs.dtype}")
    probs = probs if probs.dtype == np.float32 else probs.astype(np.float64)
    if (is_wrong := ~(np.isfinite(probs) & (probs >= 0))).any():
        at = is_wrong.argmax()
        name = f"end[{sources[at]}]" if targets[at] == size else f"transition[{sources[at]}, {targets[at]}]"
        raise ValueError(f"{name} is {probs[at]:.8g}, but probabilities must be finite and not negative")
    sums, name = np.bincount(sources, probs, size), "transition" + " and end" * bool((targets == size).any())
    parameters.reject(f"the sum of {name}", sums, abs(sums - 1) > SUM_TOLERANCE, "it must be 1")
    if silent:
        _refuse_silent_cycle(size - silent, size, sources, targets)

    order = np.lexsort((targets, sources))
    graph, entries = graph_of(size, silent, sources[order], targets[order])
    given = {"probs": probs} | ({} if logs is None else {"log_probs": logs})
    layouts = (
        {key: np.where(at < 0, 0, values[order][at]) for key, values in given.items()} for at in entries
    )
    return graph, tuple(Probabilities.from_layout(layout, "probs") for layout in layouts)


def _refuse_silent_cycle(first: int, size: int, sources: Index, targets: Index) -> None:
    import scipy.sparse
    from scipy.sparse import csgraph

    is_among = (sources >= first) & (targets >= first) & (targets < size)
    sources, targets = sources[is_among], targets[is_among]
    among = scipy.sparse.csr_array((np.ones(len(sources)), (sources, targets)), (size, size))
    classes = csgraph.connected_components(among, connection="strong")[1]
    if (is_on_cycle := classes[sources] == classes[targets]).any():
        raise ValueError(
            f"silent state {sources[is_on_cycle][0]} can be reached from itself with nothing emitted"
        )
