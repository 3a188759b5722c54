"""Reading observations in any of their shapes as a few padded arrays, and giving results that shape back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix import memory
from hmmfix.alphabet import MISSING
from hmmfix.backend import on_cpu
from hmmfix.emissions import Emission
from hmmfix.pytree import is_traced
from hmmfix.sizes import round_up

MAX_LENGTH = 2**31 - 2**24
# Padding this many numbers of belief costs less than compiling for one more length.
_CHEAP_PADDING = 1 << 24


class Group(NamedTuple):
    """Sequences padded to one length: `values[n, T, ...]`, and where each stood in the input."""

    values: Any
    lengths: Any
    numbers: Sequence[int] | np.ndarray


class Batch(NamedTuple):
    """Observations as groups, and what results must look like to match the input."""

    groups: list[Group]
    form: Literal["one", "array", "list"]
    wants_jax: bool

    @property
    def size(self) -> int:
        return sum(len(group.numbers) for group in self.groups)

    @property
    def longest(self) -> int:
        if self.form == "list":
            return max(int(group.lengths.max()) for group in self.groups)
        return self.groups[0].values.shape[1]

    def per_sequence(self, results: Sequence[Any]) -> Any:
        """Join one `[n, ...]` result for each group, in the order of the input."""
        if self.form != "list":
            return self.deliver(results[0][0] if self.form == "one" else results[0])
        order = np.argsort(np.concatenate([group.numbers for group in self.groups]))
        return self.deliver(_namespace(results).concatenate(results)[order])

    def per_step(self, results: Sequence[Any]) -> Any:
        """Join one `[n, T, ...]` result for each group; a list of sequences gets a list back."""
        if self.form != "list":
            return self.per_sequence(results)
        joined: list[Any] = [None] * self.size
        for group, result in zip(self.groups, results, strict=True):
            extra = result.shape[1] - group.values.shape[1]
            rows = result if is_traced(result) else np.asarray(result)
            numbers, stops = np.asarray(group.numbers).tolist(), np.maximum(group.lengths + extra, 0).tolist()
            for row, (index, stop) in enumerate(zip(numbers, stops, strict=True)):
                joined[index] = rows[row, :stop]
        return joined

    def align(self, name: str, values: Any, trailing: tuple[int, ...]) -> list[Any]:
        """Pad another per-step input, given in the form of the observations, to match each group."""
        if self.form != "list":
            array = jnp.asarray(values) if is_traced(values) else np.asarray(values)
            expected = self.groups[0].values.shape[self.form == "one" : 2] + trailing
            if array.shape != expected:
                raise ValueError(f"{name} must have shape {expected} to match obs, not {array.shape}")
            return [array[None] if self.form == "one" else array]
        if len(values) != self.size:
            raise ValueError(f"obs has {self.size} sequences, but {name} has {len(values)}")
        aligned = []
        for group in self.groups:
            rows = [values[i] if is_traced(values[i]) else np.asarray(values[i]) for i in group.numbers]
            for row, index, length in zip(rows, group.numbers, group.lengths.tolist(), strict=True):
                if row.shape != (length, *trailing):
                    raise ValueError(
                        f"{name}[{index}] must have shape {(length, *trailing)}, not {row.shape}"
                    )
            aligned.append(_stack(rows, group.values.shape[1]))
        return aligned

    def deliver(self, result: Any) -> Any:
        """Return a JAX array to a caller who passed one, and a NumPy array to any other."""
        if self.wants_jax:
            return result if isinstance(result, jax.Array) else jax.device_put(result)
        return (
            result if isinstance(result, np.ndarray | np.generic | jax.core.Tracer) else np.array(result)[()]
        )


def split(values: Any, lengths: Any) -> list[Any]:
    """Cut hmmlearn's concatenated `X, lengths` into a list of sequences."""
    lengths = np.asarray(lengths)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
        raise ValueError("lengths must be a list of whole numbers, none of them negative")
    if lengths.sum() != len(values):
        raise ValueError(f"lengths add up to {lengths.sum()}, but there are {len(values)} observations")
    is_kept = isinstance(values, str | np.ndarray)
    rows = getattr(values, "iloc", None) or (values if is_kept else _host_array(values, Emission()))
    stops = np.cumsum(lengths).tolist()
    return [rows[stop - length : stop] for stop, length in zip(stops, lengths.tolist(), strict=True)]


