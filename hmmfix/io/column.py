"""One column of observations: numbers, or labels held as small integers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from hmmfix.alphabet import MISSING, Alphabet

# Says where in its file a row or a step is.
Place = Callable[[int], str]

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


def free_name(name: str, taken: Collection[str]) -> str:
    """Return a name for a column of ours that none of the user's has."""
    return name if name not in taken else free_name(f"hmm_{name}", taken)


def observed(columns: Sequence[Column]) -> np.ndarray:
    """Mark the steps that are not missing in every column."""
    is_missing = reduce(np.logical_and, (column.missing() for column in columns))
    return np.logical_not(is_missing, out=is_missing)


def stack(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return one column as it is, and several side by side."""
    return columns[0] if len(columns) == 1 else np.column_stack(columns)
