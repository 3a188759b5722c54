"""Independent oracles: a float64 log-space recursion, brute-force enumeration, and awkward random models."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

SHARED = Path(__file__).parents[2] / "shared"


def shared(name):
    """Return the path of a file of real data or expected values, or skip the test without it."""
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not here")
    return SHARED / name


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, np.float64))


def symbol_logs(emission, obs):
    obs = np.asarray(obs, int)
    return np.where(obs[:, None] < 0, 0, log(emission).T[obs])


def forward_backward(initial, transition, logs):
    """Everything about one sequence, from the log-likelihood `logs[t, i]` of each step in each state."""
    steps, d = logs.shape
    moves = log(transition)
    moves = np.broadcast_to(moves, (steps, d, d)) if moves.ndim == 2 else moves
    total = np.logaddexp.reduce
    alpha, beta = np.empty((steps, d)), np.zeros((steps, d))
    alpha[0] = best = log(initial) + logs[0]
    for t in range(1, steps):
        alpha[t] = total(alpha[t - 1][:, None] + moves[t - 1], 0) + logs[t]
        best = (best[:, None] + moves[t - 1]).max(0) + logs[t]
    for t in reversed(range(steps - 1)):
        beta[t] = total(moves[t] + logs[t + 1] + beta[t + 1], 1)
    so_far = total(alpha, 1)
    with np.errstate(invalid="ignore"):
        pairs = alpha[:-1, :, None] + moves[: steps - 1] + (logs + beta)[1:, None, :] - so_far[-1]
        return SimpleNamespace(
            log_likelihood=so_far[-1],
            so_far=so_far,
            filtered=np.nan_to_num(np.exp(alpha - so_far[:, None])),
            smoothed=np.nan_to_num(np.exp(alpha + beta - total(alpha + beta, 1)[:, None])),
            pairs=np.nan_to_num(np.exp(pairs)),
            best=best.max(),
        )


def path_score(initial, transition, logs, path):
    path = np.asarray(path)
    moves = log(transition)
    steps = (
        moves[path[:-1], path[1:]]
        if moves.ndim == 2
        else moves[np.arange(len(path) - 1), path[:-1], path[1:]]
    )
    return log(initial)[path[0]] + steps.sum() + logs[np.arange(len(path)), path].sum()


def enumerate_paths(initial, transition, logs):
    """Return every path of states, and its joint probability with the observations."""
    paths = np.array(list(itertools.product(range(len(initial)), repeat=len(logs))))
    return paths, np.exp([path_score(initial, transition, logs, path) for path in paths])


KINDS = ("dense", "sticky", "sparse", "tiny", "periodic", "left_to_right", "identity")


def random_parameters(rng, kind, d, symbols):
    """Return initial, transition and emission of one of the KINDS, in float64."""

    def rows(*shape):
        values = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
        if kind in ("sparse", "tiny"):
            dropped = (rng.random(shape) < 0.5) & (values < values.max(-1, keepdims=True))
            values = np.where(
                dropped, 0 if kind == "sparse" else rng.choice([1e-50, 1e-36, 1e-20], shape), values
            )
        return values / values.sum(-1, keepdims=True)

    initial, transition = rows(d), rows(d, d)
    if kind == "sticky":
        transition = 0.9999 * np.eye(d) + 1e-4 * transition
    elif kind in ("periodic", "identity"):
        transition = np.roll(np.eye(d), kind == "periodic", axis=1)
    elif kind == "left_to_right":
        initial, transition = np.eye(d)[0], 0.99 * np.eye(d) + 0.01 * np.eye(d, k=1)
        transition[-1, -1] = 1
    return initial, transition, rows(d, symbols)


def as_stored(values):
    """Round parameters to what a float32 model keeps of them."""
    values = np.asarray(values, np.float64)
    return np.where(values < 1e-30, values, values.astype(np.float32))


def assert_log_likelihood(found, expected, steps):
    np.testing.assert_allclose(np.asarray(found, np.float64), expected, rtol=1e-6, atol=2e-7 * steps)


def assert_probabilities(found, expected, atol=2e-5):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)
