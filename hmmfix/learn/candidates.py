"""The models that a fit carries along side by side: its starts, and the variants of the best."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from hmmfix import backend
from hmmfix.data.arrays import namespace
from hmmfix.learn import tuning


def compiled_on_device[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run array code as NumPy on the host's candidates, and as one program on those that a device holds."""
    jitted: Callable[..., Any] = jax.jit(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        first = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
        if isinstance(first, np.ndarray | jax.core.Tracer):
            return function(*arguments, **named)
        with backend.eagerly():
            return jitted(*arguments, **named)

    return call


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

    @compiled_on_device
    def where(self, is_kept: np.ndarray, others: "Candidates") -> "Candidates":
        """Return the marked rows of these candidates, and the other rows of `others`."""
        xp = namespace(self)
        pairs = zip(self, others, strict=True)
        return Candidates(*(xp.where(is_kept.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))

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
    return namespace([thetas]).exp(thetas.clip(max=0))
