"""Finding the separator of a CSV or TSV file, and reading its cells as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hmmfix.io.column import Place
from hmmfix.io.formulas import unescaped
from hmmfix.io.read.header import Header, Row, read_header
from hmmfix.io.reading import Reading
from hmmfix.io.source import HEAD_SIZE, Source

ROWS_SEARCHED = 200  # For the header.
_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"
# A cell of a TSV file that opens with a quotation mark and does not close with one.
_BARE_QUOTE = re.compile(r'(?m)(?<![^\t\n])"(?!(?:[^"\t\n]|\\"|"")*" *(?:\t|$))')


class Cells(NamedTuple):
    """A table, the words for where each row stands in its file, and for one read from text, its layout."""

    table: pa.Table
    place: Place
    separator: str = ""
    header: Header | None = None
    doubts_points: bool = False  # Whether 1.200 may be a thousand and two hundred.


class _Dialect(NamedTuple):
    separator: str
    is_quoted: bool = True

    def rows(self, text: str) -> Iterator[Row]:
        quoting = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        reader, start = csv.reader(io.StringIO(text), delimiter=self.separator, quoting=quoting), 0  # type: ignore[arg-type]
        try:
            for cells in reader:
                yield Row([" ".join(cell.split()) for cell in cells], start, reader.line_num)
                start = reader.line_num
        except csv.Error:  # An unclosed quote has swallowed the rest.
            yield Row(['"'], start, reader.line_num)


def _dialects(text: str, suffix: str) -> list[_Dialect]:
    is_plain = suffix != ".csv" and _quotes_are_values(text)
    separators = _SEPARATORS + _NO_SEPARATOR
    return [_Dialect(each, not (is_plain and each in ("\t", _NO_SEPARATOR))) for each in separators]


def _quotes_are_values(text: str) -> bool:
    """TSV has no quoting, but spreadsheets quote a cell with a tab or line end, which makes lines ragged."""
    if '"' not in text or not (bare := _BARE_QUOTE.search(text)):
        return False
    above = text[: text.rfind("\n", 0, bare.start()) + 1].rstrip()
    lines = text[above.rfind("\n") + 1 :].split("\n")
    return len({line.count("\t") for line in lines if line.strip()}) == 1


def _find_table(
    head: str, dialects: list[_Dialect], wanted: Sequence[str]
) -> tuple[_Dialect, list[Row], Row] | None:
    """Return the dialect, the first rows, and the first that names the wanted columns or fills the width."""
    choices = []
    for dialect in dialects:
        rows = [row for row in islice(dialect.rows(head), ROWS_SEARCHED) if row.filled]
        rows = [row for row in rows if not row.cells[0].startswith(("# ", "sep="))] or rows
        if not rows:
            return None
        width, count = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]
        if width == 1 and dialect.separator != _NO_SEPARATOR:
            continue
        full = [
            row for row in rows if len(row.cells) in (width, width - 1) and len(row.cells) >= min(width, 2)
        ]
        top = next((row for row in full if len(row.filled) >= width - 1), full[0])
        named = [row for row in rows if row.names(wanted) and (row is top or not row.has_values)]
        first = next((row for row in named if row in full), named[0] if named else top)
        # A lone name over rows like 1,5 heads one column with decimal commas.
        is_split_wrongly = len(first.cells) == 1 or (
            dialect.separator == "," and first != rows[0] and first.is_all_values and len(rows[0].cells) == 1
        )
        share = 0.5 if width == 1 else 0 if is_split_wrongly else count / len(rows)
        choices.append(((bool(named), round(share, 1)), (dialect, rows, first)))
    return max(choices, key=lambda choice: choice[0])[1]


def _without_padding(body: str, separator: str) -> str:
    """Spreadsheets write rows of empty cells below the data, wherever a cell was once used."""
    filled = len(body.rstrip(separator + "\n "))
    end = body.find("\n", filled) if filled else 0
    return body if end < 0 else body[:end]


def read(source: Source, reading: Reading, sheet: str | None = None) -> Cells:
    """Read every cell below the header as text: of the file, or of a workbook's `sheet` as CSV."""
    text = source.text() if sheet is None else sheet
    dialects = _dialects(text, source.suffix) if sheet is None else [_Dialect(","), _Dialect(_NO_SEPARATOR)]
    wanted = reading.named_columns
    found = _find_table(text[:HEAD_SIZE], dialects, wanted)
    if found is None:
        raise ValueError(f"{source.name} is empty")
    dialect, rows, first = found
    header = read_header(source.name, rows, first, wanted, reading.header_rows)
    body = _without_padding("".join(text.split("\n", header.lines)[header.lines :]), dialect.separator)
    if not body:
        raise ValueError(f"{source.name} has no rows below its header")
    width, top = len(header.names), next(dialect.rows(body[:HEAD_SIZE]))
    if width == 1 and not top.filled and not wanted and reading.header_rows is None:
        raise ValueError(
            f"{source.name}, line {header.lines}: this may be a title; pass --header-rows {header.rows + 1} "
            f"if a header follows it, or else --header-rows {header.rows}"
        )
    width += len(top.cells) == width + 1 and not top.cells[-1]  # Rows may end in a separator.

    def line(index: int) -> str:
        return f"{source.name}, {'line' if sheet is None else 'row'} {header.lines + index + 1}"

    def data_rows() -> Iterator[Row]:
        """Go through the rows again in Python, which only an error message needs."""
        return (row for row in dialect.rows(body) if width in (1, len(row.cells)) or row.filled)

    def place(index: int) -> str:
        # Python's reader gives up at a very long cell, which Arrow's takes.
        row = next(islice(data_rows(), index, None), None)
        return line(row.start) if row else f"{source.name}, row {index + 1}"

    try:
        table = _parse(body, dialect, width)
    except pa.ArrowInvalid as error:
        _refuse_open_quotes(body, dialect, line)
        if ragged := next((row for row in data_rows() if len(row.cells or [""]) != width), None):
            raise ValueError(
                f"{line(ragged.start)}: the row has {len(ragged.cells)} cells, but the header has {width}"
            ) from error
        raise ValueError(f"{source.name} cannot be read as a table ({error})") from error
    if '"' in body and any(pc.any(pc.match_substring(cells, "\n")).as_py() for cells in table.columns):
        _refuse_open_quotes(body, dialect, line)

    has_spaced_quotes = dialect.is_quoted and f'{dialect.separator} "' in body
    given, *columns = (
        unescaped(_unquoted(cells) if has_spaced_quotes else cells)
        for cells in (pa.array([*header.names, ""][:width]), *table.columns)
    )
    names = [name or f"column{index + 1}" for index, name in enumerate(given.to_pylist())]
    return Cells(pa.table(columns, names), place, dialect.separator, header, dialect.separator == ";")


