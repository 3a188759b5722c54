"""The best predictor that is linear in the past symbols' indicators: the Wiener filter of an HMM.

The state's indicator follows a linear model whose noise has known second moments, so Kalman's recursion
finds the Wiener weights without forming the TV x TV covariance matrix. It runs in float64.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from hmmfix import backend, engine, memory, parameters
from hmmfix.dual import inputs
from hmmfix.engine import verbs
from hmmfix.kernels.semirings import Scaled
from hmmfix.model import HMM
from hmmfix.pytree import is_traced
from hmmfix.sizes import pad_axes, padded_length, round_up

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


class _Kalman(NamedTuple):
    """The recursion after a step. It depends on where the gaps are, but not on the symbols."""

    prior: Float[Array, " d"]
    moment: Float[Array, "d d"]  # E[x x^T] of the linear estimate x.
    gain: Float[Array, "V d"]
    error: Float[Array, " V"]  # The mean squared error of predicting the step's symbol.
    is_settled: Array | bool

    @classmethod
    def start(cls, mu: Array, C: Array) -> "_Kalman":
        return cls(mu, jnp.outer(mu, mu), jnp.zeros_like(C.T), jnp.zeros_like(C[0]), False)

    def advance(self, A: Array, C: Array, is_seen: Array | bool) -> "_Kalman":
        return lax.cond(is_seen & self.is_settled, lambda: self, lambda: self._update(A, C, is_seen))

    def _update(self, A: Array, C: Array, is_seen: Array | bool) -> "_Kalman":
        chances = self.prior @ C
        surprise = jnp.diag(chances) - C.T @ self.moment @ C
        # In units of each symbol's own spread, one threshold serves common and rare symbols.
        scale = lax.rsqrt(jnp.where(chances > 0, chances, jnp.inf))[:, None]
        sizes, directions = jnp.linalg.eigh(scale * surprise * scale.T)
        whiten = scale * directions * lax.rsqrt(jnp.where(is_seen & (sizes > _KNOWN), sizes, jnp.inf))[None]
        news = whiten.T @ C.T @ (jnp.diag(self.prior) - self.moment)
        prior, moment = self.prior @ A, A.T @ (self.moment + news.T @ news) @ A
        is_same = jnp.allclose(jnp.vstack([prior, moment]), jnp.vstack(self[:2]), rtol=1e-14, atol=1e-300)
        return _Kalman(prior, moment, whiten @ news, jnp.maximum(jnp.diag(surprise), 0), is_seen & is_same)


@functools.partial(jax.jit, static_argnums=3)
def _gains(mu: Array, A: Array, C: Array, steps: int) -> tuple[Float[Array, "T V d"], Float[Array, "T V"]]:
    def advance(kalman: _Kalman, _: None) -> PyTree:
        kalman = kalman.advance(A, C, True)
        return kalman, (kalman.gain, kalman.error)

    return lax.scan(advance, _Kalman.start(mu, C), length=steps)[1]


@functools.partial(jax.jit, static_argnums=5)
def _estimates(
    mu: Array, A: Array, C: Array, symbols: Int[Array, "n T"], is_gap: Bool[Array, " T"], dtype: np.dtype
) -> Float[Array, "T n d"]:
    """Return the linear estimate of the state's indicator after each step."""
    semiring = Scaled(mu.dtype).laid_out(len(mu), len(symbols))
    mix = semiring.mixer(A)

    def advance(carry: PyTree, step: tuple[Array, Array]) -> PyTree:
        (kalman, x), (z, is_gap) = carry, step
        kalman = kalman.advance(A, C, ~is_gap)
        x = mix(x + semiring.rows(kalman.gain, z) - semiring.mixer(C @ kalman.gain)(x))
        return (kalman, x), semiring.arrange(x).astype(dtype)

    start = _Kalman.start(mu, C), semiring.arrange(jnp.tile(mu, (len(symbols), 1)))
    return lax.scan(advance, start, (symbols.T, is_gap))[1]


def wiener(model: HMM, steps: int) -> LinearPredictor:
    """Return the best linear predictor of the symbol that follows `steps` others, from the moments."""
    mu, A, C = _read_model("wiener", model)
    steps, (d, symbols) = parameters.require_whole("steps", steps), C.shape
    memory.require(8 * steps * symbols * (symbols + d), "the array of weights", "ask for fewer steps")
    with backend.eagerly():
        gains, errors = map(np.array, _gains(mu, A, C, round_up(max(steps + 1, 16), 4)))
    # This is the backward equation, with one control for all paths.
    y, weights = C, np.empty((steps, symbols, symbols))
    for t in reversed(range(steps)):
        g = A @ y
        weights[t] = gains[t] @ g
        y = g - C @ weights[t]
    return LinearPredictor(mu @ y, weights, errors[steps])


def _estimate_group(
    tables: tuple[np.ndarray, ...], values: np.ndarray, lengths: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    steps, d = values.shape[1], len(tables[0])
    active = np.arange(steps)[None] < lengths[:, None]
    is_symbol = active & (values >= 0)
    symbols, gaps = np.where(is_symbol, values, 0).astype(np.int32), active ^ is_symbol
    estimates = np.zeros((*values.shape, d), dtype)
    # The weights depend on where the gaps are, so rows share them only with rows that have the same gaps.
    alike: dict[bytes, list[int]] = {}
    for row, pattern in enumerate(gaps):
        alike.setdefault(pattern.tobytes(), []).append(row)
    for rows in alike.values():
        shape = round_up(len(rows), 4), padded_length(steps, len(rows), d)
        given = pad_axes(symbols[rows], *shape), pad_axes(gaps[rows[0]], shape[1])
        with backend.eagerly():
            found = np.asarray(_estimates(*tables, *given, dtype))
        for place, row in enumerate(rows):
            estimates[row, : lengths[row]] = found[: lengths[row], place]
    return estimates


def predict_linear(model: HMM, obs: Any, lengths: Any = None) -> Any:
    """Return what `hf.predict` returns, but from the best linear predictor, which may leave [0, 1]."""
    mu, A, C = _read_model("predict_linear", model)
    batch = inputs.read("predict_linear", model, obs, lengths)
    if is_traced([group[:2] for group in batch.groups]):
        raise ValueError("predict_linear runs in NumPy, so it cannot be used under jit, vmap or grad")
    size = 24 * C.shape[1] * sum(group.values.size for group in batch.groups)
    memory.require(size, "the array of linear predictions", "pass fewer sequences at a time")
    engine.run(verbs.Score(), model, batch)  # This names any bad value.
    found = (_estimate_group((mu, A, C), np.asarray(g.values), g.lengths, model.dtype) for g in batch.groups)
    return batch.per_step([estimates @ C.astype(model.dtype) for estimates in found])