def as_chunk(obs: Any, emission: Emission) -> Any:
    """Make a sequence of one observation, and leave a sequence as it is."""
    if isinstance(obs, str):
        alphabet = getattr(emission, "alphabet", None)
        return [obs] if alphabet is not None and obs in alphabet else obs
    if obs is np.ma.masked:
        return [None]
    is_record = emission.names and hasattr(obs, "keys")
    if not is_record and np.ndim(obs) != len(emission.event_shape):
        return obs
    values = _host_array(obs, emission)
    return values[None] if values.ndim == len(emission.event_shape) else values


def as_batch(obs: Any, lengths: Any, emission: Emission) -> Batch:
    """Read one sequence, a padded batch or a list of sequences, for this emission family."""
    event = emission.event_shape
    if hasattr(obs, "factorize") and (symbols := _from_distinct_labels(obs, emission)) is not None:
        obs = symbols
    if _is_list_of_sequences(obs, emission):
        sequences = [
            item if _is_plain(item) and item.ndim == 1 and not event else _one_of_many(item, index, emission)
            for index, item in enumerate(obs)
        ]
        if lengths is None:
            return Batch(_bucket(sequences, emission.num_states), "list", False)
        if len({len(sequence) for sequence in sequences}) > 1:
            raise ValueError("a list of sequences of different lengths takes no `lengths`")
        obs = _namespace(sequences).stack(sequences)

    values = _numbers(obs, emission, "sequence 0")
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
        values = np.asarray(values)[None] if _is_on_cpu(values) else values[None]
    group = Group(values, _checked_lengths(lengths, *values.shape[:2]), range(len(values)))
    return Batch([group], "one" if leading == 1 else "array", isinstance(obs, jax.Array))


def _from_distinct_labels(column: Any, emission: Emission) -> np.ndarray | None:
    """Encode a pandas column of the model's own labels without making a Python string of each."""
    alphabet = getattr(emission, "alphabet", None)
    if alphabet is None or not len(column) or not isinstance(next(iter(column.take([0]))), str):
        return None
    codes, labels = column.factorize()
    is_known = all(label in alphabet for label in labels)
    return np.append(alphabet.encode(labels), np.int32(MISSING))[codes] if is_known else None


def _is_on_cpu(values: Any) -> bool:
    return isinstance(values, np.ndarray) or (not is_traced(values) and on_cpu())


def _namespace(arrays: Sequence[Any]) -> Any:
    return jnp if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, arrays))) else np


def _is_list_of_sequences(obs: Any, emission: Emission) -> bool:
    if isinstance(obs, np.ndarray):
        if obs.dtype.kind not in "OUT" or obs.ndim != 1:
            return False
    elif not isinstance(obs, list | tuple) and not (hasattr(obs, "iloc") and obs.ndim == 1):
        return False
    if len(obs) == 0:
        return False
    first = next(iter(obs))
    if isinstance(first, str):
        alphabet = getattr(emission, "alphabet", None)
        return alphabet is not None and alphabet.reads_as_texts(obs)
    return _depth(first) > len(emission.event_shape)


def _depth(item: Any) -> int:
    if isinstance(item, list | tuple):
        return 1 + (_depth(item[0]) if item else 1)
    return 2 if isinstance(item, Mapping) else getattr(item, "ndim", 0)


def _is_plain(obs: Any) -> bool:
    return type(obs) is np.ndarray and obs.dtype.kind in "biuf"


