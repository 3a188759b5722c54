"""Finding the separator and the header of a CSV or TSV file, and reading its cells as text."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from hmmfix.io.source import HEAD_SIZE, Source

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan?|", re.IGNORECASE)


class Cells(NamedTuple):
    """A table, the words for where each row stands in its file, and what is known of its layout."""

    table: Any
    place: Callable[[int], str]
    separator: str = ""
    has_header: bool = True


class _Row(NamedTuple):
    cells: list[str]
    start: int  # The number of lines before it.
    stop: int

    @property
    def is_blank(self) -> bool:
        return not "".join(self.cells).strip()


def folded(name: str) -> str:
    """Return what is left of a column's name without its case, and what may stand between its words."""
    return re.sub(r"[\s_,-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _rows(text: str, separator: str) -> Iterator[_Row]:
    reader, start = csv.reader(io.StringIO(text), delimiter=separator), 0
    try:
        for cells in reader:
            yield _Row(cells, start, reader.line_num)
            start = reader.line_num
    except csv.Error:  # An unclosed quote has swallowed the rest.
        yield _Row(['"'], start, reader.line_num)


def _find_header(head: str, wanted: Sequence[str]) -> tuple[str, _Row] | None:
    """Return the separator, and the first row that names the wanted columns or else fills the width."""
    names, choices = {folded(name) for name in wanted}, []
    for separator in _SEPARATORS + _NO_SEPARATOR:
        rows = [row for row in islice(_rows(head, separator), 200) if not row.is_blank]
        rows = [row for row in rows if not row.cells[0].startswith(("# ", "sep="))] or rows
        if not rows:
            return None
        width, count = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]
        if width == 1 and separator != _NO_SEPARATOR:
            continue
        full = [
            row for row in rows if len(row.cells) in (width, width - 1) and len(row.cells) >= min(width, 2)
        ]
        named = [row for row in rows if names and names <= set(map(folded, row.cells))]
        filled = [row for row in full if sum(bool(cell.strip()) for cell in row.cells) >= width - 1]
        header = next((row for row in named if row in full), None) or (named or filled or full)[0]
        # A lone name over rows like 1,5 heads one column with decimal commas.
        is_split_wrongly = len(header.cells) == 1 or (header != rows[0] and _is_data(header))
        share = 0.5 if width == 1 else 0 if is_split_wrongly else count / len(rows)
        choices.append(((bool(named), round(share, 1)), separator, header))
    return max(choices, key=lambda choice: choice[0])[1:]


def _is_data(row: _Row) -> bool:
    return all(_NUMBER.fullmatch(cell.strip()) for cell in row.cells)


def _names(source: Source, header: _Row, wanted: Sequence[str]) -> tuple[list[str], bool]:
    names = [" ".join(cell.split()) for cell in header.cells]
    if not _is_data(header) or (wanted and set(wanted) <= set(names)):
        return [name or f"column{index + 1}" for index, name in enumerate(names)], True
    if not wanted and [name for name in names if name] == [str(n) for n in range(sum(map(bool, names)))]:
        raise ValueError(
            f"{source.name}, line {header.stop}: this may be a header, as pandas writes it, or data; "
            "pass --column 0 if it is a header, or --column column1 if it is data"
        )
    return [f"column{index + 1}" for index in range(len(names))], False


def _without_padding(body: str, separator: str) -> str:
    """Spreadsheets write rows of empty cells below the data, wherever a cell was once used."""
    filled = len(body.rstrip(separator + "\n "))
    end = body.find("\n", filled) if filled else 0
    return body if end < 0 else body[:end]


def read(source: Source, wanted: Sequence[str]) -> Cells:
    """Read every cell below the header, as text."""
    text = source.text().rstrip("\n ")
    found = _find_header(text[:HEAD_SIZE], wanted)
    if found is None:
        raise ValueError(f"{source.name} is empty")
    separator, header = found
    names, has_header = _names(source, header, wanted)
    skipped = header.stop if has_header else header.start
    body = _without_padding("".join(text.split("\n", skipped)[skipped:]), separator)
    if not body:
        raise ValueError(f"{source.name} has no rows below its header")
    first = next(_rows(body[:HEAD_SIZE], separator))
    if len(names) == 1 and first.is_blank and not wanted:
        raise ValueError(f"{source.name}, line {skipped}: this may be a title; name the column with --column")
    if len(first.cells) == len(names) + 1 and not first.cells[-1].strip():
        names.append(f"column{len(names) + 1}")

    def data_rows() -> Iterator[_Row]:
        """Go through the rows again in Python, which only an error message needs."""
        rows = _rows(body, separator)
        return (row for row in rows if len(names) == 1 or len(row.cells) == len(names) or not row.is_blank)

    def line(row: _Row) -> str:
        return f"{source.name}, line {skipped + row.start + 1}"

    try:
        table = _parse(body, separator, len(names))
    except pa.ArrowInvalid as error:
        if ragged := next((row for row in data_rows() if len(row.cells or [""]) != len(names)), None):
            raise ValueError(
                f"{line(ragged)}: the row has {len(ragged.cells)} cells, but the header has {len(names)}"
            ) from error
        raise ValueError(
            f"{source.name} cannot be read as a table; is a quote left open? ({error})"
        ) from error

    def place(index: int) -> str:
        # Python's reader gives up at a very long cell, which Arrow's takes.
        row = next(islice(data_rows(), index, None), None)
        return line(row) if row else f"{source.name}, row {index + 1}"

    # Arrow lets an open quote run to the end, where it takes in the line end that `_parse` adds.
    last = table.columns[-1][-1].as_py() if len(table) else ""
    if last.endswith("\n") and body.endswith('"' + last[:-1].replace('"', '""')):
        raise ValueError(f"{place(len(table) - 1)}: a quote is opened and never closed")
    return Cells(table.rename_columns(names), place, separator, has_header)


def _parse(body: str, separator: str, width: int) -> Any:
    names = [str(index) for index in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(body.encode() + b"\n"),
        # Threads that call back into Python can abort the interpreter as it exits.
        pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 24, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            # In a table of one column, an empty line is an empty cell.
            ignore_empty_lines=width > 1,
            invalid_row_handler=lambda row: "error" if row.text.replace(separator, "").strip() else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )
