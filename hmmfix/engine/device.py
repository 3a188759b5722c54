"""Running a verb on concrete values on an accelerator or a mesh, with each strategy a program of its own."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jaxtyping import PyTree

from hmmfix import backend
from hmmfix.engine import mesh, strategy
from hmmfix.engine.executor import TileFunction
from hmmfix.engine.staged import Staged, pad_rows
from hmmfix.engine.tile import Result, Rows, Verb
from hmmfix.model import HMM
from hmmfix.sizes import padded_length, round_up

_pad = jax.jit(Rows.padded, static_argnums=(1, 2))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attempt(verb: Verb, chosen: strategy.Strategy, model: HMM, rows: Rows) -> Result:
    return mesh.share(lambda model, rows: strategy.attempt(Staged(), verb, model, chosen, rows), model, rows)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut(by_step: PyTree, count: int, extra: int) -> PyTree:
    return jax.tree.map(lambda a: lax.slice_in_dim(a[:count], 0, a.shape[1] - extra, axis=1), by_step)


_map_each = jax.jit(Staged().map_each, static_argnums=(0, 2))


def map_each(function: TileFunction, tasks: Sequence[tuple[PyTree, Rows]], size: int) -> list[Result]:
    """Run `Staged.map_each` on concrete values, a task at a time so that one program serves them all."""
    with backend.eagerly():
        found = [_map_each(function, [(given, pad_rows(rows, size))], size)[0] for given, rows in tasks]
    return [result.first_rows(len(tasks[0][1].lengths)) for result in jax.device_get(found)]


def solve(verb: Verb, model: HMM, rows: Rows) -> Result:
    """Pad to one of a few shapes, and fetch only the small results."""
    count, steps = rows.values.shape[:2]
    shape = (round_up(count, 4), padded_length(steps, count, model.dynamics.num_substates))
    with backend.eagerly():
        if is_padded := shape != (count, steps):
            rows = rows.padded(*shape) if isinstance(rows.values, np.ndarray) else _pad(rows, *shape)
        for chosen in strategy.strategies(verb, model, *shape, concrete=True):
            result = _attempt(verb, chosen, model, rows)
            by_step = result.by_step
            if is_padded and by_step is not None:
                by_step = _cut(by_step, count, shape[1] - steps)
            small = jax.device_get(result._replace(by_step=None))
            if strategy.is_settled(small):
                break
    return small.first_rows(count)._replace(by_step=by_step)
