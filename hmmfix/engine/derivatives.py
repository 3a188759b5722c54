"""Derivatives of any order, forward and reverse, for a function that JAX cannot differentiate by itself.

`jax.custom_vjp` has no forward mode, and `jax.custom_jvp` alone would get reverse mode by transposing a scan.
So a tangent is made by a linear primitive that knows its own transpose. Both are again a `Function`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from hmmfix.backend import on_cpu
from hmmfix.engine import float64, mesh
from hmmfix.pytree import is_traced

# An entry for each array of a pytree, or for each of its real ones, with None for zero.
Tangents = list[Array | None]
Linear = Callable[[list[Array], Tangents], list[Array]]


def is_real(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _reals(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_real(leaf)]


@dataclass(frozen=True)
class Function:
    """A function of one pytree, run in float64. It is hashable, and keys the compiled code."""

    def plainly(self, way: Hashable, inputs: PyTree) -> PyTree:
        """Compute the result in one of several ways, by operations that JAX can differentiate."""
        raise NotImplementedError

    def choose[T](self, run: Callable[[Hashable], T], inputs: PyTree) -> T:
        """Return `run(way)` for a way that suits the inputs. The choice itself is never differentiated."""
        raise NotImplementedError

    def compute(self, inputs: PyTree) -> PyTree:
        """Compute the result by any means."""
        return self.choose(lambda way: self.plainly(way, inputs), inputs)

    def compute_on_host(self, inputs: PyTree) -> PyTree:
        """Compute the result now, from concrete values on the CPU."""
        return _run(self, inputs)

    def pulled_back(self, moved: tuple[bool, ...]) -> "Function":
        """Return the function that gives this one's gradient by the inputs that are marked."""
        return PullBack(self, moved)

    @property
    def by_rows(self) -> bool:
        """Whether the inputs are a model and rows that are independent, so that `vmap` can add more."""
        return False


@dataclass(frozen=True)
class _Derivative(Function):
    """Its inputs are those of `function`, and then tangents or cotangents."""

    function: Function
    by_rows: ClassVar[bool] = False

    def choose[T](self, run: Callable[[Hashable], T], inputs: PyTree) -> T:
        return self.function.choose(run, inputs[0])

    def _restricted(
        self, way: Hashable, inputs: PyTree, moved: Sequence[bool]
    ) -> tuple[Callable[..., list[Array]], list[Array]]:
        """Return the real results as a function of the inputs that move, and those inputs."""
        leaves, structure = jax.tree.flatten(inputs)

        def restricted(*moving: Array) -> list[Array]:
            given = iter(moving)
            merged = [next(given) if moves else leaf for leaf, moves in zip(leaves, moved, strict=True)]
            return _reals(self.function.plainly(way, jax.tree.unflatten(structure, merged)))

        return restricted, [leaf for leaf, moves in zip(leaves, moved, strict=True) if moves]


@dataclass(frozen=True)
class PushForward(_Derivative):
    """Forward mode. A result that is NaN has a NaN tangent."""

    def plainly(self, way: Hashable, inputs: PyTree) -> list[Array]:
        primals, tangents = inputs
        function, moving = self._restricted(way, primals, [each is not None for each in tangents])
        pairs = zip(*jax.jvp(function, moving, jax.tree.leaves(tangents)), strict=True)
        return [
            jnp.where(jnp.isfinite(a), change, jnp.where(jnp.isnan(a), jnp.nan, 0)) for a, change in pairs
        ]


@dataclass(frozen=True)
class PullBack(_Derivative):
    """Reverse mode. The gradient is NaN if a result that it draws on is."""

    moved: tuple[bool, ...]

    def plainly(self, way: Hashable, inputs: PyTree) -> list[Array]:
        primals, cotangents = inputs
        function, moving = self._restricted(way, primals, self.moved)

        def inner_product(moving: list[Array]) -> tuple[Array, Array]:
            pairs = [(a, b) for a, b in zip(function(*moving), cotangents, strict=True) if b is not None]
            total = sum(jnp.sum(jnp.where(jnp.isfinite(a), a, 0) * b, dtype=jnp.float64) for a, b in pairs)
            return jnp.asarray(total), jnp.stack([(jnp.isnan(a) & (b != 0)).any() for a, b in pairs]).any()

        gradients, is_spoiled = jax.grad(inner_product, has_aux=True)(moving)
        return [jnp.where(is_spoiled, jnp.nan, gradient) for gradient in gradients]


