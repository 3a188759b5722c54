"""The labels of a categorical model's symbols."""

from collections.abc import Iterable
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

MISSING = -1


class UnknownSymbolError(ValueError):
    """A label that is not in the alphabet."""


class Alphabet:
    """Labels in the order of their symbols. Labels outside it are an error, or count as `unknown`."""

    def __init__(self, labels: Iterable[str], unknown: str | None = None) -> None:
        labels = tuple(labels)
        if any(isinstance(label, Real) and label != code for code, label in enumerate(labels)):
            raise ValueError(
                "numbers in observations are always symbols from 0, never labels: "
                "make strings of both the alphabet and the observations"
            )
        self.labels = tuple(map(str, labels))
        self.unknown = unknown
        self._codes = {label: code for code, label in enumerate(self.labels)}
        if len(self._codes) < len(self.labels):
            twice = next(label for code, label in enumerate(self.labels) if self._codes[label] != code)
            raise ValueError(f"the alphabet lists {twice!r} twice")
        if unknown is not None and unknown not in self._codes:
            raise ValueError(f"the label for unknown symbols, {unknown!r}, is not in the alphabet")
        self._outside = MISSING - 1 if unknown is None else self._codes[unknown]
        self._hash = hash((self.labels, unknown))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, symbol: int) -> str:
        return self.labels[symbol]

    def __contains__(self, label: object) -> bool:
        return label in self._codes

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alphabet) and (self.labels, self.unknown) == (other.labels, other.unknown)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.labels[:8])) + ", ..." * (len(self) > 8)
        return f"Alphabet({len(self)} labels: {shown})"

    @cached_property
    def is_characters(self) -> bool:
        """Whether a string is read a character at a time, rather than split at white space."""
        return all(len(label) == 1 for label in self.labels if label != self.unknown)

    @cached_property
    def _by_code_point(self) -> np.ndarray:
        characters = {ord(label): code for label, code in self._codes.items() if len(label) == 1}
        table = np.full(max(characters, default=0) + 2, self._outside, np.int32)
        table[list(characters)] = list(characters.values())
        return table

    def reads_as_texts(self, items: Iterable[Any]) -> bool:
        """Tell a list of texts from one sequence of labels, some of which may be unknown phrases."""
        others = [item for item in items if isinstance(item, str) and item not in self._codes]
        if self.is_characters:
            return any(len(item) != 1 for item in others)
        words = [word for item in others if len(parts := item.split()) > 1 for word in parts]
        return 2 * sum(word in self._codes for word in words) > len(words)

    def encode(self, labels: Any) -> np.ndarray:
        """Return the symbols of a string or a sequence of labels, in which None and NaN are missing."""
        if isinstance(labels, str) and self.is_characters:
            points = np.frombuffer(labels.encode("utf-32-le", "surrogatepass"), np.uint32)
            symbols = self._by_code_point.take(points, mode="clip")
        else:
            labels = labels.split() if isinstance(labels, str) else np.asarray(labels, object).tolist()
            try:
                symbols = np.fromiter(map(self._codes.__getitem__, labels), np.int32, len(labels))
            except KeyError, TypeError:  # Some are gaps, numbers or unknown, which takes a closer look.
                symbols = np.fromiter(map(self._encode_one, labels), np.int32, len(labels))
        if symbols.size and symbols.min() < MISSING:
            position = int(symbols.argmin())
            raise UnknownSymbolError(
                f"position {position}: {labels[position]!r} is not in the model's alphabet of {len(self)} "
                'symbols; pass None for a gap, or fit with unknown="?" to give all such labels a probability'
            )
        return symbols

    def _encode_one(self, label: Any) -> int:
        if isinstance(label, str):
            return self._codes.get(label, self._outside)
        # Neither NaN nor pandas' NA is plainly equal to itself.
        if label is None or str(label == label) != "True" or label == MISSING:
            return MISSING
        return self._codes.get(str(label), self._outside)

    def decode(self, symbols: Any) -> list[str | None]:
        """Return the labels of a sequence of symbols, with None for a missing one."""
        return [None if symbol == MISSING else self.labels[symbol] for symbol in np.asarray(symbols).tolist()]

    def text(self, symbols: Any) -> str:
        """Return the string that `encode` reads as these symbols, leaving out missing ones."""
        return ("" if self.is_characters else " ").join(filter(None, self.decode(symbols)))
