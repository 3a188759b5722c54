"""Several files as one dataset, in which each file keeps its own sequences."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.io.column import Column, free_name, recode
from hmmfix.io.dataset import Dataset, FileRows
from hmmfix.io.reading import RECORDS

# Formats that may be mixed, because they hold the same kind of steps.
_ALIKE = dict.fromkeys(RECORDS, "fasta") | {"wig": "bedgraph", "npy": "numbers"}


def join(parts: Sequence[Dataset]) -> Dataset:
    first = parts[0]
    for part in parts[1:]:
        formats = [each.reading.format or "" for each in (first, part)]
        if len({_ALIKE.get(name, name) for name in formats}) > 1 or len(part.columns) != len(first.columns):
            raise ValueError(
                f"{first.source} is {formats[0]} with {len(first.columns)} of the columns to model, and "
                f"{part.source} is {formats[1]} with {len(part.columns)}: the files must be alike"
            )
    columns = tuple(_column(parts, each) for each in zip(*(part.columns for part in parts), strict=True))
    beside = tuple(_column(parts, each) for each in zip(*(part.beside for part in parts), strict=True))
    starts = np.cumsum([0, *(part.num_steps for part in parts)])
    # From here on a part only says where a step is, so it can share the joined values.
    parts = [
        replace(part, columns=tuple(c._replace(values=c.values[start:stop]) for c in columns))
        for part, start, stop in zip(parts, starts, starts[1:], strict=False)
    ]

    def locate(step: int) -> str:
        index = int(np.searchsorted(starts, step, "right")) - 1
        return parts[index].place(step - int(starts[index]))

    names = names_in_files = [name for part in parts for name in part.names]
    if len(set(names)) < sum(len(set(part.names)) for part in parts):
        names = [f"{part.source}:{name}" for part in parts for name in part.names]
    return Dataset(
        f"{first.source} and {parts[1].source if len(parts) == 2 else f'{len(parts) - 1:,} other files'}",
        columns,
        np.concatenate([part.lengths for part in parts]),
        names,
        first.reading,
        None if first.rows is None else _rows(parts, starts),
        tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        locate,
        names_in_files,
        beside,
    )


def _column(parts: Sequence[Dataset], columns: Sequence[Column]) -> Column:
    first, alphabets = columns[0], {column.alphabet for column in columns}
    # T and U are one base, with one code.
    if len(alphabets) == 1 or (
        parts[0].reading.format in RECORDS and parts[0].reading.molecule == "nucleotide"
    ):
        return first._replace(values=np.concatenate([column.values for column in columns]))
    alphabet = Alphabet(sorted({label for each in alphabets if each for label in each.labels}))
    codes = []
    for part, column in zip(parts, columns, strict=True):
        if column.alphabet is not None:
            codes.append(recode(column.values, alphabet.encode(column.alphabet.labels)))
        elif column.missing().all():
            codes.append(np.full(part.num_steps, MISSING, np.int8))
        else:
            other = next(
                each.source for each, c in zip(parts, columns, strict=True) if c.alphabet is not None
            )
            raise ValueError(f"{first.name!r} holds numbers in {part.source}, but labels in {other}")
    return Column(first.name, np.concatenate(codes), alphabet)


def _rows(parts: Sequence[Dataset], starts: np.ndarray) -> FileRows:
    """Stack the files' tables, after a column that names each row's file."""
    import pyarrow as pa

    rows = [part.rows for part in parts if part.rows is not None]
    tables = []
    for part, (table, _) in zip(parts, rows, strict=True):
        # A file may spell the columns that are used in its own way.
        spelling = dict(zip(part.reading.named_columns, parts[0].reading.named_columns, strict=False))
        names: list[str] = []
        for name in table.column_names:
            names.append(free_name(spelling.get(name, name), names))
        tables.append(table.rename_columns(names))
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowTypeError, pa.ArrowInvalid:  # A column holds numbers in one file and text in another.
        as_text = (each.cast(pa.schema((n, pa.large_string()) for n in each.column_names)) for each in tables)
        table = pa.concat_tables(as_text, promote_options="default")
    file = np.repeat(np.arange(len(parts), dtype=np.int32), np.diff(starts))
    files = pa.DictionaryArray.from_arrays(file, [part.source for part in parts])
    by_step = np.concatenate([each.by_step + start for each, start in zip(rows, starts, strict=False)])
    return FileRows(table.add_column(0, free_name("file", table.column_names), files), by_step)
