"""Models and statistics as flat float64 vectors, which extrapolation, optimisers and checkpoints work on.

The host sees only NumPy arrays with a row for each candidate. The compiled programs run with x64 on.
"""

import functools
import math
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hmmfix import backend, part
from hmmfix.compiling import small_jit
from hmmfix.engine.statistics import Statistics
from hmmfix.model import HMM, Unconstrained, from_unconstrained, to_unconstrained
from hmmfix.probabilities import Probabilities


class Packing(NamedTuple):
    """Where the arrays of a pytree lie in a flat vector."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Packing":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unpack(self, vector: Array | np.ndarray) -> PyTree:
        """Return the pytree; for a NumPy vector, as views into it."""
        leaves, stop = [], 0
        for shape in self.shapes:
            start, stop = stop, stop + math.prod(shape)
            leaves.append(vector[start:stop].reshape(shape))
        return self.structure.unflatten(leaves)


def pack(tree: PyTree, xp: ModuleType = jnp) -> Any:
    return xp.concatenate(
        [xp.zeros(0), *(xp.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree))]
    )


class Frozen(NamedTuple):
    """What a fit leaves as it is: the initial law or not, and parameters of the other two parts by name."""

    initial: bool = False
    transition: frozenset[str] = frozenset()
    emission: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: HMM, names: frozenset[str]) -> "Frozen":
        """Read the names that `fit` was given. A bare one that is not a part's is one of the emission's."""
        known = {"initial": cls(initial=True)}
        for which, owner in (("emission", model.emission), ("transition", model.dynamics)):
            own = owner.parameter_names()
            known[which] = cls()._replace(**{which: frozenset(own)})  # type: ignore[arg-type]
            known |= {f"{which}.{name}": cls()._replace(**{which: frozenset([name])}) for name in own}  # type: ignore[arg-type]
        meant = {name: name if name in known else f"emission.{name}" for name in names}
        if wrong := sorted(name for name in names if meant[name] not in known):
            choices = ["initial", "transition", "emission", *model.emission.parameter_names()]
            raise ValueError(f"cannot freeze {wrong[0]!r}: the parts are {', '.join(choices)}")
        chosen = [known[name] for name in meant.values()]
        return cls(
            any(each.initial for each in chosen),
            frozenset().union(*(each.transition for each in chosen)),
            frozenset().union(*(each.emission for each in chosen)),
        )

    def restored(self, model: HMM, given: HMM) -> HMM:
        """Return `model` with the frozen parameters of `given`."""
        return model.evolve(
            initial_law=(given if self.initial else model).initial_law,
            dynamics=model.dynamics.replaced(self.transition, given.dynamics),
            emission=model.emission.replaced(self.emission, given.emission),
        )

    def marks(self, model: HMM) -> Unconstrained:
        """Mark the frozen coordinates."""
        initial = jnp.full(model.num_states, self.initial)
        transition, emission = (
            model.dynamics.coordinates_of(self.transition),
            model.emission.coordinates_of(self.emission),
        )
        return Unconstrained.of(model, initial, transition, emission)


class Space(NamedTuple):
    """The models that a fit ranges over. It is hashable, and keys the compiled programs."""

    parameters: Packing
    statistics: Packing
    frozen: Frozen
    stationary: bool
    by_gradient: bool  # Whether the statistics are those of the verb `Gradient`, rather than EM's.
    build: Callable[[PyTree], HMM] = from_unconstrained

    @classmethod
    def of(
        cls, model: HMM, statistics: Statistics, frozen: Frozen, stationary: bool, by_gradient: bool
    ) -> "Space":
        with backend.eagerly():
            params = jax.eval_shape(to_unconstrained, model)
        return cls(Packing.of(params), Packing.of(statistics), frozen, stationary, by_gradient)

    def model(self, theta: Array) -> HMM:
        model = self.build(self.parameters.unpack(theta))
        return (
            model.evolve(initial_law=Probabilities.plain(model.dynamics.stationary_law()))
            if self.stationary
            else model
        )

    def decode(self, theta: np.ndarray) -> HMM:
        """Return the model with float64 NumPy arrays for leaves."""
        with backend.eagerly():
            return jax.device_get(_decode(self, theta))


_decode = small_jit(Space.model, static=1)


@small_jit
def _encode(model: HMM) -> Array:
    return pack(to_unconstrained(part.at_precision(model, jnp.float64)))


def encode(model: HMM) -> np.ndarray:
    with backend.eagerly():
        return np.asarray(_encode(model))


@functools.partial(small_jit, static=2)
def _mapped[T](function: Callable[..., T], static: Hashable, rows: PyTree, shared: PyTree) -> T:
    return jax.vmap(lambda row: function(static, *row, *shared))(rows)


def lane_groups(count: int, lanes: int) -> list[np.ndarray]:
    """Group candidates by exactly `lanes`, repeating the last, so that one shape is compiled."""
    return [np.minimum(np.arange(start, start + lanes), count - 1) for start in range(0, count, lanes)]


def in_lanes(
    function: Callable[..., PyTree], static: Hashable, lanes: int, rows: PyTree, *shared: PyTree
) -> PyTree:
    """Run `function(static, *row, *shared)` for each candidate's row. Rows on a device stay there."""
    count = len(first := jax.tree.leaves(rows)[0])
    with backend.eagerly():
        if isinstance(first, jax.Array):
            return _mapped(function, static, rows, shared)
        groups = (jax.tree.map(lambda array, at=at: array[at], rows) for at in lane_groups(count, lanes))
        found = [_mapped(function, static, group, shared) for group in groups]
    if len(found) == 1:
        return jax.tree.map(lambda array: np.asarray(array)[:count], found[0])
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *found)
