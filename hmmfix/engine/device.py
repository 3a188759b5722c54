"""Running a verb on concrete values on an accelerator or a mesh, with each strategy a program of its own."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from hmmfix import backend, memory
from hmmfix.data.arrays import fetched_if_small, is_small
from hmmfix.engine import mesh, strategy
from hmmfix.engine.executor import TileFunction
from hmmfix.engine.staged import Staged, pad_rows
from hmmfix.engine.tile import Result, Rows, Verb
from hmmfix.model import HMM
from hmmfix.sizes import padded_length, round_up

# The share of a device's free memory that a piece's inputs and outputs may take. The rest is to work in.
_SHARE_OF_A_PIECE = 0.3

_pad = jax.jit(Rows.padded, static_argnums=(1, 2))


class Ready(NamedTuple):
    """Log-likelihoods on the device in the model's dtype, which saves sending them back there."""

    of_rows: Array
    of_first: Array


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attempt(verb: Verb, chosen: strategy.Strategy, model: HMM, rows: Rows) -> tuple[Result, Ready | None]:
    result = mesh.share(
        lambda model, rows: strategy.attempt(Staged(), verb, model, chosen, rows), model, rows
    )
    if result.log_likelihood is None:
        return result, None
    totals = result.log_likelihood.astype(model.dtype)
    return result, Ready(totals, totals[0])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut(by_step: PyTree, count: int, extra: int) -> PyTree:
    return jax.tree.map(lambda a: lax.slice_in_dim(a[:count], 0, a.shape[1] - extra, axis=1), by_step)


_map_each = jax.jit(Staged().map_each, static_argnums=(0, 2))


def map_each(function: TileFunction, tasks: Sequence[tuple[PyTree, Rows]], size: int) -> list[Result]:
    """Run `Staged.map_each` on concrete values, a task at a time so that one program serves them all."""
    with backend.eagerly():
        found = [_map_each(function, [(given, pad_rows(rows, size))], size)[0] for given, rows in tasks]
    return [result.first_rows(len(tasks[0][1].lengths)) for result in jax.device_get(found)]


def solve(verb: Verb, model: HMM, rows: Rows, wants_jax: bool) -> tuple[Result, Ready | None]:
    """Run rows at once if the device has room for them, and otherwise in pieces that the host collects."""
    count, steps = rows.values.shape[:2]
    inputs = sum(
        math.prod(array.shape[2:]) * array.itemsize for array in jax.tree.leaves((rows.values, rows.by_step))
    )
    each = steps * (inputs + verb.output_width(model) * model.dtype.itemsize)
    if wants_jax or mesh.shared_axes() or not (free := memory.free_on_device(count * each)):
        return _solve_padded(verb, model, rows, wants_jax)
    memory.require_on_device(each, f"a sequence of {steps:,} steps", "cut it up, or feed it to hf.stream")
    size = max(round_up(int(_SHARE_OF_A_PIECE * free / each) + 1) // 2, 1)
    pieces = []
    for start in range(0, count, size):
        piece = jax.tree.map(lambda array, start=start: array[start : start + size], rows)
        padded = piece.padded(size, steps) if count > size else piece
        pieces.append(
            jax.device_get(_solve_padded(verb, model, padded, False)[0]).first_rows(len(piece.lengths))
        )
    totals = jax.tree.map(lambda *parts: sum(parts), *(piece.totals for piece in pieces))
    joined = jax.tree.map(
        lambda *parts: np.concatenate(parts), *(piece._replace(totals=None) for piece in pieces)
    )
    return joined._replace(totals=totals), None


@functools.lru_cache(maxsize=64)
def _full_lengths(count: int, steps: int) -> Array:
    return jax.device_put(np.full(count, steps, np.int32))


def _solve_padded(verb: Verb, model: HMM, rows: Rows, wants_jax: bool) -> tuple[Result, Ready | None]:
    """Pad to one of a few shapes. One wait for the device brings back the small results and the verdict."""
    (count, steps), is_shared = rows.values.shape[:2], bool(mesh.shared_axes())
    shape = (round_up(count, 4), padded_length(steps, count, model.dynamics.num_substates))
    with backend.eagerly():
        if is_padded := shape != (count, steps):
            # The host pads and cuts what it has or can quickly get, since the device compiles for each shape.
            rows = rows if is_shared else jax.tree.map(fetched_if_small, rows)
            is_on_host = all(isinstance(array, np.ndarray) for array in jax.tree.leaves(rows))
            rows = rows.padded(*shape) if is_on_host else _pad(rows, *shape)
        elif not is_shared and isinstance(rows.lengths, np.ndarray) and (rows.lengths == steps).all():
            rows = rows._replace(lengths=_full_lengths(*shape))
        for chosen in model.memo(
            (verb, shape), lambda: strategy.strategies(verb, model, *shape, concrete=True)
        ):
            result, ready = _attempt(verb, chosen, model, rows)
            small = jax.device_get(result._replace(by_step=None))
            if strategy.is_settled(small):
                break
        if not is_padded:
            return small._replace(by_step=result.by_step), ready
        by_step, extra = result.by_step, shape[1] - steps
        if not is_shared and (not wants_jax or all(map(is_small, jax.tree.leaves(by_step)))):
            by_step = jax.tree.map(lambda a: np.asarray(a)[:count, : a.shape[1] - extra].copy(), by_step)
        elif by_step is not None:
            by_step = _cut(by_step, count, extra)
    return small.first_rows(count)._replace(by_step=by_step), ready if shape[0] == count else None
