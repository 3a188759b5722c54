"""A scan that XLA compiles as one function on the CPU.

XLA runs a scan as a call for each operation of each step, which costs more than a small step itself. It can
compile a whole loop instead, but only one of plain arithmetic on small arrays.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from hmmfix import backend

type Step[C] = Callable[[C, PyTree], tuple[C, PyTree]]

# XLA hands larger sums to a library, which it cannot call from such a loop.
MOST_NUMBERS = 4000
# XLA writes these out in place. Anything else might be a call to a library, which would end the process.
_PLAIN = frozenset(
    """abs add and bitcast_convert_type broadcast_in_dim clamp concatenate cond convert_element_type cos
    custom_jvp_call div dynamic_slice dynamic_update_slice eq exp expm1 floor gather ge gt integer_pow iota
    is_finite jit le log log1p lt max min mul ne neg not optimization_barrier or pad reshape rsqrt scan
    select_n shift_left shift_right_arithmetic sin slice split sqrt square squeeze stack stop_gradient sub
    tile transpose unstack while xla_metadata_call""".split()  # noqa: SIM905
)
_SUMS = frozenset(["argmax", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"])


def is_plain(jaxpr: core.Jaxpr) -> bool:
    """Tell whether a compiled loop can hold these operations."""

    def holds(line: core.JaxprEqn) -> bool:
        if line.primitive.name in _SUMS:
            return line.invars[0].aval.size <= MOST_NUMBERS  # type: ignore[attr-defined]
        return line.primitive.name in _PLAIN and all(map(is_plain, core.jaxprs_in_params(line.params)))

    return all(map(holds, jaxpr.eqns))


def _call(function: Callable[..., PyTree], **metadata: str) -> Callable[..., PyTree]:
    from jax.experimental.scheduling_groups import xla_metadata_call

    return xla_metadata_call(function, inlineable="false", **metadata)


def apart(function: Callable[..., Array]) -> Callable[..., Array]:
    """Keep a function of a loop's step from being fused, which would repeat its inputs' work for each use."""
    return _call(function)


def _scan_until[C](step: Step[C], carry: C, steps: PyTree, reverse: bool, stop: Array) -> tuple[C, PyTree]:
    length = len(jax.tree.leaves(steps)[0])
    stop, step = stop.clip(0, length).astype(jnp.int32), jax.jit(step)

    def at(t: ArrayLike) -> PyTree:
        return jax.tree.map(
            lambda a: lax.dynamic_index_in_dim(a, t, 0, False, allow_negative_indices=False), steps
        )

    def advance(count: Array, so_far: tuple[C, PyTree]) -> tuple[C, PyTree]:
        t = stop - 1 - count if reverse else count
        carry, found = step(so_far[0], at(t))
        put = functools.partial(
            lax.dynamic_update_index_in_dim, index=t, axis=0, allow_negative_indices=False
        )
        return carry, jax.tree.map(put, so_far[1], found)

    shapes = step.eval_shape(carry, at(0))[1]
    blank = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), shapes)
    return lax.fori_loop(np.int32(0), stop, advance, (carry, blank))


def scan[C](
    step: Step[C], carry: C, steps: PyTree, reverse: bool = False, stop: Array | None = None
) -> tuple[C, PyTree]:
    """Do as `lax.scan`, with no derivative. Steps from `stop` on are skipped, and their outputs are zeros."""

    def loop(carry: C) -> tuple[C, PyTree]:
        if stop is None:
            return lax.scan(step, carry, steps, reverse=reverse)
        return _scan_until(step, carry, steps, reverse, stop)

    traced, shapes = jax.make_jaxpr(loop, return_shape=True)(carry)

    def run(closed_over: list[Array], carried: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, closed_over, *carried)

    def compiled(closed_over: list[Array], carried: list[Array]) -> list[Array]:
        # XLA aborts the process if it has made an input of such a call unused. So each is read, in a test
        # that never holds, and the barrier below keeps any from being replaced by a constant.
        zeros = jnp.stack([each.ravel()[0] == 0 for each in closed_over + carried])
        is_never = jnp.sum(zeros, dtype=jnp.int32) == len(zeros) + 1
        return run(closed_over, [jnp.where(is_never, jnp.zeros_like(each), each) for each in carried])

    inputs = lax.optimization_barrier((list(traced.consts), jax.tree.leaves(carry)))
    on_cpu = _call(compiled, xla_cpu_small_call="true") if is_plain(traced.jaxpr) else run
    found = lax.platform_dependent(*inputs, cpu=on_cpu, default=run)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


@functools.cache
def is_available() -> bool:
    """Try the widest loop, since the way to ask XLA for one is experimental."""

    def normalised(values: Array) -> Array:
        return scan(lambda values, _: (values / apart(jnp.sum)(values), None), values, jnp.zeros(2))[0]

    try:
        with backend.eagerly(), jax.set_mesh(None):
            found = np.asarray(jax.jit(normalised)(np.ones(MOST_NUMBERS, np.float32)))
    except ImportError, TypeError, jax.errors.JaxRuntimeError:
        return False
    return bool(np.allclose(found, 1 / MOST_NUMBERS))
