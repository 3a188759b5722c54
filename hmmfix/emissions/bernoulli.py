"""Yes or no."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.constraints import PROBABILITY
from hmmfix.emissions.base import Scorer, Weights
from hmmfix.emissions.columns import Counted, column_sums, not_whole_below, sum_over_columns, weighted_means
from hmmfix.emissions.laws import Law, Table
from hmmfix.part import Estimate, Layout, Limits, require_keys
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced

_OUTCOMES = ("complements", "probs")


class Bernoulli(Counted):
    """A 1 with probability `probs[d]`, or a vector of independent bits with `probs[d, D]`."""

    saved_as = "bernoulli"
    fit_names = {"bernoulli": {}}
    takes_pseudo_counts = True
    example = 0.0
    num_outcomes = 2

    def __init__(self, probs: Any) -> None:
        probs = parameters.as_real("probs", probs)
        if probs.ndim not in (1, 2):
            raise ValueError(f"probs must have shape [states] or [states, columns], not {probs.shape}")
        parameters.reject("probs", probs, (probs < 0) | (probs > 1), "a probability lies between 0 and 1")
        # Both outcomes are stored, since 1 - 1e-9 is 1 in float32.
        self._probs = Probabilities.of(
            "probs", (jnp if is_traced(probs) else np).stack([1 - probs, probs], -1)
        )

    def __repr__(self) -> str:
        return f"Bernoulli(probs={self.probs!r})"

    @property
    def table(self) -> Probabilities:
        return self._probs

    @property
    def probs(self) -> Float[Array, "d *D"]:
        return self._probs.values[..., 1]

    @property
    def num_states(self) -> int:
        return len(self._probs.values)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._probs.values.shape[1:-1]

    def scorer(self) -> Scorer:
        logs = self._probs.logs()

        def term(x: Array, log_no: Array, log_yes: Array) -> Array:
            return jnp.where(x == 1, log_yes, 0) + jnp.where(x == 0, log_no, 0)

        return lambda x: sum_over_columns(term, x, logs[..., 0], logs[..., 1])

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return jax.random.bernoulli(key, self.probs[states]).astype(jnp.int32)

    def laws(self, steps: np.ndarray) -> list[Law]:
        return list(map(Table, self._probs.on_host().reshape(self.num_states, -1, 2).swapaxes(0, 1)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        outcomes = self._probs.on_host().reshape(self.num_states, -1, 2)
        return outcomes[..., 1], outcomes.prod(-1)

    def estimates(self) -> dict[str, Estimate]:
        by_column = (self.names,) if self.names else ()
        return {"probs": Estimate(self._probs.linear()[..., 1], PROBABILITY, by_column)}

    def statistics(self, x: Array, weights: Weights) -> Float[Array, "d *D 2"]:
        return jnp.stack(column_sums(weights, x == 0, x == 1), -1).reshape(self._probs.values.shape)

    def expected_log_likelihood(self, statistics: Float[Array, "d *D 2"]) -> Array:
        return self._probs.log_likelihood(statistics)

    def maximise(self, statistics: Float[Array, "d *D 2"], limits: Limits) -> Self:
        return self.evolve(_probs=self._probs.reestimated(statistics, limits.pseudo_counts(2)))

    def log_prior(self, limits: Limits) -> Array:
        return self._probs.log_likelihood(limits.pseudo_counts(2))

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray) -> Self:  # type: ignore[override]
        # EM never leaves a probability of 0 or 1.
        return cls(0.9 * weighted_means(x, weights) + 0.1 * (x.sum(0) + 1) / (len(x) + 2))

    def to_unconstrained(self) -> Array:
        return self._probs.logits()

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(_probs=Probabilities.from_logits(params))

    def roles(self) -> np.ndarray:
        return self._probs.roles()

    def to_layout(self) -> Layout:
        return {
            key.replace("both", outcome): array[..., index]
            for key, array in self._probs.to_layout("both").items()
            for index, outcome in enumerate(_OUTCOMES)
        }

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "bernoulli", ["probs"], ["complements", "log_probs", "log_complements"])
        checked, name = cls(layout["probs"]), "complements and probs"
        given = {"complements": 1 - np.asarray(layout["probs"])} | layout
        zeros = np.zeros(checked.probs.shape)
        both = {
            prefix + name: np.stack([given.get(prefix + outcome, zeros) for outcome in _OUTCOMES], -1)
            for prefix in ("", "log_")
        }
        return checked.evolve(_probs=Probabilities.from_layout(both, name))

    @property
    def support(self) -> str:
        return "0 or 1, or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self._any_entry(not_whole_below(x, 2))
