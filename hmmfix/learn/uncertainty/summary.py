"""A fit's estimates, standard errors and intervals, as rows and as a table."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hmmfix import tables
from hmmfix.safe_text import visible

if TYPE_CHECKING:
    import pandas

FIXED, BOUNDARY, FLAT = "fixed", "on the boundary", "not identified"


class Row(NamedTuple):
    """One quantity. Without a standard error, that and the interval are NaN, and `note` says why."""

    name: str
    estimate: float
    standard_error: float
    lower: float
    upper: float
    note: str = ""


@dataclass(frozen=True, repr=False)
class Summary:
    """Estimates in natural units, with Wald intervals at `level`. `summary[name]` is the row of that name.

    `flat` has, for each direction in which the likelihood has no peak, the names of the rows that change.
    """

    rows: tuple[Row, ...]
    level: float
    flat: tuple[tuple[str, ...], ...]
    _factor: np.ndarray = field(compare=False)
    heading: str = ""

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of the rows' estimates."""
        return self._factor @ self._factor.T

    def __getitem__(self, name: str) -> Row:
        for row in self.rows:
            if row.name == name:
                return row
        raise KeyError(f"no row is named {name!r}: the first are {', '.join(r.name for r in self.rows[:12])}")

    def to_frame(self) -> "pandas.DataFrame":
        """Return the rows as a pandas data frame, indexed by name."""
        import pandas

        return pandas.DataFrame(self.rows, columns=Row._fields).set_index("name")

    def page(self) -> tables.Page:
        tails = [f"{50 + sign * 50 * self.level:.6g}%" for sign in (-1, 1)]
        rows = [[visible(row.name, 60), *_numbers(row), row.note] for row in self.rows]
        table = tables.Table([["", "estimate", "std. error", *tails, ""], *rows], "<>>>><")
        remarks = [text for text in map(describe_flat, self.flat) if text not in self.heading]
        return [*filter(None, [self.heading]), table, *remarks]

    def __repr__(self) -> str:
        return tables.as_text(self.page())

    def _repr_html_(self) -> str:
        return tables.as_html(self.page())


def describe_flat(names: tuple[str, ...]) -> str:
    shown = ", ".join(visible(name, 60) for name in names[:8]) + ", ..." * (len(names) > 8)
    return f"The likelihood is flat along {shown}, which the data does not determine."


def _numbers(row: Row) -> list[str]:
    """Show each number down to the third digit of the standard error."""
    if math.isnan(row.standard_error):
        return [f"{row.estimate:.4g}", "", "", ""]
    place = math.floor(math.log10(row.standard_error)) - 2

    def shown(value: float) -> str:
        if not (math.isfinite(value) and value):
            return f"{value:g}"
        digits = math.floor(math.log10(abs(value))) - place + 1
        return f"{value:.{-place}f}" if -9 < place <= 0 < digits else f"{value:.{min(max(digits, 2), 15)}g}"

    return [shown(value) for value in row[1:5]]