def _unquoted(cells: pa.Array) -> pa.Array:
    """Arrow takes a quotation mark for text if a space stands between it and the separator."""
    return pc.replace_substring_regex(cells, '^ *"([^"]*)" *$', r"\1")


def _refuse_open_quotes(body: str, dialect: _Dialect, line: Place) -> None:
    """Arrow lets a stray quote take in every row up to the next one, or to the end of the file."""
    if not dialect.is_quoted:
        return
    separator = re.escape(dialect.separator)
    for cell in re.finditer(rf'(?<![^{separator}\n])"(?:[^"]+|"")*+(" *(?![^{separator}\n]))?', body):
        holds_rows = dialect.separator == "\t" and "\t" in cell[0] and "\n" in cell[0]
        if holds_rows or (cell[1] is None and ("\n" in cell[0] or cell.end() == len(body))):
            where = line(body.count("\n", 0, cell.start()))
            raise ValueError(f"{where}: a quote is opened and not closed in its cell")


def _parse(body: str, dialect: _Dialect, width: int) -> pa.Table:
    names, separator = [str(index) for index in range(width)], dialect.separator
    return pyarrow.csv.read_csv(
        pa.BufferReader(body.encode() + b"\n"),
        # Threads that call back into Python can abort the interpreter as it exits.
        pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 24, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if dialect.is_quoted else False,
            newlines_in_values=True,
            # In a table of one column, an empty line is an empty cell.
            ignore_empty_lines=width > 1,
            invalid_row_handler=lambda row: "error" if row.text.replace(separator, "").strip() else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )
