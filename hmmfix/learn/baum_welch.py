"""Baum-Welch, sped up by extrapolation (Varadhan and Roland's SQUAREM)."""

import dataclasses
from collections.abc import Callable

import numpy as np

from hmmfix import engine
from hmmfix.learn import tuning
from hmmfix.learn.candidates import Candidates, importance
from hmmfix.learn.objectives import Exact
from hmmfix.learn.runner import Run

# What takes candidates a few E-steps further. By default, `cycle`.
Advance = Callable[[Exact, Candidates], Candidates]


def baum_welch(run: Run, phase: str, exact: Exact, passes: int, advance: Advance | None = None) -> None:
    """Improve the best candidate until it converges, or for about this many E-steps."""
    max_iterations = run.settings.max_iterations
    for _ in run.steps(phase, _cycles(passes, max_iterations), tuning.PATIENCE_OF_EM):
        best = run.candidates.ranking()[:1]
        if not run.candidates.can_move(max_iterations)[best[0]]:
            break
        run.record(run.candidates.put(best, (advance or cycle)(exact, run.candidates.take(best))))


def verify(run: Run, phase: str, exact: Exact, passes: int, advance: Advance | None = None) -> None:
    """Check a converged fit against the uncut data. If the windows' messages had not settled, go on uncut."""
    problem, uncut = run.problem, dataclasses.replace(exact, is_uncut=True)
    for step, _ in run.steps(phase, _cycles(passes, run.settings.max_iterations), tuning.PATIENCE_OF_EM):
        best = run.candidates.leaders()
        if step and best.can_move(run.settings.max_iterations)[0]:
            run.record((advance or cycle)(uncut, best))
            continue
        if step or not best.converged[0] or not problem.windows.continues.any():
            break
        if (found := exact.score(best.theta[0])) is None:
            found = engine.total_log_likelihood(problem.in_users_dtype(best.theta[0]), problem.data)
        if abs(found - best.log_likelihood[0]) < problem.margin:
            break
        run.record(uncut.begin(best.theta))


def _cycles(passes: int, max_iterations: int | None) -> int:
    # The last E-steps before a limit on iterations are taken one at a time.
    return -(-passes // 3) + 2 * bool(max_iterations)


def em_iteration(exact: Exact, candidates: Candidates) -> Candidates:
    """Take the M-step that the last E-step called for, and then the next E-step."""
    stepped, problem = exact.evaluate(candidates, candidates.onward), exact.problem
    if problem.base.emission.has_m_step and problem.base.dynamics.has_m_step:
        return stepped
    for _ in range(tuning.MOST_HALVINGS):  # A step of Newton's method can overshoot.
        if not len(worse := np.flatnonzero(stepped.objective < candidates.objective - problem.margin)):
            break
        halfway = (candidates.theta[worse] + stepped.theta[worse]) / 2
        stepped = stepped.put(worse, exact.evaluate(candidates.take(worse), halfway))
    return stepped


def cycle(exact: Exact, candidates: Candidates) -> Candidates:
    """Take a step of EM, and then a longer one if that does better. It costs three E-steps."""
    problem, settings = exact.problem, exact.problem.settings
    stepped = em_iteration(exact, candidates)
    if problem.is_counted:  # The counts are final as soon as the windows have told each other their states.
        return stepped._replace(converged=abs(stepped.onward - stepped.theta).max(1) < 1e-6)
    if stepped.iterations.max() + 2 <= (settings.max_iterations or np.inf):
        stepped = _extrapolated(exact, candidates, stepped)
    gains = np.column_stack([candidates.gains[:, 1:], abs(stepped.objective - candidates.objective)])
    rounding = 4 * np.finfo(exact.semiring.dtype).eps
    enough = max(settings.tolerance, rounding) * problem.num_observations
    return stepped._replace(gains=gains, converged=gains.sum(1) <= enough)


def _extrapolated(exact: Exact, before: Candidates, stepped: Candidates) -> Candidates:
    problem, weight = exact.problem, importance(stepped.theta)
    first = stepped.theta - before.theta
    bend = stepped.onward - stepped.theta - first
    length = np.sqrt((weight * first**2).sum(1) / ((weight * bend**2).sum(1) + 1e-300))
    length = np.clip(length, 1, before.reach)[:, None]
    leap = np.clip(
        2 * (length - 1) * first + (length**2 - 1) * bend, -tuning.LONGEST_LEAP, tuning.LONGEST_LEAP
    )
    leapt = exact.evaluate(stepped, np.maximum(stepped.onward + leap * problem.movable, problem.lowest))
    # A plain step afterwards damps whatever the leap overshot.
    leapt = exact.evaluate(
        leapt, np.where(np.isfinite(leapt.objective)[:, None], leapt.onward, stepped.onward)
    )

    is_better = leapt.objective >= stepped.objective
    reach = np.where(length[:, 0] < before.reach, before.reach, 3 * before.reach)
    reach = np.where(is_better, reach, np.maximum(length[:, 0] / 3, 1))
    worse = np.flatnonzero(~is_better)
    chosen = leapt.put(worse, stepped.take(worse)) if len(worse) else leapt
    return chosen._replace(reach=reach, iterations=leapt.iterations)
