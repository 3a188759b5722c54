"""The backward difference equation and the map N, in the paper's letters.

Arrays are time-major: `z[T, paths]` holds symbols, -1 where missing, and `rho[T, paths, d]` holds the
guesses rho_1..rho_T. Step s reads rho_s, with rho_0 = mu.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from hmmfix.kernels.algebra import einsum, lookup


class Tables(NamedTuple):
    """mu, A, and a row for each symbol (row 0 is for a missing one) of e = C[:, z] and of 1 - e."""

    initial: Float[Array, " d"]
    transition: Float[Array, "d d"]
    likelihood: Float[Array, "V+1 d"]
    complement: Float[Array, "V+1 d"]

    @classmethod
    def of(cls, initial: Array, transition: Array, emission: Float[Array, "d V"]) -> "Tables":
        likelihood = jnp.concatenate([jnp.ones_like(emission.T[:1]), emission.T])
        return cls(initial, transition, likelihood, 1 - likelihood)


def control_gain(rho: Array, e: Array, not_e: Array) -> Array:
    """Return the gain k: the belief had the symbol been seen, minus the belief had it not.

    The paper's form divides by 1 - rho(c)^2, which cancels to zero for rare symbols in float32.
    """
    seen, unseen = rho * e, rho * not_e
    p, q = seen.sum(-1, keepdims=True), unseen.sum(-1, keepdims=True)
    defined = (p != 0) & (q != 0)
    return jnp.where(defined, seen / jnp.where(defined, p, 1) - unseen / jnp.where(defined, q, 1), 0)


def project(beliefs: Array) -> Array:
    """Clip to non-negative values and renormalise."""
    clipped = jnp.maximum(beliefs, 0)
    return clipped / clipped.sum(-1, keepdims=True)


def solve_backward(
    tables: Tables, z: Int[Array, "T n"], rho: Float[Array, "T n d"], f: Float[Array, "n d"], lengths: Array
) -> tuple[Float[Array, "T+1 n d"], Float[Array, "T n"]]:
    """Solve `y_s = A y_{s+1} + c u_s`, `u_s = -(k_s . A y_{s+1}) / 2` from `y = f` at each path's length."""

    def retreat(y: Array, step: Any) -> Any:
        s, z = step
        earlier = jnp.where(
            s == 0, tables.initial[None], lax.dynamic_index_in_dim(rho, s - 1, keepdims=False)
        )
        e, not_e = lookup(tables.likelihood, z + 1), lookup(tables.complement, z + 1)
        g = einsum("ij,nj->ni", tables.transition, y)
        u = -jnp.sum(control_gain(earlier, e, not_e) * g, -1) / 2
        y = jnp.where((s < lengths)[:, None], g + (e - not_e) * u[:, None], y)
        return y, (y, u)

    _, (y, u) = lax.scan(retreat, f, (jnp.arange(len(z)), z), reverse=True)
    return jnp.concatenate([y, f[None]]), u


def apply_map(tables: Tables, z: Int[Array, "T n"], rho: Float[Array, "T n d"]) -> Float[Array, "T n d"]:
    """Return N(rho) at every step by the adjoint, `nu <- (nu + (1 - nu . e) k) @ A`, in O(T d^2)."""

    def advance(carry: Any, step: Any) -> Any:
        nu, earlier = carry
        z, rho = step
        e, not_e = lookup(tables.likelihood, z + 1), lookup(tables.complement, z + 1)
        surprise = 1 - jnp.sum(nu * e, -1, keepdims=True)
        nu = einsum("ni,ij->nj", nu + surprise * control_gain(earlier, e, not_e), tables.transition)
        return (nu, rho), nu

    start = jnp.broadcast_to(tables.initial, rho.shape[1:])
    return lax.scan(advance, (start, start), (z, rho))[1]


def layers(tables: Tables, z: Int[Array, "T n"], count: int) -> Float[Array, "T n d"]:
    """Apply `count` projected layers of N to the uniform guess; a gradient keeps one array a layer."""
    d = len(tables.initial)
    uniform = jnp.full((*z.shape, d), 1 / d, tables.initial.dtype)
    layer = jax.checkpoint(lambda rho, _: (project(apply_map(tables, z, rho)), None))
    return lax.scan(layer, uniform, length=count)[0]
