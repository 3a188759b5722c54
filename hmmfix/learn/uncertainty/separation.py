"""Naming the states that separate their data, so that the likelihood has no peak at finite coefficients."""

import math

import numpy as np

from hmmfix import engine
from hmmfix.engine import verbs
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.problem import Problem


def describe(problem: Problem, best: Candidates) -> str | None:
    """Return a message that names each such state and its covariates, if there are any."""
    if not problem.has_regressors:
        return None
    theta, steps = best.theta[0], problem.sample_steps
    base = problem.space.decode(theta)
    if problem.by_gradient:  # Its statistics hold no information about the emission.
        found = engine.expected_statistics(verbs.Expect(), base, problem.data)[1]
    else:
        found = problem.space.statistics.unpack(best.statistics[0])
    width, order = math.prod(base.emission.step_shape), problem.order_of_states(theta)
    numbers = np.arange(problem.num_states) if order is None else np.argsort(order)
    parts = [
        ("observations", base.emission, found.emission, steps[:, :width], problem.frozen.emission),
        (
            "moves",
            base.dynamics,
            found.transition,
            steps[:, width:][:, : base.dynamics.regressors.width],
            problem.frozen.transition,
        ),
    ]
    causes = [
        f"{'every state' if state is None else f'state {numbers[state]}'} separates its {what}"
        + (f" by {' and '.join(map(repr, terms))}" if terms else ", which are all alike")
        for what, part, statistics, values, frozen in parts
        if "coefficients" not in {name.rpartition(".")[2] for name in frozen}
        for state, terms in part.separated(statistics, values)
    ]
    if not causes:
        return None
    return (
        f"{'; '.join(sorted(causes))}. Some fitted probabilities are 0 or 1, and the coefficients have no "
        "finite estimate: use fewer covariates or states, share the coefficients, or get more data"
    )
