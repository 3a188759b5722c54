"""Splitting a prediction into a baseline and one term for each past symbol.

With the prior m_s = mu A^s and the controls u of the backward equation at rho = pi,

    pi_T . f = m_T . f + sum_s w_s,        w_s = -2 (1 - m_s . e) u_s.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from hmmfix.kernels import dual
from hmmfix.kernels.semirings import Scaled, Semiring


def priors(semiring: Scaled, tables: dual.Tables, start: Array, steps: int) -> Array:
    """Return m_0..m_T, the law of the state when nothing is seen. `start` may be one path, for all."""
    mix = semiring.mixer(tables.transition)
    laws = lax.scan(lambda m, _: (mix(m), m), start, length=steps + 1)[1]
    return laws / semiring.spread(semiring.total(laws))


def weights(semiring: Scaled, tables: dual.Tables, z: Int[Array, "T n"], m: Array) -> Float[Array, "T n"]:
    """Return what turns each control into a contribution: -2 times the prior chance of another symbol."""
    return -2 * jax.vmap(lambda z, m: semiring.total(m * tables.rows(semiring, z)[1]))(z, m)


def gains_are_sound(
    semiring: Semiring, tables: dual.Tables, z: Int[Array, "T n"], pi: Array
) -> Bool[Array, " n"]:
    """Tell whether each gain's second half, the belief had the symbol not come, has escaped underflow.

    The sweep does not answer for it: beside a certain symbol, it rests on the least likely states.
    """
    if not isinstance(semiring, Scaled):
        return jnp.ones(z.shape[1], bool)
    # Another symbol can come from every state, or from none: either way no small belief matters.
    lowest, highest = tables.complement.min(1), tables.complement.max(1)
    is_safe = (lowest >= semiring.least_evidence) | (highest == 0)

    def check() -> Array:
        q = jax.vmap(lambda z, pi: semiring.total(pi * tables.rows(semiring, z)[1]))(z, pi)
        return ((q >= semiring.least_evidence) | is_safe[z + 1]).all(0)

    return lax.cond(is_safe.all(), lambda: jnp.ones(z.shape[1], bool), check)
