"""Stages that learn from mini-batches, and the first of them: stepwise EM."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hmmfix.learn.pool import Pool, Stage

_ROUNDS = 28
_EARLY_SMOOTHING = 0.004
_EARLY_HANDICAP = 1.1
# With no states to spare, handicaps gain little, and can merge states that the data needs apart.
_TOO_FEW_TO_HANDICAP = 64


@dataclass(frozen=True)
class Stochastic(Stage):
    """An update for each of `batches`, on that many windows, in rounds. Early rounds halve the starts."""

    batches: np.ndarray
    patience = 10

    @property
    def steps(self) -> int:
        return min(_ROUNDS, len(self.batches))

    @cached_property
    def progress(self) -> np.ndarray:
        """The share of the work that is done before each update."""
        return (np.cumsum(self.batches) - self.batches) / self.batches.sum()

    def learn(self, pool: Pool, index: np.ndarray, update: int) -> tuple[Pool, np.ndarray]:
        """Return the pool after one update, and the log-likelihoods of the windows before it."""
        raise NotImplementedError

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool:
        kept = len(pool.theta) if step < 2 or step % 2 else -(-len(pool.theta) // 2)
        pool, seen = pool.take(pool.ranking()[:kept]), self.expectation.windows.seen
        if pool.messages.shape[2] != len(seen):  # The pool comes from a subset of these windows.
            messages = self.expectation.fresh_messages(kept, self.problem.base.num_states)
            pool = pool._replace(messages=messages, counts=pool.counts * len(seen) / pool.messages.shape[2])
        total, count, order = np.zeros(kept), 0, np.zeros(0, int)
        for update in np.flatnonzero(((self.progress + 1e-12) * self.steps).astype(int) == step).tolist():
            size = self.batches[update]
            order = rng.permutation(len(seen)) if len(order) < size else order
            index, order = np.sort(order[:size]), order[size:]
            pool, log_likelihoods = self.learn(pool, index, update)
            total, count = total + log_likelihoods, count + seen[index].sum()
        if not count:
            return pool
        estimate = np.where(np.isfinite(total), total, -np.inf) * self.problem.num_observations / count
        return pool._replace(log_likelihood=estimate, objective=estimate)


@dataclass(frozen=True)
class Stepwise(Stochastic):
    """EM on running statistics, into which each mini-batch's are blended with a falling weight."""

    def learn(self, pool: Pool, index: np.ndarray, update: int) -> tuple[Pool, np.ndarray]:
        problem, left = self.problem, 1 - self.progress[update]
        found = self.expectation.some(self._handicapped(pool.theta, update), pool.messages, index)
        scale = len(self.expectation.windows.lengths) / len(index)
        # The last weights average over about one pass, which is all the data has to tell.
        weight = max(0.7 * left**1.5, 1 / scale)
        counts = (1 - weight) * pool.counts + weight * scale * np.nan_to_num(found.counts)
        # What a few mini-batches happen to lack must not die out, so early updates are smoothed more.
        d, extra = problem.base.num_states, problem.extra
        more = _EARLY_SMOOTHING * left**2 * (1 - 1 / scale) * problem.num_observations / d
        extra = extra._replace(transition=extra.transition + more / d, smoothing=extra.smoothing + more)
        step = self.update(pool.theta, counts, extra)
        return pool._replace(theta=step.onward, counts=counts, collapses=step.collapses), found.log_likelihood

    def _handicapped(self, thetas: np.ndarray, update: int) -> np.ndarray:
        """Make each of many states easier or harder to enter, at random and less and less.

        Like dropout, this lets idle states take work from busy ones, and the model then generalises better.
        """
        problem, d = self.problem, self.problem.base.num_states
        if d <= _TOO_FEW_TO_HANDICAP or not problem.is_symbolic or problem.settings.start is not None:
            return thetas
        spread = _EARLY_HANDICAP * (1 - self.progress[update])
        handicaps = np.random.default_rng([problem.settings.seed, update]).normal(0, spread, d)
        thetas = thetas.copy()
        for theta in thetas:
            problem.space.layout.unpack(theta).transition[:] += handicaps
        return thetas
