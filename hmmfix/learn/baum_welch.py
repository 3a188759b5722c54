"""Baum-Welch, sped up by extrapolation (Varadhan and Roland's SQUAREM)."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from hmmfix import engine
from hmmfix.backend import on_cpu
from hmmfix.data.arrays import namespace
from hmmfix.learn import tuning
from hmmfix.learn.candidates import Candidates, compiled_on_device, importance
from hmmfix.learn.objectives import Exact
from hmmfix.learn.resident import Kept
from hmmfix.learn.runner import Run

# What takes candidates a few E-steps further. By default, `cycle`.
Advance = Callable[[Exact, Candidates], Candidates]


@contextlib.contextmanager
def advancing(run: Run, exact: Exact, advance: Advance | None) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield what ends a step by advancing some of the candidates. An accelerator keeps them meanwhile."""
    if advance or on_cpu() or exact.is_uncut:
        step = advance or cycle
        yield lambda rows: run.record(run.candidates.put(rows, step(exact, run.candidates.take(rows))))
        return
    kept = Kept(run, functools.partial(cycle, exact), exact.lanes)
    try:
        yield lambda rows: run.record(kept.advanced(rows))
    finally:
        kept.bring_back()


def baum_welch(run: Run, phase: str, exact: Exact, passes: int, advance: Advance | None = None) -> None:
    """Improve the best candidate until it converges, or for about this many E-steps."""
    max_iterations = run.settings.max_iterations
    with advancing(run, exact, advance) as step:
        for _ in run.steps(phase, _cycles(passes, max_iterations), tuning.PATIENCE_OF_EM):
            best = run.candidates.ranking()[:1]
            if not run.candidates.can_move(max_iterations)[best[0]]:
                break
            step(best)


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
        is_worse, halfway = _overshoot(candidates, stepped, problem.margin)
        if not len(worse := np.flatnonzero(np.asarray(is_worse))):
            break
        if isinstance(halfway, jax.Array):  # There all lanes run in any case.
            stepped = exact.evaluate(candidates, halfway).where(is_worse, stepped)
        else:
            stepped = stepped.put(worse, exact.evaluate(candidates.take(worse), halfway[worse]))
    return stepped


@compiled_on_device
def _overshoot(before: Candidates, stepped: Candidates, margin: float) -> tuple[np.ndarray, np.ndarray]:
    return stepped.objective < before.objective - margin, (before.theta + stepped.theta) / 2


def cycle(exact: Exact, candidates: Candidates, iterations: int | None = None) -> Candidates:
    """Take a step of EM, and then a longer one if that does better. It costs three E-steps.

    `iterations` is the most that any of them has had, which spares asking a device.
    """
    problem, settings = exact.problem, exact.problem.settings
    iterations = candidates.iterations.max() if iterations is None else iterations
    stepped = em_iteration(exact, candidates)
    if problem.is_counted:  # The counts are final as soon as the windows have told each other their states.
        return stepped._replace(converged=abs(stepped.onward - stepped.theta).max(1) < 1e-6)
    if iterations + 3 <= (settings.max_iterations or np.inf):
        length, thetas = _leap(candidates, stepped, problem.movable, problem.lowest)
        leapt = exact.evaluate(stepped, thetas)
        # A plain step afterwards damps whatever the leap overshot.
        stepped = _better(stepped, exact.evaluate(leapt, _onward(leapt, stepped)), length)
    rounding = 4 * np.finfo(exact.semiring.dtype).eps
    enough = max(settings.tolerance, rounding) * problem.num_observations
    gains, converged = _gains(candidates, stepped, float(enough))
    return stepped._replace(gains=gains, converged=converged)


@compiled_on_device
def _leap(
    before: Candidates, stepped: Candidates, movable: np.ndarray, lowest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length of each extrapolation, and where it ends."""
    xp, weight = namespace(before), importance(stepped.theta)
    first = stepped.theta - before.theta
    bend = stepped.onward - stepped.theta - first
    ratio = (weight * first**2).sum(1) / ((weight * bend**2).sum(1) + 1e-300)
    length = xp.sqrt(ratio).clip(1, before.reach)[:, None]
    leap = (2 * (length - 1) * first + (length**2 - 1) * bend).clip(-tuning.LONGEST_LEAP, tuning.LONGEST_LEAP)
    return length[:, 0], xp.maximum(stepped.onward + leap * movable[None], lowest[None])


@compiled_on_device
def _onward(leapt: Candidates, stepped: Candidates) -> np.ndarray:
    xp = namespace(leapt)
    return xp.where(xp.isfinite(leapt.objective)[:, None], leapt.onward, stepped.onward)


@compiled_on_device
def _better(stepped: Candidates, leapt: Candidates, length: np.ndarray) -> Candidates:
    """Keep the leaps that did better, and let those reach further. A step that is in doubt stays so."""
    xp = namespace(leapt)
    is_better = (leapt.objective >= stepped.objective) & ~xp.isnan(stepped.log_likelihood)
    reach = xp.where(length < stepped.reach, stepped.reach, 3 * stepped.reach)
    reach = xp.where(is_better, reach, xp.maximum(length / 3, 1))
    return leapt.where(is_better, stepped)._replace(reach=reach, iterations=leapt.iterations)


@compiled_on_device
def _gains(before: Candidates, after: Candidates, enough: float) -> tuple[np.ndarray, np.ndarray]:
    gains = namespace(before).column_stack([before.gains[:, 1:], abs(after.objective - before.objective)])
    return gains, gains.sum(1) <= enough
