"""What every reader returns: columns of observations, cut into named sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hmmfix.alphabet import Alphabet
from hmmfix.io.column import Column, Place, observed, stack
from hmmfix.io.reading import RECORDS, TRACKS, Reading

if TYPE_CHECKING:
    import pyarrow as pa

    from hmmfix.io.matching import Matched
    from hmmfix.model import HMM


class FileRows(NamedTuple):
    """A table as its file had it, and the row behind each step."""

    table: "pa.Table"
    by_step: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Sequences laid end to end. `sequences` suits every call; `encode(model)` is the fast way in."""

    source: str
    columns: tuple[Column, ...]
    lengths: np.ndarray
    names: Sequence[str]
    reading: Reading
    rows: FileRows | None = None
    notes: tuple[str, ...] = ()
    locate: Place | None = None  # Where a step is, if its sequence and position do not say.
    names_in_files: Sequence[str] | None = None  # Where `names` had to tell several files' apart.
    beside: tuple[Column, ...] = ()  # Those of `Reading.beside`, in its order.

    def __post_init__(self) -> None:
        if not self.num_steps:
            raise ValueError(f"{self.source} holds no observations")

    def __repr__(self) -> str:
        return f"Dataset({self.source!r}: {len(self.lengths):,} sequences, {self.num_steps:,} steps)"

    @cached_property
    def bounds(self) -> np.ndarray:
        """Sequence i takes the steps from `bounds[i]` up to `bounds[i + 1]`."""
        return np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    @property
    def num_steps(self) -> int:
        return int(self.bounds[-1])

    @property
    def num_observations(self) -> int:
        return int(np.count_nonzero(observed(self.columns)))

    @property
    def alphabet(self) -> Alphabet | None:
        """The labels of a single column."""
        return self.columns[0].alphabet if len(self.columns) == 1 else None

    @property
    def sequences(self) -> list[np.ndarray]:
        """Each sequence's numbers or labels, `[T]` for one column and `[T, D]` for several."""
        return self.split(stack([column.decoded() for column in self.columns]))

    @property
    def codes(self) -> list[np.ndarray]:
        """`sequences` with labels as their places in this file's alphabet, for `fit(alphabet=...)`."""
        return self.split(stack([column.values for column in self.columns]))

    def encode(self, model: "HMM", unknown_as_missing: bool = False) -> list[np.ndarray]:
        """Return each sequence as the model's own symbols or numbers."""
        return self.split(self.match(model, unknown_as_missing).values)

    def match(self, model: "HMM", unknown_as_missing: bool = False) -> "Matched":
        """Return all steps, end to end, as the model takes them."""
        from hmmfix.io.matching import match  # It loads JAX, which reading does without.

        return match(
            self.columns, self.beside, self.bounds, model, self.source, self.place, unknown_as_missing
        )

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut an array with an entry for each step into one for each sequence."""
        return [values[start:stop] for start, stop in pairwise(self.bounds.tolist())]

    def with_commonest(self, count: int) -> "Dataset":
        """Limit each column of labels to its `count` commonest."""
        return replace(self, columns=tuple(column.commonest(count) for column in self.columns))

    def keys(self, steps: slice) -> "pa.ChunkedArray | None":
        """Return what any rows were ordered by at these steps, as Arrow's cells, which print as text."""
        key = "start" if self.reading.format in TRACKS else self.reading.order_by
        return None if self.rows is None or not key else self.cells(key, steps)

    def cells(self, name: str, steps: slice | np.ndarray = slice(None)) -> "pa.ChunkedArray":
        """Return a column of the file's own table at these steps."""
        assert self.rows is not None
        return self.rows.table[name].take(self.rows.by_step[steps])

    def sequence_of(self, steps: np.ndarray | int) -> np.ndarray:
        """Return the index of the sequence that each of these steps is in."""
        return np.asarray(np.searchsorted(self.bounds, steps, "right") - 1)

    def place(self, step: int) -> str:
        """Say where in the file a step is."""
        if self.locate is not None:
            return self.locate(step)
        index = int(self.sequence_of(step))
        position = f"position {step - self.bounds[index] + 1:,}"
        if self.reading.format in RECORDS:
            return f"{self.source}, record {self.names[index]}, {position}"
        if len(self.lengths) > 1 or self.reading.lines:
            unit = "sequence" if self.reading.format == "npy" else "line"
            return f"{self.source}, {unit} {self.names[index]}, {position}"
        if self.alphabet is not None and "\n" in self.alphabet:
            ends = np.flatnonzero(self.columns[0].values[:step] == self.alphabet.encode(["\n"])[0])
            return f"{self.source}, line {len(ends) + 1}, position {step - (ends[-1] if len(ends) else -1):,}"
        return f"{self.source}, {position}"
