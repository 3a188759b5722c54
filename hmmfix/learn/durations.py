"""Fitting explicit durations in stages, each started from the last: geometric, negative binomial, free.

The plain chain gets the whole search among local optima, since its steps are far cheaper.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hmmfix.learn.problem import Problem
from hmmfix.learn.result import Fit
from hmmfix.sizes import round_up
from hmmfix.transitions.durations import Durations
from hmmfix.transitions.negative_binomial_durations import NegativeBinomialDurations, ages_needed

MOST_AGES = 4096
# The shares of visits that are left to the geometric tail. Free hazards out there would have no data.
_TAIL, _FREE_TAIL = 1e-4, 1e-2
_MOST_EXTENSIONS = 3


def fit_durations(problem: Problem, solve: Callable[[Problem], Fit]) -> Fit:
    """Fit the plain chain that `problem` describes, and then the durations that its settings ask for."""
    settings, steps = problem.settings, problem.batch.longest
    fit = plain = solve(problem.revised(replace(settings, durations=None, checkpoint=None)))
    if fit.status == "interrupted":
        return fit

    def refitted(law: NegativeBinomialDurations | Durations) -> Fit:
        is_asked = law.duration_name == settings.durations
        stage = settings.starting_from(fit.model.evolve(dynamics=law))
        return solve(problem.revised(replace(stage, checkpoint=settings.checkpoint if is_asked else None)))

    jumps, means = _jumps_and_means(plain.model.dynamics.matrix().on_host(), steps)
    is_left = np.diagonal(jumps) == 0
    if (longest := means[is_left].max(initial=0)) > MOST_AGES / 2:
        raise ValueError(
            f"visits to a state last {longest:,.0f} steps on average, but durations are fitted only up to "
            f"{MOST_AGES // 2:,}: average the observations over windows, or fit the plain chain"
        )
    # A geometric law is a negative binomial one however it is cut, so this start is the plain fit itself.
    law = NegativeBinomialDurations.near(jumps, means, np.sqrt(means**2 - means), _ages(3 * longest, steps))
    for _ in range(_MOST_EXTENSIONS):
        fit = refitted(law)
        law = fit.model.dynamics  # type: ignore[assignment]
        needed = _ages(ages_needed(law.means[is_left], law.deviations[is_left], _TAIL), steps)
        if needed <= law.longest or fit.status == "interrupted":
            break
        law = law.evolve(longest=needed)
    if settings.durations == Durations.duration_name and fit.status != "interrupted":
        fit = refitted(_freed(law))
    return replace(fit, starts=plain.starts, starts_agreed=plain.starts_agreed)


def _ages(reach: float, steps: int) -> int:
    return min(round_up(max(min(int(reach), steps), 8), 2), MOST_AGES)


def _jumps_and_means(matrix: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    others = matrix * (1 - np.eye(len(matrix)))
    leaving = others.sum(1, keepdims=True)
    jumps = np.where(leaving > 0, others / np.where(leaving > 0, leaving, 1), np.eye(len(matrix)))
    return jumps, np.clip(1 / np.maximum(leaving[:, 0], 1 / steps), 1.01, None)


def _freed(law: NegativeBinomialDurations) -> Durations:
    """Give each state a hazard of its own for each age that many of its visits reach."""
    probs = law.probabilities(law.longest)
    survival = 1 - np.cumsum(probs, 1) + probs
    hazards = np.clip(probs / np.maximum(survival, _FREE_TAIL**2), 1e-4, 0.99)
    ages = np.count_nonzero(survival >= _FREE_TAIL, 1)
    return Durations(
        law._jumps.on_host(), hazards=[row[:count] for row, count in zip(hazards, ages, strict=True)]
    )
