"""Which of a table's first rows are its header, and what they call the columns."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_DATE_OR_GAP = re.compile(r"\d+([-/])\d+\1\d+([ T].*)?|nan?", re.IGNORECASE)
_MOST_ROWS_FROM_PANDAS = 6
_NUMBERED = re.compile(r"column\d+")


class Row(NamedTuple):
    """A row's cells without the spaces round them, and the lines of the file that it takes up."""

    cells: list[str]
    start: int  # The number of lines before it.
    stop: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def has_values(self) -> bool:
        return any(map(is_value, self.cells))

    @property
    def is_all_values(self) -> bool:
        return all(map(is_value, self.filled))

    def names(self, wanted: Sequence[str]) -> bool:
        """Tell whether the row has a cell for each wanted column, if any is wanted."""
        return bool(wanted) and set(map(folded, wanted)) <= set(map(folded, self.cells))


class Header(NamedTuple):
    """The columns' names, with "" for none, and how many rows and how many lines stand above the data."""

    names: list[str]
    rows: int
    lines: int


def is_value(cell: str) -> bool:
    """Tell a number, a date or NaN, which seldom name a column."""
    return bool(_NUMBER.fullmatch(cell) or _DATE_OR_GAP.fullmatch(cell))


def folded(name: str) -> str:
    """Return what is left of a column's name without its case, and what may stand between its words."""
    return re.sub(r"[\s_,-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)


def find_column(source: str, names: Sequence[str], wanted: str) -> str:
    """Return a column's name as the file spells it."""
    matches = [n for n in names if n == wanted] or [n for n in names if folded(n) == folded(wanted)]
    if len(matches) == 1:
        return matches[0]
    problem = "more than one column" if matches else "no column"
    is_by_number = _NUMBERED.fullmatch(wanted) and int(wanted.removeprefix("column")) <= len(names)
    advice = "; if that is a row of data, pass --header-rows 0" * bool(is_by_number)
    raise ValueError(f"{source} has {problem} named {wanted!r}; its columns are {listing(names)}{advice}")


def read_header(source: str, rows: list[Row], first: Row, wanted: Sequence[str], count: int | None) -> Header:
    """Take `count` rows as the header. Without it, the table begins at `first`, and titles stand above."""
    count = _rows_from_pandas(rows) if count is None else count
    if count is not None:
        if count >= len(rows):
            raise ValueError(f"{source} has no rows below its header of {count}")
        names = _joined(rows[:count]) if count else [""] * len(rows[0].cells)
        return Header(names, count, rows[count - 1].stop if count else rows[0].start)
    index = rows.index(first)
    if _is_header(source, rows, index, wanted):
        return Header(first.cells, index + 1, first.stop)
    # A row of data with several empty cells is no title.
    top = next((row for row in rows[:index] if row.is_all_values), first)
    return Header([""] * len(first.cells), 0, top.start)


def _is_header(source: str, rows: list[Row], index: int, wanted: Sequence[str]) -> bool:
    row, below = rows[index], rows[min(index + 1, len(rows) - 1)]
    if not row.has_values:
        return True
    is_named = row.names(wanted)
    if wanted and not is_named and all(map(_NUMBERED.fullmatch, wanted)):
        return False
    for cell, under in zip(row.cells, below.cells, strict=False):
        if _NUMBER.fullmatch(under) and not is_value(cell) and any(map(str.isalpha, cell)):
            return True
    # Columns are named for years, days and ranks, but hardly for fractions.
    if is_named and not any(_NUMBER.fullmatch(cell) and not cell.isdigit() for cell in row.cells):
        return True
    is_counting = row.filled == list(map(str, range(len(row.filled))))  # As pandas names columns.
    if row.is_all_values and not is_named and not is_counting:
        return False
    if_data = "pass --header-rows 0" if not index else "remove the lines above it"
    raise ValueError(
        f"{source}, line {row.stop}: this may be a header or data; pass --header-rows {index + 1} if it is "
        f"a header; if it is data, {if_data}, and the columns are column1, column2 and so on"
    )


def _rows_from_pandas(rows: list[Row]) -> int | None:
    """pandas, and so yfinance, writes a row for each level of names, then one with only the index's name."""
    for count in range(3, min(len(rows), _MOST_ROWS_FROM_PANDAS + 1)):
        upper, lower, index_name, data = rows[count - 3 : count + 1]
        are_levels = all(any(row.cells[1:]) and not row.has_values for row in (upper, lower))
        # The index holds dates or numbers, so a row with only a key is not taken for its name.
        has_digits = [bool(re.search(r"\d", row.cells[0])) for row in (lower, index_name, data)]
        if are_levels and index_name.filled == index_name.cells[:1] and has_digits == [False, False, True]:
            return count
    return None


def _joined(rows: list[Row]) -> list[str]:
    """Name the columns by the first row that tells them all apart, or else by all rows together."""
    width, index_name = len(rows[-1].cells), []
    if len(rows) > 1 and width > 1 and rows[-1].filled == rows[-1].cells[:1]:
        rows, index_name = rows[:-1], rows[-1].filled
    levels = [row.cells for row in rows if len(row.cells) == width and any(row.cells[1:])] or [rows[-1].cells]
    named = sum(map(any, zip(*levels, strict=True)))
    names = next((level for level in levels if len(set(level) - {""}) == named), None)
    if names is None:
        upper = map(_unmerged, levels[:-1])
        names = [" ".join(filter(None, parts)) for parts in zip(*upper, levels[-1], strict=True)]
    return index_name + names[len(index_name) :]


def _unmerged(cells: list[str]) -> list[str]:
    """A merged cell has its text in its first column only."""
    filled: list[str] = []
    for cell in cells:
        filled.append(cell or (filled[-1] if filled else ""))
    return filled
