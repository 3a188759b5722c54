"""A table of covariates as numbers. Text and categorical columns are coded as R codes a factor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hmmfix.data.arrays import as_array
from hmmfix.regressors import Regressors

# A column with more labels is a date or an identifier far more often than it is a factor.
_MOST_LEVELS = 100


def describe(what: str, tables: Sequence[Any]) -> Regressors:
    """Return the names of the tables' columns, and the levels of those that hold labels."""
    names = _names(tables[0])
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{what} must have one or more columns, with different names, not {list(names)}")
    levels = tuple(_levels(what, name, tables) for name in names)
    count = sum(len(each) - 1 if each else 1 for each in levels)
    return Regressors(count, names, levels=levels if any(levels) else ())


def coded(what: str, table: Any, regressors: Regressors) -> np.ndarray:
    """Return the columns that `regressors` names, side by side, with NaN for a gap."""
    names, columns = regressors.names or _names(table), []
    for name, levels in zip(names, regressors.levels or [()] * len(names), strict=True):
        values = _column(what, table, name)
        try:
            columns.append(_indicators(values, levels) if levels else values.astype(float)[..., None])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{what}, column {name!r}: {error}") from None
    if len({column.shape[:-1] for column in columns}) > 1:
        raise ValueError(f"the columns of {what} differ in length: {[len(column) for column in columns]}")
    return np.concatenate(columns, -1)


def _names(table: Any) -> tuple[str, ...]:
    return tuple(table.keys() if hasattr(table, "keys") else getattr(table, "column_names", table.columns))


def _column(what: str, table: Any, name: str) -> np.ndarray:
    if name not in _names(table):
        raise ValueError(f"{what} lacks the column {name!r}")
    try:
        return as_array(table[name])
    except ValueError:
        raise ValueError(
            f"{what}, column {name!r}: it holds neither numbers nor labels, so convert or drop it"
        ) from None


def _label(value: object) -> str | None:
    if value is None or value != value:
        return None
    # A gap turns a categorical column of whole numbers into floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _levels(what: str, name: str, tables: Sequence[Any]) -> tuple[str, ...]:
    """Return the labels that occur, in a categorical column's own order or else sorted; none for numbers."""
    columns = [_column(what, table, name) for table in tables]
    declared = getattr(getattr(tables[0][name], "dtype", None), "categories", None)
    if declared is None and all(column.dtype != object for column in columns):
        return ()
    distinct = set().union(*(column.ravel().tolist() for column in columns))
    if declared is None and not any(isinstance(value, str) for value in distinct):
        return ()
    seen = {label for label in map(_label, distinct) if label is not None}
    if len(seen) < 2:
        raise ValueError(f"{what}: {name!r} is constant, and an intercept is always added: drop it")
    if len(seen) > _MOST_LEVELS:
        raise ValueError(
            f"{what}, column {name!r}: it has {len(seen):,} different labels, but a factor can have at most "
            f"{_MOST_LEVELS}: make numbers of it, or drop it"
        )
    in_order = [*map(_label, [] if declared is None else declared), *sorted(seen)]
    return tuple(label for label in dict.fromkeys(in_order) if label in seen)


def _indicators(values: np.ndarray, levels: tuple[str, ...]) -> np.ndarray:
    numbers = {label: number for number, label in enumerate((*levels, None))}
    try:
        codes = np.array([numbers[_label(value)] for value in values.ravel().tolist()], int)
    except KeyError as error:
        raise ValueError(f"{error} is none of the model's levels, which are {', '.join(levels)}") from None
    table = np.vstack([np.eye(len(levels))[:, 1:], np.full(len(levels) - 1, np.nan)])
    return table[codes.reshape(values.shape)]
