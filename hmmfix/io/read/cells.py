"""Turning cells of text into numbers or labels, a whole column at a time."""

import re
import unicodedata
from collections.abc import Callable, Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.alphabet import MISSING
from hmmfix.io.column import Column, Place
from hmmfix.io.reading import Decimal, Kind, Reading
from hmmfix.safe_text import flag

# Given the rows that hold no number, says what to do about them, if it knows.
Advice = Callable[[np.ndarray], str | None]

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


def split(text: str, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return the pieces between matches of a pattern, and how many each line has.

    Arrow never returns from a pattern that can match the empty string.
    """
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    pieces = pc.split_pattern_regex(lines, separator)
    is_filled = pc.not_equal(pieces.flatten(), "")
    line_of_piece = pc.list_parent_indices(pieces).filter(is_filled).to_numpy()
    return pieces.flatten().filter(is_filled), np.bincount(line_of_piece, minlength=len(lines))


def holds(marks: pa.Array) -> np.ndarray:
    """Return Arrow's booleans as NumPy's, with False for a missing one."""
    return pc.fill_null(marks, False).to_numpy(zero_copy_only=False)


def trimmed(cells: pa.Array, gaps: Collection[str] = ()) -> pa.Array:
    """Return cells as text without the spaces round it, and null where empty or one of `gaps`."""
    cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return _without(cells, cells, ["", *gaps])


def _without(cells: pa.Array, compared: pa.Array, gaps: Collection[str]) -> pa.Array:
    is_gap = pc.is_in(compared, pa.array(gaps, pa.large_string()))
    return pc.if_else(is_gap, pa.scalar(None, cells.type), cells)


def as_text(value: object, decimal: Decimal | None) -> str:
    """Spell a value that stands among cells of text so that `numbers` reads it as it is."""
    return (
        repr(value).removesuffix(".0").replace(".", decimal or ".")
        if isinstance(value, float)
        else str(value)
    )


def is_number_type(cells: pa.Array) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def labels(name: str, cells: pa.Array) -> Column:
    encoded = cells.dictionary_encode()
    found = [unicodedata.normalize("NFC", label) for label in encoded.dictionary.to_pylist()]
    return Column.of_labels(name, pc.fill_null(encoded.indices, MISSING).to_numpy(), found)


def groups(cells: pa.Array, place: Place) -> tuple[list[str], np.ndarray]:
    """Return the names of the groups, in the order in which they first appear, and each row's group."""
    encoded = trimmed(cells, ["nan"] if is_number_type(cells) else []).dictionary_encode()
    if encoded.null_count:
        row = int(holds(encoded.is_null()).argmax())
        raise ValueError(f"{place(row)}: the cell is empty, so the row belongs to no sequence")
    indices: dict[str, int] = {}
    merged = [
        indices.setdefault(unicodedata.normalize("NFC", name), len(indices))
        for name in encoded.dictionary.to_pylist()
    ]
    return list(indices), np.array(merged, np.int32)[encoded.indices.to_numpy()]


def coordinates(cells: pa.Array, decimal: Decimal | None, place: Place) -> np.ndarray:
    """Return positions on a chromosome."""
    values = cells.to_numpy(False) if is_number_type(cells) else numbers(trimmed(cells), decimal, place)
    if not (is_whole := (values >= 0) & (values < 2**53) & (values == np.floor(values))).all():
        raise ValueError(f"{place(int(is_whole.argmin()))}: a coordinate must be a whole number from 0")
    return values.astype(np.int64)


def column(
    name: str,
    cells: pa.Array,
    kind: Kind,
    reading: Reading,
    place: Place,
    doubt: bool = False,
    advice: Advice = lambda rows: None,
) -> Column:
    """Read cells as numbers or labels. With `doubt`, the file may write a thousand as 1.000."""
    if kind == "verbatim":
        cells = cells.cast(pa.large_string())
        return labels(name, _without(cells, cells, ["", *(reading.missing or ())]))
    if is_number_type(cells) and pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), pa.scalar(None, cells.type), cells)
    if kind != "labels" and is_number_type(cells) and not reading.missing:
        values = finite(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), place)
        if kind != "symbols" or _are_symbols(values, least=MISSING):
            return Column(name, values)
    decimal = "." if is_number_type(cells) else reading.decimal
    cells = trimmed(cells, reading.missing or ())
    if kind == "symbols":
        with suppress(ValueError):
            if _are_symbols(values := numbers(cells, decimal, place)):
                return Column(name, values)
    elif kind == "numbers" or (kind == "auto" and _are_meant_as_numbers(cells)):
        may_be_labels = kind == "auto" and len(reading.columns or ()) <= 1

        def any_advice(rows: np.ndarray) -> str | None:
            return advice(rows) or _gaps_or_labels(cells.take(rows), len(cells), may_be_labels)

        return Column(name, numbers(cells, decimal, place, doubt, any_advice))
    if kind != "labels" and reading.missing is None:
        _refuse_doubtful_gaps(cells, place)
    return labels(name, cells)


