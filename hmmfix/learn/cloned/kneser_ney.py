"""An n-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1999).

A cloned fit takes its starting contexts from it, and its prior: text drawn from it serves as pseudo-counts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Level(NamedTuple):
    """The distinct n-grams of one length, sorted, and which of them ends at each place in the text."""

    ending_at: np.ndarray
    first_place: np.ndarray


def levels(text: np.ndarray) -> Iterator[Level]:
    """Yield the n-grams of length 1, 2 and so on. The text is a ring, so that each has a successor."""
    ending_at, size = np.zeros(len(text), np.int64), int(text.max()) + 1
    while True:
        keys = np.roll(ending_at, 1) * size + text
        _, first_place, ending_at = np.unique(keys, return_index=True, return_inverse=True)
        yield Level(ending_at, first_place)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Estimate what to take from counts of 1, 2, and 3 or more, from how many there are of each."""
    having = np.bincount(np.minimum(counts, 5), minlength=6)[1:5] + 1.0
    sizes = np.arange(1, 4)
    found = sizes - (sizes + 1) * having[0] / (having[0] + 2 * having[1]) * having[1:] / having[:3]
    return found.clip(0.1, sizes - 0.02)[np.minimum(counts, 3) - 1]


class KneserNey:
    """The n-grams of all lengths as one trie. Node 0 is the empty context, which backs off to uniform."""

    def __init__(self, text: np.ndarray, num_symbols: int, grams: list[Level]) -> None:
        self.num_symbols, self.order = num_symbols, len(grams)
        firsts = np.cumsum([1] + [len(level.first_place) for level in grams])
        shorter, columns = np.zeros(len(text), np.int64), []
        for length, (ending_at, places) in enumerate(grams, 1):
            # Below the top, an n-gram counts once for each symbol that it has come after.
            is_top = length == self.order
            counts = np.bincount(ending_at if is_top else ending_at[grams[length].first_place])
            columns.append((shorter[places - 1], text[places], shorter[places], counts, _discounts(counts)))
            shorter = ending_at + firsts[length - 1]
        root = (-1, 0, 0, 0, 0)
        prefix, self._symbol, self._suffix, self._counts, self._discount = (
            np.concatenate([[of_root], *column]) for of_root, *column in zip(root, *columns, strict=True)
        )
        nodes = np.arange(len(prefix))
        self._keys = prefix * num_symbols + self._symbol
        self._context_after = np.where(nodes < firsts[-2], nodes, self._suffix)
        self._total = np.bincount(prefix[1:], self._counts[1:]).astype(np.int64)
        self._backed_off = np.bincount(prefix[1:], self._discount[1:]) / self._total
        # Each context's children, each as often as it counts, to draw from in constant time.
        self._urn, self._urn_start = np.repeat(nodes, self._counts), np.cumsum(self._total) - self._total

    def _child(self, nodes: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """Return the n-gram that extends each node by a symbol, or -1."""
        keys = nodes * self.num_symbols + symbols
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where((nodes >= 0) & (self._keys[places] == keys), places, -1)

    def probabilities(self, text: np.ndarray) -> np.ndarray:
        """Return the probability of each symbol given those before it."""
        found, context = np.full(len(text), 1 / self.num_symbols), np.zeros(len(text), np.int64)
        for _ in range(self.order):
            gram = self._child(context, text)
            own = np.where(gram >= 0, self._counts[gram] - self._discount[gram], 0) / self._total[context]
            found = np.where(context >= 0, own + self._backed_off[context] * found, found)
            context = np.concatenate([[-1], gram[:-1]])
        return found

    def draw(self, rng: np.random.Generator, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw a symbol after each context node. Return them, and the longest contexts that they end."""
        symbols, after = rng.integers(self.num_symbols, size=len(contexts)), np.zeros_like(contexts)
        rows, nodes = np.arange(len(contexts)), contexts
        while len(rows):
            place, chance = rng.random((2, len(rows)))
            grams = self._urn[self._urn_start[nodes] + (place * self._total[nodes]).astype(np.int64)]
            is_kept = chance * self._counts[grams] >= self._discount[grams]
            symbols[rows[is_kept]] = self._symbol[grams[is_kept]]
            if nodes is contexts:
                after[is_kept] = grams[is_kept]
            backs_off = ~is_kept & (nodes > 0)
            rows, nodes = rows[backs_off], self._suffix[nodes[backs_off]]
        # A symbol from a shorter context may have followed a longer one too.
        rows = np.flatnonzero(after == 0)
        nodes = contexts[rows]
        while len(rows):
            grams = self._child(nodes, symbols[rows])
            after[rows] = np.maximum(grams, 0)
            is_unseen = (grams < 0) & (nodes > 0)
            rows, nodes = rows[is_unseen], self._suffix[nodes[is_unseen]]
        return symbols, self._context_after[after]
