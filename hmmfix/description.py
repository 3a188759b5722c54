"""A model's parameters as a few short tables, made from what its parts list as their estimates."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hmmfix.constraints import PROBABILITY
from hmmfix.part import Estimate
from hmmfix.safe_text import visible
from hmmfix.tables import Page, Table

MOST_STATES = 8
_MOST_ROWS = 24
# Of more outcomes than the first, each state's likeliest few are shown.
_MOST_OUTCOMES, _LIKELIEST = 8, 5


def tables_of(estimates: Mapping[str, Estimate], states: Sequence[str], count: int) -> Page:
    """Lay out the estimates of `count` states, of which `states` names the first few."""
    by_state, matrices, others = [], [], []
    states, more = [visible(state) for state in states], ["…"] * (count > len(states))
    for name, estimate in estimates.items():
        values, name = np.asarray(estimate.values), visible(name, 40)
        estimate = estimate._replace(values=values)  # type: ignore[arg-type]
        if values.ndim <= len(estimate.labels) or len(values) != count:
            others.append(_entries(name, estimate))
        elif name.startswith("transition") and values.shape == (count, count) and not estimate.labels:
            corner = zip(states, values[:, : len(states)], strict=False)
            rows = [[f"from {state}", *_cells(row, estimate), *more] for state, row in corner]
            matrices.append(Table([[name, *(f"to {state}" for state in states), *more], *rows]))
        else:
            by_state.append(_of_states(name, estimate, len(states)))
    page = [_short(["state", *states, *more], by_state), *matrices, _short(["", "value"], others)]
    return [table for table in page if len(table.rows) > 1]


def _short(headings: list[str], groups: list[Iterator[list[str]]]) -> Table:
    """Give each group of rows its share of the table."""
    share, rows = max(_MOST_ROWS // max(len(groups), 1), 2), []
    for group in groups[:_MOST_ROWS]:
        first = list(itertools.islice(group, share + 1))
        rows += first if len(first) <= share else [*first[:share], ["…"]]
    rows += [["…"]] * (len(groups) > _MOST_ROWS)
    return Table([headings, *(row + [""] * (len(headings) - len(row)) for row in rows)])


def _entries(name: str, estimate: Estimate) -> Iterator[list[str]]:
    for entry, value in zip(estimate.entry_names(name), np.ravel(estimate.values), strict=True):
        yield [visible(entry, 60), *_cells(np.array([value]), estimate)]


def _of_states(name: str, estimate: Estimate, shown: int) -> Iterator[list[str]]:
    """Yield a row for each of a state's entries, with a cell for each state."""
    values = np.asarray(estimate.values)[:shown]
    is_law = estimate.constraint == PROBABILITY and values.ndim == 2 and np.allclose(values.sum(1), 1)
    if is_law and values.shape[1] > _MOST_OUTCOMES:
        labels = estimate.axis_labels()[1]
        for rank, outcomes in enumerate(np.argsort(-values, 1, kind="stable").T[:_LIKELIEST]):
            cells = (
                f"{visible(labels[at], 12)} {row[at]:.3f}" for row, at in zip(values, outcomes, strict=True)
            )
            yield [f"{name}, likeliest" * (rank == 0), *cells]
        return
    names = estimate._replace(values=values[0]).entry_names(name)
    for entry, row in zip(names, values.reshape(shown, -1).T, strict=True):
        yield [visible(entry, 60), *_cells(row, estimate)]


def _cells(values: np.ndarray, estimate: Estimate) -> list[str]:
    """Show four digits, and more where those would hide how states differ or how near 1 a probability is."""
    spread = np.ptp(values) if np.isfinite(values).all() else 0

    def cell(value: float) -> str:
        gap = 1 - value if estimate.constraint == PROBABILITY else spread
        needed = math.ceil(math.log10(abs(value) / gap)) + 1 if gap > 1e-14 * abs(value) > 0 else 0
        return f"{value:.{max(needed, 4)}g}"

    return [cell(value) for value in values.astype(float).tolist()]
