"""The best predictor that is linear in the past symbols' indicators: the Wiener filter of an HMM.

The state's indicator follows a linear model whose noise has known second moments, so Kalman's recursion
finds the Wiener weights without forming the TV x TV covariance matrix. It runs in NumPy float64.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hmmfix import engine, memory, parameters
from hmmfix.dual import inputs
from hmmfix.engine import verbs
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

# Each step decomposes a V x V matrix.
MAX_SYMBOLS = 1024
# A combination of symbols with less of its variance left than this is known already.
_KNOWN = 1e-11


class LinearPredictor(NamedTuple):
    """The next symbol's law is estimated by `constant + sum_t weights[t, obs[t]]`, which may leave [0, 1].

    `mean_squared_error[v]` is that of its estimate of symbol v's indicator.
    """

    constant: np.ndarray
    weights: np.ndarray
    mean_squared_error: np.ndarray


def _read_model(call: str, model: HMM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mu, A, C = inputs.on_host(call, model)
    if C.shape[1] > MAX_SYMBOLS:
        raise ValueError(f"{call} takes at most {MAX_SYMBOLS:,} symbols, but this model has {C.shape[1]:,}")
    return mu, A, C


def _gains(mu: np.ndarray, A: np.ndarray, C: np.ndarray, observed: np.ndarray) -> Iterator[Any]:
    """Yield each step's gain `[V, d]`, and the mean squared error of predicting its symbol."""
    prior, moment, settled = mu, np.outer(mu, mu), None  # The moment is E[x x^T] of the linear estimate x.
    for is_seen in observed:
        if not (is_seen and settled):
            chances = prior @ C
            surprise = np.diag(chances) - C.T @ moment @ C
            cross = C.T @ (np.diag(prior) - moment)
            # In units of each symbol's own spread, one threshold serves common and rare symbols.
            scale = np.where(chances > 0, chances, np.inf) ** -0.5
            sizes, directions = np.linalg.eigh(scale[:, None] * surprise * scale)
            whiten = scale[:, None] * directions / np.sqrt(np.where(sizes > _KNOWN, sizes, np.inf))
            news = is_seen * whiten.T @ cross
            step = whiten @ news, np.maximum(np.diag(surprise), 0)
            before = np.vstack([prior, moment])
            prior, moment = prior @ A, A.T @ (moment + news.T @ news) @ A
            settled = is_seen and np.allclose(np.vstack([prior, moment]), before, rtol=1e-14, atol=1e-300)
        yield step


def wiener(model: HMM, steps: int) -> LinearPredictor:
    """Return the best linear predictor of the symbol that follows `steps` others, from the moments."""
    mu, A, C = _read_model("wiener", model)
    steps, (d, symbols) = parameters.require_whole("steps", steps), C.shape
    memory.require(8 * steps * symbols * (symbols + d), "the array of weights", "ask for fewer steps")
    *gains, (_, error) = _gains(mu, A, C, np.ones(steps + 1, bool))
    # This is the backward equation, with one control for all paths.
    y, weights = C, np.empty((steps, symbols, symbols))
    for t in reversed(range(steps)):
        g = A @ y
        weights[t] = gains[t][0] @ g
        y = g - C @ weights[t]
    return LinearPredictor(mu @ y, weights, error)


def _predict_group(mu: np.ndarray, A: np.ndarray, C: np.ndarray, values: Any, lengths: Any) -> np.ndarray:
    active = np.arange(values.shape[1])[None] < lengths[:, None]
    observed = (values >= 0) | ~active
    symbols = np.where(observed & active, values, 0).astype(int)
    predictions = np.zeros((*values.shape, C.shape[1]))
    # The weights depend on where the gaps are, so rows share them only with rows that have the same gaps.
    alike: dict[bytes, list[int]] = {}
    for row, pattern in enumerate(observed):
        alike.setdefault(pattern.tobytes(), []).append(row)
    for rows in alike.values():
        x, expected = np.tile(mu, (len(rows), 1)), (mu @ C)[None]
        for t, (gain, _) in enumerate(_gains(mu, A, C, observed[rows[0]])):
            x = (x + gain[symbols[rows, t]] - expected @ gain) @ A
            predictions[rows, t] = expected = x @ C
    return np.where(active[..., None], predictions, 0)


def predict_linear(model: HMM, obs: Any, lengths: Any = None) -> Any:
    """Return what `hf.predict` returns, but from the best linear predictor, which may leave [0, 1]."""
    mu, A, C = _read_model("predict_linear", model)
    batch = inputs.read_symbols("predict_linear", model, obs, lengths)
    if is_traced([group[:2] for group in batch.groups]):
        raise ValueError("predict_linear runs in NumPy, so it cannot be used under jit, vmap or grad")
    size = 24 * C.shape[1] * sum(group.values.size for group in batch.groups)
    memory.require(size, "the array of linear predictions", "pass fewer sequences at a time")
    engine.run(verbs.Score(), model, batch)  # This names any bad value.
    found = [_predict_group(mu, A, C, np.asarray(group.values), group.lengths) for group in batch.groups]
    return batch.per_step([predictions.astype(model.dtype) for predictions in found])
