"""The layers of N, measured against the exact beliefs as they run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import kl_div
from jaxtyping import Array, Float, PyTree

from hmmfix.kernels import dual, fused_dual
from hmmfix.kernels.semirings import Semiring, einsum


class Diagnostics(NamedTuple):
    """For the guess and then each layer: the worst step's L1 error and clipped mass, and the mean KL."""

    error: Float[Array, "layers+1 n"]
    removed: Float[Array, "layers+1 n"]
    kl: Float[Array, "layers+1 n"] | None


def diagnose_layers(
    semiring: Semiring,
    tables: dual.Tables,
    z: Array,
    lengths: Array,
    pi: Array,
    count: int,
    from_token: bool,
    with_kl: bool,
) -> tuple[Array, Diagnostics]:
    """Return the last layer's beliefs and every layer's diagnostics, over the steps where `pi` is not 0."""
    if fused_dual.can_layer(semiring, len(tables.initial), count) and not with_kl:
        data = fused_dual.Sequences.of(tables, z, lengths)
        return _by_kernel(semiring, data, pi.swapaxes(0, 1), count, from_token)
    has_belief, step_layers = semiring.total(pi) != 0, dual.layer_stepper(semiring, tables, from_token)

    def divergence(beliefs: Array) -> Array | None:
        if not with_kl or tables.likelihood is None:
            return None
        predictions = einsum("lni,vi->lnv", semiring.arrange(beliefs), tables.likelihood[1:])
        return jnp.maximum(kl_div(predictions[-1:], predictions).sum(-1), 0)

    def advance(carry: tuple[Array, Diagnostics], step: tuple[Array, ...]) -> PyTree:
        (stack, so_far), (z, pi, counts) = carry, step
        stack = step_layers(stack, z)
        beliefs, mass = dual.project(semiring, stack)
        last = jnp.where(semiring.spread(counts), beliefs[-1], 0)
        beliefs, mass = lax.stop_gradient((beliefs, mass))
        found = Diagnostics(semiring.total(abs(beliefs - pi[None])), mass - 1, divergence(beliefs))
        error, removed, kl = jax.tree.map(lambda value: jnp.where(counts[None], value, 0), found)
        kl = so_far.kl + kl if with_kl else None
        so_far = Diagnostics(jnp.maximum(so_far.error, error), jnp.maximum(so_far.removed, removed), kl)
        return (stack, so_far), last

    zeros = jnp.zeros((count + 1, z.shape[1]), pi.dtype)
    nothing_yet = Diagnostics(zeros, zeros, zeros if with_kl else None)
    start = dual.first_stack(semiring, tables, z.shape[1], count), nothing_yet
    (_, found), beliefs = lax.scan(jax.checkpoint(advance, prevent_cse=False), start, (z, pi, has_belief))
    if found.kl is not None:
        found = found._replace(kl=found.kl / jnp.maximum(has_belief.sum(0), 1).astype(pi.dtype)[None])
    return beliefs, found


def _by_kernel(
    semiring: Semiring, data: fused_dual.Sequences, pi: Array, count: int, from_token: bool
) -> tuple[Array, Diagnostics]:
    has_belief, stack = semiring.total(pi) != 0, dual.first_stack(semiring, data.tables, len(pi), count)
    worst = []
    for layer in fused_dual.each_layer(semiring, data, stack, from_token):
        beliefs, mass = dual.project(semiring, jnp.where(has_belief[..., None], layer, 1))
        found = lax.stop_gradient(jnp.stack([semiring.total(abs(beliefs - pi)), mass - 1]))
        worst.append(jnp.where(has_belief[None], found, 0).max(2, initial=0))
    error, removed = jnp.stack(worst, 1)
    return jnp.where(has_belief[..., None], beliefs, 0).swapaxes(0, 1), Diagnostics(error, removed, None)
