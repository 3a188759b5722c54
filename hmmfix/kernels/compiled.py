"""A scan that XLA compiles as one function on the CPU.

XLA runs a scan as a call for each operation of each step, which costs more than a small step itself. If
asked, it compiles the whole loop instead. It declines if a step calls a library, or has independent
operations on large arrays, and the loop then runs as any other.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call
from jaxtyping import Array, PyTree

type Step[C] = Callable[[C, PyTree], tuple[C, PyTree]]


def apart(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Keep a function of a loop's step from being fused, which would repeat its inputs' work for each use."""
    return xla_metadata_call(function, inlineable="false")


def _whole(loop: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return xla_metadata_call(loop, inlineable="false", xla_cpu_small_call="true")


def scan[C](step: Step[C], carry: C, steps: PyTree, reverse: bool = False) -> tuple[C, PyTree]:
    """Do as `lax.scan`, with no derivative, over a run of steps whose arrays are small."""
    return _whole(lambda carry: lax.scan(step, carry, steps, reverse=reverse))(carry)


def scan_until[C](
    step: Step[C], carry: C, steps: PyTree, stop: Array, reverse: bool, in_place: bool, whole: bool
) -> tuple[C, PyTree]:
    """Do as `scan`, over arrays of any size. Steps from `stop` on are skipped, and their outputs are zeros.

    With `in_place`, the one output overwrites the last array of `steps`, whose skipped steps stay.
    Without `whole`, XLA is not asked to compile it as one function.
    """
    arrays, of_inputs = jax.tree.flatten(steps)
    length, step = len(arrays[0]), jax.jit(step)
    stop = stop.clip(0, length).astype(jnp.int32)
    # Steps are stored flat, since LLVM would unroll the copy of a short row in place of vectorising it.
    *others, last = (array.reshape(length, -1) for array in arrays)
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

    # One call reads the large arrays and one writes them, so that no two such operations are independent.
    @apart
    def read(t: Array, stored: list[Array]) -> list[Array]:
        return [take(flat, t).reshape(like.shape[1:]) for flat, like in zip(stored, arrays, strict=True)]

    @apart
    def write(t: Array, stored: list[Array], found: list[Array]) -> list[Array]:
        return [put(flat, new.ravel(), t) for flat, new in zip(stored, found, strict=True)]

    def advance(count: Array, so_far: tuple[C, list[Array]]) -> tuple[C, list[Array]]:
        (carry, outputs), t = so_far, stop - 1 - count if reverse else count
        carry, found = step(
            carry, jax.tree.unflatten(of_inputs, read(t, [*others, outputs[0] if in_place else last]))
        )
        return carry, write(t, outputs, jax.tree.leaves(found))

    first = jax.tree.map(lambda array: array[0], steps)
    shapes, of_outputs = jax.tree.flatten(step.eval_shape(carry, first)[1])
    outputs = [last] if in_place else [jnp.zeros((length, like.size), like.dtype) for like in shapes]
    loop = functools.partial(lax.fori_loop, np.int32(0), stop, advance)
    carry, outputs = (_whole(loop) if whole else loop)((carry, outputs))
    stacked = [flat.reshape(length, *like.shape) for flat, like in zip(outputs, shapes, strict=True)]
    return carry, jax.tree.unflatten(of_outputs, stacked)
