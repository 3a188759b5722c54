"""Writing results whole or not at all, with users' text kept as text. No path means standard output."""

import codecs
import csv
import gzip
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from hmmfix.io.source import suffix_of
from hmmfix.safe_text import printable
from hmmfix.storage import atomic

TABLES = (".csv", ".tsv", ".parquet")


@contextmanager
def sink(path: Path | None, encoding: str | None = None) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that takes UTF-8 and writes it in `encoding`, gzipped if the name ends in .gz."""
    if path is None:
        yield lambda content: sys.stdout.write(printable(content.decode()))
        return
    is_gzip = path.suffix.lower() == ".gz"
    with (
        atomic(path) as scratch,
        scratch.open("wb") as file,
        gzip.GzipFile("", "wb", 4, file, mtime=0) if is_gzip else nullcontext(file) as stream,
    ):
        yield codecs.EncodedFile(stream, "utf-8", encoding).write if encoding else stream.write  # type: ignore[arg-type]


def write_text(path: Path | None, pieces: Iterable[str], encoding: str | None = None) -> None:
    with sink(path, encoding) as write:
        for piece in pieces:
            write(piece.encode())


def require_table_name(path: Path | None) -> None:
    """Refuse a name that promises another format than the table that would be written."""
    if path is not None and suffix_of(path) not in (*TABLES, ".txt", ""):
        raise ValueError(f"cannot write a table as {path}: end the name in {', '.join(TABLES)}")
    if path is not None and path.name.lower().endswith(".parquet.gz"):
        raise ValueError(f"cannot write {path}: Parquet is compressed already, so leave out .gz")


def as_lists(parts: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Join the parts of a table as a list of numbers or strings for each column."""
    import pyarrow as pa

    table = pa.concat_tables(pa.table(dict(part)) for part in parts)
    return {
        name: [cell if cell is None or isinstance(cell, int | float) else str(cell) for cell in cells]
        for name, cells in table.to_pydict().items()
    }


def write_table(path: Path | None, parts: Iterable[Mapping[str, Any]], encoding: str | None = None) -> None:
    """Write consecutive parts of a table as CSV, or as the name's ending asks: .tsv, .bed or .parquet."""
    import pyarrow as pa

    tables = (pa.table(dict(part)) for part in parts)
    first, suffix = next(tables), suffix_of(path or "")
    if path is not None and suffix == ".parquet":
        from pyarrow.parquet import ParquetWriter

        with atomic(path) as scratch, ParquetWriter(scratch, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        return
    separator = "\t" if suffix in (".tsv", ".bed") else ","
    with sink(path, encoding) as write:
        if suffix != ".bed":
            header, names = io.StringIO(), _inert(pa.array(first.column_names)).to_pylist()
            csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
            write(header.getvalue().encode())
        for table in chain([first], tables):
            write(_delimited(table, separator))


def _inert(cells: Any) -> Any:
    """Put an apostrophe before each cell that a spreadsheet would run."""
    import pyarrow as pa

    from hmmfix.io.formulas import escaped

    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if pa.types.is_dictionary(cells.type):
        return _inert(cells.dictionary).take(cells.indices)
    if pa.types.is_nested(cells.type):
        cells = pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())
    if pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type):
        return cells
    return escaped(cells.cast(pa.large_string()))


def _delimited(table: Any, separator: str) -> bytes:
    import pyarrow as pa
    import pyarrow.csv

    for index, name in enumerate(table.column_names):
        try:
            table = table.set_column(index, name, _inert(table[index]))
        except pa.ArrowInvalid as error:
            raise ValueError(f"the column {name!r} is not UTF-8 text: write to a .parquet file") from error

    def render(quoting: str) -> bytes:
        buffer = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
        pyarrow.csv.write_csv(table, buffer, options)
        return buffer.getvalue().to_pybytes()

    # Arrow quotes all text or none, and refuses the latter if some cell needs it.
    try:
        return render("none")
    except pa.ArrowInvalid:
        return render("needed")
