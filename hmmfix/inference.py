"""The verbs of inference. Each takes one sequence, a padded batch with `lengths`, or a list of sequences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hmmfix import engine
from hmmfix.backend import on_cpu
from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.data.batch import Batch, Group
from hmmfix.engine import verbs
from hmmfix.engine.tile import Result, Verb
from hmmfix.kernels.semirings import einsum
from hmmfix.model import HMM
from hmmfix.pytree import Frozen, is_traced
from hmmfix.sizes import pad_axes, round_up
from hmmfix.transitions import Transition


class Filtered(Frozen):
    """`filtered[t]` is the law of the state behind `obs[t]` given `obs[:t+1]`."""

    filtered: Any
    log_likelihood: Any
    _dynamics: Transition
    _predicted: Any = None  # Given if the sweep had to find it.

    @property
    def predicted(self) -> Any:
        """The law of the state behind `obs[t+1]` given `obs[:t+1]`, computed when first asked for."""
        if self._predicted is not None:
            return self._predicted
        if is_traced(self):
            return jax.tree.map(self._advance, self.filtered)
        with jax.core.eval_context():
            return self.memo("predicted", lambda: jax.tree.map(self._advance, self.filtered))

    def _advance(self, filtered: Any) -> Any:
        if isinstance(filtered, jax.Array) and not is_traced(self) and on_cpu():
            # JAX would compile, and keep, a program for every length.
            return jax.device_put(self._advance(np.asarray(filtered)))
        if _has_structure(self._dynamics):
            return _advance_by_moves(self._dynamics, filtered)
        on_host, moves = isinstance(filtered, np.ndarray), self._dynamics.num_moves
        transition: Any = self._dynamics.matrix().values
        transition = np.asarray(transition) if on_host else transition
        # The matrices of a vmapped result line up with the leading axes of the beliefs.
        mapped = transition.ndim - 2 - bool(moves)
        shared = filtered.ndim - 2 - mapped
        transition = transition.reshape(transition.shape[:mapped] + (1,) * shared + transition.shape[mapped:])
        if not moves:
            transition = transition.astype(filtered.dtype)
            return filtered @ transition if on_host else einsum("...ti,...ij->...tj", filtered, transition)
        xp, steps = np if on_host else jnp, filtered.shape[-2]
        widths = [(0, 0)] * (transition.ndim - 3) + [(0, 1), (0, 0), (0, 0)]
        transition = xp.pad(transition, widths)[..., :steps, :, :]
        predicted = (np.einsum if on_host else einsum)("...ti,...tij->...tj", filtered, transition)
        unknown = (np.arange(steps) == moves)[:, None] & filtered.any(-1, keepdims=True)
        return xp.where(unknown, np.nan, predicted)


def _has_structure(dynamics: Transition) -> bool:
    return dynamics.is_constant and not dynamics.has_one_matrix


_advanced = jax.jit(lambda dynamics, beliefs: dynamics.advanced(beliefs))


def _advance_by_moves(dynamics: Transition, filtered: Any) -> Any:
    rows = filtered.reshape(-1, filtered.shape[-1])
    # Padded, so that few programs are compiled however many lengths there are.
    moved = _advanced(dynamics, pad_axes(rows, round_up(len(rows))))
    moved = np.asarray(moved) if isinstance(filtered, np.ndarray) else moved
    return moved[: len(rows)].reshape(filtered.shape)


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


def log_likelihood(
    model: HMM | Sequence[HMM],
    obs: Any,
    lengths: Any = None,
    *,
    per_step: bool = False,
    covariates: Any = None,
    transition_covariates: Any = None,
) -> Any:
    """Return log P(obs) for each sequence; with `per_step`, its terms log P(obs[t] given obs[:t]).

    A list of models gives one more axis, the first: `[models, sequences]`.

    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.2], [0.3, 0.7]])
    >>> print(f"{log_likelihood(model, [0, -1, 1]):.4f}")
    -1.6425
    """
    given = (obs, lengths, covariates, transition_covariates)
    if isinstance(model, HMM) or not isinstance(model, Sequence):
        return _score(model, engine.read(model, *given), per_step)
    if not model:
        raise ValueError("the list of models is empty")
    scores, batches = [], {}
    for each in model:
        engine.check_model(each)
        # Models of one structure, labels included, read the observations alike.
        form = jax.tree.structure(each), each.emission.event_shape, each.num_states, each.dynamics.num_moves
        if form not in batches:
            batches[form] = engine.read(each, *given)
        scores.append(_score(each, batches[form], per_step))
    return jax.tree.map(lambda *parts: (jnp if isinstance(parts[0], jax.Array) else np).stack(parts), *scores)


def _score(model: HMM, batch: Batch, per_step: bool) -> Any:
    if per_step:
        return engine.run(verbs.ScoreSteps(), model, batch).by_step
    return engine.run(verbs.Score(), model, batch).log_likelihood


def filter(
    model: HMM, obs: Any, lengths: Any = None, *, covariates: Any = None, transition_covariates: Any = None
) -> Filtered:
    """Return beliefs given the past: `.filtered`, `.predicted` (N's fixed point) and `.log_likelihood`."""
    batch = engine.read(model, obs, lengths, covariates, transition_covariates)
    dynamics = model.dynamics
    # Later it would be too late for sub-states, and under `vmap` the transition would have gained an axis.
    is_now = _has_structure(dynamics) and (
        dynamics.num_substates > model.num_states or is_traced((model, [g.values for g in batch.groups]))
    )
    is_now = is_now or bool(dynamics.regressors.width)
    answer = engine.run(verbs.Filter(with_predicted=is_now), model, batch)
    filtered, predicted = answer.by_step if is_now else (answer.by_step, None)
    if dynamics.regressors.width:
        results = [result._replace(by_step=result.by_step[1]) for result in answer.results]
        predicted = _unknown_at_end(answer._replace(results=results)).by_step
    # `predicted` is computed from these later, so editing them would change it.
    for array in filtered if isinstance(filtered, list) else [filtered]:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    return Filtered.assemble(
        filtered=filtered, log_likelihood=answer.log_likelihood, _dynamics=dynamics, _predicted=predicted
    )


def _unknown_at_end(answer: engine.Answer) -> engine.Answer:
    """Blank each sequence's last row, if what follows it depends on covariates that were not given."""

    def blanked(result: Result, group: Group) -> Result:
        def blank(array: AnyArray) -> AnyArray:
            is_last = np.arange(array.shape[1])[None] == group.lengths[:, None] - 1
            unknown = np.nan if array.dtype.kind == "f" else -1
            if not (isinstance(array, np.ndarray) and isinstance(is_last, np.ndarray)):
                return jnp.where(is_last[..., None], unknown, array)
            array = np.require(array, requirements="W")
            array[is_last] = unknown
            return array

        return result._replace(by_step=jax.tree.map(blank, result.by_step))

    return answer._replace(results=list(map(blanked, answer.results, answer.batch.groups, strict=True)))


def _num_symbols(call: str, model: HMM) -> int:
    regressors = model.emission.regressors
    if (
        regressors.width
        and (table := model.emission.symbols_given(np.zeros((1, regressors.width)))) is not None
    ):
        return table.shape[-1]
    return model.require_symbols(call).num_symbols


def _predicted_symbols(verb: Verb, model: HMM, batch: Batch, keep: Callable[[AnyArray], PyTree]) -> PyTree:
    """Run `predict` or `predict_top`. If the symbols' law differs by step, `keep` does the verb's picking."""
    emission = model.emission
    answer = engine.run(
        verbs.Filter(with_predicted=True) if emission.regressors.width else verb, model, batch
    )

    def mixed(result: Result, group: Group) -> Result:
        xp, beliefs = namespace([group.values, result.by_step[1]]), result.by_step[1]
        steps = model.split(group.values)[0]
        lags = emission.next_lags(steps[..., :1], steps[..., 1:])
        following = xp.concatenate([lags, xp.roll(steps[..., 1 + lags.shape[-1] :], -1, 1)], -1)
        tables = emission.symbols_given(following.reshape(-1, following.shape[-1]))
        assert tables is not None
        is_inside = (np.arange(steps.shape[1])[None] < group.lengths[:, None])[..., None]
        probs = (beliefs[..., None] * tables.reshape(*beliefs.shape, -1)).sum(2)
        return result._replace(by_step=keep(xp.where(is_inside, probs, 0).astype(model.dtype)))

    if emission.regressors.width:
        answer = answer._replace(results=list(map(mixed, answer.results, batch.groups, strict=True)))
    is_open = emission.regressors.covariates or model.dynamics.regressors.width
    return (_unknown_at_end(answer) if is_open else answer).by_step


def _read_for_prediction(call: str, model: HMM, *given: Any) -> Batch:
    batch = engine.read(model, *given)
    _num_symbols(call, model)
    if (moves := model.dynamics.num_moves) and moves < batch.longest:
        raise ValueError(
            f"{call} also needs the transition after the last step: {batch.longest} matrices in all"
        )
    return batch


def predict(
    model: HMM, obs: Any, lengths: Any = None, *, covariates: Any = None, transition_covariates: Any = None
) -> Any:
    """Return `[..., T, V]` probabilities: row t is the law of `obs[t+1]` given `obs[:t+1]`.

    A row is NaN if it needs a lag or covariates that are not there, as the last row does of step T.
    """
    batch = _read_for_prediction("predict", model, obs, lengths, covariates, transition_covariates)
    return _predicted_symbols(verbs.Predict(), model, batch, lambda probs: probs)


def predict_top(
    model: HMM,
    obs: Any,
    k: int,
    lengths: Any = None,
    *,
    covariates: Any = None,
    transition_covariates: Any = None,
) -> TopSymbols:
    """Return the `k` largest entries in each row of `predict`, without ever holding its result."""
    batch = _read_for_prediction("predict_top", model, obs, lengths, covariates, transition_covariates)
    num_symbols = _num_symbols("predict_top", model)
    if not 1 <= k <= num_symbols:
        raise ValueError(f"k is {k}, but it must be from 1 to the number of symbols, {num_symbols}")

    def likeliest(probs: AnyArray) -> tuple[AnyArray, AnyArray]:
        xp = namespace([probs])
        symbols = xp.argsort(-probs, -1, stable=True)[..., :k].astype(np.int32)
        chosen = xp.take_along_axis(probs, symbols, -1)
        return xp.where(probs.sum(-1, keepdims=True) > 0, symbols, -1), chosen

    return TopSymbols(*_predicted_symbols(verbs.PredictTop(k), model, batch, likeliest))


def smooth(
    model: HMM,
    obs: Any,
    lengths: Any = None,
    *,
    counts: bool = False,
    pairs: bool = False,
    covariates: Any = None,
    transition_covariates: Any = None,
) -> Smoothed:
    """Return the beliefs given the whole sequence: `.smoothed` and `.log_likelihood`.

    With `counts`, `.transition_counts[..., i, j]` is each sequence's expected number of moves from i to j.
    With `pairs`, `.pairs[..., t, i, j]` is the probability of that move after step t, and 0 after the last.
    """
    answer = engine.run(
        verbs.Smooth(counts, pairs),
        model,
        engine.read(model, obs, lengths, covariates, transition_covariates),
    )
    smoothed, by_pair = answer.by_step
    return Smoothed(smoothed, answer.log_likelihood, answer.by_row, by_pair)


def viterbi(
    model: HMM, obs: Any, lengths: Any = None, *, covariates: Any = None, transition_covariates: Any = None
) -> BestPath:
    """Return the likeliest path of states: `.path` and `.log_prob`."""
    answer = engine.run(
        verbs.BestPath(), model, engine.read(model, obs, lengths, covariates, transition_covariates)
    )
    return BestPath(answer.by_step, answer.log_likelihood)
