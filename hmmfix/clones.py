"""How the states of a cloned model fall into groups. It is fixed, so it keys compiled code."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike


class Indices:
    """An array of whole numbers that can be a static attribute: read-only, and compared by value."""

    def __init__(self, name: str, given: ArrayLike, ndim: int, least: int = 0) -> None:
        values = np.asarray(given)
        is_whole = values.dtype.kind in "iuf" and (values == np.floor(values)).all()
        if not (
            is_whole and values.ndim == ndim and values.size and least <= values.min() <= values.max() < 2**31
        ):
            raise ValueError(f"{name} must be a {ndim}-D array of whole numbers from {least}")
        self.array = values.astype(np.int32)
        self.array.flags.writeable = False
        self._key = (values.shape, self.array.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indices) and self._key == other._key


@dataclass(frozen=True)
class Groups:
    """A partition of items, the states or the symbols. Each takes the next free slot of its group."""

    _groups: Indices

    @classmethod
    def of(cls, name: str, groups: ArrayLike) -> "Groups":
        found = cls(Indices(name, groups, 1))
        if found.group.max() >= len(found.group) or not found.sizes.all():
            raise ValueError(f"{name} must number the groups from 0, and leave none out")
        return found

    @classmethod
    def in_runs(cls, name: str, sizes: ArrayLike) -> "Groups":
        """The first `sizes[0]` items are one group, the next `sizes[1]` another, and so on."""
        counts = Indices(name, sizes, 1, least=1).array
        return cls.of(name, np.repeat(np.arange(len(counts)), counts))

    @property
    def group(self) -> np.ndarray:
        """The group of each item."""
        return self._groups.array

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.group)

    @property
    def count(self) -> int:
        return len(self.sizes)

    @cached_property
    def width(self) -> int:
        """The size of the largest group, to which all are padded."""
        return int(self.sizes.max())

    @cached_property
    def is_filled(self) -> np.ndarray:
        """Mark the `[groups, width]` slots that hold an item."""
        return np.arange(self.width) < self.sizes[:, None]

    @cached_property
    def members(self) -> np.ndarray:
        """The item in each of the `[groups, width]` slots. An empty slot repeats item 0."""
        found = np.zeros(self.is_filled.shape, np.int32)
        found[self.is_filled] = np.argsort(self.group, kind="stable")
        return found

    @cached_property
    def slot(self) -> np.ndarray:
        """The slot of each item within its group."""
        found = np.empty_like(self.group)
        found[self.members[self.is_filled]] = np.nonzero(self.is_filled)[1]
        return found
