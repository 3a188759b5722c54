"""Successes in a known number of trials."""

import math
from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from hmmfix import parameters
from hmmfix.constraints import PROBABILITY
from hmmfix.emissions.bernoulli import Bernoulli
from hmmfix.emissions.laws import Law, SciPyLaw
from hmmfix.emissions.multinomial import Multinomial, rough_shares
from hmmfix.part import Estimate, Layout, require_keys
from hmmfix.probabilities import Probabilities

_TWO_WAYS = "pass `trials` if it is one number, or else two columns: the successes and the failures"


class Binomial(Multinomial):
    """The successes in `trials` trials, each with probability `probs[d]`.

    With `paired`, which is the default without `trials`, an observation is the successes and the failures, so
    each step has its own number of trials. Then `trials` is only the number that samples and forecasts have.
    """

    static = ("paired",)
    saved_as = "binomial"
    fit_names = {"binomial": {}}
    needs_vectors = False
    paired: bool

    def __init__(self, probs: ArrayLike, trials: int | None = None, paired: bool | None = None) -> None:
        if (trial := Bernoulli(probs)).event_shape:
            raise ValueError(f"probs must have shape [states], not {trial.probs.shape}")
        self.paired = trials is None if paired is None else bool(paired)
        if (trials is None and not self.paired) or (trials is not None and np.ndim(trials)):
            raise ValueError(f"a binomial needs its number of trials: {_TWO_WAYS}")
        self._probs = _swapped(trial.table)
        self.trials = None if trials is None else parameters.require_whole("trials", trials, 1)

    def __repr__(self) -> str:
        return f"Binomial(probs={self.probs!r}, trials={self.trials}, paired={self.paired})"

    @property
    def probs(self) -> Float[Array, " d"]:
        return self._probs.values[..., 0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (2,) if self.paired else ()

    def _counts(self, x: Array) -> Float[Array, "n 2"]:
        x = x.astype(parameters.widest_float())
        return super()._counts(x if self.paired else jnp.stack([x, self._known_trials() - x], -1))

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        counts = super().sample(key, states)
        return counts if self.paired else counts[..., 0]

    def laws(self, steps: np.ndarray) -> list[Law]:
        if self.paired:
            return super().laws(steps)
        return [SciPyLaw("binom", self._known_trials(), self._probs.on_host()[:, 0])]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = (moment[:, : 1 + self.paired] for moment in super().moments())
        return means, variances

    def estimates(self) -> dict[str, Estimate]:
        return {"probs": Estimate(self._probs.linear()[:, 0], PROBABILITY)}

    @classmethod
    def joint_columns(cls, available: int, options: Mapping[str, object]) -> int:
        return 1 if "trials" in options else min(available, 2)

    @classmethod
    def options_from_data(cls, x: np.ndarray, options: Mapping[str, object]) -> dict[str, object]:
        if x.shape[1] == 1:
            if "trials" not in options:
                ways = "with zero inflation, pass `trials`" if "family" in options else _TWO_WAYS
                raise ValueError(f"a binomial needs its number of trials: {ways}")
            return dict(options)
        first, second = x[(x >= 0).all(1)].T
        if len(set(second)) == 1 < len(set(first)) and first.max() <= second[0]:
            raise ValueError(
                f"the second column is always {second[0]:g}, as if it held the trials: {_TWO_WAYS}"
            )
        return super().options_from_data(x, options)

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray, trials: int | None = None) -> Self:  # type: ignore[override]
        counts = x if x.ndim == 2 else np.column_stack([x, (trials or 1) - x])
        return cls(rough_shares(counts, weights)[:, 0], trials, x.ndim == 2)

    def for_clustering(self, steps: np.ndarray) -> np.ndarray:
        return super().for_clustering(steps) if self.paired else steps

    def of_columns(self, params: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.full(params.shape, chosen.all())

    def to_layout(self) -> Layout:
        trial = Bernoulli.assemble(_probs=_swapped(self._probs))
        return trial.to_layout() | {"trials": self.trials, "paired": self.paired}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        of_trial = ["complements", "log_probs", "log_complements"]
        require_keys(layout, "binomial", ["probs"], ["trials", "paired", *of_trial])
        trial = Bernoulli.from_layout({key: layout[key] for key in ("probs", *of_trial) if key in layout})
        checked = cls(layout["probs"], layout.get("trials"), layout.get("paired"))
        return checked.evolve(_probs=_swapped(trial.table))

    @property
    def num_outcomes(self) -> float:
        return math.inf if self.paired else self._known_trials() + 1

    @property
    def support(self) -> str:
        if self.paired:
            return "a count of successes and one of failures, or -1 for a missing one"
        return f"a count from 0 to the {self.trials} trials, or -1 for a missing one"


def _swapped(outcomes: Probabilities) -> Probabilities:
    """Bernoulli's table lists the failure first, and the columns of the data list the successes first."""
    return Probabilities(*(parameters.store(np.flip(array, -1)) for array in outcomes))
