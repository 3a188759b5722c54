"""Choosing the number of states."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hmmfix.data.batch import Batch
from hmmfix.engine import total_log_likelihood
from hmmfix.learn.cloned.text import Text
from hmmfix.learn.fitting import prepare
from hmmfix.learn.problem import Problem
from hmmfix.learn.progress import reporting_steadily
from hmmfix.learn.result import Fit
from hmmfix.learn.settings import Settings
from hmmfix.learn.side_by_side import solve_each

type Report = Callable[[str, int, int], object]
_PARTS = 5


class Row(NamedTuple):
    """One candidate, fitted to all the data. `held_out_loss` comes from a second fit, to four fifths."""

    num_states: int
    log_likelihood: float
    num_parameters: int
    aic: float
    bic: float
    held_out_loss: float | None
    status: str


@dataclass(frozen=True)
class Choice:
    """A row and a fit for each candidate, and the best fit."""

    rows: tuple[Row, ...]
    fits: tuple[Fit, ...]
    best: Fit

    def __repr__(self) -> str:
        lines = [f"  states  {'log-likelihood':>14} {'AIC':>12} {'BIC':>12} {'held-out':>9}  status"]
        for row, fit in zip(self.rows, self.fits, strict=True):
            held_out = "" if row.held_out_loss is None else f"{row.held_out_loss:.4f}"
            lines.append(
                f"{'*' if fit is self.best else ' '} {row.num_states:6}  {row.log_likelihood:14.2f} "
                f"{row.aic:12.2f} {row.bic:12.2f} {held_out:>9}  {row.status}"
            )
        return "\n".join(lines)


def choose_states(
    obs: Any,
    candidates: Iterable[int],
    lengths: Any = None,
    emission: Any = "auto",
    method: str = "auto",
    seed: int = 0,
    *,
    criterion: str = "bic",
    **options: Any,
) -> Choice:
    """Fit each number of states, and pick by "bic", "aic" or "held-out" loss. `options` are those of `fit`.

    A collapsed fit is picked only if all are. Ctrl-C ends the table at the candidate in hand.
    """
    if criterion not in ("bic", "aic", "held-out"):
        raise ValueError(f"criterion is {criterion!r}, but it must be bic, aic or held-out")
    if fixed := [name for name in ("start", "checkpoint") if options.get(name) is not None]:
        raise ValueError(f"`{fixed[0]}` belongs to one number of states, so choose_states does not take it")
    # One state is never left, so it has no durations, but it is still the baseline of a comparison.
    by_size = ((states, options | {"durations": None} if states == 1 else options) for states in candidates)
    everything = [Settings(states, emission, method, seed, **each) for states, each in by_size]
    if not everything:
        raise ValueError("candidates is empty: pass numbers of states, such as range(1, 6)")
    with reporting_steadily(everything[0]) as steady:
        rows, fits = _table(obs, lengths, everything, criterion == "held-out", steady.progress)

    def badness(row: Row) -> tuple[bool, bool, float]:
        score = row.held_out_loss if criterion == "held-out" else getattr(row, criterion)
        return row.status == "interrupted", row.status == "collapsed", score or 0.0

    return Choice(tuple(rows), tuple(fits), fits[rows.index(min(rows, key=badness))])


def _table(
    obs: Any, lengths: Any, candidates: list[Settings], holds_out: bool, report: Report | None
) -> tuple[list[Row], list[Fit]]:
    tasks = list(itertools.product(candidates, (None, _four_fifths) if holds_out else (None,)))
    shares = np.zeros(len(tasks))  # How far each fit has come.
    wholes: list[Batch] = []

    def problems() -> Iterator[Problem | Text]:
        for number, (settings, restrict) in enumerate(tasks):
            progress = report and partial(_report_on_all, report, shares, number, settings.num_states)
            problem = prepare(obs, lengths, replace(settings, progress=progress), restrict)
            if restrict:
                wholes.append(problem.whole_batch)
            yield problem

    rows, fits = [], []
    with closing(solve_each(problems())) as solved:
        for settings, fit in zip(candidates, solved, strict=False):
            status, held_out = fit.status, None
            if holds_out and status != "interrupted":
                trained = next(solved)
                if not (unseen := fit.num_observations - trained.num_observations):
                    raise ValueError("there are too few observations to hold any out")
                on_all = total_log_likelihood(trained.model, wholes.pop(0))
                held_out = (trained.log_likelihood - on_all) / unseen
                status = trained.status if trained.status == "interrupted" else status
            scores = fit.log_likelihood, fit.num_parameters, fit.aic, fit.bic
            rows.append(Row(settings.num_states, *scores, held_out, status))
            fits.append(fit)
            if status == "interrupted":
                break
    return rows, fits


def _report_on_all(
    report: Report, shares: np.ndarray, number: int, states: int, text: str, done: int, total: int
) -> None:
    shares[number] = done / max(total, 1)
    report(f"{states} states, {text}", int(100 * shares.sum()), 100 * len(shares))


def _four_fifths(batch: Batch) -> Batch:
    """Leave out every fifth sequence if there are many, and otherwise the last fifth of each."""

    def kept(lengths: np.ndarray, index: Any) -> np.ndarray:
        if batch.size >= 4 * _PARTS:
            return np.where(np.asarray(index) % _PARTS == _PARTS - 1, 0, lengths)
        return lengths - lengths // _PARTS

    return batch._replace(groups=[g._replace(lengths=kept(g.lengths, g.numbers)) for g in batch.groups])
