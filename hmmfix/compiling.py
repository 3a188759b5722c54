"""Compiling quickly on the CPU, for programs that would otherwise take longer to compile than to run."""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any

import jax

from hmmfix import backend

# A function of at most this many numbers runs in about the time that it takes to call it.
_FEW_NUMBERS = 2048


class Effort(Enum):
    """How hard LLVM optimises. Each takes about half as long to compile as the next."""

    LEAST = 0  # The code is several times slower,
    SOME = 1  # or up to twice, but no slower where exponentials take most of its time.
    FULL = None


def options(effort: Effort) -> dict[str, Any]:
    """Return XLA's options for this effort."""
    if effort is Effort.FULL or not backend.on_cpu():
        return {}
    return {"xla_backend_optimization_level": effort.value}


def small_jit[T](function: Callable[..., T], static: int = 0) -> Callable[..., T]:
    """`jax.jit` for a function of parameters, not of data, that is only called outside any trace.

    Its first `static` arguments are static.
    """

    @functools.cache
    def jitted(is_quick: bool) -> Callable[..., T]:
        chosen = options(Effort.LEAST) if is_quick else None
        return jax.jit(function, static_argnums=range(static), compiler_options=chosen)

    def call(*arguments: Any) -> T:
        size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(arguments[static:]))
        return jitted(size <= _FEW_NUMBERS and backend.on_cpu())(*arguments)

    return call
