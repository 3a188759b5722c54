"""Drawing sequences from a model, and paths from a posterior.

Draws are made in float64, since float32 would turn a probability of 1e-8 into 0 or 1e-7. Their shapes are
padded, so that few programs are compiled however many lengths are asked for.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from hmmfix import backend, engine, memory, parameters, part, sampling_given
from hmmfix.alphabet import MISSING
from hmmfix.engine import float64, verbs
from hmmfix.engine.autodiff import spoil
from hmmfix.forecasting import next_belief
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.pytree import is_traced
from hmmfix.sizes import pad_axes, padded_length, round_up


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(
    rows: int, steps: int, key: Array, model: HMM, starts: Float[Array, "rows d"] | None, ahead: Array | None
) -> Sample:
    """Draw `[rows, steps]`. `ahead` holds the steps' lags and covariates, for each row or once for all."""
    model, (state_key, emission_key) = part.at_precision(model, jnp.float64), jax.random.split(key)
    dynamics, emission = model.dynamics, model.emission
    starts, ahead = parameters.cast((starts, ahead), jnp.float64)
    of_emission, of_moves = (
        (None, None) if ahead is None else model.split(jnp.broadcast_to(ahead, (rows, *ahead.shape[1:])))
    )
    uniform = jax.random.uniform(state_key, (steps, rows), jnp.float64)
    if of_moves is not None:
        states = sampling_given.walk(model, starts, uniform, of_moves).T
    else:
        first = dynamics.entered(model.initial)[None] if starts is None else starts
        states = dynamics.walk(jnp.broadcast_to(first, (rows, dynamics.num_substates)), uniform).T
    if of_emission is not None and emission.regressors.width:
        drawn = sampling_given.emit(emission, emission_key, states.clip(0), of_emission)
    else:
        drawn = emission.sample(emission_key, states.clip(0))
    return Sample(states, spoil(drawn, states < 0) if dynamics.has_end else drawn)


def _in_float64(function: Callable[..., Sample]) -> Callable[..., Sample]:
    """Let a function use float64 under the caller's `jit` and `vmap`."""
    wrapped = custom_vmap(lambda *arguments: float64.call(function, *arguments))

    @wrapped.def_vmap
    def batched(size: int, is_batched: Any, *arguments: Any) -> tuple[Sample, Sample]:
        axes = tuple(jax.tree.map(lambda has_axis: 0 if has_axis else None, is_batched))
        return _in_float64(jax.vmap(function, axes))(*arguments), Sample(True, True)

    return wrapped


def _narrowed(values: Array, dtype: np.dtype) -> Array:
    """Convert to a dtype that a trace without x64 can hold. A count that overflows it is missing."""
    if jnp.issubdtype(values.dtype, jnp.floating):
        return values.astype(dtype)
    if dtype == np.float64:
        return values
    return jnp.where(values <= np.iinfo(np.int32).max, values, MISSING).astype(jnp.int32)


def _delivered(values: np.ndarray) -> Any:
    """Return a JAX array, unless JAX would round the values."""
    if values.dtype == np.int64 and abs(values).max(initial=0) < 2**31:
        values = values.astype(np.int32)
    is_held = jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype
    return jax.device_put(values) if is_held else values.copy()


