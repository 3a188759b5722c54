"""Independent columns of different families."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix.emissions.base import Emission, Limits, Scorer


class Product(Emission):
    """Families for consecutive columns of `[T, D]` observations, independent given the state.

    Given as a mapping of scalar families, it picks its columns from a data frame or a dict by name.
    """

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

    @property
    def num_states(self) -> int:
        return self.parts[0].num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(part.event_shape) for part in self.parts),)

    def columns(self, x: Any) -> list[tuple[Emission, Any]]:
        """Pair each part with its columns of `x`."""
        pairs, stop = [], 0
        for part in self.parts:
            start, stop = stop, stop + math.prod(part.event_shape)
            pairs.append((part, x[..., start:stop].reshape(x.shape[:-1] + part.event_shape)))
        return pairs

    def blanked_columns(self, x: Array) -> list[tuple[Emission, Array]]:
        """Pair each part with its columns of `x`, converted to what the part's scorer takes."""
        everything = jnp.ones(x.shape[:-1], bool)
        return [(part, part.blank(column, everything)) for part, column in self.columns(x)]

    def scorer(self) -> Scorer:
        scorers = [part.scorer() for part in self.parts]

        def score(x: Array) -> Array:
            columns = (column for _, column in self.blanked_columns(x))
            return functools.reduce(jnp.add, (f(column) for f, column in zip(scorers, columns, strict=True)))

        return score

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        keys = jax.random.split(key, len(self.parts))
        drawn = [part.sample(key, states) for part, key in zip(self.parts, keys, strict=True)]
        return jnp.concatenate([x.reshape(*states.shape, -1).astype(float) for x in drawn], -1)

    def statistics(self, x: Array, weights: Float[Array, "n d"]) -> list[Any]:
        return [part.statistics(column, weights) for part, column in self.blanked_columns(x)]

    def maximise(self, statistics: list[Any], limits: Limits) -> Self:
        return self.evolve(
            parts=tuple(
                part.maximise(sums, limits) for part, sums in zip(self.parts, statistics, strict=True)
            )
        )

    @property
    def has_m_step(self) -> bool:
        return all(part.has_m_step for part in self.parts)

    def log_prior(self, limits: Limits) -> Any:
        return sum(part.log_prior(limits) for part in self.parts)

    def to_unconstrained(self) -> list[Any]:
        return [part.to_unconstrained() for part in self.parts]

    def from_unconstrained(self, params: list[Any]) -> Self:
        return self.evolve(
            parts=tuple(p.from_unconstrained(q) for p, q in zip(self.parts, params, strict=True))
        )

    @property
    def support(self) -> str:
        return "; then ".join(part.support for part in self.parts)

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return functools.reduce(jnp.logical_or, (part.invalid(column) for part, column in self.columns(x)))

    def observed(self, x: Array) -> Bool[Array, "..."]:
        return functools.reduce(jnp.logical_or, (p.observed(column) for p, column in self.blanked_columns(x)))

    def encode(self, sequence: Any) -> np.ndarray:
        table = np.asarray(sequence, object)
        if table.shape[1:] != self.event_shape:
            raise ValueError(f"the model takes {self.event_shape[0]} columns, but the shape is {table.shape}")
        return np.column_stack([part.encode(column) for part, column in self.columns(table)])

    def without_labels(self) -> Self:
        return self.evolve(parts=tuple(part.without_labels() for part in self.parts), names=None)
