"""Compiling quickly on the CPU, for programs that would otherwise take longer to compile than to run."""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any

import jax
import numpy as np

from hmmfix import backend

# A function of at most this many numbers runs in about the time that it takes to call it.
_FEW_NUMBERS = 2048


class Effort(Enum):
    """How hard LLVM optimises. Each takes about half as long to compile as the next."""

    LEAST = 0  # The code is several times slower,
    SOME = 1  # or up to twice, but no slower where exponentials take most of its time.
    FULL = None


@functools.cache
def _is_known(option: str, value: object) -> bool:
    """XLA's options come and go."""
    try:
        with backend.eagerly():
            jax.jit(lambda x: x).lower(np.zeros(())).compile({option: value})  # type: ignore[dict-item]
    except jax.errors.JaxRuntimeError:
        return False
    return True


def options(effort: Effort) -> dict[str, Any]:
    """Return XLA's options for this effort."""
    if effort is Effort.FULL or not backend.on_cpu():
        return {}
    # The older code generator skips MLIR, whose passes take most of the time.
    older = {"xla_cpu_use_fusion_emitters": False} if _is_known("xla_cpu_use_fusion_emitters", False) else {}
    return older | {"xla_backend_optimization_level": effort.value}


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
