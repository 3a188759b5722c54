"""Looking at observations before there is a model: what one step is, and what each column holds.

Nothing here goes by a histogram. Input that could be read in two ways is refused, with the way to say which.
"""

from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from hmmfix.alphabet import Alphabet
from hmmfix.data.arrays import as_array, is_table
from hmmfix.data.batch import Batch
from hmmfix.data.layout import as_batch, depth

# What the family that was asked for says about a step. "columns" is for a family a column.
Expected = Literal["anything", "symbols", "counts", "reals", "columns"]

_FEW_COLUMNS = 16


class Column(NamedTuple):
    """The different labels of a column or, if it has none, its numbers with NaN for a gap."""

    name: str | None
    labels: frozenset[str]
    numbers: np.ndarray
    is_integer: bool


class Coded(list[np.ndarray]):
    """Sequences whose labels are already numbers, with the columns' names and alphabets for the model."""

    def __init__(
        self, sequences: list[np.ndarray], names: tuple[str, ...] | None, alphabets: list[Alphabet | None]
    ) -> None:
        super().__init__(sequences)
        self.names, self.alphabets = names, alphabets


class Survey(NamedTuple):
    obs: Any  # In a form that the model will read as it was meant.
    batch: Batch  # Of the first column at least, with zeros for labels.
    columns: list[Column]
    is_vector: bool


class _StandIn:
    """A reader that takes any label, and notes it down."""

    names: tuple[str, ...] | None = None
    num_states = 1

    def __init__(self, event_shape: tuple[int, ...], alphabet: Alphabet | None = None) -> None:
        self.event_shape, self.alphabet = event_shape, alphabet
        self.seen: list[set[Any]] = [set() for _ in range(event_shape[0] if event_shape else 1)]

    def encode(self, sequence: Any) -> np.ndarray:
        if isinstance(sequence, str):
            self.seen[0].update(sequence)
            return np.zeros(len(sequence), np.int8)
        columns = []
        for seen, column in zip(
            self.seen, np.reshape(sequence, (len(sequence), len(self.seen))).T, strict=True
        ):
            seen.update(distinct := {value for value in set(column.tolist()) if _is_present(value)})
            has_labels = any(isinstance(value, str) for value in distinct)
            columns.append(np.zeros(len(column)) if has_labels else np.asarray(column, np.float64))
        return np.stack(columns, -1).reshape(np.shape(sequence))

    def read(self, obs: Any, lengths: Any, name: str | None = None) -> Survey:
        batch, columns = as_batch(obs, lengths, self), []
        steps = batch.steps()
        for seen, numbers in zip(self.seen, steps.reshape(len(steps), len(self.seen)).T, strict=True):
            labels = (
                {str(value) for value in seen if value != -1} if any(isinstance(v, str) for v in seen) else ()
            )
            is_integer = all(isinstance(v, Integral) for v in seen) if seen else numbers.dtype.kind != "f"
            columns.append(Column(name, frozenset(labels), numbers, is_integer))
        return Survey(obs, batch, columns, bool(self.event_shape))


def _is_present(value: Any) -> bool:
    # Neither NaN nor pandas' NA is plainly equal to itself.
    return value is not None and str(value == value) == "True"


def survey(obs: Any, lengths: Any, expected: Expected, alphabet: Alphabet | None = None) -> Survey:
    """Settle what is a sequence and what is a column, and read the observations so."""
    if isinstance(obs, Coded) and obs.names:
        found = survey(list(obs), lengths, expected, alphabet)
        named = [column._replace(name=name) for column, name in zip(found.columns, obs.names, strict=True)]
        return found._replace(columns=named)
    first = obs[0] if isinstance(obs, list | tuple) and obs else None
    if is_table(obs) or is_table(first):
        return _of_tables(obs, lengths)
    if isinstance(obs, str):
        return _StandIn(()).read(obs, lengths)
    if not hasattr(obs, "__len__") or getattr(obs, "ndim", 1) not in (1, 2, 3):
        raise ValueError(f"obs must be a sequence, a batch or a list of sequences, not {type(obs).__name__}")
    if _is_list_of_sequences(obs, expected):
        filled = [as_array(sequence) for sequence in obs if len(sequence)] or [np.empty(0)]
        if len({array.shape[1:] for array in filled}) > 1 or filled[0].ndim > 2:
            raise ValueError("the sequences must all have shape [T], or all [T, D] with the same D")
        is_symbols = filled[0].shape[1:] == (1,) and _are_symbols(filled[0], expected)
        return _StandIn(() if is_symbols else filled[0].shape[1:]).read(list(obs), lengths)
    values = as_array(obs)
    if values.ndim == 1 and _are_texts(values, alphabet):
        # Each text is a sequence of characters, which an empty alphabet is enough to tell the reader.
        return _StandIn((), Alphabet(())).read(values.tolist(), lengths)
    if values.shape[1:] == (1,) and lengths is None and _are_symbols(values, expected):
        values = values[:, 0]
    is_vector = values.ndim == 3 or (values.ndim == 2 and _has_columns(values, lengths, expected))
    return _StandIn(values.shape[-1:] if is_vector else ()).read(values, lengths)


