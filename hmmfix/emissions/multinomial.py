"""How many trials fell into each category."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.constraints import PROBABILITY
from hmmfix.emissions.base import Scorer, Weights
from hmmfix.emissions.columns import Counted, column_sums, not_whole_below, sum_over_columns
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.poisson import log_factorial
from hmmfix.part import Estimate, Layout, Limits, require_keys
from hmmfix.probabilities import Probabilities


class Multinomial(Counted):
    """Vectors of counts, given their total, with `probs[d, K]`. A step with any count missing is a gap.

    Each step may have its own total. `trials` is the one that samples and forecasts have.
    """

    static = ("trials",)
    saved_as = "multinomial"
    fit_names = {"multinomial": {}}
    takes_pseudo_counts = True
    needs_vectors = True
    example = 1.0
    trials: int | None

    def __init__(self, probs: ArrayLike, trials: int | None = None) -> None:
        given = parameters.as_real("probs", probs)
        if given.ndim != 2:
            raise ValueError(f"probs must have shape [states, categories], not {given.shape}")
        self._probs = Probabilities.of("probs", given)
        self.trials = None if trials is None else parameters.require_whole("trials", trials, 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(probs={self.probs!r}, trials={self.trials})"

    @property
    def probs(self) -> Array:
        return self._probs.values

    @property
    def num_states(self) -> int:
        return len(self._probs.values)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._probs.values.shape[1:]

    def _counts(self, x: Array) -> Float[Array, "n K"]:
        return jnp.nan_to_num(x).astype(parameters.widest_float())

    def scorer(self) -> Scorer:
        # The terms are each about N log N and nearly cancel, which float32 cannot afford.
        logs = self._probs.astype(parameters.widest_float()).logs()

        def score(x: Array) -> Array:
            counts = self._counts(x)
            orders = log_factorial(counts.sum(1)) - log_factorial(counts).sum(1)
            return orders[:, None] + sum_over_columns(
                lambda n, log: n * jnp.where(n > 0, log, 0), counts, logs
            )

        return score

    def _known_trials(self) -> int:
        if self.trials is None:
            raise ValueError(f"to sample or forecast counts, give {type(self).__name__} a number of `trials`")
        return self.trials

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        probs = self._probs.astype(parameters.widest_float()).linear()[states]
        return jax.random.multinomial(key, self._known_trials(), probs, dtype=probs.dtype).astype(int)

    def laws(self, steps: np.ndarray) -> list[Law]:
        totals = self._known_trials() if np.isnan(steps).all() else steps.sum(1, keepdims=True)
        return [SciPyLaw("binom", totals, probs) for probs in self._probs.on_host().T]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        probs, trials = self._probs.on_host(), self.trials or 1
        return trials * probs, trials * probs * (1 - probs)

    def estimates(self) -> dict[str, Estimate]:
        return {"probs": Estimate(self._probs.linear(), PROBABILITY, (self.names,) if self.names else ())}

    def statistics(self, x: Array, weights: Weights) -> Float[Array, "d K"]:
        return column_sums(weights, self._counts(x))[0]

    def expected_log_likelihood(self, statistics: Float[Array, "d K"]) -> Array:
        return self._probs.log_likelihood(statistics)

    def maximise(self, statistics: Float[Array, "d K"], limits: Limits) -> Self:
        return self.evolve(
            _probs=self._probs.reestimated(statistics, limits.pseudo_counts(statistics.shape[1]))
        )

    def log_prior(self, limits: Limits) -> Array:
        return self._probs.log_likelihood(limits.pseudo_counts(self._probs.values.shape[1]))

    @classmethod
    def joint_columns(cls, available: int, options: Mapping[str, object]) -> int:
        return available

    @classmethod
    def options_from_data(cls, x: np.ndarray, options: Mapping[str, object]) -> dict[str, object]:
        if x.shape[1] < 2:
            raise ValueError(
                "multinomial emissions take a column of counts for each of two or more categories"
            )
        totals = x[(x >= 0).all(1) & np.isfinite(x).all(1)].sum(1)
        return {"trials": max(round(np.median(totals)), 1) if len(totals) else 1, **options}

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray, trials: int | None = None) -> Self:  # type: ignore[override]
        return cls(rough_shares(x, weights), trials)

    def options(self) -> dict[str, object]:
        return {"trials": self.trials}

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        return np.sqrt(column)

    def for_clustering(self, steps: np.ndarray) -> np.ndarray:
        """The totals say nothing of the state, so the starts go by the shares."""
        with np.errstate(invalid="ignore"):
            return steps / steps.sum(1, keepdims=True)

    def to_unconstrained(self) -> Array:
        return self._probs.logits()

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(_probs=Probabilities.from_logits(params))

    def roles(self) -> np.ndarray:
        return self._probs.roles()

    def to_layout(self) -> Layout:
        return self._probs.to_layout("probs") | {"trials": self.trials}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "multinomial", ["probs"], ["log_probs", "trials"])
        checked = cls(layout["probs"], layout.get("trials"))
        return checked.evolve(_probs=Probabilities.from_layout(layout, "probs"))

    @property
    def support(self) -> str:
        return "a count (0, 1, 2, ...) in each column, or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(not_whole_below(x, self.num_outcomes))

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        real = super().blank(x, keep)
        return jnp.where(self._per_entry(self._any_entry(jnp.isnan(real))), jnp.nan, real)


def rough_shares(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each state's shares of `counts[n, K]`. None is 0, which EM would never leave."""
    totals = weights.T @ counts + (counts.sum(0) + 1) / (counts.sum() + counts.shape[1])
    return totals / totals.sum(1, keepdims=True)
