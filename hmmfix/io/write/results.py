"""Results as tables beside the user's own keys, in parts that `writers.write_table` takes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.io.column import Column
from hmmfix.io.dataset import Dataset
from hmmfix.io.segments import segments

_PART = 1 << 19


def _as_cells(column: Column) -> Any:
    values = pa.array(column.values, mask=column.missing())
    if column.alphabet is None:
        return values
    return pa.DictionaryArray.from_arrays(values, pa.array(column.alphabet.labels, pa.string()))


def _free(name: str, taken: Collection[str]) -> str:
    """Return a name for a result's column that none of the user's has."""
    return name if name not in taken else _free(f"hmm_{name}", taken)


def by_step(data: Dataset, results: Mapping[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """Yield each step's results: beside a table's own rows, in its order, or else beside its position."""
    names = pa.array(data.names, pa.string())
    step_of_row = None if data.rows is None else np.argsort(data.rows.by_step, kind="stable")
    for start in range(0, data.num_steps, _PART):
        steps = np.arange(start, min(start + _PART, data.num_steps))
        if data.rows is None or step_of_row is None:
            sequence = np.searchsorted(data.bounds, steps, "right") - 1
            first = int(sequence[0])
            keys = {
                "sequence": pa.DictionaryArray.from_arrays(sequence - first, names[first : sequence[-1] + 1]),
                "position": steps - data.bounds[sequence],
                **{c.name: _as_cells(c._replace(values=c.values[steps])) for c in data.columns},
            }
        else:
            rows, steps, keys = data.rows.table.slice(start, _PART), step_of_row[steps], {}
            for name, cells in zip(rows.column_names, rows.columns, strict=True):
                keys[_free(name, keys)] = cells
        yield keys | {_free(name, keys): values[steps] for name, values in results.items()}


def by_sequence(data: Dataset, is_observed: np.ndarray, scores: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield each sequence's log-likelihood, and its loss an observation, which compares across lengths."""
    seen = data.lengths - np.diff(np.searchsorted(np.flatnonzero(~is_observed), data.bounds))
    sizes = {"sequence": data.names, "steps": data.lengths, "observations": seen}
    yield sizes | {"log_likelihood": scores, "loss": pa.array(-scores / np.maximum(seen, 1), mask=seen == 0)}


def by_segment(data: Dataset, path: np.ndarray, as_bed: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the runs of one state; for ordered rows, also the first and last key of each."""
    runs = segments(path, data.bounds)
    names = pa.array(data.names, pa.string())
    if as_bed:
        names = pc.replace_substring_regex(names, r'[\s\pC"]', "_")
    table = runs._asdict() | {"sequence": pa.DictionaryArray.from_arrays(runs.sequence, names)}
    if data.rows is not None and (key := data.reading.order_by) and not as_bed:
        for edge, position in (("first", runs.start), ("last", runs.end - 1)):
            rows = data.rows.by_step[data.bounds[runs.sequence] + position]
            table[f"{edge}_{key}"] = data.rows.table[key].take(rows)
    yield table


def of_sample(data: Dataset, states: np.ndarray | None) -> Iterator[dict[str, Any]]:
    """Yield drawn sequences as a table that the model's own reading settings read back."""
    table = {column.name: _as_cells(column) for column in data.columns}
    sequence = np.repeat(np.arange(len(data.lengths)), data.lengths)
    keys = {}
    if data.reading.group or len(data.lengths) > 1:
        keys[data.reading.group or _free("sequence", table)] = sequence
    keys[data.reading.order_by or _free("position", table)] = (
        np.arange(data.num_steps) - data.bounds[sequence]
    )
    yield keys | table | ({} if states is None else {_free("state", keys | table): states})
