"""Baum-Welch on many starts, sped up by extrapolation, with the losers dropped early."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from hmmfix.learn import families, starts
from hmmfix.learn.pool import Pool, Stage, margin, weights
from hmmfix.learn.problem import total_log_likelihood
from hmmfix.learn.space import decode

# A start is dropped once this many times its recent gains would not bring it level with the best.
_OPTIMISM = 30
_FINALISTS = 3
# From this step on, the race also ends once that many have converged on the best fit.
_LATE = 30
# No coordinate is extrapolated by more, so that a probability on its way to zero can still return.
_LONGEST_LEAP = 3.0


@dataclass(frozen=True)
class Begin(Stage):
    count: int

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool:
        pool = self.begun(starts.varied(self.problem, self.count, self.expectation.lanes, rng))
        if not np.isfinite(pool.objective).any():
            raise ValueError(
                "the observations are impossible under the start, given its zeros and any labels"
            )
        return pool


@dataclass(frozen=True)
class Carry(Stage):
    """Take the best few on to other windows, or to another method."""

    count: int

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool:
        return self.begun(pool.theta[pool.ranking()[: self.count]])


@dataclass(frozen=True)
class Race(Stage):
    """Run the most promising starts, fewer and fewer, for at most `passes` E-steps in all."""

    passes: int
    generation: int = 0

    @property
    def steps(self) -> int:
        return min(self.passes // 3 + 2, 40 if self.generation else 100)

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool | None:
        entrants = pool.generation == self.generation
        if pool.iterations[entrants].sum() >= self.passes:
            return None
        ranking = pool.ranking()
        best = ranking[0]
        is_level = pool.converged & (abs(pool.objective - pool.objective[best]) <= margin(self.problem))
        if step >= _LATE and is_level.sum() >= _FINALISTS:
            return None
        with np.errstate(invalid="ignore"):
            hope = pool.objective + _OPTIMISM * pool.gains.sum(1) + margin(self.problem)
        has_hope = (hope >= pool.objective[best]) & (pool.collapses <= pool.collapses[best])
        places = max(int(entrants.sum() * min(1, 4 / (step + 1)) ** 1.5), _FINALISTS, self.expectation.lanes)
        running = ranking[(entrants & has_hope & self.can_move(pool))[ranking]][:places]
        return pool.put(running, self.cycle(pool.take(running))) if len(running) else None

    def can_move(self, pool: Pool) -> np.ndarray:
        most = self.problem.settings.max_iterations or np.inf
        return ~pool.converged & np.isfinite(pool.objective) & (pool.iterations < most)

    def cycle(self, pool: Pool) -> Pool:
        """Take a step of EM, and then a longer one (Varadhan and Roland's SQUAREM) if that does better."""
        settings = self.problem.settings
        stepped = self.moved(pool, pool.onward)
        if stepped.iterations.max() + 2 <= (settings.max_iterations or np.inf):
            stepped = self._extrapolated(pool, stepped)
        gains = np.column_stack([pool.gains[:, 1:], abs(stepped.objective - pool.objective)])
        rounding = 4 * np.finfo(self.expectation.semiring.dtype).eps
        enough = max(settings.tolerance, rounding) * self.problem.num_observations
        return stepped._replace(gains=gains, converged=gains.sum(1) <= enough)

    def _extrapolated(self, pool: Pool, stepped: Pool) -> Pool:
        first = stepped.theta - pool.theta
        bend = stepped.onward - stepped.theta - first
        weight = weights(stepped.theta)
        length = np.sqrt((weight * first**2).sum(1) / ((weight * bend**2).sum(1) + 1e-300))
        length = np.clip(length, 1, pool.reach)[:, None]
        leap = 2 * (length - 1) * first + (length**2 - 1) * bend
        target = stepped.onward + np.clip(leap, -_LONGEST_LEAP, _LONGEST_LEAP) * self.problem.free
        leapt = self.moved(stepped, np.maximum(target, self.problem.lowest))
        # A plain step afterwards damps whatever the leap overshot.
        leapt = self.moved(
            leapt, np.where(np.isfinite(leapt.objective)[:, None], leapt.onward, stepped.onward)
        )
        is_better = leapt.objective >= stepped.objective
        reach = np.where(length[:, 0] < pool.reach, pool.reach, 3 * pool.reach)
        reach = np.where(is_better, reach, np.maximum(length[:, 0] / 3, 1))
        worse = np.flatnonzero(~is_better)
        chosen = leapt.put(worse, stepped.take(worse)) if len(worse) else leapt
        return chosen._replace(reach=reach, iterations=leapt.iterations)


@dataclass(frozen=True)
class Polish(Race):
    """Run the best start until it converges."""

    patience = 4

    @property
    def steps(self) -> int:
        return -(-self.passes // 3) + 2 * bool(self.problem.settings.max_iterations)

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool | None:
        best = pool.ranking()[:1]
        return pool.put(best, self.cycle(pool.take(best))) if self.can_move(pool)[best[0]] else None


@dataclass(frozen=True)
class Verify(Polish):
    """Check the windows against the engine. If their messages have not settled, polish without them."""

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool | None:
        problem, best = self.problem, pool.best
        exact = Polish(self.phase, problem, dataclasses.replace(self.expectation, is_exact=True), self.passes)
        if step:
            return exact.advance(pool, step, rng)
        if not pool.converged[best] or not problem.windows.continues.any():
            return None
        model = families.rebuild(
            decode(problem.space, pool.theta[best]), families.Units.none(problem.base.emission)
        )
        if abs(total_log_likelihood(model, problem.data) - pool.log_likelihood[best]) < margin(problem):
            return None
        return exact.begun(pool.theta[[best]])
