"""Products by a sparse matrix in any semiring, at a cost that follows its non-zeros.

Where the non-zeros lie is known when a program is compiled, so each goes the cheapest way that suits it:
well-filled diagonals as shifts, the rows and columns of hubs as whole vectors, and the rest as gathers.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix import memory
from hmmfix.kernels.semirings import LogSum, Mixer, Semiring, lookup

Index = Int[np.ndarray, "..."]
# Sums probabilities `[T, rows, k]` over the steps, and perhaps the rows.
AddUp = Callable[[Array], Array]

# A pass over a whole vector beats a gather if this share of it is used.
_FILLED = 1 / 8
_RADIX = 4
_MOST_DIAGONALS, _MOST_HUBS, _MOST_WRITTEN_OUT = 24, 4, 4


def padded_rows(owners: Index, count: int) -> list[tuple[Index, Index]]:
    """Lay entries out by their owner, in a few tables that are at least half full whatever the hubs.

    Return for each table the owners of its rows, and the numbers of their entries, padded with -1.
    """
    sizes, order = np.bincount(owners, minlength=count), np.argsort(owners, kind="stable")
    starts = np.cumsum(sizes) - sizes
    if sizes.max() * count <= 2 * len(owners):
        groups = [np.arange(count)]
    else:
        bits = np.where(sizes > 0, np.ceil(np.log2(np.maximum(sizes, 1))), -1)
        groups = [np.flatnonzero(bits == each) for each in np.unique(bits[bits >= 0])]
    tables = []
    for rows in groups:
        ranks = np.arange(sizes[rows].max())
        entries = order.take(starts[rows, None] + ranks, mode="clip")
        tables.append((rows, np.where(ranks < sizes[rows, None], entries, -1).astype(np.int32)))
    return tables


def sum_of(semiring: Semiring, terms: Sequence[Array]) -> Array:
    """Add arrays up. Logarithms are added about their common peak, with one logarithm for all."""
    if len(terms) == 1 or not isinstance(semiring, LogSum):
        return functools.reduce(semiring.plus, terms)
    peak = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    is_empty = peak == -jnp.inf
    total = functools.reduce(jnp.add, (jnp.exp(term - jnp.where(is_empty, 0, peak)) for term in terms))
    return peak + jnp.log(jnp.where(is_empty, 1, total))


def indicator(semiring: Semiring, states: Int[Array, " rows"], size: int) -> Array:
    """Return the beliefs that are sure of each row's state."""
    is_state = jnp.arange(size, dtype=states.dtype)[None] == states[:, None]
    return semiring.arrange(jnp.where(is_state, semiring.one, semiring.zero).astype(semiring.dtype))


def shifted(semiring: Semiring, values: Array, offset: int, size: int) -> Array:
    """Move each state's entry `offset` states up, among `size` states, filling in with zeros."""
    widths = [(0, 0, 0)] * values.ndim
    widths[semiring.state_axis] = (offset, size - values.shape[semiring.state_axis] - offset, 0)
    return lax.pad(values, jnp.array(semiring.zero, values.dtype), widths)


def picked(semiring: Semiring, values: Array, states: Index) -> Array:
    """Return the entries of some states, with the axes of `states` in place of the state axis."""
    return lookup(values, _constant(states), values.ndim + semiring.state_axis)


def _constant(index: Index) -> Array:
    # The barrier keeps XLA from folding operations on a large constant, which takes it seconds.
    return lax.optimization_barrier(jnp.asarray(index, jnp.int32))


class _Line(NamedTuple):
    """A diagonal, a row or a column of the matrix: which, and its entries' numbers, with -1 for a zero."""

    key: int
    entries: Index


