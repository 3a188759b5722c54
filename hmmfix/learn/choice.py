"""Choosing the number of states."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hmmfix.data.batch import Batch
from hmmfix.engine import total_log_likelihood
from hmmfix.learn.fitting import prepare, solve
from hmmfix.learn.progress import reporting_steadily
from hmmfix.learn.result import Fit
from hmmfix.learn.settings import Settings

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
    rows, fits = [], []
    for settings in map(_naming_its_states, everything):
        fit = _solved(obs, lengths, settings)[1]
        status, held_out = fit.status, None
        if criterion == "held-out" and status != "interrupted":
            whole, trained = _solved(obs, lengths, settings, _four_fifths)
            if not (unseen := fit.num_observations - trained.num_observations):
                raise ValueError("there are too few observations to hold any out")
            held_out = (trained.log_likelihood - total_log_likelihood(trained.model, whole)) / unseen
            status = trained.status if trained.status == "interrupted" else status
        fits.append(fit)
        rows.append(
            Row(
                settings.num_states,
                fit.log_likelihood,
                fit.num_parameters,
                fit.aic,
                fit.bic,
                held_out,
                status,
            )
        )
        if status == "interrupted":
            break

    def badness(row: Row) -> tuple[bool, bool, float]:
        score = row.held_out_loss if criterion == "held-out" else getattr(row, criterion)
        return row.status == "interrupted", row.status == "collapsed", score or 0.0

    return Choice(tuple(rows), tuple(fits), fits[rows.index(min(rows, key=badness))])


def _solved(
    obs: Any, lengths: Any, settings: Settings, restrict: Callable[[Batch], Batch] | None = None
) -> tuple[Batch, Fit]:
    """Return all the observations, and the fit to those that `restrict` keeps."""
    with reporting_steadily(settings) as steady:
        problem = prepare(obs, lengths, steady, restrict)
        return problem.whole_batch, solve(problem)


def _naming_its_states(settings: Settings) -> Settings:
    if (report := settings.progress) is None:
        return settings
    return replace(
        settings, progress=lambda text, *work: report(f"{settings.num_states} states, {text}", *work)
    )


def _four_fifths(batch: Batch) -> Batch:
    """Leave out every fifth sequence if there are many, and otherwise the last fifth of each."""

    def kept(lengths: np.ndarray, index: Any) -> np.ndarray:
        if batch.size >= 4 * _PARTS:
            return np.where(np.asarray(index) % _PARTS == _PARTS - 1, 0, lengths)
        return lengths - lengths // _PARTS

    return batch._replace(groups=[g._replace(lengths=kept(g.lengths, g.numbers)) for g in batch.groups])
