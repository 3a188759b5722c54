"""BFGS within a trust region, for many candidates side by side. It stands in for Baum-Welch's `cycle`."""

import numpy as np

from hmmfix.learn import tuning
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.objectives import Exact

# A trust region this small, in units of `scales`, has met the likelihood's rounding errors.
_LEAST_REACH = 1e-9


def prepared(candidates: Candidates) -> Candidates:
    """Give new candidates their first inverse Hessian and trust region."""
    count, size = candidates.theta.shape
    return candidates._replace(
        optimizer_state=np.tile(np.eye(size).ravel(), (count, 1)), reach=np.ones(count)
    )


def cycle(exact: Exact, candidates: Candidates, scales: np.ndarray) -> Candidates:
    """Take a few steps. A coordinate's scale is a change that costs about half a nat an observation."""
    problem, count, size = exact.problem, *candidates.theta.shape
    seen, most = problem.num_observations, problem.settings.max_iterations or np.inf
    candidates = candidates if candidates.optimizer_state.size else prepared(candidates)
    inverse = candidates.optimizer_state.reshape(count, size, size)

    def slope(at: Candidates) -> np.ndarray:
        return np.where(np.isfinite(at.objective)[:, None], at.onward, 0) * scales / seen

    current = candidates
    for _ in range(int(min(tuning.BFGS_STEPS, most - candidates.iterations.max()))):
        wanted = np.einsum("nij,nj->ni", inverse, slope(current))
        length = abs(wanted).max(1) + 1e-300
        step = wanted * np.minimum(current.reach / length, 1)[:, None]
        tried = _evaluated(exact, current, current.theta + step * scales)
        is_better = tried.objective > current.objective
        fall = (slope(current) - slope(tried)) * np.isfinite(tried.objective)[:, None]
        inverse = _updated(inverse, step, fall, is_better)
        taken = np.minimum(length, current.reach)
        reach = np.where(is_better, np.maximum(current.reach, 2 * taken), taken / 4)
        worse = np.flatnonzero(~is_better)
        current = tried.put(worse, current.take(worse))._replace(reach=reach, iterations=tried.iterations)

    gain, enough = current.objective - candidates.objective, problem.settings.tolerance * seen
    promised = seen * np.einsum("ni,nij,nj->n", slope(current), inverse, slope(current)) / 2
    return current._replace(
        optimizer_state=inverse.reshape(count, -1),
        gains=np.column_stack([candidates.gains[:, 1:], gain]),
        converged=(gain <= enough) & ((promised <= enough) | (current.reach < _LEAST_REACH)),
    )


def _evaluated(exact: Exact, candidates: Candidates, thetas: np.ndarray) -> Candidates:
    with np.errstate(invalid="ignore"):
        if exact.windows.continues.any() and not exact.is_uncut:
            # Two values are compared, so the windows' messages get a pass in which to settle.
            candidates = candidates._replace(messages=candidates.messages.copy())
            exact.expect_all(thetas, candidates.messages)
        return exact.evaluate(candidates, thetas)


def _updated(inverse: np.ndarray, step: np.ndarray, fall: np.ndarray, is_better: np.ndarray) -> np.ndarray:
    """Make the inverse Hessian agree with a step and the fall in the gradient, where that was concave."""
    curvature = (step * fall).sum(1)
    is_concave = curvature > 1e-10 * np.linalg.norm(step, axis=1) * np.linalg.norm(fall, axis=1) + 1e-100
    unit = step * (is_concave / np.where(is_concave, curvature, 1))[:, None]
    image = np.einsum("nij,nj->ni", inverse, fall)
    half = unit[:, :, None] * ((step + (fall * image).sum(1, keepdims=True) * unit) / 2 - image)[:, None]
    # On a convex slope there is nothing to learn but that longer steps would do.
    return (inverse + half + half.swapaxes(1, 2)) * np.where(is_better & ~is_concave, 2, 1)[:, None, None]
