"""A sheet of an Excel or OpenDocument workbook as CSV, so that it reads as its export would."""

import csv
import io

import python_calamine as calamine

from hmmfix.io.reading import Reading
from hmmfix.io.safe_text import flag
from hmmfix.io.source import Source


def sheet_as_csv(source: Source, reading: Reading) -> str:
    try:
        with source.binary() as file:
            book = calamine.load_workbook(file)
        sheet = _sheet(source, book, reading.sheet)
        rows = sheet.to_python(preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"{source.name} is damaged, locked or not a workbook ({error})") from error
    text = io.StringIO()
    text.write("\n" * (sheet.start or (0, 0))[0])  # Rows keep their numbers in messages.
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_as_text(cell, reading.decimal or ".") for cell in row] for row in rows)
    return text.getvalue()


def _sheet(source: Source, book: calamine.CalamineWorkbook, name: str | None) -> calamine.CalamineSheet:
    if name in book.sheet_names:
        return book.get_sheet_by_name(name, load_merged_cells=False)
    shown = [each for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible]
    sheets = (
        book.get_sheet_by_name(each.name, load_merged_cells=False)
        for each in shown
        if each.typ == calamine.SheetTypeEnum.WorkSheet
    )
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise ValueError(f"{source.name} is empty")
    if name or len(filled) > 1:
        problem = f"no sheet named {name!r}" if name else "several sheets"
        choices = " or ".join(flag("--sheet", sheet.name) for sheet in filled[:20])
        raise ValueError(f"{source.name} has {problem}: pass {choices}")
    return filled[0]


def _as_text(cell: object, decimal: str) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    if isinstance(cell, float):  # A workbook holds every number as one.
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return str(cell)
