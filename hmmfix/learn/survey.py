"""Looking at observations before there is a model: how they are laid out, and what each column holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hmmfix.alphabet import MISSING
from hmmfix.batch import as_array

_FEW_COLUMNS = 16


class Survey(NamedTuple):
    """`obs` in a form that the engine reads as meant, and all the values of each column."""

    obs: Any
    columns: list[np.ndarray]
    is_vector: bool
    names: tuple[Any, ...] | None = None


def survey(obs: Any, lengths: Any, family: str) -> Survey:
    """Settle what is a sequence and what is a column. `family` is a family's name, "product" or "auto"."""
    if _is_table(obs):
        return _of_tables(obs, [obs])
    if isinstance(obs, str):
        return _of_texts(obs, [obs])
    if isinstance(obs, list | tuple) or getattr(obs, "dtype", None) == np.dtype(object):
        first = next(iter(obs), None)
        if _is_table(first):
            return _of_tables(list(obs), list(obs))
        if (
            np.ndim(obs if hasattr(obs, "ndim") else 0) < 2
            and _is_sequence(first)
            and not _is_rows(obs, family)
        ):
            return _of_sequences(list(obs), lengths, family)
    values = as_array(obs)
    if values.ndim not in (1, 2, 3):
        raise ValueError(f"obs must be a sequence, a batch or a list of sequences, not {type(obs).__name__}")
    if values.ndim == 1 and _are_texts(values):
        return _of_texts(values.tolist(), values.tolist())
    if values.ndim == 2 and values.shape[1] == 1 and lengths is None and _is_symbolic(values, family):
        values = values[:, 0]
    is_vector = values.ndim == 3 or (values.ndim == 2 and _has_columns(values, lengths, family))
    steps = values if values.ndim > 1 + is_vector else values[None]
    if np.size(lengths) == len(steps) and lengths is not None:
        steps = steps[np.arange(steps.shape[1]) < np.reshape(lengths, (-1, 1))]
    return Survey(values, list(steps.reshape(-1, values.shape[-1] if is_vector else 1).T), is_vector)


def present(column: np.ndarray) -> np.ndarray:
    """Drop None and NaN. What is left is an array of numbers unless it holds a label."""
    if column.dtype != object:
        return column[column == column]
    kept = [value for value in column.tolist() if value is not None and value == value]
    return np.array(kept, object if any(isinstance(value, str) for value in kept) else None)


def kind_of(column: np.ndarray) -> str:
    """Return "labels", "codes", "counts" (or measurements) or "reals"."""
    values = present(column)
    if values.dtype.kind not in "biuf":
        return "labels"
    if not _is_whole(values):
        return "reals"
    return "codes" if _look_like_codes(values[values != MISSING]) else "counts"


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool(((values == np.floor(values)) & np.isfinite(values)).all())


def _look_like_codes(values: np.ndarray) -> bool:
    """Counts have a smooth histogram that thins out; codes have a jagged one, or use up their range."""
    if values.min(initial=0) < 0 or values.max(initial=0) > 1e7:
        return False
    histogram = np.bincount(values.astype(np.int64))
    used = np.flatnonzero(histogram)
    if len(used) <= 6:
        return len(histogram) <= 256
    histogram = histogram[used[0] :: np.gcd.reduce(np.diff(used))]
    padded = np.pad(histogram, 1)
    jumps = np.maximum(abs(np.diff(padded)) - 2 * np.sqrt(padded[1:] + padded[:-1]), 0)
    is_jagged = jumps.sum() - 2 * histogram.max() > 0.2 * len(values)
    is_full = used[0] <= 1 and len(used) == used[-1] - used[0] + 1
    is_ranked = len(used) > 50 and (np.diff(histogram) <= 0).all()
    return bool(is_jagged or (is_full and (is_ranked or histogram[-1] >= max(3, histogram.mean() / 20))))


def _is_table(obs: Any) -> bool:
    return isinstance(obs, Mapping) or hasattr(obs, "columns")


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _is_rows(obs: Any, family: str) -> bool:
    """Tell whether nested lists are the short rows of one table of reals."""
    size = len(next(iter(obs)))
    if size > _FEW_COLUMNS or not all(isinstance(row, list | tuple) and len(row) == size for row in obs):
        return False
    values = as_array(obs)
    return values.ndim == 2 and len(obs) > size and not _is_symbolic(values, family)


def _are_texts(values: np.ndarray) -> bool:
    """Labels are short and repeat; texts do not."""
    if values.dtype != object or not all(isinstance(value, str) for value in values):
        return False
    distinct = set(values.tolist())
    if max(map(len, distinct), default=0) <= 1:
        return False
    return len(distinct) > 0.9 * len(values) or np.median(list(map(len, values))) > 64


def _is_symbolic(values: np.ndarray, family: str) -> bool:
    return family == "categorical" or (family == "auto" and kind_of(values.ravel()) != "reals")


def _has_columns(values: np.ndarray, lengths: Any, family: str) -> bool:
    """Tell `[T, D]` from `[B, T]`, or refuse to guess."""
    rows, columns = values.shape
    if family == "product":
        return True
    if (lengths is not None and np.size(lengths) == rows) or _is_symbolic(values, family):
        return False
    is_counted = family in ("poisson", "bernoulli")
    if columns <= _FEW_COLUMNS or (rows >= columns and not is_counted):
        return True
    if is_counted and columns >= rows:
        return False
    raise ValueError(
        f"obs has shape {values.shape}: pass list(obs) if it is {rows} sequences, "
        f"or [obs] if it is one sequence with {columns} columns"
    )


def _of_texts(obs: Any, texts: list[str]) -> Survey:
    return Survey(obs, [np.array(sorted(set().union(*texts)), object)], False)


def _of_tables(obs: Any, tables: list[Any]) -> Survey:
    names = tuple(tables[0].keys())
    if not names or any(tuple(table.keys()) != names for table in tables):
        raise ValueError("each table must have the same columns, and at least one")
    columns = []
    for name in names:
        try:
            columns.append(np.concatenate([as_array(table[name]) for table in tables]))
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}; drop it, or make it the index") from None
    return Survey(obs, columns, len(names) > 1, names)


def _of_sequences(sequences: list[Any], lengths: Any, family: str) -> Survey:
    arrays = [as_array(sequence) for sequence in sequences]
    if lengths is not None and np.shape(lengths) == (len(arrays),):
        arrays = [array[: int(length)] for array, length in zip(arrays, lengths, strict=True)]
    filled = [array for array in arrays if array.size] or [np.empty(0)]
    if len({array.shape[1:] for array in filled}) > 1 or filled[0].ndim not in (1, 2):
        raise ValueError("the sequences must all have shape [T], or all [T, D] with the same D")
    values = np.concatenate(filled)
    is_vector = values.ndim == 2 and not (values.shape[1] == 1 and _is_symbolic(values, family))
    return Survey(sequences, list(values.T) if values.ndim == 2 else [values], is_vector)
