"""Independent columns of different families."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PyTree

from hmmfix.alphabet import Alphabet
from hmmfix.emissions.base import Emission, Scorer, Weights
from hmmfix.emissions.laws import Law
from hmmfix.part import Estimate, Layout, Limits, Regressors, Units, require_keys


class Product(Emission):
    """Families for consecutive columns of `[T, D]` observations, independent given the state.

    Given as a mapping of scalar families, it picks its columns from a data frame or a dict by name.
    """

    saved_as = "product"
    parts: tuple[Emission, ...]

    def __init__(self, parts: Sequence[Emission] | Mapping[str, Emission]) -> None:
        self.names = tuple(parts) if isinstance(parts, Mapping) else None
        self.parts = tuple(parts.values() if isinstance(parts, Mapping) else parts)
        if not self.parts or not all(isinstance(part, Emission) for part in self.parts):
            raise ValueError("a Product takes one or more emission families, such as Gaussian or Categorical")
        if len({part.num_states for part in self.parts}) > 1:
            raise ValueError(
                f"the parts differ in their numbers of states: {[p.num_states for p in self.parts]}"
            )
        if self.names and any(part.event_shape for part in self.parts):
            raise ValueError("a named part takes one column: pass a list for parts that take vectors")
        regressors = {part.regressors for part in self.parts if part.regressors.width}
        if len(regressors) > 1:
            raise ValueError("the parts that take covariates or lags must all take the same ones")
        self.regressors = next(iter(regressors), Regressors())

    @property
    def num_states(self) -> int:
        return self.parts[0].num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(part.event_shape) for part in self.parts),)

    def _places(self) -> Iterator[tuple[Emission, slice]]:
        stop = 0
        for part in self.parts:
            start, stop = stop, stop + math.prod(part.event_shape)
            yield part, slice(start, stop)

    def columns(self, x: Any) -> list[tuple[Emission, Any]]:
        """Pair each part with its columns of `x`, and with the regressors if it takes them."""
        xp, pairs = jnp if isinstance(x, jax.Array) else np, []
        for part, place in self._places():
            own = x[..., place]
            own = xp.concatenate([own, x[..., self.event_shape[0] :]], -1) if part.regressors.width else own
            pairs.append((part, own.reshape(x.shape[:-1] + part.step_shape)))
        return pairs

    def _blanked_columns(self, x: Array) -> list[tuple[Emission, Array]]:
        everything = jnp.ones(x.shape[:-1], bool)
        return [(part, part.blank(column, everything)) for part, column in self.columns(x)]

    def _names_within(self, names: Collection[str]) -> Iterator[tuple[Emission, frozenset[str]]]:
        """Pair each part with the parameters' names that apply to it: bare ones, and "i.name" for part i."""
        for index, part in enumerate(self.parts):
            own = (name for name in names if name.startswith(f"{index}.") or not name[0].isdigit())
            yield part, frozenset(name.removeprefix(f"{index}.") for name in own)

    def scorer(self) -> Scorer:
        scorers = [part.scorer() for part in self.parts]

        def score(x: Array) -> Array:
            columns = (column for _, column in self._blanked_columns(x))
            return functools.reduce(jnp.add, (f(column) for f, column in zip(scorers, columns, strict=True)))

        return score

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        keys = jax.random.split(key, len(self.parts))
        drawn = [part.sample(key, states) for part, key in zip(self.parts, keys, strict=True)]
        return jnp.concatenate([x.reshape(*states.shape, -1).astype(float) for x in drawn], -1)

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [law for part, column in self.columns(steps) for law in part.laws(column)]

    def estimates(self) -> dict[str, Estimate]:
        labels = [self.names[at.start] if self.names else f"column{at.start + 1}" for _, at in self._places()]
        parts = zip(labels, self.parts, strict=False)
        return {f"{label}.{name}": each for label, part in parts for name, each in part.estimates().items()}

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        unknown = np.full((2, self.num_states, self.event_shape[0]), np.nan)
        means, variances = np.dstack([part.moments() or unknown[..., at] for part, at in self._places()])
        return means, variances

    def statistics(self, x: Array, weights: Weights) -> list[PyTree]:
        return [part.statistics(column, weights) for part, column in self._blanked_columns(x)]

    def expected_log_likelihood(self, statistics: list[PyTree]) -> ArrayLike:
        return sum(p.expected_log_likelihood(sums) for p, sums in zip(self.parts, statistics, strict=True))

    @property
    def statistics_give_gradient(self) -> bool:
        return all(part.statistics_give_gradient for part in self.parts)

    def maximise(self, statistics: list[PyTree], limits: Limits) -> Self:
        parts = zip(self._names_within(limits.frozen), statistics, strict=True)
        return self.evolve(parts=tuple(p.maximise(sums, limits._replace(frozen=n)) for (p, n), sums in parts))

    @property
    def has_m_step(self) -> bool:
        return all(part.has_m_step for part in self.parts)

    def can_maximise_given(self, frozen: Collection[str]) -> bool:
        return all(part.can_maximise_given(names) for part, names in self._names_within(frozen))

    def log_prior(self, limits: Limits) -> ArrayLike:
        return sum(part.log_prior(limits) for part in self.parts)

    def centre(self) -> Array | None:
        centres = [part.centre() for part in self.parts]
        if all(centre is None for centre in centres):
            return None
        filled = (
            jnp.zeros(p.event_shape) if c is None else c for p, c in zip(self.parts, centres, strict=True)
        )
        return jnp.concatenate([*map(jnp.ravel, filled), jnp.zeros(self.regressors.width)])

    @property
    def has_starts(self) -> bool:
        return all(part.has_starts for part in self.parts)

    def of_columns(self, params: list[PyTree], chosen: np.ndarray) -> list[PyTree]:
        return [
            part.of_columns(own, chosen[at]) for (part, at), own in zip(self._places(), params, strict=True)
        ]

    def refitted(self, x: np.ndarray, weights: np.ndarray) -> Self:
        return self.evolve(parts=tuple(part.refitted(column, weights) for part, column in self.columns(x)))

    def for_clustering(self, steps: np.ndarray) -> np.ndarray:
        return np.hstack([part.for_clustering(steps[:, at]) for part, at in self._places()])

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        parts = zip(self._places(), self._names_within(limits.frozen), strict=True)
        return sum(
            p.is_degenerate(visits, atoms[:, at], limits._replace(frozen=n)) for (p, at), (_, n) in parts
        )

    def allowing_unseen(self, x: np.ndarray, visits: np.ndarray) -> Self:
        return self.evolve(parts=tuple(p.allowing_unseen(column, visits) for p, column in self.columns(x)))

    def sort_keys(self, x: np.ndarray) -> list[np.ndarray]:
        # A measurement says more of what a state is than the code of a label does.
        pairs = sorted(self.columns(x), key=lambda pair: pair[0].takes_pseudo_counts)
        keys = [part.sort_keys(column) for part, column in pairs]
        return [key for of_part in keys for key in of_part] if all(keys) else []

    def permuted(self, order: np.ndarray) -> Self:
        return self.evolve(parts=tuple(part.permuted(order) for part in self.parts))

    def units_of(self, values: np.ndarray) -> Units:
        units = Units.none(values.shape[1])
        for part, places in self.columns(np.arange(values.shape[1])):
            units.shift[places.ravel()], units.scale[places.ravel()] = part.units_of(
                values[:, places.ravel()]
            )
        return units

    def rescaled(self, units: Units) -> Self:
        pairs = zip(self.columns(units.shift), self.columns(units.scale), strict=True)
        return self.evolve(parts=tuple(p.rescaled(Units(a.ravel(), b.ravel())) for (p, a), (_, b) in pairs))

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        keys = jax.random.split(key, len(self.parts))
        drawn = [
            part.sample_given(key, states, regressors) for part, key in zip(self.parts, keys, strict=True)
        ]
        return jnp.concatenate([x.reshape(len(states), -1).astype(float) for x in drawn], -1)

    def separated(
        self, statistics: list[PyTree], values: np.ndarray
    ) -> list[tuple[int | None, tuple[str, ...]]]:
        parts = zip(self.columns(values), statistics, strict=True)
        return [each for (p, own), sums in parts for each in p.separated(sums, own.reshape(len(own), -1))]

    def require_identifiable(self, values: np.ndarray) -> None:
        for part, own in self.columns(values):
            part.require_identifiable(own.reshape(len(own), -1))

    def check(self) -> None:
        for part in self.parts:
            part.check()

    def fit_name(self) -> str:
        return " x ".join(part.fit_name() for part in self.parts)

    def parameter_names(self) -> tuple[str, ...]:
        each = [(index, name) for index, part in enumerate(self.parts) for name in part.parameter_names()]
        return (*dict.fromkeys(name for _, name in each), *(f"{index}.{name}" for index, name in each))

    def replaced(self, names: Collection[str], other: Self) -> Self:
        pairs = zip(self._names_within(names), other.parts, strict=True)
        return self.evolve(parts=tuple(part.replaced(own, theirs) for (part, own), theirs in pairs))

    def to_unconstrained(self) -> list[PyTree]:
        return [part.to_unconstrained() for part in self.parts]

    def from_unconstrained(self, params: list[PyTree]) -> Self:
        return self.evolve(
            parts=tuple(p.from_unconstrained(q) for p, q in zip(self.parts, params, strict=True))
        )

    def roles(self) -> list[PyTree]:
        return [part.roles() for part in self.parts]

    def lower_bounds(self, params: list[PyTree], limits: Limits) -> list[PyTree]:
        return [part.lower_bounds(own, limits) for part, own in zip(self.parts, params, strict=True)]

    def to_layout(self) -> Layout:
        return {"parts": list(self.parts)}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "product", ["parts"], [])
        return cls(layout["parts"])

    @property
    def support(self) -> str:
        return "; then ".join(part.support for part in self.parts)

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return functools.reduce(jnp.logical_or, (part.invalid(column) for part, column in self.columns(x)))

    def observed(self, x: Array) -> Bool[Array, "..."]:
        return functools.reduce(
            jnp.logical_or, (p.observed(column) for p, column in self._blanked_columns(x))
        )

    def encode(self, sequence: Any) -> np.ndarray:
        table = np.asarray(sequence, object)
        if table.shape[1:] != self.event_shape:
            raise ValueError(f"the model takes {self.event_shape[0]} columns, but the shape is {table.shape}")
        columns = ((part, table[:, at].reshape(len(table), *part.event_shape)) for part, at in self._places())
        return np.column_stack([part.encode(column) for part, column in columns])

    def by_column(self) -> list[Emission]:
        return [family for part in self.parts for family in part.by_column()]

    def labelled(self, names: tuple[str, ...] | None, alphabets: list[Alphabet | None]) -> Self:
        return self.evolve(
            parts=tuple(p.labelled(None, alphabets[at]) for p, at in self._places()), names=names
        )

    def without_labels(self) -> Self:
        return self.evolve(parts=tuple(part.without_labels() for part in self.parts), names=None)
