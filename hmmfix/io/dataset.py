"""What every reader returns: columns of observations, cut into named sequences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.io.reading import Reading

UNKNOWN = "<unknown>"
_SLICE = 1 << 20


def _slices(size: int) -> Iterator[slice]:
    """NumPy widens indices to eight bytes, so a genome is indexed a slice at a time."""
    return (slice(start, start + _SLICE) for start in range(0, size, _SLICE))


def count_codes(codes: np.ndarray, size: int) -> np.ndarray:
    """Return how often each of 0, ..., `size - 1` occurs, leaving out missing ones."""
    counts = np.zeros(size + 1, np.int64)
    for part in _slices(len(codes)):
        counts += np.bincount(codes[part].astype(np.intp) + 1, minlength=size + 1)
    return counts[1:]


def recode(codes: np.ndarray, new_codes: np.ndarray) -> np.ndarray:
    """Return `new_codes[codes]`, in one byte each if they fit. Missing stays missing."""
    table = np.full(len(new_codes) + 1, MISSING, np.int8 if new_codes.max(initial=0) < 127 else np.int32)
    table[:-1] = new_codes
    recoded = np.empty(len(codes), table.dtype)
    for part in _slices(len(codes)):
        recoded[part] = table[codes[part]]
    return recoded


class Column(NamedTuple):
    """Numbers, with NaN where missing; or, with an alphabet, its codes, with -1 where missing."""

    name: str
    values: np.ndarray
    alphabet: Alphabet | None = None

    @classmethod
    def of_labels(cls, name: str, codes: np.ndarray, labels: Sequence[str | None]) -> "Column":
        """Make a column with a sorted alphabet from codes into labels that may repeat or be None."""
        alphabet = Alphabet(sorted({label for label in labels if label is not None}))
        return cls(name, recode(codes, alphabet.encode(labels)), alphabet)

    def missing(self) -> np.ndarray:
        return np.isnan(self.values) if self.alphabet is None else self.values == MISSING

    def decoded(self) -> np.ndarray:
        """Return the numbers, or the labels with None where missing."""
        if self.alphabet is None:
            return self.values
        return np.array([*self.alphabet.labels, None], object)[self.values]

    def commonest(self, count: int) -> "Column":
        """Keep the `count` commonest labels, and give all others, seen or not, one label."""
        if self.alphabet is None:
            return self
        order = np.argsort(-count_codes(self.values, len(self.alphabet)), kind="stable")
        kept = {self.alphabet[code] for code in order[:count].tolist()} - {UNKNOWN}
        alphabet = Alphabet([*sorted(kept), UNKNOWN], unknown=UNKNOWN)
        return Column(self.name, recode(self.values, alphabet.encode(self.alphabet.labels)), alphabet)


class FileRows(NamedTuple):
    """A table as its file had it, the row behind each step, and the words for where a row is."""

    table: Any
    by_step: np.ndarray
    place: Callable[[int], str]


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

    def encode(self, model: Any, unknown_as_missing: bool = False) -> list[np.ndarray]:
        """Return each sequence as the model's own symbols or numbers."""
        from hmmfix.io.matching import match

        return self.split(match(self, model, unknown_as_missing).values)

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut an array with an entry for each step into one for each sequence."""
        return [values[start:stop] for start, stop in pairwise(self.bounds.tolist())]

    def with_commonest(self, count: int) -> "Dataset":
        """Limit each column of labels to its `count` commonest."""
        return replace(self, columns=tuple(column.commonest(count) for column in self.columns))

    def keys(self, steps: slice) -> Any:
        """Return what any rows were ordered by at these steps, as Arrow's cells, which print as text."""
        if self.rows is None or not self.reading.order_by:
            return None
        return self.rows.table[self.reading.order_by].take(self.rows.by_step[steps])

    def place(self, step: int) -> str:
        """Say where in the file a step is."""
        if self.rows is not None:
            return self.rows.place(int(self.rows.by_step[step]))
        index = int(np.searchsorted(self.bounds, step, "right")) - 1
        position = f"position {step - self.bounds[index] + 1:,}"
        if self.reading.format == "fasta":
            return f"{self.source}, record {self.names[index]}, {position}"
        if len(self.lengths) > 1 or self.reading.lines:
            unit = "sequence" if self.reading.format == "npy" else "line"
            return f"{self.source}, {unit} {self.names[index]}, {position}"
        if self.alphabet is not None and "\n" in self.alphabet:
            ends = np.flatnonzero(self.columns[0].values[:step] == self.alphabet.encode(["\n"])[0])
            return f"{self.source}, line {len(ends) + 1}, position {step - (ends[-1] if len(ends) else -1):,}"
        return f"{self.source}, {position}"


def observed(columns: Sequence[Column]) -> np.ndarray:
    """Mark the steps that are not missing in every column."""
    is_missing = reduce(np.logical_and, (column.missing() for column in columns))
    return np.logical_not(is_missing, out=is_missing)


def stack(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return one column as it is, and several side by side."""
    return columns[0] if len(columns) == 1 else np.column_stack(columns)
