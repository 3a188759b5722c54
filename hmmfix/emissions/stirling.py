"""The gamma function by way of the error in Stirling's formula (as in Loader's saddle-point densities).

A density is a difference of log-gammas that nearly cancel when its parameters are large. With Stirling's
formula taken out by hand, all that is left of each is small. It is also a polynomial, which vectorises.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

HALF_LOG_2PI = math.log(2 * math.pi) / 2
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


def _exactly(z: float) -> float:
    if z < 12:
        return math.lgamma(z) - (z - 0.5) * math.log(z) + z - HALF_LOG_2PI
    return sum(coefficient / z ** (2 * k + 1) for k, coefficient in enumerate(_SERIES))


@functools.cache
def _polynomial(order: int) -> np.polynomial.Polynomial:
    """Return the polynomial P for which this derivative of the error is `u^(order + 1) P(u)`, u = 1 / z."""
    if order:
        before = _polynomial(order - 1)
        return -(order * before + before.identity(domain=[0, 1]) * before.deriv())
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(lambda u: _exactly(1 / u) / u), 16, [0, 1])
    return fitted.convert(kind=np.polynomial.Polynomial, domain=[0, 1])


def error_from_one(z: Array, order: int = 0) -> Array:
    """Return `log gamma(z) - (z - 1/2) log z + z - log(2 pi) / 2` to 1e-14, or a derivative, for z >= 1."""
    u, (*others, last) = 1 / z, _polynomial(order).coef.tolist()
    t = 2 * u - 1
    return u ** (order + 1) * functools.reduce(lambda total, c: total * t + c, reversed(others), last)


def error(z: Array, order: int = 0) -> Array:
    """The same for any positive z, by one step of the gamma function's recurrence. `order` is at most 2."""
    is_small = z < 1
    small = jnp.where(is_small, z, 1)
    log_ratio, product = jnp.log1p(1 / small), small * (small + 1)
    step = (
        (small + 0.5) * log_ratio - 1
        if order == 0
        else log_ratio - (small + 0.5) / product
        if order == 1
        else 0.5 / product**2
    )
    return error_from_one(z + is_small, order) + jnp.where(is_small, step, 0)


def digamma_gap(z: Array) -> tuple[Array, Array]:
    """Return `log(z) - digamma(z)` and its derivative."""
    return 0.5 / z - error(z, 1), -0.5 / z**2 - error(z, 2)
