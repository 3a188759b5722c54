"""Reading one sequence, a padded batch or a list of sequences, for a model that says what a step holds."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.backend import on_cpu
from hmmfix.data.arrays import as_array, as_one_row, is_plain, named_columns, namespace
from hmmfix.data.batch import Batch, Group, grouped
from hmmfix.pytree import is_traced

MAX_LENGTH = 2**31 - 2**24


class Reader(Protocol):
    """What reading asks of an emission, or of the survey that stands in for one before there is a model."""

    names: tuple[str, ...] | None
    alphabet: Alphabet | None

    @property
    def num_states(self) -> int: ...

    @property
    def event_shape(self) -> tuple[int, ...]: ...

    def encode(self, sequence: Any) -> np.ndarray: ...


def split(values: Any, lengths: Any) -> list[Any]:
    """Cut hmmlearn's concatenated `X, lengths` into a list of sequences."""
    lengths = np.asarray(lengths)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
        raise ValueError("lengths must be a list of whole numbers, none of them negative")
    if lengths.sum() != len(values):
        raise ValueError(f"lengths add up to {lengths.sum()}, but there are {len(values)} observations")
    is_kept = isinstance(values, str | np.ndarray)
    rows = getattr(values, "iloc", None) or (values if is_kept else as_array(values))
    stops = np.cumsum(lengths).tolist()
    return [rows[stop - length : stop] for stop, length in zip(stops, lengths.tolist(), strict=True)]


def as_chunk(obs: Any, reader: Reader) -> Any:
    """Make a sequence of one observation, and leave a sequence as it is."""
    if isinstance(obs, str):
        alphabet = reader.alphabet
        return [obs] if alphabet is not None and obs in alphabet else obs
    if obs is np.ma.masked:
        return [None]
    is_record = reader.names and hasattr(obs, "keys")
    if not is_record and np.ndim(obs) != len(reader.event_shape):
        return obs
    values = _host_array(obs, reader)
    return values[None] if values.ndim == len(reader.event_shape) else values


def as_batch(obs: Any, lengths: Any, reader: Reader) -> Batch:
    """Read one sequence, a padded batch or a list of sequences."""
    event = reader.event_shape
    if hasattr(obs, "factorize") and (symbols := _from_distinct_labels(obs, reader)) is not None:
        obs = symbols
    if is_list_of_sequences(obs, reader):
        sequences = [
            item if is_plain(item) and item.ndim == 1 and not event else _one_of_many(item, index, reader)
            for index, item in enumerate(obs)
        ]
        if lengths is None:
            lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
            lengths = _checked_lengths(lengths, len(lengths), int(lengths.max()))
            return Batch(grouped(sequences, lengths, reader.num_states), "list", False)
        if len({len(sequence) for sequence in sequences}) > 1:
            raise ValueError("a list of sequences of different lengths takes no `lengths`")
        obs = namespace(sequences).stack(sequences)

    values = _numbers(obs, reader, "sequence 0")
    if event == (1,) and values.ndim == 1:
        values = values[:, None]
    leading = values.ndim - len(event)
    if leading not in (1, 2) or values.shape[leading:] != event:
        sizes = "".join(f", {size}" for size in event)
        raise ValueError(
            f"this model takes one sequence [T{sizes}], a batch [B, T{sizes}] or a list of sequences, "
            f"but obs has shape {values.shape}"
        )
    if not event and leading == 2 and all(isinstance(name, str) for name in getattr(obs, "columns", [0])):
        raise ValueError(
            f"this model takes one column, but obs has {values.shape[1]}: pass obs[name], "
            "or obs.to_numpy() if each row is a sequence"
        )
    if not event and leading == 2 and lengths is None and values.shape[1] == 1 < len(values):
        raise ValueError(
            f"obs is a column of shape {values.shape}: pass obs[:, 0] if it is one sequence, "
            "hf.split(obs, lengths) if it is several, or lengths of 1 if each row is a sequence"
        )
    if leading == 1:
        if np.ndim(lengths) and len(lengths) > 1:
            raise ValueError("obs is one sequence; to cut it into several, pass hf.split(obs, lengths)")
        values = np.asarray(values)[None] if _is_on_cpu(values) else as_one_row(values)
    group = Group(values, _checked_lengths(lengths, *values.shape[:2]), range(len(values)))
    return Batch([group], "one" if leading == 1 else "array", isinstance(obs, jax.Array))


