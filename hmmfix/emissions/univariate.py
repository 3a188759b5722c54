"""A base for families of single numbers, which then only declare their parameters and their formulas."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hmmfix import parameters
from hmmfix.emissions.base import Emission
from hmmfix.parameters import Reals
from hmmfix.pytree import is_traced


class Constraint(NamedTuple):
    """The values that a parameter may take, and a smooth map from them onto all reals and back."""

    rule: str
    holds: Callable[[Any], Any]
    to_real: Callable[[Array], Array]
    from_real: Callable[[Array], Array]


REAL = Constraint("it must be finite", np.isfinite, jnp.asarray, jnp.asarray)
POSITIVE = Constraint("it must be positive", lambda values: values > 0, jnp.log, jnp.exp)
PROBABILITY = Constraint(
    "it must lie between 0 and 1", lambda p: (p > 0) & (p < 1), jax.scipy.special.logit, jax.nn.sigmoid
)


class Univariate(Emission):
    """A family with a `[d]` array for each name in `constraints`, which reads as an attribute of that name."""

    constraints: ClassVar[Mapping[str, Constraint]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in cls.constraints:
            setattr(cls, name, property(lambda self, name=name: getattr(self, f"_{name}").high))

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

    def to_unconstrained(self) -> dict[str, Array]:
        stored = zip(self.constraints.items(), self._stored(), strict=True)
        return {name: constraint.to_real(high + low) for (name, constraint), (high, low) in stored}

    def from_unconstrained(self, params: dict[str, Array]) -> Self:
        values = {name: constraint.from_real(params[name]) for name, constraint in self.constraints.items()}
        return self.evolve(**{f"_{name}": Reals.plain(array) for name, array in values.items()})

    def _stored(self) -> list[Reals]:
        return [getattr(self, f"_{name}") for name in self.constraints]
