"""`fit`."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from hmmfix.learn import baseline, naming
from hmmfix.learn.course import Course
from hmmfix.learn.problem import Problem, total_log_likelihood
from hmmfix.learn.result import Fit
from hmmfix.learn.schedule import Schedule
from hmmfix.learn.settings import Prior, Settings
from hmmfix.model import HMM
from hmmfix.storage import PathLike


def fit(
    obs: Any,
    num_states: int,
    lengths: Any = None,
    emission: Any = "auto",
    method: str = "auto",
    seed: int = 0,
    *,
    start: HMM | None = None,
    starts: int | None = None,
    frozen: Collection[str] = (),
    stationary: bool = False,
    prior: Prior | None = None,
    labels: Any = None,
    validation: Any = None,
    alphabet: Any = None,
    unknown: str | None = None,
    components: int = 2,
    layers: int = 8,
    optimizer: Any = None,
    polish: bool = True,
    max_iterations: int | None = None,
    tolerance: float = 1e-8,
    checkpoint: PathLike | None = None,
    progress: Callable[[str, int, int], Any] | None = None,
) -> Fit:
    """Fit a model by maximum likelihood, from many varied starts. The same seed gives the same model.

    Args:
        obs: One sequence, a padded batch with `lengths`, or a list of sequences. A 2-D array of reals
            is one sequence of vectors.
        emission: "categorical", "gaussian", "gaussian-full", "gaussian-tied", "gaussian-mixture",
            "poisson" or "bernoulli"; a list or dict of these, one a column; or "auto".
        method: "em", "stepwise" (EM on mini-batches), "gradient", "unrolled" (the gradient through
            layers of N), or "auto", which picks one of the first two by size.
        start: The one model to begin from. It sets the family and the order of states; its zeros stay.
        starts: How many starts to try. By default, as many as a fixed amount of work allows.
        frozen: Parts of `start` to keep: "initial", "transition", "emission", "means", "covariances".
        stationary: Whether to tie the initial law to the chain's stationary law.
        prior: Dirichlet and sticky priors.
        labels: The states where they are known, as numbers or names, shaped like `obs`; -1 or None elsewhere.
        validation: Held-out observations. The model that scores best on them along the way is returned.
        alphabet: The symbols' labels in order; by default, those in `obs`, sorted.
        unknown: A label that stands for any outside the alphabet, which are otherwise an error.
        components: The number of Gaussians in each state of a mixture.
        layers: The number of layers that "unrolled" differentiates through.
        optimizer: An optax optimiser, for "gradient" and "unrolled".
        polish: Whether a method that uses mini-batches ends on the exact likelihood of all the data.
        max_iterations: The most updates of any one start in a phase.
        tolerance: The gain, in nats an observation, under which a fit has converged.
        checkpoint: A file in which the fit is kept as it goes, and from which it resumes.
        progress: Called with a description, the work done, and the most work there can be.
    """
    options = dict(locals())
    del options["obs"], options["lengths"]
    return solve(Problem(obs, lengths, Settings(**options)))


def solve(problem: Problem) -> Fit:
    schedule = Schedule(problem)
    course = Course(problem, schedule.stages())
    state = course.run()
    leader = state.pool.take(state.pool.best)
    is_early = state.held_out_theta is not None and not np.array_equal(state.held_out_theta, leader.theta)
    model = problem.finish(state.held_out_theta if is_early else leader.theta)
    log_likelihood = total_log_likelihood(model, problem.batch)
    converged = bool(leader.converged) and not is_early and not course.was_interrupted
    if course.was_interrupted:
        status = "interrupted"
    elif leader.collapses and not is_early:
        status = "collapsed"
    elif problem.space.counts.unpack(leader.counts).visits.min() < 0.5:
        status = "unused state"
    elif baseline.is_no_better(problem, log_likelihood):
        status = "no better than one state"
    elif is_early or (state.setbacks and not converged):
        status = "stopped early"
    else:
        status = "converged" if converged else "out of iterations"
    return Fit(
        model=model,
        log_likelihood=log_likelihood,
        converged=converged,
        status=status,
        family=naming.name_of(model.emission),
        method=schedule.method,
        starts=state.starts,
        starts_agreed=state.agreed,
        num_observations=problem.num_observations,
        num_parameters=problem.num_parameters,
        history=state.history,
        state_names=problem.state_names,
    )
