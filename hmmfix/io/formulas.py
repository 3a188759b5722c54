"""The apostrophe that keeps a spreadsheet from running a cell: put on when writing, taken off on reading."""

import pyarrow as pa
import pyarrow.compute as pc

# A spreadsheet runs a cell that starts like this, unless it is a signed number or that one character.
# A cell that already has apostrophes before such a start gets one more, so that reading undoes it exactly.
_FORMULA = r"(?s)^'*(\s*[-+=@]|[\t\r]).+"
_SIGNED_NUMBER = r"^'*\s*[-+][\d.,]+([eE][-+]?\d+)?\s*$"


def _are_formulas(cells: pa.Array) -> pa.Array:
    found = pc.match_substring_regex(cells, _FORMULA)
    if not pc.any(found).as_py():
        return found
    return pc.and_not(found, pc.match_substring_regex(cells, _SIGNED_NUMBER))


def escaped(cells: pa.Array) -> pa.Array:
    is_formula = _are_formulas(cells)
    if not pc.any(is_formula).as_py():
        return cells
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def unescaped(cells: pa.Array) -> pa.Array:
    is_marked = pc.starts_with(cells, "'")
    if not pc.any(is_marked).as_py():
        return cells
    return pc.if_else(pc.and_(is_marked, _are_formulas(cells)), pc.utf8_slice_codeunits(cells, 1), cells)
