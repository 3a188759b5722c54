"""Learning from mini-batches of windows: the loop that all such methods share, and stepwise EM."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array

from hmmfix.backend import on_cpu
from hmmfix.learn import tuning
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import Space, in_lanes, pack
from hmmfix.learn.objectives import Exact, Unrolled
from hmmfix.learn.resident import Rounds
from hmmfix.learn.runner import Run

# From the candidates, a mini-batch's windows and the update's number, to the candidates after the update and
# the mini-batch's log-likelihoods before it.
Learner = Callable[[Candidates, np.ndarray, int], tuple[Candidates, np.ndarray]]


def progress_of(batch_sizes: np.ndarray) -> np.ndarray:
    """Return the share of the work that is done before each update."""
    return (np.cumsum(batch_sizes) - batch_sizes) / batch_sizes.sum()


def _play(
    learn: Learner, batches: dict[int, np.ndarray], candidates: Candidates
) -> tuple[Candidates, np.ndarray]:
    total = np.zeros(len(candidates.theta))
    for update, index in batches.items():
        candidates, log_likelihoods = learn(candidates, index, update)
        total = log_likelihoods + total
    return candidates, total


def by_mini_batches(
    run: Run, phase: str, objective: Exact | Unrolled, rounds: Rounds, learn: Learner
) -> None:
    """Take an update for each batch size, in rounds. Every other round halves the candidates."""
    batch_sizes, windows, lanes = rounds.batch_sizes, objective.windows, 0
    most = min(tuning.ROUNDS, len(batch_sizes))
    round_of = ((progress_of(batch_sizes) + 1e-12) * most).astype(int)
    for step, rng in run.steps(phase, most, tuning.PATIENCE_OF_MINI_BATCHES):
        count = len(run.candidates.theta)
        candidates = run.candidates.leaders(count if step < 2 or step % 2 else -(-count // 2))
        if not step:  # The candidates were evaluated on a subset of the windows, or by another objective.
            statistics = candidates.statistics * windows.count / candidates.messages.shape[2]
            candidates = candidates._replace(messages=objective.fresh_messages(count), statistics=statistics)
        batches, order, lanes = {}, np.zeros(0, int), max(lanes, count)
        for update in np.flatnonzero(round_of == step).tolist():
            size = batch_sizes[update]
            order = rng.permutation(windows.count) if len(order) < size else order
            batches[update], order = np.sort(order[:size]), order[size:]
        candidates, total = rounds.run(functools.partial(_play, learn, batches), candidates, lanes)
        seen = sum(windows.seen[index].sum() for index in batches.values())
        if seen:
            estimate = np.where(np.isfinite(total), total, -np.inf) * run.problem.num_observations / seen
            candidates = candidates._replace(log_likelihood=estimate, objective=estimate)
        run.record(candidates)


def stepwise_em(run: Run, phase: str, exact: Exact, batch_sizes: np.ndarray) -> None:
    """EM on running statistics, into which each mini-batch's are blended with a falling weight."""
    problem, work_left = run.problem, 1 - progress_of(batch_sizes)
    rounds = Rounds(batch_sizes, not on_cpu())
    given_priors = rounds.placed(problem.priors)

    def learn(candidates: Candidates, index: np.ndarray, update: int) -> tuple[Candidates, np.ndarray]:
        left, scale, d = work_left[update], exact.windows.count / len(index), problem.num_states
        found = exact.expect(_handicapped(exact, candidates.theta, update, left), candidates.messages, index)
        # The last weights average over about one pass, which is all the data has to tell.
        weight = max(0.7 * left**1.5, 1 / scale)
        fresh = found.statistics.__array_namespace__().nan_to_num(found.statistics)
        statistics = (1 - weight) * candidates.statistics + weight * scale * fresh
        # What a few mini-batches happen to lack must not die out, so early updates are smoothed more.
        more, priors = (
            tuning.EARLY_SMOOTHING * left**2 * (1 - 1 / scale) * problem.num_observations / d,
            given_priors,
        )
        priors = priors._replace(transition=priors.transition + more / d, smoothing=priors.smoothing + more)
        moved = exact.update(candidates.theta, statistics, priors)
        candidates = candidates._replace(theta=moved.onward, statistics=statistics, collapses=moved.collapses)
        return candidates, found.log_likelihood

    by_mini_batches(run, phase, exact, rounds, learn)


def _handicapped(exact: Exact, thetas: np.ndarray, update: int, work_left: float) -> np.ndarray:
    """Make each of many states easier or harder to enter, at random and less and less.

    Like dropout, this lets idle states take work from busy ones, and the model then generalises better.
    """
    problem, d = exact.problem, exact.problem.num_states
    is_symbolic = problem.base.emission.as_categorical() and problem.base.dynamics.has_one_matrix
    if d <= tuning.TOO_FEW_TO_HANDICAP or not is_symbolic or problem.settings.start is not None:
        return thetas
    handicaps = np.random.default_rng([problem.settings.seed, update]).normal(
        0, tuning.EARLY_HANDICAP * work_left, d
    )
    if isinstance(thetas, jax.Array):
        return in_lanes(_with_handicaps, problem.space, exact.lanes, (thetas,), handicaps)
    thetas = thetas.copy()
    for theta in thetas:
        problem.space.parameters.unpack(theta).transition[:] += handicaps
    return thetas


def _with_handicaps(space: Space, theta: Array, handicaps: Array) -> Array:
    params = space.parameters.unpack(theta)
    return pack(params.evolve(transition=params.transition + handicaps[None]))
