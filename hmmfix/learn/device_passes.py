"""Passes over windows on an accelerator, which holds the data and works out the windows' messages itself.

Only the index of the windows to pass over comes from the host.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hmmfix import backend
from hmmfix.engine.executor import TileFunction
from hmmfix.engine.staged import run_in_tiles
from hmmfix.engine.tile import Rows
from hmmfix.learn.windows import Windows, as_message


class Data(NamedTuple):
    """The windows on the device."""

    values: Array
    lengths: Array
    weights: Array
    opens: Array
    continues: Array
    is_followed: Array

    @classmethod
    def of(cls, windows: Windows, values: np.ndarray) -> "Data":
        links = windows.offsets == 0, windows.continues, windows.is_followed
        with backend.eagerly():
            return cls(*jax.device_put((values, windows.lengths, windows.weights, *links)))

    def take(self, index: Array) -> "Data":
        """An index past the last window gives an empty one."""
        return Data(*(array.at[index].get(mode="fill", fill_value=0) for array in self))


@dataclass
class Held:
    """Messages that stay on the device, which a pass replaces where on the host it would edit them."""

    messages: Array
    most: int  # Smaller mini-batches are padded to this size, so that one program serves them all.


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def expect(
    step: TileFunction, size: int, messages: Array, parameters: PyTree, data: Data, index: Array
) -> tuple[Array, Array, Array]:
    """Take an E-step. Return the new messages, and each candidate's log-likelihood and statistics."""
    batch, nowhere = data.take(index), len(data.lengths)
    before = messages.at[:, 0, index].get(mode="clip")
    after = messages.at[:, 1, index + 1].get(mode="clip") * batch.is_followed[None, :, None]
    start = jnp.where(batch.opens[None, :, None], jnp.nan, jnp.log(before))
    rows = Rows(batch.values, batch.lengths, None, batch.weights, start.swapaxes(0, 1), after.swapaxes(0, 1))
    found = run_in_tiles(step, size, parameters, rows)

    evidence = jnp.nan_to_num(found.first.swapaxes(0, 1) / before)
    end = jnp.nan_to_num(found.end.swapaxes(0, 1))
    messages = messages.at[:, 1, index].set(as_message(evidence).astype(messages.dtype), mode="drop")
    following = jnp.where(batch.is_followed, index + 1, nowhere)
    messages = messages.at[:, 0, following].set(as_message(end).astype(messages.dtype), mode="drop")
    agreement = (evidence * messages.at[:, 0, index].get(mode="clip")).sum(-1)
    correction = jnp.log(jnp.where(batch.continues[None] & (agreement > 0), agreement, 1))
    return messages, (found.log_likelihood.T + correction) @ batch.weights, found.totals


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def differentiate(
    loss: TileFunction, messages: Array, thetas: Array, data: Data, index: Array
) -> tuple[Array, tuple[Array, Array, Rows]]:
    """Return the new messages; and each candidate's log-likelihood, its summed loss's gradient, and rows."""
    batch = data.take(index)

    def of_one(theta: Array, before: Array) -> PyTree:
        rows = Rows(batch.values, batch.lengths, before=before)
        found = loss(theta, rows)
        carried = jnp.where(jnp.isfinite(found.end).all(-1, keepdims=True), found.end, 1 / before.shape[-1])
        return carried.astype(before.dtype), (found.log_likelihood.sum(), found.totals, rows)

    carried, found = jax.vmap(of_one)(thetas, messages[:, 0, index])
    following = jnp.where(batch.is_followed, index + 1, len(data.lengths))
    return messages.at[:, 0, following].set(carried, mode="drop"), found
