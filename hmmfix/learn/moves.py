"""Ways out of a local optimum: merge two states that do one job, and split one that does two."""

from dataclasses import dataclass

import jax
import numpy as np

from hmmfix.learn.pool import Pool, Stage, margin
from hmmfix.learn.space import Counts, pack

_MERGES = 3
# A generation that gains fewer nats a parameter than this has only found another way to fit the noise.
_WORTHWHILE = 0.05


@dataclass(frozen=True)
class Propose(Stage):
    """Add `count` variants of the best start, unless the last generation failed to better it."""

    count: int
    generation: int

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool | None:
        best, problem = pool.best, self.problem
        if problem.settings.max_iterations and not pool.converged[best]:
            return None
        if self.generation > 1:
            earlier = pool.take(pool.generation < self.generation - 1)
            is_sounder = pool.collapses[best] < earlier.collapses[earlier.best]
            enough = max(margin(problem), _WORTHWHILE * min(problem.num_parameters, 1000))
            if not is_sounder and pool.objective[best] < earlier.objective[earlier.best] + enough:
                return None
        counts = problem.space.counts.unpack(pool.counts[best])
        visits = counts.visits
        moves = _moves(counts, visits, rng)[: self.count - 1]
        variants = [_loosened(counts, visits), *(_merged_and_split(counts, *move, rng) for move in moves)]
        flat = np.stack([pack(variant, np) for variant in variants])
        thetas = self.update(np.tile(pool.theta[best], (len(flat), 1)), flat).onward.copy()
        owners = self._owners()
        for theta, (_, freed, split) in zip(thetas[1:], moves, strict=True):
            apart = (owners == freed).astype(float) + (owners == split)
            theta += apart * problem.free * rng.normal(size=len(theta)) * np.exp(rng.uniform(-4, -0.5))
        return Pool(*map(np.concatenate, zip(pool, self.begun(thetas, self.generation), strict=True)))

    def _owners(self) -> np.ndarray:
        """Return the state that each coordinate belongs to, or -1 if it is shared."""
        states = self.problem.base.num_states
        return np.concatenate(
            [
                np.repeat(np.arange(states), np.prod(shape) // states)
                if shape and shape[0] % states == 0
                else np.full(np.prod(shape, dtype=int), -1)
                for shape in self.problem.space.layout.shapes
            ]
        )


def _moves(counts: Counts, visits: np.ndarray, rng: np.random.Generator) -> list[tuple[int, int, int]]:
    """List the state to keep, the one merged into it and so freed, and the one to split, likeliest first."""
    states = len(visits)
    if states < 3:
        return []
    sums = np.hstack([leaf.reshape(states, -1) for leaf in jax.tree.leaves(counts.emission)])
    means = sums / (visits[:, None] + 1e-9)
    means = np.sign(means) * np.sqrt(abs(means))
    # Ward's cost of merging is small for twins, and for a state that is hardly used.
    norms = (means**2).sum(1)
    costs = (
        (norms + norms[:, None] - 2 * means @ means.T)
        * np.outer(visits, visits)
        / (visits + visits[:, None] + 1e-9)
    )
    first, second = np.triu_indices(states, 1)
    cheapest = np.argsort(costs[first, second], kind="stable")[:_MERGES]
    ranked = []
    for rank, (kept, freed) in enumerate(zip(first[cheapest], second[cheapest], strict=True)):
        for split in range(states):
            if split != freed:
                odds = np.log(visits[split] + 1) - 2 * rank - 2 * (split == kept) + rng.gumbel()
                ranked.append((-odds, (int(kept), int(freed), split)))
    return [move for _, move in sorted(ranked)]


def _loosened(counts: Counts, visits: np.ndarray) -> Counts:
    """Reopen the first states and the transitions that EM has all but closed."""
    opened = counts.transition + (0.003 * visits[:, None] + 0.5) / len(visits)
    return counts._replace(initial=counts.initial + counts.initial.mean(), transition=opened)


def _merged_and_split(counts: Counts, kept: int, freed: int, split: int, rng: np.random.Generator) -> Counts:
    shares = np.eye(len(counts.initial))
    shares[kept] += shares[freed]
    shares[split] /= 2
    shares[freed] = shares[split]
    moved = jax.tree.map(lambda sums: np.tensordot(shares, sums, 1), counts)
    transition = moved.transition @ shares.T
    if rng.random() < 0.5:  # The two halves may be regimes of their own, or mix freely.
        halves = np.ix_([freed, split], [freed, split])
        transition[halves] *= [[1.9, 0.1], [0.1, 1.9]]
    return _loosened(moved._replace(transition=transition), transition.sum(1))