class Product:
    """The plan for `out[target] = sum of values[source] * weight` over the entries of a sparse matrix."""

    def __init__(self, sources: Index, targets: Index, shape: tuple[int, int]) -> None:
        self.sources, self.targets, self.shape = sources, targets, shape
        self._rest = np.arange(len(sources))
        self.diagonals = list(self._take_lines(targets - sources, targets, shape[1], _MOST_DIAGONALS))
        self.columns = list(self._take_lines(targets, sources, shape[0], _MOST_HUBS))
        self.rows = list(self._take_lines(sources, targets, shape[1], _MOST_HUBS))
        found = padded_rows(targets[self._rest], shape[1]) if len(self._rest) else []
        self.tables = [(owners, np.where(at < 0, -1, self._rest[at])) for owners, at in found]

    def _take_lines(self, keys: Index, places: Index, size: int, most: int) -> Iterator[_Line]:
        """Take the fullest lines out of the rest, or all of them if there are few."""
        names, counts = np.unique(keys[self._rest], return_counts=True)
        is_worthwhile = (counts >= max(_FILLED * size, 2)) | (len(names) <= _MOST_HUBS)
        for key in names[is_worthwhile][np.argsort(-counts[is_worthwhile], kind="stable")[:most]]:
            on = self._rest[keys[self._rest] == key]
            on = on[np.unique(places[on], return_index=True)[1]]  # An entry may be listed more than once.
            entries = np.full(size, -1, np.int32)
            entries[places[on]] = on
            self._rest = np.setdiff1d(self._rest, on, assume_unique=True)
            yield _Line(int(key), entries)

    @functools.cached_property
    def transposed(self) -> "Product":
        return Product(self.targets, self.sources, self.shape[::-1])

    @property
    def passes(self) -> float:
        """Estimate the cost of a product, in passes over a vector."""
        gathered = sum(entries.size for _, entries in self.tables) + bool(self.tables) * self.shape[1]
        return len(self.diagonals + self.columns + self.rows) + gathered / self.shape[1] / _FILLED

    def mixer(self, semiring: Semiring, weights: Float[Array, " entries"]) -> Mixer:
        """Return the product as a function of values in the semiring's layout, with any leading axes."""
        weigh, axis, size = _weigher(semiring, weights), semiring.state_axis, self.shape[1]
        diagonals, columns, rows = (
            [(line.key, weigh(line.entries)) for line in lines]
            for lines in (self.diagonals, self.columns, self.rows)
        )
        gather, offsets = self._gatherer(semiring, weigh), [line.key for line in self.diagonals] or [0]
        lowest, highest = min(offsets), max(offsets)

        def mix(values: Array) -> Array:
            times, shape = semiring.times, list(values.shape)
            terms = []
            if diagonals:
                # XLA would pad once for each diagonal, and compute the values again for those that need none.
                padded = lax.optimization_barrier(shifted(semiring, values, highest, size + highest - lowest))
                for offset, each in diagonals:
                    terms.append(
                        times(
                            lax.slice_in_dim(padded, highest - offset, highest - offset + size, axis=axis),
                            each,
                        )
                    )
            terms += [times(lax.slice_in_dim(values, at, at + 1, axis=axis), each) for at, each in rows]
            for target, each in columns:
                total = semiring.spread(semiring.total(times(values, each)))
                is_target = semiring.arrange(jnp.arange(size, dtype=jnp.int32)[None] == target)
                terms.append(jnp.where(is_target, total, semiring.zero))
            terms += [gather(values)] if self.tables else []
            shape[axis] = size
            return sum_of(semiring, terms) if terms else jnp.full(shape, semiring.zero, values.dtype)

        return mix

    def _gatherer(self, semiring: Semiring, weigh: Callable[[Index], Array]) -> Mixer:
        # A short row is summed term by term, since XLA does not vectorise a sum along a short axis.
        tables = [
            [
                (self.sources[at], weigh(at))
                for at in (entries.T if entries.shape[1] <= _MOST_WRITTEN_OUT else [entries])
            ]
            for _, entries in self.tables
        ]
        owners = np.concatenate([np.zeros(0, int), *(owners for owners, _ in self.tables)])
        places = np.full(self.shape[1], len(owners))
        places[owners] = np.arange(len(owners))

        def summed(values: Array, table: list[tuple[Index, Array]]) -> Array:
            terms = [semiring.times(picked(semiring, values, sources), each) for sources, each in table]
            return sum_of(semiring, terms) if table[0][0].ndim == 1 else semiring.total(terms[0])

        def gather(values: Array) -> Array:
            sums = jnp.concatenate([summed(values, table) for table in tables], semiring.state_axis)
            if (places == np.arange(len(places))).all() and len(owners) == len(places):
                return sums
            sums = lax.optimization_barrier(shifted(semiring, sums, 0, len(owners) + 1))
            return picked(semiring, sums, places)

        return gather

    def flows(
        self, semiring: Semiring, weights: Array, leaving: Array, arriving: Array, add_up: AddUp
    ) -> Array:
        """Add up the probability `leaving[source] * weight * arriving[target]` of each entry."""
        weigh, size = _weigher(semiring, weights), self.shape[1]
        lines = [line.entries for line in self.diagonals]
        others = np.setdiff1d(np.arange(len(self.sources)), np.concatenate([[-1], *lines]))

        def flow(leaving: Array, entries: Index, arriving: Array) -> Array:
            joint = semiring.times(semiring.times(leaving, weigh(entries)), arriving)
            return add_up(semiring.arrange(semiring.to_probability(joint)))

        found = [flow(shifted(semiring, leaving, key, size), at, arriving) for key, at in self.diagonals]
        ends = (
            picked(semiring, leaving, self.sources[others]),
            picked(semiring, arriving, self.targets[others]),
        )
        found.append(flow(ends[0], others, ends[1]))
        entries = np.concatenate([*lines, others])
        places = np.argsort(entries, kind="stable")[np.count_nonzero(entries < 0) :]
        return lookup(jnp.concatenate(found, -1), _constant(places), found[0].ndim - 1)


