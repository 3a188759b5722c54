"""Tables: some columns as observations, one that groups rows into sequences, and one that orders them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.io.column import Column, Place
from hmmfix.io.dataset import Dataset, FileRows
from hmmfix.io.read import cells as parse
from hmmfix.io.read import delimited, ordering, typed_tables
from hmmfix.io.read.delimited import Cells
from hmmfix.io.read.header import find_column, is_value, listing
from hmmfix.io.reading import Kind, Reading
from hmmfix.io.source import JSON_LINES, WORKBOOKS, Source
from hmmfix.safe_text import flag

_TOTALS = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_SAMPLED_ROWS = 200
_MOST_HEADER_ROWS = 4
# The names that `sample` and `decode` give to the columns of data that came with none.
_OUR_KEYS_AND_RESULTS = re.compile(r"sequence|position|state|probability_\d+|log_likelihood")
_OUR_OBSERVATIONS = re.compile(r"value|symbol|character|word|base|residue|column\d+")


def read(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    cells = _cells(source, reading)
    reading = _with_columns_found(source, cells, reading)
    observed, beside = reading.columns or (), reading.beside or ()
    if not cells.separator:
        typed_tables.require_utf8(source, cells.table, [*reading.named_columns, *dict(beside)])
    cells = _without_blank_rows(cells, observed)
    if not len(cells.table):
        raise ValueError(f"{source.name} has no rows below its header")
    _refuse_totals_and_headers(cells, observed)

    def cells_of(name: str) -> tuple[pa.Array, Place]:
        found = cells.table[name].combine_chunks()
        if pa.types.is_nested(found.type):
            raise ValueError(f"{source.name}: the column {name!r} holds {found.type}, not one value a row")
        return found, lambda row: f"{cells.place(row)}, column {name!r}"

    # The values come first: if a row of them is more of the header, its empty keys are not the cause.
    columns = []
    for name, kind in (*zip(observed, for_each_column(kinds, len(observed), source), strict=True), *beside):
        found, place = cells_of(name)
        doubt = cells.doubts_points or (cells.separator not in ("", ",") and parse.hints_at_thousands(found))
        columns.append(
            parse.column(name, found, kind, reading, place, doubt, partial(_advice, cells, reading, name))
        )
    names, groups = [source.stem], np.zeros(len(cells.table), np.int32)
    if group := reading.group or (reading.group is None and _our_group(cells.table)):
        names, groups = parse.groups(*cells_of(group))
    if reading.group and not reading.exact_groups and (twins := _near_twins(names)):
        raise ValueError(
            f"{cells.place(int((groups == names.index(twins[1])).argmax()))}: {twins[1]!r} may be the group "
            f"{twins[0]!r} typed another way; mend it, or pass --exact-groups if they are different"
        )
    if reading.order_by:
        keys, place = cells_of(reading.order_by)
        rows = ordering.order(keys, groups, reading, place)
    else:
        rows = np.argsort(groups, kind="stable")
        if reading.order_by is None:
            _refuse_newest_first(source, cells, np.flatnonzero(groups == np.bincount(groups).argmax()))
    in_order = tuple(column._replace(values=column.values[rows]) for column in columns)
    return Dataset(
        source.name,
        in_order[: len(observed)],
        np.bincount(groups),
        names,
        replace(reading, format="table"),
        FileRows(cells.table, rows),
        tuple(_notes(cells, columns)),
        locate=lambda step: cells.place(int(rows[step])),
        beside=in_order[len(observed) :],
    )


def _notes(cells: Cells, columns: Sequence[Column]) -> Iterator[str]:
    for column in columns:
        # Words and alleles that differ in case are different labels.
        if column.alphabet and (twins := _near_twins(column.alphabet.labels)):
            yield f"the column {column.name!r} has both {twins[0]!r} and {twins[1]!r}, which are two labels"
    if cells.separator and cells.table.num_columns == 1 and columns[0].missing().any():
        yield "in a table of one column, a blank line is an empty cell, so it is a missing step"


def _cells(source: Source, reading: Reading) -> Cells:
    if source.signature == b"PAR1":
        return typed_tables.read_parquet(source)
    if reading.format == "jsonl" or source.suffix in JSON_LINES:
        return typed_tables.read_json_lines(source, reading)
    if source.suffix in WORKBOOKS:
        from hmmfix.io.read import workbook

        return workbook.read(source, reading)
    return delimited.read(source, reading)


def _our_group(table: pa.Table) -> str | None:
    """A table of ours with several sequences begins with these two columns, and counts from 0."""
    is_ours = table.column_names[:2] == ["sequence", "position"] and str(table[1][0]) == "0"
    return "sequence" if is_ours else None


def _advice(cells: Cells, reading: Reading, name: str, misfits: np.ndarray) -> str | None:
    """Say what to do where a column's cells that are no numbers are more of the header, or are all of it."""
    count = int(misfits[-1]) + 1
    if (reading.all_columns or reading.exclude) and 2 * len(misfits) > len(cells.table):
        return f"pass {flag('--exclude', name)} to leave the column out"
    if cells.header is None or count >= min(_MOST_HEADER_ROWS, len(cells.table)):
        return None
    top = [cell.strip() for column in cells.table.columns for cell in column[:count].to_pylist()]
    if any(map(is_value, top)):
        return None
    advice = f"if it is part of the header, pass --header-rows {cells.header.rows + count}"
    return advice + f"; if it is a gap, {flag('--missing', top[0])}" * (len(top) == 1)