def _from_distinct_labels(column: Any, reader: Reader) -> np.ndarray | None:
    """Encode a pandas column of the model's own labels without making a Python string of each."""
    alphabet = reader.alphabet
    if alphabet is None or not len(column) or not isinstance(next(iter(column.take([0]))), str):
        return None
    codes, labels = column.factorize()
    is_known = all(label in alphabet for label in labels)
    return np.append(alphabet.encode(labels), np.int32(MISSING))[codes] if is_known else None


def _is_on_cpu(values: Any) -> bool:
    return isinstance(values, np.ndarray) or (not is_traced(values) and on_cpu())


def is_list_of_sequences(obs: Any, reader: Reader) -> bool:
    if isinstance(obs, np.ndarray):
        if obs.dtype.kind not in "OUT" or obs.ndim != 1:
            return False
    elif not isinstance(obs, list | tuple) and not (hasattr(obs, "iloc") and obs.ndim == 1):
        return False
    if len(obs) == 0:
        return False
    first = next(iter(obs))
    if isinstance(first, str):
        alphabet = reader.alphabet
        return alphabet is not None and alphabet.reads_as_texts(obs)
    return depth(first) > len(reader.event_shape)


def depth(item: Any) -> int:
    """Return how many axes an item has, going by its first entries."""
    if isinstance(item, list | tuple):
        return 1 + (depth(item[0]) if item else 1)
    return 2 if isinstance(item, Mapping) else getattr(item, "ndim", 0)


def _numbers(obs: Any, reader: Reader, where: str) -> Any:
    """Return an array of numbers, with labels encoded and every kind of gap made missing."""
    if is_plain(obs) or isinstance(obs, jax.Array):
        return obs
    if isinstance(obs, list | tuple) and obs and isinstance(obs[0], jax.core.Tracer):
        return jnp.asarray(obs)
    try:
        if isinstance(obs, str):
            return reader.encode(obs)
        values = _host_array(obs, reader)
        if values.dtype.kind in "biuf":
            return values
        if values.ndim == 0:
            raise ValueError(f"observations must be numbers or labels, not {type(obs).__name__}")
        if values.ndim <= 1 + len(reader.event_shape):
            return reader.encode(values)
    except ValueError as error:
        raise type(error)(f"{where}, {error}") from None
    return np.stack([_numbers(row, reader, f"sequence {index}") for index, row in enumerate(values)])


def _host_array(obs: Any, reader: Reader) -> np.ndarray:
    if (names := reader.names) and hasattr(obs, "keys"):
        return named_columns(obs, names)
    values = as_array(obs)
    is_column = hasattr(obs, "iloc") and values.shape[1:] == (1,) and not reader.event_shape
    return values[:, 0] if is_column else values


def _one_of_many(sequence: Any, index: int, reader: Reader) -> Any:
    values, event = _numbers(sequence, reader, f"sequence {index}"), reader.event_shape
    if isinstance(values, jax.Array) and not is_traced(values):
        values = np.asarray(values)
    if values.ndim and values.shape[1:] == event:
        return values
    if values.ndim and (len(values) == 0 or {values.shape[1:], event} == {(), (1,)}):
        return values.reshape(len(values), *event)
    sizes = "".join(f", {size}" for size in event)
    raise ValueError(f"sequence {index} has shape {values.shape}, but this model takes [T{sizes}]")


def _checked_lengths(lengths: Any, count: int, steps: int) -> Any:
    if steps > MAX_LENGTH:
        raise ValueError(f"a sequence has at most {MAX_LENGTH:,} steps: feed a longer one to hf.stream")
    if lengths is None:
        return np.array([steps], np.int32).repeat(count)
    traced = is_traced(lengths)
    lengths = jnp.atleast_1d(jnp.asarray(lengths)) if traced else np.atleast_1d(lengths)
    if lengths.shape != (count,):
        raise ValueError(
            f"obs has {count} sequences, but lengths has shape {lengths.shape}; "
            "for concatenated sequences, pass hf.split(obs, lengths)"
        )
    if lengths.dtype.kind not in "iu" and count:
        raise ValueError(f"lengths must be integers, not {lengths.dtype}")
    if not traced and (wrong := (lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"lengths[{wrong.argmax()}] is {lengths[wrong][0]}, but obs has {steps} steps")
    return lengths.astype(np.int32)
