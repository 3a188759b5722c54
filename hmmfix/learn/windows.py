"""Sequences cut into windows of one length, so that any data runs as wide tiles of one compiled shape."""

from typing import NamedTuple

import numpy as np

from hmmfix.data.batch import Batch
from hmmfix.engine import cutting
from hmmfix.engine.tile import Rows
from hmmfix.sizes import round_up


class Windows(NamedTuple):
    """`values[n, L, ...]` in the order of the data. A window that `continues` follows the one before it."""

    values: np.ndarray
    lengths: np.ndarray
    continues: np.ndarray
    offsets: np.ndarray  # Where it starts in its sequence,
    sequence_lengths: np.ndarray  # and how long that is.
    seen: np.ndarray  # How many of its steps are not missing.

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
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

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
