"""A sheet of an Excel or OpenDocument workbook, read as its export to CSV would be."""

import csv
import io

import python_calamine as calamine

from hmmfix.io.read import delimited
from hmmfix.io.read.cells import as_text, may_mark_thousands
from hmmfix.io.read.header import Row
from hmmfix.io.reading import Reading
from hmmfix.io.source import Source
from hmmfix.safe_text import flag


def read(source: Source, reading: Reading) -> delimited.Cells:
    try:
        with source.binary() as file:
            book = calamine.load_workbook(file)
        sheet = _sheet(source, book, reading)
        rows = sheet.to_python(preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"{source.name} is damaged, locked or not a workbook ({error})") from error

    def spelled(cell: object) -> str:
        return cell.value if isinstance(cell, calamine.CellError) else as_text(cell, reading.decimal)

    text = io.StringIO()
    text.write("\n" * (sheet.start or (0, 0))[0])  # Rows keep their numbers in messages.
    csv.writer(text, lineterminator="\n").writerows(map(spelled, row) for row in rows)
    # A number is sure, but 1.200 typed as text is not.
    doubt = any(isinstance(cell, str) and may_mark_thousands(cell) for row in rows for cell in row)
    return delimited.read(source, reading, text.getvalue())._replace(doubts_points=doubt)


def _sheet(source: Source, book: calamine.CalamineWorkbook, reading: Reading) -> calamine.CalamineSheet:
    """Return the named sheet, or else the only one that has cells, or the only one with the named columns."""
    if reading.sheet in book.sheet_names:
        return book.get_sheet_by_name(reading.sheet, load_merged_cells=False)
    sheets = (
        book.get_sheet_by_name(each.name, load_merged_cells=False)
        for each in book.sheets_metadata
        if each.visible == calamine.SheetVisibleEnum.Visible and each.typ == calamine.SheetTypeEnum.WorkSheet
    )
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise ValueError(f"{source.name} is empty")
    fitting = [sheet for sheet in filled if _has_columns(sheet, reading)] or filled
    if reading.sheet or len(fitting) > 1:
        problem = f"no sheet named {reading.sheet!r}" if reading.sheet else "several sheets"
        choices = " or ".join(flag("--sheet", sheet.name) for sheet in fitting[:20])
        raise ValueError(f"{source.name} has {problem}: pass {choices}")
    return fitting[0]


def _has_columns(sheet: calamine.CalamineSheet, reading: Reading) -> bool:
    top = sheet.to_python(nrows=delimited.ROWS_SEARCHED)
    return any(Row([as_text(cell, ".") for cell in row], 0, 0).names(reading.named_columns) for row in top)
