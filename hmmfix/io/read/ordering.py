"""Sorting rows by a column of numbers or of dates in any one common spelling."""

import re
from contextlib import suppress
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hmmfix.io.column import Place
from hmmfix.io.read import cells as parse
from hmmfix.io.reading import Reading

_DAYS = (
    *(
        mark.join(parts)
        for mark in "/.-"
        for parts in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
    ),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%Y-%m", "%m/%Y", ""),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_LIKE_A_DATE = re.compile(r"\s*(\d+([-/.])\w+\2\d|\d{4}-\d\d\s*$|(\d+ )?[A-Za-z]{3,} \d)")


def order(cells: pa.Array, groups: np.ndarray, reading: Reading, place: Place) -> np.ndarray:
    """Return the rows by group and then by these cells. Ties keep the file's order."""
    is_typed = parse.is_number_type(cells) or pa.types.is_temporal(cells.type)
    cells = cells if is_typed else parse.trimmed(cells)
    _require_all(cells, place, "the cell is empty, so the row has no place in the order")
    readings = {"": cells} if is_typed else _sort_keys(cells, reading, place)
    orders = {
        name: pc.sort_indices(
            pa.table([groups, key], ["group", "key"]), [("group", "ascending"), ("key", "ascending")]
        )
        for name, key in readings.items()
    }
    first, *others = orders
    if rival := next((name for name in others if not orders[name].equals(orders[first])), None):
        raise ValueError(
            f"{place(0)}: dates like {cells[0].as_py()!r} can be read in two ways that order the rows "
            f"differently; pass --date-format '{first}' or --date-format '{rival}'"
        )
    return orders[first].to_numpy().astype(np.intp)


def runs_backwards(cells: pa.Array) -> bool:
    """Tell whether these cells are dates with the newest first, however they may be read."""
    if parse.is_number_type(cells) or not (
        pa.types.is_temporal(cells.type) or _LIKE_A_DATE.match(str(cells[0]))
    ):
        return False
    try:
        # Sorted from the far end, so that ties do not count against it.
        rows = order(cells[::-1], np.zeros(len(cells), np.int8), Reading(), str)
    except ValueError:
        return False
    return bool((np.diff(rows) == 1).all()) and cells[0] != cells[-1]


def _require_all(keys: pa.Array, place: Place, problem: str) -> None:
    if (is_absent := parse.holds(pc.is_null(keys, nan_is_null=True))).any():
        raise ValueError(f"{place(int(is_absent.argmax()))}: {problem}")


def _sort_keys(cells: pa.Array, reading: Reading, place: Place) -> dict[str, pa.Array]:
    """Return the values of the cells in each spelling that fits them all."""
    first = cells[0].as_py()
    # No date is 0, but the first position of a sample is.
    if reading.date_format is None or first == "0":
        for exact in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.timestamp("s")):
            with suppress(pa.ArrowInvalid):
                cells[:1].cast(exact)
                return {"": cells.cast(exact)}
    year = "%Y" if re.search(r"\d{4}", first) else "%y"
    common = [(day.replace("%Y", year) + time).strip() for day, time in product(_DAYS, _TIMES) if day or time]
    formats = (
        [reading.date_format]
        if reading.date_format
        else [f for f in common if _dates(cells[:1], f)[0].is_valid]
    )
    if not formats:
        if not re.fullmatch(r"[-+\d.,eE\s]+", first):
            raise ValueError(f"{place(0)}: {first!r} is neither a number nor a date; name its --date-format")
        values = pa.array(parse.numbers(cells, reading.decimal, place))
        _require_all(values, place, "the value is missing, so the row has no place in the order")
        return {"": values}
    dates = {spelling: _dates(cells, spelling) for spelling in formats}
    if not reading.date_format:
        dates = {spelling: _with_other_times(cells, spelling, found) for spelling, found in dates.items()}
    best = min(dates, key=lambda spelling: dates[spelling].null_count)
    _require_all(dates[best], place, f"the date does not fit '{best}'; mend it, or name the --date-format")
    fitting = {spelling: found for spelling, found in dates.items() if not found.null_count}
    # Years 69 to 99 are read as 19.., and the rest as 20.., so a span like that may have wrapped round.
    if "%y" in best and all(np.ptp(pc.year(found).to_numpy()) > 50 for found in fitting.values()):
        raise ValueError(f"{place(0)}: two-digit years this far apart leave the century in doubt; use four")
    if "%Y" in best and all(pc.min(pc.year(found)).as_py() < 100 for found in fitting.values()):
        raise ValueError(f"{place(0)}: some years have two digits and some four; write them all with four")
    return fitting


def _dates(cells: pa.Array, spelling: str) -> pa.Array:
    return pc.strptime(cells, spelling, "s", error_is_null=True)


def _with_other_times(cells: pa.Array, spelling: str, found: pa.Array) -> pa.Array:
    """Spreadsheets leave out a time of midnight, and seconds of zero."""
    day = re.sub(" ?%[HI].*", "", spelling)
    for time in _TIMES:
        if found.null_count:
            found = pc.coalesce(found, _dates(cells, day + time))
    return found
