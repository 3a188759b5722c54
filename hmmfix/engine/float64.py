"""Computing in float64 inside a caller's trace that has x64 off.

`jax.enable_x64` covers only the tracing. JAX lowers a program later, outside that scope, and some primitives,
such as the Bessel functions, are lowered by Python code that then drops to float32 and fails. So the traced
function is kept whole in a primitive, which enters the scope again to lower it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import PyTree

T = TypeVar("T")

_call_p = core.Primitive("hmmfix_float64")
_call_p.multiple_results = True


def call(function: Callable[..., T], *arguments: PyTree) -> T:
    """Run a function that closes over no tracer. The caller supplies the rules for `vmap` and `grad`."""
    with jax.enable_x64(True):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = _call_p.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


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
