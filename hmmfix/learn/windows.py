"""Sequences cut into windows of one length, so that any data runs as wide tiles of one compiled shape."""

from typing import NamedTuple

import numpy as np

from hmmfix.batch import Batch
from hmmfix.sizes import round_up

# With more states than this, the matrix products take most of a pass, and batch EM is slow.
MANY_STATES = 24


class Windows(NamedTuple):
    """`values[n, L, ...]` in the order of the data. A window that `continues` follows the one before it."""

    values: np.ndarray
    lengths: np.ndarray
    continues: np.ndarray
    opens: np.ndarray  # Whether it is the first of its sequence; in a subset, a window may be neither.
    seen: np.ndarray  # How many of its steps are not missing.

    @classmethod
    def cut(cls, batch: Batch, longest: int) -> "Windows":
        """Cut into windows of at most `longest` steps, and shorter ones if that saves much padding."""
        lengths = np.concatenate([group.lengths for group in batch.groups]).astype(np.int64)
        length = min(round_up(max(int(lengths.max()), 8)), longest)
        while length > 16 and (-(-lengths // length)).sum() * length > 2 * lengths.sum():
            length //= 2
        pieces = []
        for group in batch.groups:
            values = np.asarray(group.values)
            values = np.pad(values, [(0, 0), (0, -values.shape[1] % length)] + [(0, 0)] * (values.ndim - 2))
            offsets = np.arange(0, values.shape[1], length)
            sizes = np.clip(group.lengths[:, None] - offsets, 0, length).astype(np.int32)
            used, later = sizes > 0, np.broadcast_to(offsets > 0, sizes.shape)
            blocks = values.reshape(*sizes.shape, length, *values.shape[2:])
            pieces.append((blocks[used], sizes[used], later[used], ~later[used], sizes[used]))
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    @property
    def size(self) -> int:
        """The number of steps that a pass runs, padding included."""
        return self.values.shape[0] * self.values.shape[1]

    @property
    def active(self) -> np.ndarray:
        return np.arange(self.values.shape[1]) < self.lengths[:, None]

    def subset(self, steps: int, runs: int = 32) -> "Windows":
        """Return about this many steps, as runs of neighbouring windows spread evenly over the data."""
        count, wanted = len(self.lengths), -(-steps // self.values.shape[1])
        if wanted >= 0.8 * count:
            return self
        runs = min(runs, wanted)
        firsts = np.linspace(0, count - wanted // runs, runs).astype(int)
        index = np.unique(firsts[:, None] + np.arange(wanted // runs))
        picked = Windows(*(array[index] for array in self))
        return picked._replace(continues=picked.continues & (np.diff(index, prepend=-2) == 1))

    def steps(self) -> np.ndarray:
        """Return the observations end to end, `[steps, columns]`."""
        values = self.values[self.active]
        return values.reshape(len(values), int(np.prod(values.shape[1:])))
