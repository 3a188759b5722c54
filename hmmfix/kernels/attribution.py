"""Splitting a prediction into a baseline and one term for each past step.

With the prior m_s = mu A^s and the controls u of the backward equation at rho = pi,

    pi_T . f = m_T . f + sum_s w_s,        w_s = -2 (1 - m_s . e) u_s.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from hmmfix.kernels import dual
from hmmfix.kernels.semirings import Scaled, Semiring


def priors(semiring: Scaled, tables: dual.Tables, start: Array, steps: int) -> Array:
    """Return m_0..m_T, the law of the state when nothing is seen. `start` may be one row, for all."""
    mix = tables.mixer(semiring)
    laws = lax.scan(lambda m, _: (mix(m), m), start, length=steps + 1)[1]
    return laws / semiring.spread(semiring.total(laws))


def weights(semiring: Scaled, tables: dual.Tables, z: Array, m: Array) -> Float[Array, "T n"]:
    """Return what turns each control into a contribution: -2 times the prior mean of 1 - e."""
    return -2 * jax.vmap(lambda z, m: semiring.total(m * tables.rows(semiring, z)[1]))(z, m)


def gains_are_sound(semiring: Semiring, tables: dual.Tables, z: Array, pi: Array) -> Bool[Array, " n"]:
    """Tell whether each gain's second half, the belief had the symbol not come, has escaped underflow.

    The sweep does not answer for it: beside a certain symbol, it rests on the least likely states.
    """
    if not isinstance(semiring, Scaled):
        return jnp.ones(z.shape[1], bool)

    def is_sound(z: Array, pi: Array) -> Array:
        not_e = tables.rows(semiring, z)[1]
        return (semiring.total(pi * not_e) >= semiring.least_evidence) | is_safe(not_e, semiring.state_axis)

    def is_safe(not_e: Array, axis: int) -> Array:
        """Another outcome can come from every state, or from none: either way no small belief matters."""
        return (not_e.min(axis) >= semiring.least_evidence) | (not_e.max(axis) == 0)

    def check() -> Array:
        return jax.vmap(is_sound)(z, pi).all(0)

    if tables.complement is None:
        return check()
    return lax.cond(is_safe(tables.complement, 1).all(), lambda: jnp.ones(z.shape[1], bool), check)