def _numbers(obs: Any, emission: Emission, where: str) -> Any:
    """Return an array of numbers, with labels encoded and every kind of gap made missing."""
    if _is_plain(obs) or isinstance(obs, jax.Array):
        return obs
    if isinstance(obs, list | tuple) and obs and isinstance(obs[0], jax.core.Tracer):
        return jnp.asarray(obs)
    try:
        if isinstance(obs, str):
            return emission.encode(obs)
        values = _host_array(obs, emission)
        if values.dtype.kind in "biuf":
            return values
        if values.ndim == 0:
            raise ValueError(f"observations must be numbers or labels, not {type(obs).__name__}")
        if values.ndim <= 1 + len(emission.event_shape):
            return emission.encode(values)
    except ValueError as error:
        raise type(error)(f"{where}, {error}") from None
    return np.stack([_numbers(row, emission, f"sequence {index}") for index, row in enumerate(values)])


def _host_array(obs: Any, emission: Emission) -> np.ndarray:
    if (names := emission.names) and hasattr(obs, "keys"):
        if absent := [name for name in names if name not in obs]:
            raise ValueError(f"the column {absent[0]!r} is absent")
        return np.stack([_host_array(obs[name], Emission()) for name in names], -1)
    values = as_array(obs)
    is_column = hasattr(obs, "iloc") and values.shape[1:] == (1,) and not emission.event_shape
    return values[:, 0] if is_column else values


def as_array(obs: Any) -> np.ndarray:
    """Return numbers as they are and labels as objects, with None or NaN for each kind of gap."""
    if isinstance(obs, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in obs[:1]):
        obs = np.ma.stack(obs)
    if isinstance(obs, np.ma.MaskedArray):
        return np.ma.filled(obs.astype(float if obs.dtype.kind in "biuf" else object), np.nan)
    try:
        values = np.asarray(obs)
    except ValueError as error:
        raise ValueError(f"expected a sequence, a batch or a list of sequences: {error}") from None
    if hasattr(obs, "isna") and values.dtype == object:
        return np.where(np.asarray(obs.isna()), np.array(None), values)
    if values.dtype == jnp.bfloat16:
        return values.astype(np.float32)
    if values.dtype.kind not in "biufOUT":
        raise ValueError(f"observations must be numbers or labels, not {values.dtype}")
    # NumPy would turn the NaN of ["a", NaN] into the label "nan".
    return values if values.dtype.kind in "biuf" else np.asarray(obs, object)


def _one_of_many(sequence: Any, index: int, emission: Emission) -> Any:
    values, event = _numbers(sequence, emission, f"sequence {index}"), emission.event_shape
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


def _bucket(sequences: list[Any], states: int) -> list[Group]:
    """Group by length, so that few shapes are compiled and little is padded."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    lengths = _checked_lengths(lengths, len(lengths), int(lengths.max()))
    order = np.argsort(-lengths, kind="stable")
    groups = []
    while len(order):
        longest = int(lengths[order[0]])
        is_cheap = len(order) * longest * max(states, 8) < _CHEAP_PADDING and len(order) * longest < 16 * int(
            lengths[order].sum()
        )
        count = (
            len(order) if is_cheap else max(1, np.count_nonzero(lengths[order] > round_up(longest, 4) // 2))
        )
        index, order = order[:count], order[count:]
        groups.append(Group(_stack([sequences[i] for i in index.tolist()], longest), lengths[index], index))
    return groups


def _stack(rows: list[Any], length: int) -> Any:
    trailing = rows[0].shape[1:]
    if _namespace(rows) is jnp:
        return jnp.stack([jnp.pad(row, [(0, length - len(row))] + [(0, 0)] * len(trailing)) for row in rows])
    dtype = np.result_type(*({row.dtype for row in rows if len(row)} or {rows[0].dtype}))
    size = len(rows) * length * int(np.prod(trailing)) * dtype.itemsize
    memory.require(size, "a padded copy of obs", "pass fewer sequences at a time")
    stacked = np.zeros((len(rows), length, *trailing), dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked
