"""Sequences cut into windows of one length, so that any data runs as wide tiles of one compiled shape."""

from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from hmmfix import engine
from hmmfix.data.arrays import AnyArray
from hmmfix.data.batch import Batch
from hmmfix.engine import cutting
from hmmfix.engine.executor import TileFunction
from hmmfix.engine.tile import Result, Rows
from hmmfix.learn import tuning
from hmmfix.sizes import round_up

# It lets a neighbour overrule a message that an earlier model made certain.
_LEAST_MESSAGE = 1e-20


def as_message(values: AnyArray) -> AnyArray:
    """Scale what one window hands to another."""
    values = values / values.sum(-1, keepdims=True).clip(1e-300) + _LEAST_MESSAGE
    return values / values.sum(-1, keepdims=True)


class Windows(NamedTuple):
    """`values[n, L, ...]` in the order of the data. A window that `continues` follows the one before it."""

    values: np.ndarray
    lengths: np.ndarray
    continues: np.ndarray
    offsets: np.ndarray  # Where it starts in its sequence,
    sequence_lengths: np.ndarray  # and how long that is.
    seen: np.ndarray  # How many of its steps are not missing.
    weights: np.ndarray  # How much it counts, in a subset that favours some windows.
    codes: np.ndarray  # `[n, L]`: each step's number among the distinct rows, if they are few; else `[n, 0]`.

    @classmethod
    def cut(cls, batch: Batch, longest: int) -> "Windows":
        """Cut into windows of at most `longest` steps, and shorter ones if that saves much padding."""
        lengths = np.concatenate([group.lengths for group in batch.groups]).astype(np.int64)
        length = min(round_up(max(int(lengths.max(initial=0)), 8)), longest)
        while length > 16 and (-(-lengths // length)).sum() * length > 2 * lengths.sum():
            length //= 2
        pieces = []
        for group in batch.groups:
            rows = cutting.cut(Rows(np.asarray(group.values), group.lengths, by_row=group.lengths), length)
            offsets = np.tile(np.arange(0, group.values.shape[1], length), len(group.lengths))
            fields = (rows.values, rows.lengths, offsets > 0, offsets, rows.by_row, rows.lengths)
            pieces.append([array[rows.lengths > 0] for array in fields])
        joined = list(map(np.concatenate, zip(*pieces, strict=True))) if len(pieces) > 1 else pieces[0]
        return cls._make([*joined, np.ones(len(joined[0])), np.zeros((len(joined[0]), 0), np.int32)])

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.lengths)

    @property
    def length(self) -> int:
        return self.values.shape[1]

    @property
    def size(self) -> int:
        """The number of steps that a pass runs, padding included."""
        return self.count * self.length

    @property
    def is_followed(self) -> np.ndarray:
        return np.append(self.continues[1:], False)

    def subset(self, steps: int, runs: int = 32) -> "Windows":
        """Return about this many steps, as runs of neighbouring windows spread evenly over the data."""
        wanted = -(-steps // self.length)
        if wanted >= 0.8 * self.count:
            return self
        runs = min(runs, wanted)
        firsts = np.linspace(0, self.count - wanted // runs, runs).astype(int)
        index = np.unique(firsts[:, None] + np.arange(wanted // runs))
        return self._picked(index)

    def telling_subset(self, steps: int, run: int = 2) -> "Windows":
        """Return a subset that favours the windows with rare rows, weighted so that it is unbiased.

        Most of a genome's windows hold nothing but its commonest row, and a few of them can stand for all.
        """
        wanted = -(-steps // (run * self.length))
        if not self.codes.size or wanted * run >= 0.8 * self.count:
            return self.subset(steps)
        active = self._active()
        shares = (np.bincount(self.codes[active], minlength=self.codes.max() + 1) + 1) / (active.sum() + 1)
        surprise = np.add.reduceat(
            (active * -np.log(shares)[self.codes]).sum(1), np.arange(0, self.count, run)
        )
        chances = surprise + 1e-9
        for _ in range(8):  # What a chance of 1 cannot take goes to the others.
            chances = np.minimum(chances * wanted / chances.sum(), 1)
        # Systematic sampling takes each run with its chance. In this order, quiet runs get their true share.
        order, is_taken = np.argsort(surprise, kind="stable"), np.empty(len(chances), bool)
        is_taken[order] = np.diff(np.floor(np.cumsum(chances[order]) + 0.5), prepend=0) > 0
        index = np.flatnonzero(is_taken.repeat(run)[: self.count])
        picked, weights = self._picked(index), 1 / chances[index // run]
        return picked._replace(weights=weights * picked.seen.sum() / max(weights @ picked.seen, 1))

    def run(self, function: TileFunction, parameters: PyTree) -> Result:
        """Run a function that needs no recursion over all the windows."""
        most = tuning.SMALL_TILE if self.size <= tuning.SMALL_DATA else tuning.STEPS_AT_ONCE // self.length
        size = min(round_up(self.count), max(most, 1))
        return engine.map_each(function, [(parameters, Rows(self.values, self.lengths))], size)[0]

    def _picked(self, index: np.ndarray) -> "Windows":
        picked = Windows(*(array[index] for array in self))
        return picked._replace(continues=picked.continues & (np.diff(index, prepend=-2) == 1))

    def _active(self) -> np.ndarray:
        return np.arange(self.length) < self.lengths[:, None]

    def steps(self) -> np.ndarray:
        """Return the observations end to end, `[steps, columns]`."""
        values = self.values[self._active()]
        return values.reshape(len(values), int(np.prod(values.shape[1:])))

    def times(self) -> np.ndarray:
        """Return how far along its sequence each of `steps` lies, from 0 to under 1."""
        return ((self.offsets[:, None] + np.arange(self.length)) / self.sequence_lengths[:, None])[
            self._active()
        ]
