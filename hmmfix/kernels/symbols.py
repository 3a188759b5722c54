"""Summing rows by their symbols, which is both an E-step's counts and the derivative of a table's rows."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from hmmfix import parameters
from hmmfix.backend import on_cpu
from hmmfix.kernels import fused
from hmmfix.kernels.semirings import lookup, outer_sum
from hmmfix.sizes import round_up

_FEW_SYMBOLS = 128
_STEPS_AT_ONCE, _LONGEST_RUN = 32, 4096


def sum_by_symbol(symbols: Int[Array, " n"], weights: Float[Array, "n d"], count: int) -> Float[Array, "d V"]:
    """Sum the weights of each of `count` symbols, in the widest floats. Those of -1 are left out."""
    wide = parameters.widest_float()
    if on_cpu() or count > _FEW_SYMBOLS:
        sums = jax.ops.segment_sum(weights.astype(wide), symbols + 1, count + 1, mode="promise_in_bounds")
        return sums[1:].T

    # An accelerator's threads would queue to add to each sum, so it takes a product instead.
    def by_product() -> Array:
        return outer_sum(weights, jax.nn.one_hot(symbols, count, dtype=weights.dtype))

    if weights.dtype != np.float32 or not fused.is_available():
        return by_product()
    return fused.choose(lambda: _by_kernel(symbols, weights, count).sum(0, dtype=wide).T, by_product)


def _by_kernel(symbols: Array, weights: Array, count: int) -> Float[Array, "runs V d"]:
    (steps, d), padded = weights.shape, max(round_up(count), 16)
    run, width = min(max(round_up(steps // 512), _STEPS_AT_ONCE), _LONGEST_RUN), min(max(round_up(d), 16), 64)
    runs = -(-steps // run)
    (sums,) = fused.run(
        "exact.sum_by_symbol",
        (symbols, weights),
        [((runs, padded, d), np.float32)],
        (steps, run, runs),
        runs * -(-d // width),
        4,
        STATES=d,
        SYMBOLS=padded,
        WIDTH=width,
        STEPS=_STEPS_AT_ONCE,
    )
    return sums[:, :count]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def rows_of(count: int, table: Float[Array, "V d"], symbols: Int[Array, "..."]) -> Array:
    """Return `table[symbols]`, with a derivative that suits an accelerator."""
    return lookup(table, symbols)


def _sum_rows(count: int, symbols: Array, cotangent: Array) -> tuple[Array, None]:
    sums = sum_by_symbol(symbols.ravel(), jax.lax.collapse(cotangent, 0, -1), count)
    return sums.T.astype(cotangent.dtype), None


rows_of.defvjp(lambda count, table, symbols: (lookup(table, symbols), symbols), _sum_rows)
