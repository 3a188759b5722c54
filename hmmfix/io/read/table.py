"""Tables: some columns as observations, one that groups rows into sequences, and one that orders them."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.io.dataset import Dataset, FileRows
from hmmfix.io.read import cells as parse
from hmmfix.io.read import delimited, ordering
from hmmfix.io.read.delimited import Cells, folded
from hmmfix.io.reading import Kind, Reading
from hmmfix.io.source import Source

_TOTALS = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_SAMPLED_ROWS = 200


def read(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    wanted = [name for name in (*(reading.columns or ()), reading.group, reading.order_by) if name]
    cells = _parquet(source) if source.signature == b"PAR1" else delimited.read(source, wanted)
    reading = _with_columns_found(source, cells, reading)
    observed = reading.columns or ()
    if not cells.separator:
        _require_utf8(source, cells.table, (*observed, reading.group, reading.order_by))
    cells = _without_blank_rows(cells, observed)
    if not len(cells.table):
        raise ValueError(f"{source.name} has no rows below its header")
    _refuse_totals_and_headers(cells, observed)

    def cells_of(name: str) -> tuple[Any, parse.Place]:
        found = cells.table[name].combine_chunks()
        if pa.types.is_nested(found.type):
            raise ValueError(f"{source.name}: the column {name!r} holds {found.type}, not one value a row")
        return found, lambda row: f"{cells.place(row)}, column {name!r}"

    names, groups = [source.stem], np.zeros(len(cells.table), np.int32)
    if reading.group:
        names, groups = _groups(*cells_of(reading.group))
    if reading.order_by:
        keys, place = cells_of(reading.order_by)
        rows = ordering.order(keys, groups, reading, place)
    else:
        rows = np.argsort(groups, kind="stable")
        if reading.order_by is None:
            _refuse_newest_first(source, cells, np.flatnonzero(groups == np.bincount(groups).argmax()))
    columns = []
    for name, kind in zip(observed, for_each_column(kinds, len(observed), source), strict=True):
        found, place = cells_of(name)
        doubt = cells.separator == ";" or (
            cells.separator not in ("", ",") and parse.hints_at_thousands(found)
        )
        column = parse.column(name, found, kind, reading, place, doubt)
        columns.append(column._replace(values=column.values[rows]))
    notes = [_near_twins(column.name, column.alphabet.labels) for column in columns if column.alphabet]
    notes.append(_near_twins(reading.group or "", names))
    if cells.separator and cells.table.num_columns == 1 and columns[0].missing().any():
        notes.append("in a table of one column, a blank line is an empty cell, so it is a missing step")
    file_rows = FileRows(cells.table, rows, cells.place)
    lengths = np.bincount(groups)
    return Dataset(
        source.name, tuple(columns), lengths, names, reading, file_rows, tuple(filter(None, notes))
    )


def for_each_column(kinds: Sequence[Kind], count: int, source: Source) -> Sequence[Kind]:
    if len(kinds) not in (1, count):
        raise ValueError(f"the model takes {len(kinds)} columns, but {count} were read from {source.name}")
    return list(kinds) * (count // len(kinds))


def _parquet(source: Source) -> Cells:
    import pyarrow.parquet

    with source.binary() as file:
        try:
            table = pyarrow.parquet.ParquetFile(pa.BufferReader(file.read())).read()
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{source.name} is damaged or is not Parquet ({error})") from error
    for index, field in enumerate(table.schema):
        if pa.types.is_string_view(field.type):  # Arrow cannot pick rows from one.
            table = table.set_column(index, field.name, table[index].cast(pa.large_string()))
    return Cells(table, lambda row: f"{source.name}, row {row + 1}")


def _require_utf8(source: Source, table: Any, used: Sequence[str | None]) -> None:
    """Parquet's reader does not check its strings. Bytes need be text only in a column that is used."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_read_as_text = name in used and "binary" in str(column.type)
        try:
            (column.cast(pa.large_string()) if is_read_as_text else column).validate(full=True)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{source.name}: the column {name!r} is not UTF-8 text ({error})") from error


def _is_empty(cells: Any) -> np.ndarray:
    return parse.holds(pc.equal(pc.utf8_trim_whitespace(cells), ""))