def _gaps_or_labels(misfits: pa.Array, count: int, may_be_labels: bool) -> str:
    ways = ["mend it"]
    # Something like (3) or 5% is a value to mend, and no gap.
    is_value = pc.any(pc.match_substring_regex(misfits, r"^[^#]*\d")).as_py()
    if not is_value and len(misfits) < count and len(spellings := misfits.unique()) <= 3:
        ways.append(f"pass {_as_gaps(spellings.to_pylist())} if it is a gap")
    return ", or ".join(ways + ["pass --emission categorical to fit labels"] * may_be_labels)


def _as_gaps(spellings: list[str]) -> str:
    return " ".join(flag("--missing", spelling) for spelling in spellings)


def _are_symbols(values: np.ndarray, least: int = 0) -> bool:
    return not np.any((values < least) | (values >= _LARGEST_SYMBOL) | (values > np.floor(values)))


def finite(values: np.ndarray, place: Place) -> np.ndarray:
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(f"{place(int(is_infinite.argmax()))}: the value is infinite")
    return values


def _are_meant_as_numbers(cells: pa.Array) -> bool:
    """Each different cell counts once, so neither the file's length nor a common word for a gap matters."""
    with suppress(pa.ArrowInvalid):
        cells.drop_null()[:16].cast(pa.float64())  # Arrow is slow to fail on a whole column of words.
        cells.cast(pa.float64())
        return True
    different = cells.unique()
    different = _without(different, pc.ascii_lower(different), _GAPS).drop_null()
    return 2 * holds(pc.match_substring_regex(different, _MEANT_AS_NUMBER)).sum() >= len(different)


def _refuse_doubtful_gaps(cells: pa.Array, place: Place) -> None:
    different = cells.unique()
    if gaps := different.filter(pc.is_in(pc.ascii_lower(different), pa.array(_GAPS))).to_pylist():
        raise ValueError(
            f"{place(pc.index(cells, gaps[0]).as_py())}: {gaps[0]!r} may be a label or a gap; "
            f"pass {_as_gaps(gaps)} if it is a gap, or --missing '' if it is a label"
        )


def may_mark_thousands(text: str) -> bool:
    return bool(re.match(_EITHER_WAY, text.strip()))


def hints_at_thousands(cells: pa.Array) -> bool:
    """Tell whether 1.200 stands beside 14: with decimal points they would be 1.2 and 14, or 14.000."""
    return all(
        pc.any(pc.match_substring_regex(cells, rf"^\s*[+-]?[1-9]\d{{0,2}}{ending}\s*$")).as_py()
        for ending in (r"\.\d\d0", "")
    )


def numbers(
    cells: pa.Array,
    decimal: Decimal | None,
    place: Place,
    doubt: bool = False,
    advice: Advice = lambda rows: None,
) -> np.ndarray:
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
        row = int((rows := np.flatnonzero(misfits[mark]))[0])
        raise ValueError(
            f"{place(row)}: {cells[row].as_py()[:40]!r} is not a number like 1234{mark}5; "
            + (advice(rows) or "mend it")
        )
    if len(misfits) == 2 and not any(found.any() for found in misfits.values()):
        _refuse_ambiguous(plain, place, doubt)
    plain = pc.replace_substring_regex(plain, "[, ']" if mark == "." else "[. ']", "")
    plain = pc.replace_substring(plain, mark, ".")
    return finite(plain.cast(pa.float64()).to_numpy(zero_copy_only=False), place)


def _refuse_ambiguous(plain: pa.Array, place: Place, doubt: bool) -> None:
    unclear = holds(pc.match_substring_regex(plain, _EITHER_WAY if doubt else _EITHER_WAY.replace(".,", ",")))
    if unclear.any():
        text = plain[row := int(unclear.argmax())].as_py()
        whole = text.replace(",", "").replace(".", "")
        raise ValueError(
            f"{place(row)}: {text!r} may be {text.replace(',', '.')} or {whole}; "
            "pass --decimal . if the decimal mark is a point, or --decimal , if it is a comma"
        )
