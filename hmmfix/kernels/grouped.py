"""Products in which each row has a matrix of its own, picked by number from a table of blocks.

On the CPU, the rows that share a block are multiplied together, so that the block is read once for them all.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix.backend import on_cpu
from hmmfix.kernels.semirings import einsum, lookup

# How many rows go into one product. Timed on two cores, with the letter pairs of English and 192 columns.
_ROWS_A_PRODUCT, _ROWS_A_TRANSPOSED_PRODUCT, _ROWS_AN_OUTER_PRODUCT = 6, 4, 64


class Runs(NamedTuple):
    """Rows sorted by their block: the order, its inverse, and for each sorted row its block and run's end."""

    order: Array
    rank: Array
    block: Array
    stop: Array

    @classmethod
    def of(cls, blocks: Int[np.ndarray, "... n"]) -> "Runs":
        """Sort along the last axis, in NumPy, which is many times faster at it than XLA."""
        places = np.arange(blocks.shape[-1], dtype=np.int32)
        keys = blocks.astype(np.min_scalar_type(blocks.max()))  # Small integers get a radix sort.
        order = np.argsort(keys, kind="stable").astype(np.int32)
        rank, block = np.empty_like(order), np.take_along_axis(blocks, order, -1).astype(np.int32)
        np.put_along_axis(rank, order, places, -1)
        ends = np.where(np.diff(block, append=-1) != 0, places + 1, len(places))
        return cls._make((order, rank, block, np.minimum.accumulate(ends[..., ::-1], -1)[..., ::-1].copy()))


def _over_runs(runs: Runs, size: int, visit: Callable[[Array, Array, Array], Array], total: Array) -> Array:
    """Fold `visit(total, first row, block)` over the runs, in order and at most `size` rows at a time."""

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, total = carry
        stop = jnp.minimum(start + size, lookup(runs.stop, start))
        return stop, visit(total, start, lookup(runs.block, start))

    return lax.while_loop(lambda carry: carry[0] < len(runs.order), advance, (jnp.int32(0), total))[1]


def products(
    rows: Float[Array, "n c"], blocks: Float[Array, "K c c"], runs: Runs, transposed: bool = False
) -> Float[Array, "n c"]:
    """Multiply each row by its block, or by that block's transpose."""
    if not on_cpu():
        own = lookup(blocks, lookup(runs.block, runs.rank))
        return einsum("nj,nij->ni" if transposed else "ni,nij->nj", rows, own)
    size = _ROWS_A_TRANSPOSED_PRODUCT if transposed else _ROWS_A_PRODUCT
    ordered = lookup(rows, jnp.pad(runs.order, (0, size)))

    def multiply(found: Array, start: Array, number: Array) -> Array:
        some, block = (
            lax.dynamic_slice_in_dim(ordered, start, size),
            lax.dynamic_index_in_dim(blocks, number, keepdims=False),
        )
        # The barrier keeps the block on the left, where XLA's product is faster by a quarter.
        product = lax.optimization_barrier(block @ some.T).T if transposed else some @ block
        # What this writes past the end of a run, the next run overwrites.
        return lax.dynamic_update_slice_in_dim(found, product, start, 0)

    return lookup(_over_runs(runs, size, multiply, jnp.zeros_like(ordered)), runs.rank)


def add_counts(
    counts: Float[Array, "K c c"],
    left: Float[Array, "n c"],
    blocks: Float[Array, "K c c"],
    right: Float[Array, "n c"],
    runs: Runs,
) -> Float[Array, "K c c"]:
    """Add `left[n, i] * block[i, j] * right[n, j]` to the counts of each row's block."""
    size = _ROWS_AN_OUTER_PRODUCT
    order = jnp.pad(runs.order, (0, size))

    def add(counts: Array, start: Array, block: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(order, start, size)
        is_in_run = start + jnp.arange(size, dtype=jnp.int32) < lookup(runs.stop, start)
        outer = einsum("ni,nj->ij", jnp.where(is_in_run[:, None], lookup(left, rows), 0), lookup(right, rows))
        earlier, probs = (lax.dynamic_index_in_dim(a, block, keepdims=False) for a in (counts, blocks))
        return lax.dynamic_update_index_in_dim(counts, earlier + outer * probs, block, 0)

    return _over_runs(runs, size, add, counts)
