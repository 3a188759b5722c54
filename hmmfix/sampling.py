"""Drawing sequences from a model, and paths from a posterior."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hmmfix import backend, engine, memory
from hmmfix.emissions import poisson
from hmmfix.engine import verbs
from hmmfix.engine.autodiff import spoil
from hmmfix.forecasting import next_belief
from hmmfix.kernels.paths import walk
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.pytree import is_traced


class Sample(NamedTuple):
    """Hidden states, and the observation that each emitted."""

    states: Any
    observations: Any


def _as_key(key: Any) -> Array:
    if not isinstance(key, int | np.integer):
        return key
    if not -(2**63) <= key < 2**63:
        raise ValueError(f"the seed is {key}, but it must fit in 64 bits")
    with backend.eagerly():  # Otherwise JAX drops the upper half of the seed.
        return jax.random.key(key)


def _require_rates_that_fit(model: HMM) -> None:
    for part in jax.tree.leaves(model.emission, is_leaf=lambda node: isinstance(node, poisson.Poisson)):
        is_known = isinstance(part, poisson.Poisson) and not is_traced(part)
        if is_known and (rate := np.asarray(part.rates).max()) > poisson.largest_rate():
            raise ValueError(f"counts at a rate of {rate:.3g} overflow JAX's integers (see jax.enable_x64)")


@functools.partial(jax.jit, static_argnums=3)
def _sample(key: Array, model: HMM, start: Array, shape: tuple[int, ...]) -> Sample:
    state_key, emission_key = jax.random.split(key)
    start = jnp.broadcast_to(start, (*shape[:-1], model.num_states)).reshape(-1, model.num_states)
    uniform = jax.random.uniform(state_key, (max(shape[-1], 1), len(start)), model.dtype)
    states = walk(start, model.transition, uniform)[: shape[-1]].T.reshape(shape)
    return Sample(states, model.emission.sample(emission_key, states))


def sample(key: Any, model: HMM, length: int, batch: int | None = None, *, prompt: Any = None) -> Sample:
    """Draw `length` steps, or `batch` such sequences. `key` is a JAX key or an integer seed.

    With a `prompt`, draw what follows it; several prompts get one continuation each.
    """
    length = require_whole("length", length)
    batch = None if batch is None else require_whole("batch", batch, 1)
    if model.is_time_varying and len(model.transition) < length - 1:
        raise ValueError(f"{length} steps take {length - 1} transition matrices, not {len(model.transition)}")
    _require_rates_that_fit(model)
    start = model.initial
    if prompt is not None:
        model.require_constant_transition("continuing a prompt")
        start = next_belief(model, engine.read(model, prompt))
        if not is_traced(start) and (impossible := np.atleast_1d(np.asarray(start).sum(-1) == 0)).any():
            raise ValueError(f"prompt {impossible.argmax()} has probability 0 under this model")
    shape = (*(() if batch is None else (batch,)), *start.shape[:-1], length)
    size = math.prod(shape) * (3 + 2 * math.prod(model.emission.event_shape)) * model.dtype.itemsize
    memory.require(size, f"a sample of shape {shape}", "draw it in parts")
    drawn = _sample(_as_key(key), model.without_labels(), start, shape)
    if prompt is not None and is_traced(start):
        # A bad or impossible prompt must not give a plausible sample.
        return spoil(drawn, jnp.broadcast_to(~(start.sum(-1) > 0), shape[:-1]))
    return drawn


def sample_paths(key: Any, model: HMM, obs: Any, lengths: Any = None, *, draws: int | None = None) -> Any:
    """Draw a path of states from each sequence's posterior, `[..., T]`; or several, `[..., T, draws]`."""
    batch = engine.read(model, obs, lengths)
    copies = 1 if draws is None else require_whole("draws", draws, 1)
    size = sum(
        copies * (group.values.nbytes + 8 * math.prod(group.values.shape[:2])) for group in batch.groups
    )
    memory.require(size, "the array of paths", "ask for fewer draws at a time")

    def repeat(array: Any) -> Any:
        return (jnp if isinstance(array, jax.Array) else np).repeat(array, copies, 0) if copies > 1 else array

    groups = [
        type(group)(*map(repeat, group._replace(numbers=np.asarray(group.numbers)))) for group in batch.groups
    ]
    keys = jax.random.split(_as_key(key), len(groups))
    noise = [
        jax.random.uniform(k, g.values.shape[:2], model.dtype) for k, g in zip(keys, groups, strict=True)
    ]
    results = engine.run(verbs.DrawPath(), model, batch._replace(groups=groups), by_step=noise).results
    paths = [result.by_step for result in results]
    if draws is not None:
        paths = [path.reshape(len(path) // draws, draws, path.shape[1]).swapaxes(1, 2) for path in paths]
    return batch.per_step(paths)
