"""The observed information at a fitted point, from differences of the exact gradient.

The gradient comes from the fit's own E-step, so any model that can be fitted has standard errors, and a pass
costs no more than one of EM.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from hmmfix.learn.candidates import Candidates
from hmmfix.learn.objectives import Exact

# In float64, a one-sided difference over this step has about five right digits.
_STEP = 1e-5
# A step that changes the log-likelihood by more than the first, in nats, is cut to change it by the second.
_TOO_LONG, _SHORT_ENOUGH = 1e-4, 1e-8
_MOST_PASSES = 6
_AT_ONCE = 16


class Information(NamedTuple):
    """Minus the Hessian in some coordinates, the gradient there, and the step that suited each."""

    matrix: np.ndarray
    gradient: np.ndarray
    steps: np.ndarray


class Surface:
    """The log-likelihood, with any prior, around a fitted point. `coordinates` are those that may move."""

    def __init__(self, exact: Exact, best: Candidates, coordinates: np.ndarray) -> None:
        exact = exact.at_precision(np.float64)
        self.exact, self.theta, self.coordinates = exact, best.theta[0], coordinates
        is_usable = best.messages.shape == exact.fresh_messages(1).shape
        self._messages = best.messages.astype(np.float64) if is_usable else exact.fresh_messages(1)
        found = exact.settle(best.theta, self._messages)
        if found is None:  # The chain remembers across many windows.
            self.exact = dataclasses.replace(exact, is_uncut=True)
        self.height, self.gradient = (array[0] for array in self.at(np.zeros((1, len(coordinates)))))

    def at(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the height and the gradient after each of these shifts of the coordinates."""
        groups = [self._at(shifts[start : start + _AT_ONCE]) for start in range(0, len(shifts), _AT_ONCE)]
        heights, gradients = map(np.concatenate, zip(*groups, strict=True))
        return heights, gradients

    def information(self) -> Information:
        steps = _STEP * np.maximum(abs(self.theta[self.coordinates]), 1)
        matrix, to_do = np.zeros((len(steps),) * 2), np.arange(len(steps))
        for _ in range(
            _MOST_PASSES if len(steps) else 0
        ):  # A user's family may have parameters in any units.
            matrix[to_do] = (self.gradient - self.at(np.diag(steps)[to_do])[1]) / steps[to_do, None]
            nats = np.nan_to_num(abs(matrix.diagonal()) * steps**2, nan=1.0)
            if not len(to_do := np.flatnonzero(nats > _TOO_LONG)):
                break
            steps[to_do] *= np.sqrt(_SHORT_ENOUGH / nats[to_do]).clip(1e-6)
        return Information((matrix + matrix.T) / 2, self.gradient, steps)

    def _at(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = self.exact
        thetas, messages = np.tile(self.theta, (len(shifts), 1)), self._messages.repeat(len(shifts), 0)
        thetas[:, self.coordinates] += shifts
        with np.errstate(all="ignore"):
            found = exact.settle(thetas, messages, 1e-3) or exact.expect_all(thetas, messages)
        update = exact.gradient(thetas, found.statistics)
        return found.log_likelihood + update.log_prior, update.onward[:, self.coordinates]
