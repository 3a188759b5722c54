"""Results as tables beside the user's own keys, in parts that `writers.write_table` takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.io.column import Column, free_name
from hmmfix.io.dataset import Dataset
from hmmfix.io.segments import segments

_PART = 1 << 19


def _as_cells(column: Column) -> Any:
    values = pa.array(column.values, mask=column.missing())
    if column.alphabet is None:
        return values
    return pa.DictionaryArray.from_arrays(values, pa.array(column.alphabet.labels, pa.string()))


def _named(states: np.ndarray, names: Sequence[str] | None) -> Any:
    return pa.DictionaryArray.from_arrays(states, pa.array(names, pa.string())) if names else states


def by_step(
    data: Dataset, results: Mapping[str, np.ndarray], state_names: Sequence[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Yield each step's results: beside a table's own rows, in its order, or else beside its position."""
    names = pa.array(data.names, pa.string())
    step_of_row = None if data.rows is None else np.argsort(data.rows.by_step, kind="stable")
    for start in range(0, data.num_steps, _PART):
        steps = np.arange(start, min(start + _PART, data.num_steps))
        if data.rows is None or step_of_row is None:
            sequence = data.sequence_of(steps)
            first = int(sequence[0])
            keys = {
                "sequence": pa.DictionaryArray.from_arrays(sequence - first, names[first : sequence[-1] + 1]),
                "position": steps - data.bounds[sequence],
                **{c.name: _as_cells(c._replace(values=c.values[steps])) for c in data.columns},
            }
        else:
            rows, steps, keys = data.rows.table.slice(start, _PART), step_of_row[steps], {}
            for name, cells in zip(rows.column_names, rows.columns, strict=True):
                keys[free_name(name, keys)] = cells
        yield keys | {
            free_name(name, keys): _named(values[steps], state_names if name == "state" else None)
            for name, values in results.items()
        }


def by_sequence(data: Dataset, is_observed: np.ndarray, scores: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield each sequence's log-likelihood, and its loss an observation, which compares across lengths."""
    seen = data.lengths - np.diff(np.searchsorted(np.flatnonzero(~is_observed), data.bounds))
    sizes = {"sequence": data.names, "steps": data.lengths, "observations": seen}
    yield sizes | {"log_likelihood": scores, "loss": pa.array(-scores / np.maximum(seen, 1), mask=seen == 0)}


def by_segment(
    data: Dataset, path: np.ndarray, state_names: Sequence[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the runs of one state; for ordered rows, also the first and last key of each."""
    runs = segments(path, data.bounds)
    names = pa.DictionaryArray.from_arrays(runs.sequence, pa.array(data.names, pa.string()))
    table = runs._asdict() | {"sequence": names, "state": _named(runs.state, state_names)}
    if data.rows is not None and (key := data.reading.order_by):
        for edge, position in (("first", runs.start), ("last", runs.end - 1)):
            table[f"{edge}_{key}"] = data.cells(key, data.bounds[runs.sequence] + position)
    yield table


def of_sample(
    data: Dataset, states: np.ndarray | None, state_names: Sequence[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Yield drawn sequences as a table that the model's own reading settings read back."""
    table, reading = {column.name: _as_cells(column) for column in data.columns + data.beside}, data.reading
    for column in data.columns + data.beside:
        if reading.decimal == "," and column.values.dtype.kind == "f":
            table[column.name] = pc.replace_substring(table[column.name].cast(pa.string()), ".", ",")
    sequence = np.repeat(np.arange(len(data.lengths)), data.lengths)
    position = np.arange(data.num_steps) - data.bounds[sequence]
    keys = {}
    if reading.group:
        keys[reading.group] = sequence
    elif len(data.lengths) > 1:  # The reader knows our sequences by this pair.
        keys = {free_name("sequence", table): sequence, free_name("position", table): position}
    keys[reading.order_by or free_name("position", table)] = position
    if states is not None:
        table[free_name("state", keys | table)] = _named(states, state_names)
    yield keys | table
