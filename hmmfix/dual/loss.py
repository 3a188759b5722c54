"""The loss through the unrolled layers of N."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from hmmfix import engine
from hmmfix.dual import inputs
from hmmfix.engine import plan
from hmmfix.engine.tile import Recursion, Result, Rows, Tile, Verb
from hmmfix.kernels import dual, fused, fused_dual
from hmmfix.kernels.semirings import Scaled, log_sum, lookup
from hmmfix.kernels.symbols import rows_of
from hmmfix.model import HMM
from hmmfix.parameters import require_whole, safe_log

Stack = Float[Array, "n layers+1 d"]


def surprise(
    model: HMM,
    values: Shaped[Array, "n T ..."],
    lengths: Int[Array, " n"],
    layers: int,
    carried: Stack | None = None,
) -> tuple[Float[Array, " n"], Stack]:
    """Return minus each row's log-density under the last layer's beliefs, and the layers' state at its end.

    `carried` is their state before the first step, NaN in a row that opens its sequence. Handing it on from
    window to window gives the sum of the uncut sequence. A row with an invalid value gets NaN.
    """
    rows = Rows(jnp.asarray(values), jnp.asarray(lengths)).padded(len(lengths), max(values.shape[1], 1))

    def run(semiring: Scaled) -> tuple[Array, Stack]:
        tile = Tile(model, rows, semiring)
        nats, stack = _through_layers(tile, layers, carried)
        return jnp.where(tile.invalid, jnp.nan, nats), stack

    return fused.either(plan.fuse(Scaled(jax.dtypes.canonicalize_dtype(model.dtype)), model), run)


def _through_layers(tile: Tile, layers: int, carried: Stack | None) -> tuple[Float[Array, " n"], Stack]:
    semiring, lengths, emission = tile.semiring, tile.lengths, tile.model.emission
    tables, z, log_total = inputs.tables(tile)
    stack = dual.first_stack(semiring, tables, len(lengths), layers)
    if carried is not None:
        given = semiring.arrange(jnp.asarray(carried, stack.dtype).swapaxes(0, 1))
        stack = jnp.where(jnp.isnan(given), stack, given)
    by_kernel = fused_dual.can_layer(semiring, len(tables.initial), layers)
    beliefs, stack = (fused_dual if by_kernel else dual).run_layers(semiring, tables, z, lengths, stack)
    beliefs = semiring.arrange(beliefs)
    if (symbols := emission.as_categorical()) is not None:
        table, seen = symbols.table.linear().T, jnp.maximum(z, 0)
        rows = rows_of(len(table), table, seen) if semiring.fused else lookup(table, seen)
        log_p = safe_log((beliefs * rows).sum(-1))
    else:
        # In logarithms, because the projection may have clipped the one state that an outlier leaves in e.
        log_p = log_sum(safe_log(beliefs) + z, -1) + log_total
    nats = -jnp.where(emission.observed(tile.obs), log_p, 0).sum(0)
    return nats, semiring.arrange(stack).swapaxes(0, 1)


@dataclass(frozen=True)
class _Surprise(Verb):
    """Each row's nats, and its number of observed steps."""

    recursion = Recursion.UNCHECKED
    layers: int

    def run(self, tile: Tile) -> Result:
        nats = _through_layers(tile, self.layers, None)[0]
        return Result(by_row=(nats, tile.model.emission.observed(tile.obs).sum(0, dtype=jnp.int32)))

    def stored_width(self, model: HMM) -> int:
        return model.num_states


def layered_loss(
    model: HMM, obs: Any, layers: int, lengths: Any = None, *, covariates: Any = None
) -> Float[Array, ""]:
    """Return the mean of -log P(step given the past), with beliefs from `layers` projected layers of N.

    It is in nats a step, missing ones not counted, and works under `jit`, `vmap` and `grad`. With as many
    layers as steps it is the exact loss; with fewer, it is only as near as the layers have converged.
    """
    batch = inputs.read("layered_loss", model, obs, lengths, covariates)
    results = engine.run(_Surprise(require_whole("layers", layers, 1)), model, batch).results
    nats, seen, invalid = (
        functools.reduce(operator.add, (part.sum() for part in parts))
        for parts in zip(*((*result.by_row, result.invalid) for result in results), strict=True)
    )
    mean = jnp.asarray(nats) / jnp.maximum(seen, 1).astype(nats.dtype)
    return mean * jnp.where(invalid > 0, jnp.nan, 1)  # A product, so that the gradient is NaN too.
