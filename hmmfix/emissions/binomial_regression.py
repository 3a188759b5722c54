"""Logistic regression of the successes in some trials."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from hmmfix.data.arrays import AnyArray
from hmmfix.emissions.binomial import Binomial
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.logistic_regression import BernoulliRegression
from hmmfix.emissions.poisson import log_factorial
from hmmfix.emissions.regression import Declared
from hmmfix.part import Layout
from hmmfix.regressors import Regressors


class BinomialRegression(BernoulliRegression):
    """As `BernoulliRegression`, for the successes in some trials. `trials` and `paired` are `Binomial`'s."""

    static = ("trials", "paired")
    saved_as = "binomial-regression"
    fit_names = {"binomial": {}}
    trials: int | None
    paired: bool

    def __init__(
        self,
        intercepts: ArrayLike,
        slopes: ArrayLike,
        trials: int | None = None,
        paired: bool | None = None,
        *,
        covariates: Declared = None,
        lags: int = 0,
        shared: Collection[str] = (),
        offset: str | int | None = None,
    ) -> None:
        checked = Binomial(np.array([0.5]), trials, paired)
        self.trials, self.paired = checked.trials, checked.paired
        super().__init__(intercepts, slopes, covariates=covariates, lags=lags, shared=shared, offset=offset)

    @property
    def _plain(self) -> Binomial:
        """The family without regressors, which knows how the trials are given."""
        return Binomial.assemble(trials=self.trials, paired=self.paired)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._plain.event_shape

    def _outcomes(self, x: AnyArray) -> tuple[AnyArray, AnyArray]:
        return (x[:, 0], x[:, 1]) if self.paired else (x, self._plain._known_trials() - x)

    def log_density(self, x: Array, predictors: Array) -> Array:
        successes, failures = self._outcomes(x)
        of_counts = log_factorial(jnp.stack([successes + failures, successes, failures]))
        return super().log_density(x, predictors) + (of_counts[0] - of_counts[1] - of_counts[2])[None]

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        probs, trials = jax.nn.sigmoid(self._of_states(states, regressors)[:, 0]), self._plain._known_trials()
        successes = jax.random.binomial(key, trials, probs, dtype=probs.dtype).astype(int)
        return jnp.stack([successes, trials - successes], 1) if self.paired else successes

    def laws(self, steps: np.ndarray) -> list[Law]:
        trials, probs = np.full((len(steps), 1), self.trials or np.nan), self._probs_on_host(steps)
        if self.paired:
            counts = self.split(steps)[0]
            trials = np.where((counts >= 0).all(1, keepdims=True), counts.sum(1, keepdims=True), trials)
        return [SciPyLaw("binom", trials, probs[..., outcome]) for outcome in (1, 0)[: 1 + self.paired]]

    @classmethod
    def joint_columns(cls, available: int, options: Mapping[str, object]) -> int:
        return Binomial.joint_columns(available, options)

    @classmethod
    def options_from_data(cls, x: np.ndarray, options: Mapping[str, object]) -> dict[str, object]:
        return Binomial.options_from_data(x, options)

    @classmethod
    def from_weights(  # type: ignore[override]
        cls,
        x: np.ndarray,
        weights: np.ndarray,
        covariates: np.ndarray,
        regressors: Regressors | None = None,
        shared: Collection[str] = (),
        trials: int | None = None,
    ) -> Self:
        return cls.assemble(trials=trials, paired=x.ndim == 2)._roughly_fitted(
            x, weights, covariates, regressors, shared
        )

    def for_clustering(self, steps: np.ndarray) -> np.ndarray:
        return self._plain.for_clustering(steps)

    def of_columns(self, params: dict[str, np.ndarray], chosen: np.ndarray) -> dict[str, np.ndarray]:
        return {key: np.full(leaf.shape, chosen.all()) for key, leaf in params.items()}

    def options(self) -> dict[str, Any]:
        return super().options() | {"trials": self.trials}

    def to_layout(self) -> Layout:
        return super().to_layout() | {"trials": self.trials, "paired": self.paired}

    @property
    def num_outcomes(self) -> float:
        return self._plain.num_outcomes

    @property
    def support(self) -> str:
        return self._plain.support
