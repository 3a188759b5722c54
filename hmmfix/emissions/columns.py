"""Sums over independent columns, and checks of whole numbers, which several families share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hmmfix import parameters
from hmmfix.alphabet import MISSING
from hmmfix.backend import on_cpu
from hmmfix.emissions.base import Emission
from hmmfix.kernels.semirings import Semiring, einsum, outer_sum

_MANY_COLUMNS = 64


def sum_over_columns(term: Callable[..., Array], x: Array, *tables: Array) -> Float[Array, "n d"]:
    """Add up `term(x, *tables)` over the columns of `x[n, D]` and of tables `[d, D]`, which it broadcasts."""
    x, rows = x.reshape(len(x), -1), [table.reshape(len(table), -1) for table in tables]
    if x.shape[1] == 1 and on_cpu() and len(rows[0]) < min(len(x), Semiring.many_states):
        return term(x.T, *rows).T  # The layout of the beliefs, so that no step has to transpose.
    if not 1 < x.shape[1] < min(len(x), _MANY_COLUMNS):
        return term(x[:, None], *(row[None] for row in rows)).sum(-1)
    # A few columns would leave the vector registers half empty, so the observations go there instead.
    return term(jax.lax.optimization_barrier(x.T)[:, None], *(row.T[..., None] for row in rows)).sum(0).T


def column_sums(weights: Float[Array, "n d"], *columns: Array) -> tuple[Float[Array, "d D"], ...]:
    """Return the weighted sums of each array of columns, in the widest floats, with NaN counted as 0."""
    wide = parameters.widest_float()
    joined = jnp.concatenate([part.reshape(len(part), -1).astype(wide) for part in columns], 1)
    weights, joined = weights.astype(wide), jnp.where(jnp.isnan(joined), 0, joined)
    if on_cpu() and joined.shape[1] == len(columns):  # So narrow a product is twice as fast this way round.
        sums = einsum("dn,nk->dk", jax.lax.optimization_barrier(weights.T), joined)
    else:
        sums = outer_sum(weights, joined)
    return tuple(jnp.split(sums, len(columns), 1))


def state_sums(weights: Float[Array, "d n"], *terms: Float[Array, "d n"]) -> list[Float[Array, " d"]]:
    """Return each state's weighted sum of each term, where the terms depend on the state."""
    # On the CPU a reduction, with the terms fused into it or not, takes 2 to 4 times as long as this product.
    weighted = jax.lax.optimization_barrier([weights * term for term in terms])
    return [einsum("dn,n->d", each, jnp.ones(each.shape[1], each.dtype)) for each in weighted]


def weighted_means(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of `x[n, ...]` in each state, on the host."""
    return np.tensordot(weights / weights.sum(0), x, (0, 0))


def not_whole_below(x: Array, stop: float) -> Array:
    """Mark the entries that are neither missing nor one of 0, 1, ..., `stop - 1`."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return (x < MISSING) | (x >= stop) | (x > jnp.floor(x))
    if x.dtype == bool:
        x = x.astype(jnp.int8)
    too_large = x >= int(stop) if stop <= jnp.iinfo(x.dtype).max else jnp.zeros(x.shape, bool)
    return too_large | (x < MISSING) if jnp.issubdtype(x.dtype, jnp.signedinteger) else too_large


class Counted(Emission):
    """What families of whole numbers share: -1 is missing too."""

    is_discrete = True

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        real = super().blank(x, keep)
        return jnp.where(real == MISSING, jnp.nan, real)
