"""The protocol that every emission family follows."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix.alphabet import MISSING
from hmmfix.pytree import Frozen

Scorer = Callable[[Array], Float[Array, "n d"]]


class Emission(Frozen):
    """A family of emissions. A subclass keeps its parameters as array attributes, and needs only
    `num_states` and `log_prob` for inference; `event_shape` too if an observation is a vector.
    """

    @property
    def num_states(self) -> int:
        raise NotImplementedError

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        """Return the log-density of `x[n, *event_shape]` in each state."""
        if type(self).scorer is Emission.scorer:
            raise NotImplementedError(f"{type(self).__name__} must define log_prob")
        return self.scorer()(self.blank(jnp.asarray(x), jnp.ones(len(x), bool)))

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        """Draw an observation for each state."""
        raise ValueError(f"{type(self).__name__} emissions cannot be sampled")

    def to_unconstrained(self) -> Any:
        """Return a pytree of parameters that an optimiser may move freely."""
        return jax.tree.leaves(self)

    def from_unconstrained(self, params: Any) -> Self:
        """Invert `to_unconstrained`. Only the static attributes of `self` may be read."""
        return jax.tree.unflatten(jax.tree.structure(self), params)

    # The rest has defaults, which the built-in families refine for speed or for partly missing vectors.

    def scorer(self) -> Scorer:
        """Return `log_prob` with its set-up done once, giving 0 for a missing observation."""

        def score(x: Array) -> Array:
            observed = self.observed(x)
            # Gaps borrow a real observation, which keeps NaN out of the gradient whatever the support.
            stand_in = jnp.nan_to_num(x[jax.lax.argmax(observed, 0, jnp.int32)], nan=1.0)
            filled = jnp.where(self._per_entry(observed), x, stand_in[None])
            return jnp.where(observed[:, None], self.log_prob(filled), 0)

        return score

    def gradient(self, x: Array, weights: Float[Array, "n d"]) -> tuple[Self, Array | None]:
        """Differentiate `sum(weights * log_prob(x))` by the parameters and by `x`."""
        logs, pull_back = jax.vjp(lambda emission, x: emission.scorer()(x), self, x)
        return pull_back(weights.astype(logs.dtype))

    @property
    def support(self) -> str:
        """What an observation must be, for error messages."""
        return "a finite number" if not self.event_shape else "a vector of finite numbers, or all NaN"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        """Mark the observations that are neither in the support nor missing."""
        return self._any_entry(jnp.isinf(x)) | self._partly_missing(x)

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        """Convert valid observations to what `scorer` takes, making those not in `keep` missing."""
        real = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
        return jnp.where(
            self._per_entry(keep), real.astype(jnp.promote_types(real.dtype, "float32")), jnp.nan
        )

    def observed(self, x: Array) -> Bool[Array, "..."]:
        """Mark the results of `blank` that are not wholly missing."""
        return self._any_entry(~jnp.isnan(x))

    def encode(self, sequence: Any) -> np.ndarray:
        """Turn one sequence that holds labels or None into numbers."""
        try:
            return np.asarray(sequence, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{type(self).__name__} emissions take numbers: {error}") from error

    def without_labels(self) -> Self:
        """Drop what only the host needs, so that models which differ in it share compiled code."""
        return self

    def _any_entry(self, marks: Array) -> Array:
        return marks.any(tuple(range(-len(self.event_shape), 0))) if self.event_shape else marks

    def _per_entry(self, marks: Array) -> Array:
        return marks.reshape(marks.shape + (1,) * len(self.event_shape))

    def _partly_missing(self, x: Array) -> Array:
        return self._any_entry(jnp.isnan(x)) & self._any_entry(~jnp.isnan(x))


def not_whole_below(x: Array, stop: float) -> Array:
    """Mark the entries that are neither missing nor one of 0, 1, ..., `stop - 1`."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return (x < MISSING) | (x >= stop) | (x > jnp.floor(x))
    if x.dtype == bool:
        x = x.astype(jnp.int8)
    too_large = x >= int(stop) if stop <= jnp.iinfo(x.dtype).max else jnp.zeros(x.shape, bool)
    return too_large | (x < MISSING) if jnp.issubdtype(x.dtype, jnp.signedinteger) else too_large


class Counted(Emission):
    """What families of whole numbers share: -1 is missing too, and vector entries are independent."""

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        real = super().blank(x, keep)
        return jnp.where(real == MISSING, jnp.nan, real)
