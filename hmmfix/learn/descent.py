"""Fitting by gradients: an optax optimiser on either objective, and L-BFGS to finish on the exact one."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import optax
import scipy.optimize
from jaxtyping import Array

from hmmfix.backend import on_cpu
from hmmfix.engine.tile import Rows
from hmmfix.learn import tuning
from hmmfix.learn.candidates import Candidates, importance
from hmmfix.learn.coordinates import Packing, Space, in_lanes, pack
from hmmfix.learn.objectives import Exact, LayeredLoss, Unrolled
from hmmfix.learn.resident import Rounds
from hmmfix.learn.runner import Run
from hmmfix.learn.stochastic import by_mini_batches


@functools.cache
def _default_optimizer(updates: int) -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(tuning.LEARNING_RATE, updates, alpha=0.01)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))


class _Optimiser(NamedTuple):
    """An optax optimiser on flat vectors. It sees the parameters as `to_unconstrained` gives them."""

    space: Space
    optax: optax.GradientTransformation
    loss: LayeredLoss | None  # For a line search.

    def first_state(self, theta: Array) -> Array:
        return pack(self.optax.init(self.space.parameters.unpack(theta)))

    def step(
        self, theta: Array, flat_state: Array, gradient: Array, rows: Rows | None, seen: Array
    ) -> tuple[Array, Array]:
        params, slopes = self.space.parameters.unpack(theta), self.space.parameters.unpack(gradient)
        like = jax.eval_shape(self.optax.init, params)
        state = jax.tree.map(
            lambda flat, leaf: flat.astype(leaf.dtype), Packing.of(like).unpack(flat_state), like
        )
        more = {"grad": slopes}
        try:
            updates, state = optax.with_extra_args_support(self.optax).update(slopes, state, params, **more)
        except TypeError as error:
            if (loss := self.loss) is None or rows is None:
                raise ValueError(
                    f"this optimizer needs more than a gradient, as a line search does: {error}"
                ) from None

            def value(params: optax.Params) -> Array:
                return loss.nats(pack(params), rows)[0] / seen

            updates, state = self.optax.update(
                slopes, state, params, value=value(params), value_fn=value, **more
            )
        return pack(updates), pack(state)


def descend(run: Run, phase: str, objective: Exact | Unrolled, batch_sizes: np.ndarray) -> None:
    """Follow the objective's gradient on mini-batches."""
    problem, chosen = run.problem, run.settings.optimizer or _default_optimizer(len(batch_sizes))
    optimiser = _Optimiser(problem.space, chosen, getattr(objective, "loss", None))
    # After a pass over all the windows, the host redoes the candidates that are in doubt.
    is_whole = isinstance(objective, Exact) and batch_sizes[0] == objective.windows.count
    rounds = Rounds(batch_sizes, not (on_cpu() or is_whole))
    movable, lowest = rounds.placed((problem.movable[None], problem.lowest[None]))

    def learn(candidates: Candidates, index: np.ndarray, update: int) -> tuple[Candidates, np.ndarray]:
        theta, state = candidates.theta, candidates.optimizer_state
        state = state if update else in_lanes(_Optimiser.first_state, optimiser, 1, (theta,))
        slope, seen = objective.slope(candidates, index), max(objective.windows.seen[index].sum(), 1)
        xp = slope.gradient.__array_namespace__()
        gradient = xp.where(xp.isfinite(slope.gradient).all(1, keepdims=True) & movable, slope.gradient, 0)
        change, state = in_lanes(
            _Optimiser.step, optimiser, objective.lanes, (theta, state, gradient, slope.rows), seen
        )
        theta = xp.maximum(theta + xp.where(movable, change, 0), lowest)
        moved = candidates._replace(theta=theta, optimizer_state=state, collapses=slope.collapses)
        return moved, slope.log_likelihood

    by_mini_batches(run, phase, objective, rounds, learn)


def quasi_newton(run: Run, phase: str, exact: Exact, passes: int) -> None:
    """Run L-BFGS on all the data, and restart it until a whole run gains nothing."""
    problem, restarts = run.problem, max(passes // 100, 2)
    for _ in run.steps(phase, restarts, tuning.PATIENCE_OF_LBFGS):
        start = run.candidates.leaders()
        if start.converged[0]:
            break
        best = _minimise(exact, start, passes // restarts) if problem.movable.any() else start
        enough = run.settings.tolerance * problem.num_observations
        run.record(best._replace(converged=best.objective - start.objective <= enough))


def _minimise(exact: Exact, start: Candidates, passes: int) -> Candidates:
    problem, movable, latest, best = exact.problem, exact.problem.movable, start, start
    unit = 1 / np.sqrt(np.maximum(importance(start.theta[0, movable]), 1e-4))

    def loss(shift: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest, best
        theta = start.theta.copy()
        theta[0, movable] += unit * shift
        # A line search needs one value at one point, so the windows' messages get time to settle.
        for _ in range(1 + problem.windows.continues.any()):
            latest = exact.evaluate(latest, theta)
        if not np.isfinite(latest.objective[0]):
            latest = best
            return 1 - start.objective[0] / problem.num_observations, np.zeros_like(shift)
        best = latest if latest.objective[0] > best.objective[0] else best
        slope = latest.onward[0, movable] * unit
        return -latest.objective[0] / problem.num_observations, -slope / problem.num_observations

    bounds = scipy.optimize.Bounds(
        np.maximum(problem.lowest - start.theta[0], -10)[movable] / unit, 10 / unit
    )
    options = {"maxfun": passes, "ftol": 1e-14, "gtol": 1e-10}
    scipy.optimize.minimize(
        loss, np.zeros(len(unit)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return best
