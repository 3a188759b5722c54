"""The models that a fit carries along side by side: its starts, and the variants of the best."""

from typing import NamedTuple

import numpy as np

from hmmfix.learn import tuning


class Candidates(NamedTuple):
    """A row for each. `objective` is the log-likelihood plus the log-prior, both for all the data."""

    theta: np.ndarray
    onward: np.ndarray  # Where the M-step goes from `theta`, or the gradient there.
    statistics: np.ndarray
    messages: np.ndarray  # What the windows hand each other.
    log_likelihood: np.ndarray
    objective: np.ndarray
    collapses: np.ndarray
    gains: np.ndarray  # Those of the latest cycles.
    reach: np.ndarray  # How far SQUAREM may extrapolate.
    iterations: np.ndarray
    generation: np.ndarray  # 0 for a start, and more for a variant of the best of the one before.
    converged: np.ndarray
    optimizer_state: np.ndarray

    @classmethod
    def at(cls, thetas: np.ndarray, messages: np.ndarray, generation: int) -> "Candidates":
        """Return candidates that have yet to be evaluated."""
        count = len(thetas)
        zeros = np.zeros(count)
        return cls(
            theta=thetas,
            onward=zeros,
            statistics=zeros,
            messages=messages,
            log_likelihood=zeros,
            objective=zeros,
            collapses=zeros,
            gains=np.full((count, tuning.RECENT_GAINS), np.inf),
            reach=np.full(count, 2.0),
            iterations=np.full(count, -1),
            generation=np.full(count, generation),
            converged=np.zeros(count, bool),
            optimizer_state=np.zeros((count, 0)),
        )

    def take(self, index: np.ndarray | list[int]) -> "Candidates":
        return Candidates(*(array[index] for array in self))

    def put(self, index: np.ndarray, rows: "Candidates") -> "Candidates":
        """Return a copy with these rows replaced."""
        if len(index) == len(self.theta):
            return rows.take(np.argsort(index))
        copy = Candidates(*(array.copy() for array in self))
        for array, part in zip(copy, rows, strict=True):
            array[index] = part
        return copy

    def joined(self, others: "Candidates") -> "Candidates":
        return Candidates(*map(np.concatenate, zip(self, others, strict=True)))

    def ranking(self) -> np.ndarray:
        """Return the rows from best to worst. No likelihood makes up for a collapse."""
        return np.lexsort((-self.objective, np.where(np.isfinite(self.objective), self.collapses, np.inf)))

    @property
    def best(self) -> int:
        return int(self.ranking()[0])

    def leaders(self, count: int = 1) -> "Candidates":
        return self.take(self.ranking()[:count])

    def can_move(self, max_iterations: int | None) -> np.ndarray:
        return ~self.converged & np.isfinite(self.objective) & (self.iterations < (max_iterations or np.inf))


def importance(thetas: np.ndarray) -> np.ndarray:
    """How much each coordinate matters: the logarithm of a tiny probability hardly does."""
    return np.exp(np.minimum(thetas, 0))
