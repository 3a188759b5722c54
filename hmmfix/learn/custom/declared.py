"""A user's own parameters: a pytree of numbers, any of which may be declared to lie in a range."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from hmmfix import parameters
from hmmfix.constraints import POSITIVE, PROBABILITY, REAL, Constraint
from hmmfix.data.arrays import AnyArray
from hmmfix.part import Estimate
from hmmfix.probabilities import ZERO_LOGIT, Probabilities, Role
from hmmfix.pytree import Frozen


class Declared(Frozen):
    """A first guess at some real numbers. It is held as coordinates that an optimiser may move freely."""

    constraint: ClassVar[Constraint] = REAL
    free: AnyArray

    def __init__(self, guess: ArrayLike) -> None:
        name = f"the guess in {type(self).__name__}"
        self.free = np.asarray(self._freed(name, parameters.as_real(name, guess).astype(np.float64)))

    def _freed(self, name: str, guess: np.ndarray) -> np.ndarray:
        return guess

    def _require_range(self, name: str, guess: np.ndarray) -> np.ndarray:
        parameters.reject(name, guess, ~self.constraint.holds(guess), self.constraint.rule)
        return guess

    def value(self) -> Array:
        return self.constraint.from_real(jnp.asarray(self.free))

    def roles(self) -> np.ndarray:
        return np.full(self.free.shape, Role.FREE)


class Positive(Declared):
    """Numbers above 0, such as variances, with a first guess at them."""

    constraint = POSITIVE

    def _freed(self, name: str, guess: np.ndarray) -> np.ndarray:
        return np.log(self._require_range(name, guess))


class Probability(Declared):
    """Numbers that each lie between 0 and 1, with a first guess at them."""

    constraint = PROBABILITY

    def _freed(self, name: str, guess: np.ndarray) -> np.ndarray:
        return np.log(self._require_range(name, guess)) - np.log1p(-guess)


class Simplex(Declared):
    """Probabilities that sum to 1 along the last axis, with a first guess at them. Its zeros stay."""

    constraint = PROBABILITY

    def _freed(self, name: str, guess: np.ndarray) -> np.ndarray:
        Probabilities.of(name, np.atleast_1d(guess))
        return np.log(guess, where=guess > 0, out=np.full(guess.shape or 1, ZERO_LOGIT))

    def value(self) -> Array:
        return jax.nn.softmax(self.free)

    def roles(self) -> np.ndarray:
        roles = np.where(self.free > ZERO_LOGIT / 2, Role.FREE, Role.ZERO)
        np.put_along_axis(roles, np.asarray(self.free).argmax(-1)[..., None], Role.REDUNDANT, -1)
        return roles


def _is_declared(node: object) -> bool:
    return isinstance(node, Declared)


def _is_array(node: object) -> bool:
    """Tell whether a node is a number or an array, or lists of numbers that spell one."""
    if isinstance(node, list):
        return bool(node) and all(isinstance(each, int | float | list) and _is_array(each) for each in node)
    return isinstance(node, int | float | np.number | np.ndarray | jax.Array)


def declare(params: PyTree) -> PyTree:
    """Return the user's pytree with a `Declared` for each array."""

    def declared(path: jax.tree_util.KeyPath, node: PyTree) -> Declared:
        return node if _is_declared(node) else Declared(parameters.as_real(_name(path), node))

    return jax.tree.map_with_path(declared, params, is_leaf=lambda n: _is_declared(n) or _is_array(n))


def nodes(declared: PyTree) -> list[Declared]:
    return jax.tree.leaves(declared, _is_declared)


def values(declared: PyTree) -> PyTree:
    """Return the user's pytree in natural units."""
    return jax.tree.map(lambda node: node.value(), declared, is_leaf=_is_declared)


def estimates(declared: PyTree) -> dict[str, Estimate]:
    found = jax.tree.leaves_with_path(declared, _is_declared)
    return {_name(path): Estimate(node.value(), node.constraint) for path, node in found}


def as_estimates(params: PyTree) -> dict[str, Estimate]:
    """List parameters that are in natural units already."""
    return {_name(path): Estimate(leaf) for path, leaf in jax.tree.leaves_with_path(params)}


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "params"