def for_each_column(kinds: Sequence[Kind], count: int, source: Source) -> Sequence[Kind]:
    if len(kinds) not in (1, count):
        raise ValueError(f"the model takes {len(kinds)} columns, but {count} were read from {source.name}")
    return list(kinds) * (count // len(kinds))


def _is_empty(cells: pa.Array) -> np.ndarray:
    return parse.holds(pc.equal(pc.utf8_trim_whitespace(cells), ""))


def _with_columns_found(source: Source, cells: Cells, reading: Reading) -> Reading:
    """Return the settings with each column named as the file names it."""
    find = partial(find_column, source.name, cells.table.column_names)
    group, order_by = (name and find(name) for name in (reading.group, reading.order_by))
    beside = tuple((find(name), kind) for name, kind in reading.beside or ())
    left_out = [group, order_by, *dict(beside), *map(find, () if reading.columns else reading.exclude or ())]
    columns = tuple(map(find, reading.columns or _other_columns(source, cells, reading, left_out)))
    if twice := next((name for name in columns if columns.count(name) > 1), None):
        raise ValueError(f"the column {twice!r} is named twice")
    if both := next((name for name in dict(beside) if name in columns), None):
        raise ValueError(f"the column {both!r} is modelled, so it cannot also be a covariate or the labels")
    return replace(reading, columns=columns, group=group, order_by=order_by, beside=beside)


def _other_columns(
    source: Source, cells: Cells, reading: Reading, left_out: Sequence[str | None]
) -> list[str]:
    """Return the columns to model when none is named, if all are asked for or there is no choice."""
    names, header = cells.table.column_names, cells.header
    columns = [name for name in names if name not in left_out]
    ours = [name for name in columns if not _OUR_KEYS_AND_RESULTS.fullmatch(name)]
    if "position" in names[:2] and ours and all(map(_OUR_OBSERVATIONS.fullmatch, ours)):
        return ours
    if header and len(columns) > 1:
        columns = [name for name in columns if not _is_empty(cells.table.column(names.index(name))).all()]
    has_header, wants_all = header is None or header.rows > 0, reading.all_columns or reading.exclude
    if wants_all:
        # R and pandas write the rows' numbers first, under no name.
        index = "column1" if header and has_header and not header.names[0] else "__index_level_0__"
        columns = [name for name in columns if name != index]
    elif not has_header and len(cells.table) == 1 < len(columns):
        raise ValueError(f"{source.name} is one row of numbers; to read a series, pass --format numbers")
    elif not has_header and cells.separator == "," and len(columns) == 2 and not reading.vectors:
        raise ValueError(
            f"{source.name} has no header, and 1,5 may be one number or two; "
            "pass --vectors for two columns, or --format numbers --decimal , for one"
        )
    is_lone_and_guessed = header and len(names) == 1 and reading.header_rows is None
    if is_lone_and_guessed and pc.index(cells.table[0], names[0]).as_py() >= 0:
        raise ValueError(
            f"{source.name} begins with {names[0]!r}, which is also among its values; "
            "pass --header-rows 0 if it is data, or --header-rows 1 if it is the header"
        )
    if not columns:
        raise ValueError(f"{source.name} has no column left to model; its columns are {listing(names)}")
    # Rows of bare numbers are vectors. Among other columns, some are likely to be keys.
    is_numbers = not has_header and all(
        is_value(str(cells.table[name][0]).strip() or "0") for name in columns
    )
    if len(columns) > 1 and not (wants_all or is_numbers):
        raise ValueError(
            f"pass --all-columns, or say which of the columns of {source.name} to model, "
            f"with --column: {listing(names)}"
        )
    return columns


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
    is_blank = reduce(np.logical_and, [*others, *(_is_empty(cells.table[name]) for name in observed)])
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
                f"the dates in {source.name} run backwards: pass {flag('--order-by', name)} "
                "to go forward in time, or --order-by '' to keep the file's order"
            )


def _near_twins(labels: Sequence[str]) -> tuple[str, str] | None:
    """Return two labels that may be one, typed in two ways."""
    seen: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0") or label
        if (twin := seen.setdefault(key, label)) != label:
            return twin, label
    return None
