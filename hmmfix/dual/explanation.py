"""Explaining predictions: a baseline that reads no data, plus a signed contribution from each past step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hmmfix import engine, parameters
from hmmfix.data.arrays import AnyArray
from hmmfix.data.batch import Batch
from hmmfix.dual import attribution, inputs, recent
from hmmfix.model import HMM
from hmmfix.pytree import is_traced
from hmmfix.sizes import round_up


class Explanation(NamedTuple):
    """`probability == baseline + contributions.sum(-1)`; all are 0 after an impossible past.

    For a function of the state, `probability` is its expected value. `log_likelihood` is that of `obs`.
    """

    probability: PyTree
    baseline: PyTree
    contributions: PyTree
    log_likelihood: PyTree


def _codes(name: str, given: Any, model: HMM) -> AnyArray:
    """Return symbols or states as numbers."""
    if is_traced(given):
        return jnp.asarray(given)
    values, alphabet = np.asarray(given), model.alphabet
    if name != "symbol" or values.dtype.kind not in "OUT":
        return values
    if alphabet is None:
        raise ValueError(f"this model has no alphabet, so symbol must be an integer, not {given!r}")
    labels = np.asarray(given, object).ravel().tolist()
    if unknown := [label for label in labels if alphabet.unknown is None and str(label) not in alphabet]:
        raise ValueError(f"symbol {unknown[0]!r} is not in the model's alphabet")
    return alphabet.encode(labels).reshape(values.shape)


def _checked_codes(name: str, given: Any, count: int, model: HMM, batch: Batch) -> AnyArray:
    """Return one code for each sequence."""
    codes = _codes(name, given, model)
    if codes.dtype.kind not in "iu" or codes.shape not in ((), (batch.size,)):
        raise ValueError(
            f"{name} must be one integer{' or label' * (name == 'symbol')}, or one for each of the "
            f"{batch.size} sequences, not {codes.dtype} of shape {codes.shape}"
        )
    if not is_traced(codes):
        parameters.reject(name, codes, (codes < 0) | (codes >= count), f"it must be from 0 to {count - 1}")
    return (jnp if is_traced(codes) else np).broadcast_to(codes, batch.size)


def _function(model: HMM, batch: Batch, **targets: Any) -> AnyArray | None:
    """Return the `[B, d]` functions of the state that were asked about, or None if none was."""
    named = [name for name, target in targets.items() if target is not None]
    if len(named) > 1:
        raise ValueError(f"explain one thing at a time, not {' and '.join(named)}")
    if not named:
        return None
    name, given = named[0], targets[named[0]]
    if name == "function":
        return inputs.read_function(name, given, model, batch)
    symbols = model.require_symbols("explaining a symbol") if name == "symbol" else None
    count = model.num_states if symbols is None else symbols.num_symbols
    codes = _checked_codes(name, given, count, model, batch)
    xp = jnp if is_traced((codes, symbols)) else np
    rows = xp.arange(count)[None] == codes[:, None] if symbols is None else symbols.columns(codes)
    return xp.where(((codes < 0) | (codes >= count))[:, None], np.nan, rows.astype(model.dtype))


def explain(
    model: HMM,
    obs: Any,
    symbol: Any = None,
    lengths: Any = None,
    *,
    state: Any = None,
    function: Any = None,
    covariates: Any = None,
) -> Explanation:
    """Explain the probability that `symbol` follows `obs`, in O(T d^2).

    Or explain the probability that `state` is behind that next symbol, or the expected value of a
    `function[d]` of that state; those two work for every family. Each may also be given for every sequence
    of a batch. The baseline is the answer had nothing been seen. A contribution is not the effect of
    deleting its step.

    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.2], [0.3, 0.7]])
    >>> found = explain(model, [0, -1, 1], symbol=1)
    >>> print(f"{found.probability:.3f} = {found.baseline:.3f} +", found.contributions.round(3) + 0)
    0.461 = 0.395 + [-0.03   0.     0.096]
    """
    batch = inputs.read("explain", model, obs, lengths, covariates)
    functions = _function(model, batch, symbol=symbol, state=state, function=function)
    if functions is None:
        raise ValueError("say what to explain: a symbol, a state or a function")
    results = [
        recent.explain_group(model, group, function)
        for group, function in zip(batch.groups, inputs.by_group(functions, batch), strict=True)
    ]
    answer = engine.Answer(batch, results, model.dtype)
    totals = answer.by_row
    return Explanation(totals.probability, totals.baseline, answer.by_step, answer.log_likelihood)


def explain_each(
    model: HMM,
    obs: Any,
    symbol: Any = None,
    lengths: Any = None,
    *,
    state: Any = None,
    function: Any = None,
    covariates: Any = None,
) -> Explanation:
    """Explain every position at once, in O(T^2 d^2): this model's counterpart of an attention map.

    Row t of `contributions[..., T, T]` explains, from `obs[:t]`, the probability of `obs[t]` itself, so it
    is 0 from column t on. Given a `symbol`, `state` or `function`, every row explains that instead.
    """
    batch = inputs.read("explain_each", model, obs, lengths, covariates)
    functions = _function(model, batch, symbol=symbol, state=state, function=function)
    if functions is None:
        model.require_symbols("explain_each without a state or a function")
    by_row = [None] * len(batch.groups) if functions is None else inputs.by_group(functions, batch)
    results = []
    for group, function in zip(batch.groups, by_row, strict=True):
        steps = group.values.shape[1]
        verb = attribution.ContributionMap(round_up(steps, 4))
        (result,) = engine.run(verb, model, batch._replace(groups=[group]), by_row=[function]).results
        results.append(result._replace(by_step=(*result.by_step[:2], result.by_step[2][..., :steps])))
    answer = engine.Answer(batch, results, model.dtype)
    probability, baseline, contributions = answer.by_step
    if batch.form == "list":
        contributions = jax.tree.map(lambda rows: rows[:, : len(rows)], contributions)
    return Explanation(probability, baseline, contributions, answer.log_likelihood)
