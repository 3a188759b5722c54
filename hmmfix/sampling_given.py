"""Drawing from a model with covariates or lags, from steps as `data.covariates` joins them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix import engine
from hmmfix.data.arrays import AnyArray, is_table, namespace
from hmmfix.data.batch import Batch, Group
from hmmfix.data.layout import as_batch
from hmmfix.emissions import Emission
from hmmfix.kernels.paths import cumulative, draw
from hmmfix.kernels.semirings import Scaled
from hmmfix.model import HMM
from hmmfix.pytree import is_traced
from hmmfix.sizes import pad_axes


def without_prompt(model: HMM, length: int, batch: int | None, *given: Any) -> Float[AnyArray, "n T columns"]:
    """Return the steps to draw, for each sequence or once for all. Lags before the start are 0."""
    first: Any = next((each for each in given if each is not None), None)
    is_list = isinstance(first, list | tuple) and len(first) == batch and is_table(first[0])
    is_each = is_list or (batch and not is_table(first) and np.shape(first)[:2] == (batch, length))
    rows = batch if batch and is_each else 1
    group = Group(np.zeros((rows, length, *model.emission.event_shape)), np.full(rows, length), range(rows))
    blank = Batch([group], "list" if is_list else "array" if is_each else "one", False)
    steps = engine.with_regressors(model, blank, *given).groups[0].values
    is_lag = np.isin(np.arange(steps.shape[2]), np.arange(steps.shape[2])[_lags(model.emission)])
    return _complete(namespace([steps]).where(is_lag[None, None], 0, steps))


def after_prompt(
    model: HMM, prompt: Any, length: int, *given: Any
) -> tuple[Batch, Float[AnyArray, "n T columns"]]:
    """Return the prompts as the engine takes them, and the steps to draw. The covariates cover both."""
    prompts = as_batch(prompt, None, model.emission)._replace(wants_jax=False)
    longer = [
        group._replace(
            values=pad_axes(group.values, len(group.values), group.values.shape[1] + length),
            lengths=group.lengths + length,
        )
        for group in prompts.groups
    ]
    try:
        longer = engine.with_regressors(model, prompts._replace(groups=longer), *given).groups
    except ValueError as error:
        raise ValueError(f"{error} (covariates cover the prompt, and then the steps to draw)") from None
    groups = [
        group._replace(values=both.values[:, : group.values.shape[1]])
        for group, both in zip(prompts.groups, longer, strict=True)
    ]
    ahead = [
        both.values[np.arange(len(group.lengths))[:, None], group.lengths[:, None] + np.arange(length)]
        for group, both in zip(prompts.groups, longer, strict=True)
    ]
    steps = prompts.per_sequence(ahead).reshape(prompts.size, length, model.num_columns)
    return prompts._replace(groups=groups), _complete(steps)


def _complete(steps: AnyArray) -> AnyArray:
    if not is_traced(steps) and (gaps := np.isnan(np.asarray(steps)).any(2)).any():
        raise ValueError(
            f"step {np.argwhere(gaps)[0, 1]} cannot be drawn, for lack of a covariate or a lag: a prompt "
            "must end in as many observations as the model has lags"
        )
    return steps


def _lags(emission: Emission) -> slice:
    start = math.prod(emission.event_shape)
    return slice(start, start + emission.regressors.lags * emission.regressors.lagged_columns)


def walk(
    model: HMM, starts: Array | None, uniform: Float[Array, "T rows"], covariates: Float[Array, "rows T 2*M"]
) -> Int[Array, "T rows"]:
    """Sample a chain whose transitions depend on covariates."""
    moves = model.dynamics.moves(Scaled(uniform.dtype), covariates.swapaxes(0, 1))
    rows, d = jnp.arange(uniform.shape[1], dtype=jnp.int32), model.num_states

    def advance(law: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        states = draw(cumulative(law), rows, step[1])
        return jnp.broadcast_to(moves.after(step[0]), (len(rows), d, d))[rows, states], states

    first = jnp.broadcast_to(moves.first(model.initial) if starts is None else starts, (len(rows), d))
    return lax.scan(advance, first, (jnp.arange(len(uniform), dtype=jnp.int32), uniform))[1]


def emit(
    emission: Emission, key: Array, states: Int[Array, "rows T"], steps: Float[Array, "rows T columns"]
) -> Array:
    """Draw the observations: all at once, unless each is a lag of the next."""
    lags = _lags(emission)
    if not emission.regressors.lags:
        drawn = emission.sample_given(key, states.ravel(), lax.collapse(steps[..., lags.start :], 0, 2))
        return drawn.reshape(*states.shape, *emission.event_shape)

    def advance(past: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        drawn = emission.sample_given(step[0], step[1], jnp.concatenate([past, step[2]], 1))
        return jnp.asarray(emission.next_lags(drawn.reshape(len(past), -1).astype(past.dtype), past)), drawn

    by_step = (jax.random.split(key, states.shape[1]), states.T, steps[..., lags.stop :].swapaxes(0, 1))
    return lax.scan(advance, steps[:, 0, lags], by_step)[1].swapaxes(0, 1)
