"""Computing in float64 inside a caller's trace that has x64 off.

`jax.enable_x64` covers only the tracing. JAX lowers a program later, outside that scope, and some primitives,
such as the Bessel functions, are lowered by Python code that then drops to float32 and fails. So the traced
function is kept whole in a primitive, which enters the scope again to lower it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import Array, PyTree

_call_p = core.Primitive("hmmfix_float64")
_call_p.multiple_results = True


def call[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """Run a function that closes over no tracer. The caller supplies the rules for `vmap` and `grad`."""
    with jax.enable_x64(True):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = _call_p.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def mappable[T](function: Callable[[PyTree], T], by_rows: bool) -> Callable[[PyTree], T]:
    """Return a function of one pytree as `call` runs it, with a rule for `vmap`, under which it takes turns.

    If `by_rows`, it takes a model and independent rows, so that mapped rows can join one batch instead.
    """

    @custom_vmap
    def in_float64(inputs: PyTree) -> T:
        return call(function, inputs)

    @in_float64.def_vmap
    def batched(size: int, in_axes: PyTree, inputs: PyTree) -> PyTree:
        def expand(leaf: Array, has_axis: bool) -> Array:
            return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

        (is_batched,) = in_axes
        if by_rows and not any(jax.tree.leaves(is_batched[0])):
            merged = jax.tree.map(lambda *leaf: lax.collapse(expand(*leaf), 0, 2), inputs[1], is_batched[1])
            out = jax.tree.map(
                lambda a: a.reshape(size, len(a) // size, *a.shape[1:]), in_float64((inputs[0], merged))
            )
        else:

            def run(mapped: PyTree) -> T:
                return in_float64(jax.tree.map(lambda a, b: a if b is None else b, inputs, mapped))

            out = lax.map(run, jax.tree.map(lambda leaf, has: leaf if has else None, inputs, is_batched))
        return out, jax.tree.map(lambda _: True, out)

    return in_float64


@_call_p.def_impl
def _run(*arguments: PyTree, jaxpr: core.ClosedJaxpr) -> list[jax.Array]:
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(jaxpr)(*arguments)


@_call_p.def_effectful_abstract_eval
def _shapes(*_: PyTree, jaxpr: core.ClosedJaxpr) -> tuple[PyTree, PyTree]:
    return jaxpr.out_avals, jaxpr.effects


def _lower(context: mlir.LoweringRuleContext, *arguments: PyTree, jaxpr: core.ClosedJaxpr) -> PyTree:
    with jax.enable_x64(True):
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(context, *arguments)


mlir.register_lowering(_call_p, _lower)
