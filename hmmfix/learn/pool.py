"""The starts that a fit carries along, and the stages that move them."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hmmfix.learn import space
from hmmfix.learn.expectation import Expectation, Expected
from hmmfix.learn.problem import Problem

# A start's progress is judged on this many of its latest gains.
RECENT = 3


class Pool(NamedTuple):
    """A row for each start. `objective` is the log-likelihood plus the log-prior, both for all the data."""

    theta: np.ndarray
    onward: np.ndarray  # Where EM goes from `theta`, or the gradient there.
    counts: np.ndarray
    messages: np.ndarray
    log_likelihood: np.ndarray
    objective: np.ndarray
    collapses: np.ndarray
    gains: np.ndarray
    reach: np.ndarray  # How far EM may extrapolate.
    iterations: np.ndarray
    generation: np.ndarray  # 0 for a start, and more for what was made from the best of the one before.
    converged: np.ndarray
    memory: np.ndarray  # An optimiser's state.

    def take(self, index: Any) -> "Pool":
        return Pool(*(array[index] for array in self))

    def put(self, index: np.ndarray, rows: "Pool") -> "Pool":
        """Return a copy with these rows replaced."""
        if len(index) == len(self.theta):
            return rows.take(np.argsort(index))
        copy = Pool(*(array.copy() for array in self))
        for array, part in zip(copy, rows, strict=True):
            array[index] = part
        return copy

    def ranking(self) -> np.ndarray:
        """Return the rows from best to worst. No likelihood makes up for a collapse."""
        return np.lexsort((-self.objective, np.where(np.isfinite(self.objective), self.collapses, np.inf)))

    @property
    def best(self) -> int:
        return int(self.ranking()[0])


@dataclass(frozen=True)
class Stage:
    """A part of a fit. It advances in steps short enough to checkpoint, and keeps no state but the pool."""

    phase: str
    problem: Problem
    expectation: Expectation
    # How many steps with a worse held-out loss end the fit. A search is never ended so.
    patience: ClassVar[float] = np.inf

    @property
    def steps(self) -> int:
        """The most steps that it takes."""
        return 1

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool | None:
        """Return the next pool, or None if there is nothing more to do."""
        raise NotImplementedError

    def update(self, thetas: np.ndarray, counts: np.ndarray, extra: space.Extra | None = None) -> space.Step:
        problem, lanes = self.problem, self.expectation.lanes
        function = space.gradient if problem.by_gradient else space.em_update
        return space.in_lanes(function, problem.space, lanes, (thetas, counts), extra or problem.extra)

    def moved(self, pool: Pool, thetas: np.ndarray) -> Pool:
        """Return the pool at `thetas`, after one E-step there."""
        messages = pool.messages.copy()
        return self.scored(
            pool._replace(theta=thetas, messages=messages), self.expectation.whole(thetas, messages)
        )

    def scored(self, pool: Pool, found: Expected) -> Pool:
        share = self.expectation.windows.seen.sum() / self.problem.num_observations
        step = self.update(pool.theta, found.counts)
        objective = (found.log_likelihood + step.log_prior) / share
        is_sound = np.isfinite(objective) & np.isfinite(step.onward).all(1)
        return pool._replace(
            onward=step.onward,
            counts=found.counts,
            log_likelihood=found.log_likelihood / share,
            objective=np.where(is_sound, objective, -np.inf),
            collapses=step.collapses,
            iterations=pool.iterations + 1,
        )

    def begun(self, thetas: np.ndarray, generation: int = 0) -> Pool:
        """Return a new pool."""
        count = len(thetas)
        zeros = np.zeros(count)
        pool = Pool(
            theta=thetas,
            onward=zeros,
            counts=zeros,
            messages=self.expectation.fresh_messages(count, self.problem.base.num_states),
            log_likelihood=zeros,
            objective=zeros,
            collapses=zeros,
            gains=np.full((count, RECENT), np.inf),
            reach=np.full(count, 2.0),
            iterations=np.full(count, -1),
            generation=np.full(count, generation),
            converged=np.zeros(count, bool),
            memory=np.zeros((count, 0)),
        )
        return self.moved(pool, thetas)


def weights(thetas: np.ndarray) -> np.ndarray:
    """How much each coordinate matters: the logarithm of a tiny probability hardly does."""
    return np.exp(np.minimum(thetas, 0))


def margin(problem: Problem) -> float:
    """Return the gap in log-likelihood under which two fits count as the same."""
    return 0.01 + 2e-6 * problem.num_observations
