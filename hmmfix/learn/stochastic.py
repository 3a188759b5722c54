"""Stages that learn from mini-batches, and the first of them: stepwise EM."""

from dataclasses import dataclass

import numpy as np

from hmmfix.learn.pool import Pool, Stage

_ROUNDS = 28


@dataclass(frozen=True)
class Stochastic(Stage):
    """`updates` steps on `batch` windows each, in rounds. After the first rounds, the starts are halved."""

    updates: int
    batch: int
    is_final = True

    @property
    def steps(self) -> int:
        return min(_ROUNDS, self.updates)

    def learn(self, pool: Pool, index: np.ndarray, update: int) -> tuple[Pool, np.ndarray]:
        """Return the pool after one update, and the log-likelihoods of the windows before it."""
        raise NotImplementedError

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool:
        kept = len(pool.theta) if step < 2 or step % 2 else -(-len(pool.theta) // 2)
        pool = pool.take(pool.ranking()[:kept])
        seen = self.expectation.windows.seen
        if pool.messages.shape[2] != len(seen):  # The pool comes from a subset of these windows.
            messages = self.expectation.fresh_messages(kept, self.problem.base.num_states)
            pool = pool._replace(messages=messages, counts=pool.counts * len(seen) / pool.messages.shape[2])
        size, order = min(self.batch, len(seen)), np.zeros(0, int)
        total, count = np.zeros(kept), 0
        for update in range(step * self.updates // self.steps, (step + 1) * self.updates // self.steps):
            order = rng.permutation(len(seen)) if len(order) < size else order
            index, order = np.sort(order[:size]), order[size:]
            pool, log_likelihoods = self.learn(pool, index, update)
            total, count = total + log_likelihoods, count + seen[index].sum()
        estimate = (
            np.where(np.isfinite(total), total, -np.inf) * self.problem.num_observations / max(count, 1)
        )
        return pool._replace(log_likelihood=estimate, objective=estimate)


@dataclass(frozen=True)
class Stepwise(Stochastic):
    """EM on running statistics, into which each mini-batch's are blended with a falling weight."""

    def learn(self, pool: Pool, index: np.ndarray, update: int) -> tuple[Pool, np.ndarray]:
        found = self.expectation.some(pool.theta, pool.messages, index)
        scale = len(self.expectation.windows.lengths) / len(index)
        # The last weights average over about one pass, which is all the data has to tell.
        weight = max(0.7 * (1 - update / self.updates) ** 1.5, 1 / scale)
        counts = (1 - weight) * pool.counts + weight * scale * np.nan_to_num(found.counts)
        step = self.update(pool.theta, counts)
        return pool._replace(theta=step.onward, counts=counts, collapses=step.collapses), found.log_likelihood
