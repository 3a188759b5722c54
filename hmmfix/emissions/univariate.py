"""A base for families of single numbers, which then only declare their parameters and their formulas."""

import operator
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hmmfix import parameters
from hmmfix.constraints import Constraint
from hmmfix.emissions.base import Emission
from hmmfix.parameters import Reals
from hmmfix.part import Estimate
from hmmfix.pytree import is_traced


class Univariate(Emission):
    """A family with a `[d]` array for each name in `constraints`, read as an attribute of that name."""

    constraints: ClassVar[Mapping[str, Constraint]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in cls.constraints:
            setattr(cls, name, property(operator.attrgetter(f"_{name}.high")))

    def __init__(self, **given: Any) -> None:
        arrays = {name: parameters.as_real(name, values) for name, values in given.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
            raise ValueError(f"each parameter must have shape [states], but they have {shapes}")
        for name, array in arrays.items():
            setattr(self, f"_{name}", Reals.of(array))
        self.check()

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.constraints)
        return f"{type(self).__name__}({shown})"

    @property
    def num_states(self) -> int:
        return len(self._stored()[0].high)

    def widened(self) -> list[Array]:
        """Return the parameters in the widest floats, since the terms of a log-density nearly cancel."""
        return [stored.widened() for stored in self._stored()]

    def on_host(self) -> list[np.ndarray]:
        return [stored.on_host() for stored in self._stored()]

    def updated(self, is_used: Any = True, **values: Array) -> Self:
        """Return a copy with new parameters for the states that are used."""
        kept = dict(zip(self.constraints, self.widened(), strict=True))
        new = {name: jnp.where(is_used, array, kept[name]) for name, array in values.items()}
        return self.evolve(**{f"_{name}": Reals.plain(array) for name, array in new.items()})

    def check(self) -> None:
        if not is_traced(self):
            for (name, constraint), values in zip(self.constraints.items(), self.on_host(), strict=True):
                parameters.reject(name, values, ~constraint.holds(values), constraint.rule)

    def estimates(self) -> dict[str, Estimate]:
        return {
            name: Estimate(a, c)
            for (name, c), a in zip(self.constraints.items(), self.widened(), strict=True)
        }

    def to_unconstrained(self) -> dict[str, Array]:
        stored = zip(self.constraints.items(), self._stored(), strict=True)
        return {name: constraint.to_real(high + low) for (name, constraint), (high, low) in stored}

    def from_unconstrained(self, params: dict[str, Array]) -> Self:
        values = {name: constraint.from_real(params[name]) for name, constraint in self.constraints.items()}
        return self.evolve(**{f"_{name}": Reals.plain(array) for name, array in values.items()})

    def _stored(self) -> list[Reals]:
        return [getattr(self, f"_{name}") for name in self.constraints]