def _of_tables(obs: Any, lengths: Any) -> Survey:
    tables = [obs] if is_table(obs) else obs
    names = tuple(tables[0].keys())
    if not names or any(tuple(table.keys()) != names for table in tables):
        raise ValueError("each table must have the same columns, and at least one")
    surveys = []
    for name in names:
        try:
            columns = [as_array(table[name]) for table in tables]
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}; drop it, or make it the index") from None
        surveys.append(_StandIn(()).read(columns[0] if is_table(obs) else columns, lengths, name))
    return Survey(obs, surveys[0].batch, [each.columns[0] for each in surveys], len(names) > 1)


def _are_symbols(values: np.ndarray, expected: Expected) -> bool:
    if expected != "anything":
        return expected == "symbols"
    return values.dtype.kind != "f" and not any(isinstance(v, float) and v == v for v in values.flat[:1000])


def _is_list_of_sequences(obs: Any, expected: Expected) -> bool:
    """Tell a list of sequences from an array, and from nested lists that spell a table's short rows."""
    is_list = isinstance(obs, list | tuple) or (
        getattr(obs, "dtype", None) == np.dtype(object) and obs.ndim == 1
    )
    if not is_list or not len(obs) or not depth(first := next(iter(obs))):
        return False
    is_rectangle = all(isinstance(row, list | tuple) and len(row) == len(first) for row in obs)
    if not is_rectangle or depth(first) > 1 or not len(first) < min(len(obs), _FEW_COLUMNS + 1):
        return True
    return _are_symbols(as_array(obs), expected)


def _are_texts(values: np.ndarray, alphabet: Alphabet | None) -> bool:
    """Labels are short and repeat, and texts are long. Short strings that do not repeat could be either."""
    if values.dtype != object or not all(isinstance(value, str) for value in values):
        return False
    if alphabet is not None:
        return alphabet.reads_as_texts(values)
    distinct = set(values.tolist())
    typical = np.median(list(map(len, values))) if max(map(len, distinct), default=0) > 1 else 0
    if not typical or (len(distinct) <= 0.9 * len(values) and typical <= 64):
        return False
    if typical <= 16:
        raise ValueError(
            "these strings could be texts or the labels of one sequence: pass [list(text) for text in obs] "
            "if they are texts, or [obs] if they are labels"
        )
    return True


def _has_columns(values: np.ndarray, lengths: Any, expected: Expected) -> bool:
    """Tell `[T, D]` from `[B, T]`: symbols make a batch, and other numbers one sequence of vectors."""
    rows, columns = values.shape
    if expected == "columns" or (lengths is not None and np.size(lengths) == rows):
        return expected == "columns"
    if not _are_symbols(values, expected):
        if rows > columns and (columns <= _FEW_COLUMNS or expected != "counts"):
            return True
    elif values.dtype == object or not ((values == 0) | (values == 1)).all():
        return False
    elif (values.sum(1) == 1).all():
        raise ValueError(
            "each row of obs is one-hot: pass obs.argmax(1) for its symbols, "
            "or list(obs) if each row is a sequence"
        )
    elif expected == "symbols" or not columns <= min(rows, _FEW_COLUMNS):
        return False
    raise ValueError(
        f"obs has shape {values.shape}: pass list(obs) if it is {rows} sequences, "
        f"or [obs] with an `emission` if it is one sequence with {columns} columns"
    )