def _weigher(semiring: Semiring, weights: Array) -> Callable[[Index], Array]:
    """Return the function from entries' numbers to their weights, shaped to broadcast over rows."""
    padded = jnp.concatenate([jnp.full(1, semiring.zero, weights.dtype), weights])

    def weigh(entries: Index) -> Array:
        found = lookup(padded, _constant(entries + 1))
        return found[..., None] if semiring.rows_last else found

    return weigh


class _Join(NamedTuple):
    """The product of two sparse matrices: the pairs of their entries that join up, and how those add up."""

    first: Index
    second: Index
    add: Product
    sources: Index
    targets: Index

    @classmethod
    def of(cls, left: tuple[Index, Index], right: tuple[Index, Index], size: int) -> "_Join":
        order, sizes = np.argsort(right[0], kind="stable"), np.bincount(right[0], minlength=size)
        onward = sizes[left[1]]
        memory.require(64 * int(onward.sum()), "the routes through the silent states", "use fewer of them")
        first = np.repeat(np.arange(len(onward)), onward)
        ranks = np.arange(len(first)) - (np.cumsum(onward) - onward)[first]
        second = order[(np.cumsum(sizes) - sizes)[left[1][first]] + ranks]
        keys, into = np.unique(left[0][first].astype(np.int64) * size + right[1][second], return_inverse=True)
        return cls(
            first, second, Product(np.arange(len(into)), into, (len(into), len(keys))), *np.divmod(keys, size)
        )

    def weights(self, semiring: Semiring, left: Array, right: Array) -> Array:
        routes = semiring.times(lookup(left, _constant(self.first)), lookup(right, _constant(self.second)))
        return self.add.mixer(semiring, jnp.full_like(routes, semiring.one))(
            semiring.arrange(routes[None])
        ).ravel()


class Closure:
    """The plan for summing over all paths through a graph N with no cycle, in a few products.

    The sum of all powers of N is (I + N + N^2 + N^3)(I + N^4 + N^8 + N^12)..., so a chain of n states takes
    log4(n) products, where going state by state would take n in turn.
    """

    def __init__(self, sources: Index, targets: Index, size: int) -> None:
        self.size, self.factors = size, list[Product]()
        # For each factor, the joins that give its higher powers, and then the first power of the next.
        self._joins: list[list[_Join]] = []
        while len(sources):
            powers, joins = [(np.arange(size),) * 2, (sources, targets)], []
            while len(powers) <= _RADIX and len((join := _Join.of(powers[-1], powers[1], size)).sources):
                powers.append((join.sources, join.targets))
                joins.append(join)
            self._joins.append(joins)
            starts, stops = map(np.concatenate, zip(*powers[:_RADIX], strict=True))
            self.factors.append(Product(starts, stops, (size, size)))
            sources, targets = powers[_RADIX] if len(powers) > _RADIX else (sources[:0], targets[:0])

    def mixers(self, semiring: Semiring, weights: Array) -> tuple[Mixer, Mixer]:
        """Return the product by the closure, and that by its transpose."""
        onward, back = [], []
        for factor, joins in zip(self.factors, self._joins, strict=True):
            powers = [jnp.full(self.size, semiring.one, weights.dtype), weights]
            for join in joins:
                powers.append(join.weights(semiring, powers[-1], weights))
            own, weights = jnp.concatenate(powers[:_RADIX]), powers[-1]
            onward.append(factor.mixer(semiring, own))
            back.append(factor.transposed.mixer(semiring, own))

        def through(stages: list[Mixer]) -> Mixer:
            return lambda values: functools.reduce(lambda values, stage: stage(values), stages, values)

        return through(onward), through(back)
