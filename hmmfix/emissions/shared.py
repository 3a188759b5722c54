"""States that share an emission, as the insertions of a profile or the stages of one phase do."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int, PyTree

from hmmfix import parameters
from hmmfix.alphabet import Alphabet
from hmmfix.emissions.base import Emission, Scorer, Weights
from hmmfix.emissions.categorical import Categorical
from hmmfix.kernels.semirings import lookup
from hmmfix.part import Layout, Limits, Units, require_keys
from hmmfix.pytree import is_traced

# What does not go by state is asked of the shared family, and what only reads the model of a copy by state.
_OF_THE_FAMILY = """alphabet is_discrete takes_pseudo_counts is_linear_in_lags event_shape num_outcomes
    support invalid blank observed encode next_lags has_m_step statistics_give_gradient
    expected_log_likelihood can_maximise_given centre stabilised of_columns log_prior check fit_name
    parameter_names estimates to_unconstrained roles lower_bounds units_of require_identifiable"""
_OF_THE_COPY = "laws cdf moments symbols_given by_column sort_keys"


class SharedEmission(Emission):
    """State i emits as state `groups[i]` of `emission`, which may be any family or a bare `[k, V]` matrix.

    Each group is scored once, and is fitted to the steps of all its states.
    """

    static = ("_groups",)
    saved_as = "shared"

    def __init__(self, emission: Any, groups: Any) -> None:
        self.emission = emission if isinstance(emission, Emission) else Categorical(emission)
        groups, count = parameters.as_real("groups", groups), self.emission.num_states
        if groups.ndim != 1 or is_traced(groups):
            raise ValueError(f"groups must be a fixed number for each state, but its shape is {groups.shape}")
        is_wrong = (groups % 1 != 0) | (groups < 0) | (groups >= count)
        parameters.reject("groups", groups, is_wrong, f"it must be a whole number from 0 to {count - 1}")
        self._groups = groups.astype(np.int32).tobytes()  # Bytes can be hashed, to key the compiled code.
        self.names, self.regressors = self.emission.names, self.emission.regressors

    def __repr__(self) -> str:
        return f"SharedEmission({self.emission!r}, groups={self.groups!r})"

    @property
    def groups(self) -> Int[np.ndarray, " d"]:
        return np.frombuffer(self._groups, np.int32)

    @property
    def num_states(self) -> int:
        return len(self.groups)

    @property
    def by_state(self) -> Emission:
        """The same emission, with a copy of its group's parameters for each state."""
        if is_traced(self):
            return self.emission.permuted(self.groups)
        with jax.core.eval_context():
            return self.memo("by state", lambda: self.emission.permuted(self.groups))

    def _pooled(self, by_state: ArrayLike) -> Array:
        return jax.ops.segment_sum(jnp.asarray(by_state).T, self.groups, self.emission.num_states).T

    def _holding(self, emission: Emission) -> Self:
        return self.evolve(emission=emission, names=emission.names, regressors=emission.regressors)

    def scorer(self) -> Scorer:
        score = self.emission.scorer()
        return lambda x: lookup(score(x), jnp.asarray(self.groups), 1)

    def as_categorical(self) -> Categorical | None:
        return self.emission.as_categorical() and self.by_state.as_categorical()

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return self.emission.sample(key, jnp.asarray(self.groups)[states])

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        return self.emission.sample_given(key, jnp.asarray(self.groups)[states], regressors)

    def gradient(self, x: Array, weights: Weights) -> tuple[Self, Array | None]:
        by_parameters, by_obs = self.emission.gradient(x, self._pooled(weights))
        return self.evolve(emission=by_parameters), by_obs

    def statistics(self, x: Array, weights: Weights) -> PyTree:
        return self.emission.statistics(x, self._pooled(weights))

    def maximise(self, statistics: PyTree, limits: Limits) -> Self:
        return self._holding(self.emission.maximise(statistics, limits))

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        return self.emission.is_degenerate(self._pooled(visits), atoms, limits)

    def allowing_unseen(self, x: np.ndarray, visits: np.ndarray) -> Self:
        return self._holding(self.emission.allowing_unseen(x, np.asarray(self._pooled(visits))))

    def labelled(self, names: tuple[str, ...] | None, alphabets: list[Alphabet | None]) -> Self:
        return self._holding(self.emission.labelled(names, alphabets))

    def without_labels(self) -> Self:
        return self._holding(self.emission.without_labels())

    def from_unconstrained(self, params: PyTree) -> Self:
        return self._holding(self.emission.from_unconstrained(params))

    def replaced(self, names: Collection[str], other: Self) -> Self:
        return self._holding(self.emission.replaced(names, other.emission))

    def rescaled(self, units: Units) -> Self:
        return self._holding(self.emission.rescaled(units))

    def permuted(self, order: np.ndarray) -> Self:
        return self.evolve(_groups=self.groups[order].tobytes())

    def to_layout(self) -> Layout:
        return {"parts": [self.emission], "groups": self.groups.copy()}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "shared emission", ["parts", "groups"], [])
        if len(layout["parts"]) != 1:
            raise ValueError("the parts of a shared emission must be a list of one family")
        return cls(layout["parts"][0], layout["groups"])


for _owner, _names in (("emission", _OF_THE_FAMILY), ("by_state", _OF_THE_COPY)):
    for _name in _names.split():
        setattr(SharedEmission, _name, property(attrgetter(f"{_owner}.{_name}")))