def sample(
    key: Any,
    model: HMM,
    length: int,
    batch: int | None = None,
    *,
    prompt: Any = None,
    covariates: Any = None,
    transition_covariates: Any = None,
) -> Sample:
    """Draw `length` steps, or `batch` such sequences. `key` is a JAX key or an integer seed.

    With a `prompt`, draw what follows it; several prompts get one continuation each. Covariates have a row
    for each step of the prompt and then for each step to draw. Without a prompt, a batch may share them, and
    lags before the start are 0. The results are JAX arrays, except that reals are a float64 NumPy array
    where JAX would round them to float32.
    """
    length = require_whole("length", length)
    batch = None if batch is None else require_whole("batch", batch, 1)
    if (moves := model.dynamics.num_moves) and moves < length - 1:
        raise ValueError(f"{length} steps take {length - 1} transition matrices, not {moves}")
    starts, ahead = _beginning(model, length, batch, prompt, covariates, transition_covariates)
    shape = (*(() if batch is None else (batch,)), *(() if starts is None else starts.shape[:-1]), length)
    size = 8 * math.prod(shape) * (3 + 2 * model.num_columns)
    memory.require(size, f"a sample of shape {shape}", "draw it in parts")

    rows = math.prod(shape[:-1])
    padded = round_up(rows, 4), max(length, 1) if moves else padded_length(length, rows, 1)
    if starts is not None:
        starts = starts.reshape(-1, starts.shape[-1])
        starts = pad_axes(starts[np.arange(rows) % len(starts)], padded[0])
    if ahead is not None:
        ahead = (
            pad_axes(ahead, 1, padded[1])
            if len(ahead) == 1
            else pad_axes(ahead[np.arange(rows) % len(ahead)], *padded)
        )
    given = (_as_key(key), model.without_labels(), starts, ahead)

    def cut(array: Any) -> Any:
        return array[:rows, :length].reshape(shape + array.shape[2:])

    if not is_traced(given):
        with backend.eagerly():
            drawn = jax.device_get(_draw(*padded, *given))
        return Sample(*(_delivered(cut(array)) for array in drawn))

    def draw(*given: Any) -> Sample:
        return Sample(*(_narrowed(array, model.dtype) for array in _draw(*padded, *given)))

    drawn = _in_float64(draw)(*given[:1], *jax.lax.stop_gradient(given[1:]))
    # A bad or impossible prompt must not give a plausible sample.
    return Sample(*map(cut, drawn if starts is None else spoil(drawn, ~(starts.sum(-1) > 0))))


def _beginning(model: HMM, length: int, batch: int | None, prompt: Any, *covariates: Any) -> tuple[Any, Any]:
    """Return the belief after each prompt if there are any, and the steps' regressors if there are any."""
    engine.check_model(model)
    is_given = model.emission.regressors.width or model.dynamics.regressors.width
    is_given = is_given or any(each is not None for each in covariates)
    if prompt is None:
        return None, sampling_given.without_prompt(model, length, batch, *covariates) if is_given else None
    if model.dynamics.num_moves:
        model.require_constant_transition("continuing a prompt")
    if is_given:
        prompts, ahead = sampling_given.after_prompt(model, prompt, length, *covariates)
    else:
        prompts, ahead = engine.read(model, prompt)._replace(wants_jax=False), None
    starts = next_belief(model, prompts)
    if not is_traced(starts) and (impossible := np.atleast_1d(starts.sum(-1) == 0)).any():
        raise ValueError(f"prompt {impossible.argmax()} has probability 0 under this model")
    return starts, ahead


@functools.partial(jax.jit, static_argnums=2)
def _random_words(key: Array, group: int, count: int) -> Array:
    return jax.random.bits(jax.random.fold_in(key, group), (count, 2), jnp.uint32)


def sample_paths(
    key: Any,
    model: HMM,
    obs: Any,
    lengths: Any = None,
    *,
    draws: int | None = None,
    covariates: Any = None,
    transition_covariates: Any = None,
) -> Any:
    """Draw a path of states from each sequence's posterior, `[..., T]`; or several, `[..., T, draws]`."""
    batch = engine.read(model, obs, lengths, covariates, transition_covariates)
    copies = 1 if draws is None else require_whole("draws", draws, 1)
    size = sum(
        copies * (group.values.nbytes + 12 * math.prod(group.values.shape[:2])) for group in batch.groups
    )
    memory.require(size, "the array of paths", "ask for fewer draws at a time")

    def on_host(array: Any) -> Any:
        return array if is_traced(array) or not backend.on_cpu() else np.asarray(array)

    def repeat(array: Any) -> Any:
        return on_host(array).repeat(copies, 0) if copies > 1 else array

    def noise(number: int, shape: tuple[int, ...]) -> Any:
        words = _random_words(_as_key(key), number, padded_length(math.prod(shape), 1, 1))
        return on_host(words)[: math.prod(shape)].reshape(*shape, 2)

    groups = [
        type(group)(*map(repeat, group._replace(numbers=np.asarray(group.numbers)))) for group in batch.groups
    ]
    words = [noise(number, group.values.shape[:2]) for number, group in enumerate(groups)]
    results = engine.run(verbs.DrawPath(), model, batch._replace(groups=groups), by_step=words).results
    paths = [result.by_step for result in results]
    if draws is not None:
        paths = [path.reshape(len(path) // draws, draws, path.shape[1]).swapaxes(1, 2) for path in paths]
    return batch.per_step(paths)
