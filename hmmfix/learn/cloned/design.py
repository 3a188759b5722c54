"""The shape of a cloned model, from its text: groups of symbols, their clones, and the pairs' blocks."""

import math
from typing import NamedTuple

import numpy as np

from hmmfix.clones import Groups
from hmmfix.learn import tuning
from hmmfix.learn.contexts import cluster, pair_counts

# In training, two more symbols follow the alphabet, each a group of one clone: a gap, and a sequence's start.
MARKS = 2
_CLUSTERING_ROUNDS = 3


class Design(NamedTuple):
    """The marks are the last groups. The first blocks are the shared ones, one into each group."""

    symbols: Groups
    clones: Groups
    block_of: np.ndarray  # [groups, groups]

    @property
    def num_blocks(self) -> int:
        return int(self.block_of.max()) + 1

    @property
    def own_pairs(self) -> tuple[np.ndarray, ...]:
        """The sources and the targets of the blocks that follow the shared ones."""
        return np.nonzero(self.block_of >= self.clones.count)


def design(rng: np.random.Generator, text: np.ndarray, num_symbols: int, states: int) -> Design:
    if num_symbols <= min(states, tuning.MOST_OWN_GROUPS):
        groups = np.arange(num_symbols)
    else:
        groups = _clusters(rng, text, num_symbols, min(math.isqrt(2 * states), num_symbols))
    count = int(groups.max()) + 1 + MARKS
    groups = np.concatenate([groups, np.arange(count - MARKS, count)])
    pairs = pair_counts(groups[text], groups[np.roll(text, -1)], count, count)
    sizes = np.concatenate([_allot(pairs.sum(1)[:-MARKS] + 0.5, states), [1] * MARKS])
    has_own = pairs >= tuning.LEAST_PAIR_COUNT
    has_own[-1] = pairs[-1] > 0  # However few the sequences are, their starts are learned.
    has_own[:, -MARKS:] = False
    block_of = np.where(has_own, count - 1 + has_own.cumsum().reshape(count, count), np.arange(count))
    return Design(Groups.of("groups", groups), Groups.in_runs("clones", sizes), block_of)


def _allot(counts: np.ndarray, states: int) -> np.ndarray:
    """Share out the states by Sainte-Lague's rule: more for frequent groups, up to a common width.

    Every step costs the square of that width, so it is kept under what the commonest groups would claim.
    """
    claims = counts**tuning.CLONE_EXPONENT
    typical = states * (counts @ claims) / (counts.sum() * claims.sum())
    width = math.ceil(max(tuning.WIDTH_SHARE * typical, states / len(counts)))
    width += -width % 16 if width > 32 else 0
    priorities = claims[:, None] / (np.arange(1, width) + 0.5)
    winners = np.argsort(-priorities, axis=None, kind="stable")[: states - len(counts)]
    return 1 + np.bincount(winners // max(width - 1, 1), minlength=len(counts))


def _clusters(rng: np.random.Generator, text: np.ndarray, num_symbols: int, count: int) -> np.ndarray:
    """Make at most `count` groups: the commonest symbols alone, and the rest by the company they keep."""
    size, seen = num_symbols + MARKS, np.bincount(text, minlength=num_symbols)[:num_symbols]
    by_count, alone, spare = np.argsort(-seen, kind="stable"), int(tuning.ALONE_SHARE * count), count // 8
    rest, groups = by_count[alone:], np.full(size, count)
    groups[by_count] = np.minimum(np.arange(num_symbols), count)
    for _ in range(_CLUSTERING_ROUNDS):
        company = np.hstack([pair_counts(text, groups[np.roll(text, by)], size, count + 1) for by in (1, -1)])
        groups[rest] = alone + cluster(rng, company[rest] + 1e-9, count - alone - spare)
    # Every group's symbols are padded to the largest's, so a large one is cut up, by frequency.
    pieces = Groups.of("groups", np.unique(groups[by_count], return_inverse=True)[1])
    piece = pieces.slot // -(-num_symbols // max(spare, 1))
    groups[by_count] = np.unique(pieces.group * num_symbols + piece, return_inverse=True)[1]
    return groups[:num_symbols]
