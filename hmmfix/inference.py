"""The verbs of inference. Each takes one sequence, a padded batch with `lengths`, or a list of sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix import engine
from hmmfix.batch import Batch
from hmmfix.engine import verbs
from hmmfix.kernels.semirings import einsum
from hmmfix.model import HMM
from hmmfix.pytree import Frozen, is_traced


class Filtered(Frozen):
    """`filtered[t]` is the law of the state behind `obs[t]` given `obs[:t+1]`."""

    static = ("_is_time_varying",)
    filtered: Any
    log_likelihood: Any
    _transition: Any
    _is_time_varying: bool

    @property
    def predicted(self) -> Any:
        """The law of the state behind `obs[t+1]` given `obs[:t+1]`, computed when first asked for."""
        if is_traced(self) or isinstance(self.filtered, jax.Array):
            return jax.tree.map(self._advance, self.filtered)
        return self.memo("predicted", lambda: jax.tree.map(self._advance, self.filtered))

    def _advance(self, filtered: Any) -> Any:
        on_host = isinstance(filtered, np.ndarray)
        transition = np.asarray(self._transition) if on_host else self._transition
        # The matrices of a vmapped result line up with the leading axes of the beliefs.
        mapped = transition.ndim - 2 - self._is_time_varying
        shared = filtered.ndim - 2 - mapped
        transition = transition.reshape(transition.shape[:mapped] + (1,) * shared + transition.shape[mapped:])
        if not self._is_time_varying:
            transition = transition.astype(filtered.dtype)
            return filtered @ transition if on_host else einsum("...ti,...ij->...tj", filtered, transition)
        xp, steps = np if on_host else jnp, filtered.shape[-2]
        widths = [(0, 0)] * (transition.ndim - 3) + [(0, 1), (0, 0), (0, 0)]
        transition = xp.pad(transition, widths)[..., :steps, :, :]
        predicted = (np.einsum if on_host else einsum)("...ti,...tij->...tj", filtered, transition)
        unknown = (np.arange(steps) == self._transition.shape[-3])[:, None] & filtered.any(-1, keepdims=True)
        return xp.where(unknown, np.nan, predicted)


class Smoothed(NamedTuple):
    """`smoothed[t]` is the law of the state behind `obs[t]` given the whole sequence."""

    smoothed: Any
    log_likelihood: Any
    transition_counts: Any
    pairs: Any


class BestPath(NamedTuple):
    """The likeliest states, and the log of their joint probability with the observations."""

    path: Any
    log_prob: Any


class TopSymbols(NamedTuple):
    """The likeliest next symbols, best first, and their probabilities, each `[..., T, k]`."""

    symbols: Any
    probabilities: Any


def log_likelihood(model: HMM, obs: Any, lengths: Any = None, *, per_step: bool = False) -> Any:
    """Return log P(obs) for each sequence; with `per_step`, its terms log P(obs[t] given obs[:t]).

    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.2], [0.3, 0.7]])
    >>> print(f"{log_likelihood(model, [0, -1, 1]):.4f}")
    -1.6425
    """
    batch = engine.read(model, obs, lengths)
    if per_step:
        return engine.run(verbs.ScoreSteps(), model, batch).by_step
    return engine.run(verbs.Score(), model, batch).log_likelihood


def filter(model: HMM, obs: Any, lengths: Any = None) -> Filtered:
    """Return beliefs given the past: `.filtered`, `.predicted` (N's fixed point) and `.log_likelihood`."""
    answer = engine.run(verbs.Filter(), model, engine.read(model, obs, lengths))
    return Filtered.assemble(
        filtered=answer.by_step,
        log_likelihood=answer.log_likelihood,
        _transition=model.transition,
        _is_time_varying=model.is_time_varying,
    )


def _read_for_prediction(call: str, model: HMM, obs: Any, lengths: Any) -> Batch:
    batch = engine.read(model, obs, lengths)
    model.require_symbols(call)
    if model.is_time_varying and len(model.transition) < batch.longest:
        raise ValueError(
            f"{call} also needs the transition after the last step: {batch.longest} matrices in all"
        )
    return batch


def predict(model: HMM, obs: Any, lengths: Any = None) -> Any:
    """Return `[..., T, V]` probabilities: row t is the law of `obs[t+1]` given `obs[:t+1]`."""
    batch = _read_for_prediction("predict", model, obs, lengths)
    return engine.run(verbs.Predict(), model, batch).by_step


def predict_top(model: HMM, obs: Any, k: int, lengths: Any = None) -> TopSymbols:
    """Return the `k` largest entries in each row of `predict`, without ever holding its result."""
    batch = _read_for_prediction("predict_top", model, obs, lengths)
    num_symbols = model.require_symbols("predict_top").num_symbols
    if not 1 <= k <= num_symbols:
        raise ValueError(f"k is {k}, but it must be from 1 to the number of symbols, {num_symbols}")
    return TopSymbols(*engine.run(verbs.PredictTop(k), model, batch).by_step)


def smooth(
    model: HMM, obs: Any, lengths: Any = None, *, counts: bool = False, pairs: bool = False
) -> Smoothed:
    """Return the beliefs given the whole sequence: `.smoothed` and `.log_likelihood`.

    With `counts`, `.transition_counts[..., i, j]` is each sequence's expected number of moves from i to j.
    With `pairs`, `.pairs[..., t, i, j]` is the probability of that move after step t, and 0 after the last.
    """
    answer = engine.run(verbs.Smooth(counts, pairs), model, engine.read(model, obs, lengths))
    smoothed, by_pair = answer.by_step
    return Smoothed(smoothed, answer.log_likelihood, answer.by_row, by_pair)


def viterbi(model: HMM, obs: Any, lengths: Any = None) -> BestPath:
    """Return the likeliest path of states: `.path` and `.log_prob`."""
    answer = engine.run(verbs.BestPath(), model, engine.read(model, obs, lengths))
    return BestPath(answer.by_step, answer.log_likelihood)
