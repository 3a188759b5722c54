"""The loss through the unrolled layers of N."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hmmfix import engine
from hmmfix.engine import verbs
from hmmfix.engine.tile import Rows
from hmmfix.kernels import dual
from hmmfix.kernels.semirings import lookup
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.pytree import is_traced


def surprise(model: HMM, z: Int[Array, "T n"], layers: int) -> Float[Array, ""]:
    """Return minus the summed log-probabilities that the layers' beliefs give to the symbols."""
    tables = dual.Tables.of(model.initial, model.transition, model.require_symbols("layered_loss").probs)
    beliefs = dual.layers(tables, z, layers)
    before = jnp.concatenate([jnp.broadcast_to(model.initial, beliefs[:1].shape), beliefs[:-1]])
    emitted = lookup(model.require_symbols("layered_loss").probs.T, jnp.maximum(z, 0))
    return -jnp.log(jnp.where(z >= 0, (before * emitted).sum(-1), 1)).sum()


@functools.partial(jax.jit, static_argnums=3)
def _totals(model: HMM, values: Array, lengths: Array, layers: int) -> tuple[Array, Array, Array]:
    z, wrong = model.emission.clean(values, lengths)
    is_bad = wrong.any() | Rows(values, lengths).has_bad_length.any()
    return surprise(model, z.T, layers) * jnp.where(is_bad, jnp.nan, 1), (z >= 0).sum(), is_bad


def layered_loss(model: HMM, obs: Any, layers: int, lengths: Any = None) -> Float[Array, ""]:
    """Return the mean of -log P(symbol given the past), with beliefs from `layers` projected layers of N.

    It is in nats a symbol, missing ones not counted, and works under `jit`, `vmap` and `grad`. With as many
    layers as steps it is the exact loss; with fewer, it is only as near as the layers have converged.
    """
    batch = engine.read(model, obs, lengths)
    model.require_symbols("layered_loss")
    model.require_constant_transition("layered_loss")
    require_whole("layers", layers, 1)
    found = [_totals(model.without_labels(), group.values, group.lengths, layers) for group in batch.groups]
    nats, seen, bad = (sum(parts[1:], parts[0]) for parts in zip(*found, strict=True))
    if not is_traced((bad, model)) and bad:
        engine.run(verbs.Score(), model, batch)  # It raises, naming the value and its place.
    return nats / jnp.maximum(seen, 1).astype(nats.dtype)