@functools.partial(jax.jit, static_argnums=0)
def _run(function: Function, inputs: PyTree) -> PyTree:
    return float64.mappable(function.compute, function.by_rows)(inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def call(function: Function, inputs: PyTree) -> PyTree:
    """Run a function under any of JAX's transformations."""
    # Outside `jit`, a derivative's rules meet concrete values.
    if on_cpu() and not mesh.shared_axes() and not is_traced(inputs):
        return function.compute_on_host(inputs)
    return _run(function, inputs)


@functools.partial(call.defjvp, symbolic_zeros=True)
def _call_with_tangents(function: Function, primals: tuple[PyTree], tangents: tuple[PyTree]) -> PyTree:
    outputs, (leaves, structure) = call(function, *primals), jax.tree.flatten(*primals)
    changes = jax.tree.leaves(tangents)
    moved = tuple(not isinstance(each, SymbolicZero) and is_real(each) for each in changes)

    def push(leaves: list[Array], moving: Tangents) -> list[Array]:
        given = iter(moving)
        spread = [next(given) if moves else None for moves in moved]
        return call(PushForward(function), (jax.tree.unflatten(structure, leaves), spread))

    def pull(leaves: list[Array], cotangents: Tangents) -> list[Array]:
        return call(function.pulled_back(moved), (jax.tree.unflatten(structure, leaves), cotangents))

    moving = [each for each, moves in zip(changes, moved, strict=True) if moves]
    found = list(map(jnp.zeros_like, _reals(outputs)))
    results = iter(
        _bind(_Rule(push, pull, len(leaves), len(moving)), leaves, moving, found) if moving else found
    )
    return outputs, jax.tree.map(
        lambda leaf: next(results) if is_real(leaf) else np.zeros(leaf.shape, jax.dtypes.float0), outputs
    )


@dataclass(frozen=True)
class _Rule:
    """A linear map and its transpose, at a point. Neither is traced until it is known which is needed.

    The operands are the point, the tangents, and arrays that only lend the results their shapes.
    """

    push: Linear
    pull: Linear
    num_fixed: int
    num_moving: int

    def split[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        stop = self.num_fixed + self.num_moving
        return list(operands[: self.num_fixed]), list(operands[self.num_fixed : stop]), list(operands[stop:])


_tangent_p = core.Primitive("hmmfix_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(lambda *operands, rule: rule.split(operands)[2])


def _bind(rule: _Rule, fixed: list[Array], moving: list[Array], like: list[Array]) -> list[Array]:
    return _tangent_p.bind(*fixed, *moving, *like, rule=rule)


@_tangent_p.def_impl
def _push(*operands: PyTree, rule: _Rule) -> list[Array]:
    return rule.push(*rule.split(operands)[:2])


def _transpose(cotangents: Sequence[PyTree], *operands: PyTree, rule: _Rule) -> Tangents:
    fixed, moving, like = rule.split(operands)
    given = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    if all(each is None for each in given):
        return [None] * len(operands)
    pairs = zip(rule.pull(fixed, given), moving, strict=True)
    found = [gradient if ad.is_undefined_primal(operand) else None for gradient, operand in pairs]
    return [None] * len(fixed) + found + [None] * len(like)


def _differentiate(operands: Sequence[PyTree], tangents: Sequence[PyTree], rule: _Rule) -> PyTree:
    places = [at for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)]

    def push(*moving: Array) -> list[Array]:
        replaced = dict(zip(places, moving, strict=True))
        return _push(*(replaced.get(at, operand) for at, operand in enumerate(operands)), rule=rule)

    return jax.jvp(push, [operands[at] for at in places], [tangents[at] for at in places])


def _batch(axis: PyTree, operands: Sequence[Array], axes: Sequence[int | None], rule: _Rule) -> PyTree:
    if all(each is None for each in axes):
        results = _tangent_p.bind(*operands, rule=rule)
        return results, [None] * len(results)

    def in_front(array: Array, at: int | None) -> Array:
        return (
            jnp.broadcast_to(array, (axis.size, *array.shape)) if at is None else jnp.moveaxis(array, at, 0)
        )

    (fixed, *others), (fixed_axes, *other_axes) = rule.split(operands), rule.split(axes)
    moving, like = (list(map(in_front, *pair, strict=True)) for pair in zip(others, other_axes, strict=True))
    push, pull = (jax.vmap(each, (fixed_axes, 0)) for each in (rule.push, rule.pull))
    return _bind(_Rule(push, pull, rule.num_fixed, rule.num_moving), fixed, moving, like), [0] * len(like)


mlir.register_lowering(_tangent_p, mlir.lower_fun(_push))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _differentiate
batching.fancy_primitive_batchers[_tangent_p] = _batch
