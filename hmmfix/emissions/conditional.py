"""Families whose law depends on covariates and on past observations, beside the state."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hmmfix.alphabet import MISSING
from hmmfix.emissions.base import Emission, Scorer
from hmmfix.part import Regressors


class Conditional(Emission):
    """A family whose `log_prob` and `from_weights` also get each step's `covariates[n, K]`.

    Those are the last `lags` observations, latest first, and then the user's covariates. A step that lacks
    any of them is a missing step.
    """

    takes_covariates = True

    def given(self, covariates: int | Sequence[str] = 0, lags: int = 0) -> Self:
        """Return the family, declared to take these lags and this number of covariates, or those so named."""
        names = None if isinstance(covariates, int) else tuple(covariates)
        count = covariates if isinstance(covariates, int) else len(covariates)
        return self.evolve(regressors=Regressors(count, names, lags, math.prod(self.event_shape)))

    def log_prob(self, x: Array, covariates: Float[Array, "n K"]) -> Float[Array, "n d"]:  # type: ignore[override]
        raise NotImplementedError(f"{type(self).__name__} must define log_prob")

    def split(self, steps: Any) -> tuple[Any, Any]:
        """Split steps of data into observations and their covariates."""
        stop = math.prod(self.event_shape)
        steps = steps if self.step_shape else steps[..., None]
        return steps[..., :stop].reshape(steps.shape[:-1] + self.event_shape), steps[..., stop:]

    def scorer(self) -> Scorer:
        return self._scoring_gaps_as_zero(lambda steps: self.log_prob(*self.split(steps)))

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        is_missing = jnp.isnan(self.split(x)[0]).reshape(*self._any_entry(jnp.isnan(x)).shape, -1)
        return self._any_entry(jnp.isinf(x)) | (is_missing.any(-1) & ~is_missing.all(-1))

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        keep = keep & ~self._any_entry(jnp.isnan(x))
        if self.is_discrete:
            keep &= (self.split(x)[0] != MISSING).reshape(*keep.shape, -1).all(-1)
        return super().blank(x, keep)

    def refitted(self, x: np.ndarray, weights: np.ndarray) -> Self:
        observations, covariates = self.split(x)
        fitted = self.from_weights(observations, weights, covariates=covariates, **self.options())
        return fitted.evolve(names=self.names, regressors=self.regressors)
