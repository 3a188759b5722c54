"""Turning cells of text into numbers or labels, a whole column at a time."""

import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.alphabet import MISSING
from hmmfix.io.column import Column, Place
from hmmfix.io.reading import Decimal, Kind, Reading

# Among numbers these can only mean a gap. Among labels, NA may be Namibia.
_GAPS = ("na", "n/a", "#n/a", "nan", "<na>", "null")
_LARGEST_SYMBOL = 2**16
_NUMBER = {
    ".": r"^[+-]?(([1-9]\d{0,2}([, ']\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?$",
    ",": r"^[+-]?(([1-9]\d{0,2}([. ']\d{3})+|\d+)(,\d*)?|,\d+)(e[+-]?\d+)?$",
}
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# Also 12%, $5 and 1.5 kg, which must be refused as numbers rather than pass for labels.
_MEANT_AS_NUMBER = r"^[^\pL]*\pN[^\pL]*([eE][+-]?\d+)?$|^[+-]?\d+([.,]\d+ ?| )\pL+$"


def split(text: str, separator: str) -> tuple[Any, np.ndarray]:
    """Return the pieces between matches of a pattern, and how many each line has.

    Arrow never returns from a pattern that can match the empty string.
    """
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    pieces = pc.split_pattern_regex(lines, separator)
    is_filled = pc.not_equal(pieces.flatten(), "")
    line_of_piece = pc.list_parent_indices(pieces).filter(is_filled).to_numpy()
    return pieces.flatten().filter(is_filled), np.bincount(line_of_piece, minlength=len(lines))


def holds(marks: Any) -> np.ndarray:
    """Return Arrow's booleans as NumPy's, with False for a missing one."""
    return pc.fill_null(marks, False).to_numpy(zero_copy_only=False)


def trimmed(cells: Any, gaps: Collection[str] = ()) -> Any:
    """Return cells as text without the spaces round it, and null where empty or one of `gaps`."""
    cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return _without(cells, cells, ["", *gaps])


def _without(cells: Any, compared: Any, gaps: Collection[str]) -> Any:
    is_gap = pc.is_in(compared, pa.array(gaps, pa.large_string()))
    return pc.if_else(is_gap, pa.scalar(None, cells.type), cells)


def is_number_type(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def labels(name: str, cells: Any) -> Column:
    encoded = cells.dictionary_encode()
    found = [unicodedata.normalize("NFC", label) for label in encoded.dictionary.to_pylist()]
    return Column.of_labels(name, pc.fill_null(encoded.indices, MISSING).to_numpy(), found)


def column(name: str, cells: Any, kind: Kind, reading: Reading, place: Place, doubt: bool = False) -> Column:
    """Read cells as numbers or labels. With `doubt`, the file may write a thousand as 1.000."""
    if is_number_type(cells) and pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), pa.scalar(None, cells.type), cells)
    if kind != "labels" and is_number_type(cells) and not reading.missing:
        values = finite(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), place)
        if kind != "symbols" or _are_symbols(values, least=MISSING):
            return Column(name, values)
    cells = trimmed(cells, reading.missing or ())
    if kind == "symbols":
        with suppress(ValueError):
            if _are_symbols(values := numbers(cells, reading.decimal, place)):
                return Column(name, values)
    elif kind == "numbers" or (kind == "auto" and _are_meant_as_numbers(cells)):
        return Column(name, numbers(cells, reading.decimal, place, doubt))
    if kind != "labels" and reading.missing is None:
        _refuse_doubtful_gaps(cells, place)
    return labels(name, cells)


def _are_symbols(values: np.ndarray, least: int = 0) -> bool:
    return not np.any((values < least) | (values >= _LARGEST_SYMBOL) | (values > np.floor(values)))


def finite(values: np.ndarray, place: Place) -> np.ndarray:
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(f"{place(int(is_infinite.argmax()))}: the value is infinite")
    return values


def _are_meant_as_numbers(cells: Any) -> bool:
    sample = cells[:: max(len(cells) // 4096, 1)] if cells.null_count < len(cells) // 2 else cells
    sample = _without(sample, pc.ascii_lower(sample), _GAPS).drop_null()
    return 2 * holds(pc.match_substring_regex(sample, _MEANT_AS_NUMBER)).sum() >= len(sample)


def _refuse_doubtful_gaps(cells: Any, place: Place) -> None:
    if gap := next(
        (label for label in cells.unique().drop_null().to_pylist() if label.lower() in _GAPS), None
    ):
        raise ValueError(
            f"{place(pc.index(cells, gap).as_py())}: {gap!r} may be a label or a gap; "
            f"pass --missing '{gap}' if it is a gap, or --missing '' if it is a label"
        )


def hints_at_thousands(cells: Any) -> bool:
    """Tell whether 1.200 stands beside 14: with decimal points they would be 1.2 and 14, or 14.000."""
    sample = pc.utf8_trim_whitespace(cells[:4096])
    return all(
        holds(pc.match_substring_regex(sample, rf"^[+-]?[1-9]\d{{0,2}}{ending}$")).any()
        for ending in (r"\.\d\d0", "")
    )


def numbers(cells: Any, decimal: Decimal | None, place: Place, doubt: bool = False) -> np.ndarray:
    """Return `trimmed` cells as floats, or name the first that is no number or could be two."""
    if decimal == "." or (decimal is None and not doubt):
        with suppress(pa.ArrowInvalid):
            return finite(cells.cast(pa.float64()).to_numpy(zero_copy_only=False), place)
    plain = pc.ascii_lower(pc.utf8_normalize(cells, "NFKC"))
    plain = _without(plain, plain, [*_GAPS, "none"])
    for typed, meant in {"\N{MINUS SIGN}": "-", "true": "1", "false": "0"}.items():
        plain = pc.replace_substring(plain, typed, meant)
    misfits = {
        mark: holds(pc.invert(pc.match_substring_regex(plain, _NUMBER[mark]))) for mark in decimal or ".,"
    }
    mark = min(misfits, key=lambda mark: misfits[mark].sum())
    if misfits[mark].any():
        row = int(misfits[mark].argmax())
        raise ValueError(
            f"{place(row)}: {cells[row].as_py()[:40]!r} is not a number like 1234{mark}5; "
            "mend it, name it with --missing, or pass --emission categorical to fit labels"
        )
    if len(misfits) == 2 and not any(found.any() for found in misfits.values()):
        _refuse_ambiguous(plain, place, doubt)
    plain = pc.replace_substring_regex(plain, "[, ']" if mark == "." else "[. ']", "")
    plain = pc.replace_substring(plain, mark, ".")
    return finite(plain.cast(pa.float64()).to_numpy(zero_copy_only=False), place)


def _refuse_ambiguous(plain: Any, place: Place, doubt: bool) -> None:
    unclear = holds(pc.match_substring_regex(plain, _EITHER_WAY if doubt else _EITHER_WAY.replace(".,", ",")))
    if unclear.any():
        text = plain[row := int(unclear.argmax())].as_py()
        whole = text.replace(",", "").replace(".", "")
        raise ValueError(
            f"{place(row)}: {text!r} may be {text.replace(',', '.')} or {whole}; "
            "name the decimal mark with --decimal . or --decimal ,"
        )