def _with_columns_found(source: Source, cells: Cells, reading: Reading) -> Reading:
    """Return the settings with each column named as the file names it."""
    names = cells.table.column_names
    listed = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)

    def find(name: str) -> str:
        matches = [n for n in names if n == name] or [n for n in names if folded(n) == folded(name)]
        if len(matches) != 1:
            problem = "more than one column" if matches else "no column"
            raise ValueError(f"{source.name} has {problem} named {name!r}; its columns are {listed}")
        return matches[0]

    group, order_by = (name and find(name) for name in (reading.group, reading.order_by))
    columns = reading.columns
    if columns is None:
        columns = tuple(name for name in names if name not in (group, order_by))
        if cells.separator and len(columns) > 1:
            columns = tuple(name for name in columns if not _is_empty(cells.table[find(name)]).all())
        if not cells.has_header and len(cells.table) == 1 < len(columns):
            raise ValueError(f"{source.name} is one row of numbers; to read a series, pass --format numbers")
        if not cells.has_header and cells.separator == "," and len(columns) == 2 and not reading.vectors:
            raise ValueError(
                f"{source.name} has no header, and 1,5 may be one number or two; "
                "pass --vectors for two columns, or --format numbers --decimal , for one"
            )
        if cells.separator and len(names) == 1 and pc.index(cells.table[0], names[0]).as_py() >= 0:
            raise ValueError(
                f"{source.name} begins with {names[0]!r}, which is also among its values; "
                "name it with --column if it is the header, or else add a header"
            )
        if not columns or (len(columns) > 1 and cells.has_header):
            raise ValueError(f"say which of the columns of {source.name} to model, with --column: {listed}")
    columns = tuple(map(find, columns))
    if twice := next((name for name in columns if columns.count(name) > 1), None):
        raise ValueError(f"the column {twice!r} is named twice")
    return replace(reading, columns=columns, group=group, order_by=order_by)


def _without_blank_rows(cells: Cells, observed: Sequence[str]) -> Cells:
    """A row with nothing in it, not even a key, is no step. In a table with no keys it is a missing step."""
    if not cells.separator:
        return cells
    is_blank = _is_empty(cells.table[observed[0]])
    if not is_blank.any():
        return cells
    others = [
        _is_empty(c)
        for n, c in zip(cells.table.column_names, cells.table.columns, strict=True)
        if n not in observed
    ]
    if all(empty.all() for empty in others):
        return cells
    is_blank = functools.reduce(
        np.logical_and, [*others, *(_is_empty(cells.table[name]) for name in observed)]
    )
    kept = np.flatnonzero(~is_blank)
    return cells._replace(table=cells.table.take(kept), place=lambda row: cells.place(int(kept[row])))


def _refuse_totals_and_headers(cells: Cells, observed: Sequence[str]) -> None:
    if not cells.separator:
        return
    table, last = cells.table, len(cells.table) - 1
    for name, column in zip(table.column_names, table.columns, strict=True):
        cell = column[last].as_py()
        if (
            name not in observed
            and _TOTALS.fullmatch(cell.strip())
            and pc.index(column, cell).as_py() == last
        ):
            raise ValueError(
                f"{cells.place(last)}: {cell!r} marks a row of totals, which is no step; remove it"
            )
    if table.num_columns > 1:
        repeats = pc.and_(*(pc.equal(table.column(i), table.column_names[i]) for i in (-2, -1)))
        if (row := pc.index(repeats, True).as_py()) >= 0:
            raise ValueError(
                f"{cells.place(row)}: the header comes again, as in files joined end to end; remove it"
            )


def _refuse_newest_first(source: Source, cells: Cells, rows: np.ndarray) -> None:
    """Exports often list the latest row first. A sample of one sequence's rows is enough to tell."""
    sample = cells.table.take(rows[:: -(-len(rows) // _SAMPLED_ROWS)])
    for name, column in zip(sample.column_names, sample.columns, strict=True):
        if (
            len(column) > 2
            and not pa.types.is_nested(column.type)
            and ordering.runs_backwards(column.combine_chunks())
        ):
            raise ValueError(
                f"the dates in {source.name} run backwards: pass --order-by '{name}' to go forward in time, "
                "or --order-by '' to keep the file's order"
            )


def _groups(cells: Any, place: parse.Place) -> tuple[list[str], np.ndarray]:
    """Return the names of the groups, in the order in which they first appear, and each row's group."""
    encoded = parse.trimmed(cells, ["nan"] if parse.is_number_type(cells) else []).dictionary_encode()
    if encoded.null_count:
        row = int(parse.holds(encoded.is_null()).argmax())
        raise ValueError(f"{place(row)}: the cell is empty, so the row belongs to no sequence")
    numbers: dict[str, int] = {}
    merged = [
        numbers.setdefault(unicodedata.normalize("NFC", name), len(numbers))
        for name in encoded.dictionary.to_pylist()
    ]
    return list(numbers), np.array(merged, np.int32)[encoded.indices.to_numpy()]


def _near_twins(column: str, labels: Sequence[str]) -> str | None:
    """Point out two labels that may be one, typed in two ways."""
    seen: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0").strip('"') or label
        if (twin := seen.setdefault(key, label)) != label:
            return f"the column {column!r} has both {twin!r} and {label!r}, which count as different"
    return None
