"""The ranges that parameters lie in, each with a smooth map onto all reals and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Constraint(NamedTuple):
    rule: str
    holds: Callable[[Any], Any]
    to_real: Callable[[Array], Array]
    from_real: Callable[[Array], Array]


REAL = Constraint("it must be finite", np.isfinite, jnp.asarray, jnp.asarray)
POSITIVE = Constraint("it must be positive", lambda values: values > 0, jnp.log, jnp.exp)
CORRELATION = Constraint("it must lie between -1 and 1", lambda r: abs(r) < 1, jnp.arctanh, jnp.tanh)
PROBABILITY = Constraint(
    "it must lie between 0 and 1", lambda p: (p > 0) & (p < 1), jax.scipy.special.logit, jax.nn.sigmoid
)
