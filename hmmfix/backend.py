"""Where JAX computes, and computing there at once."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator

import jax

_owner: int | None = None


def claim() -> None:
    """Refuse to compute in a forked copy of a process that has used JAX: without threads, it hangs."""
    global _owner
    if _owner is None:
        _owner = os.getpid()
    elif _owner != os.getpid():
        raise RuntimeError(
            "hmmfix cannot run in a process that was forked after using it, because JAX's threads are not "
            'copied: use multiprocessing.get_context("spawn"), or pass all the sequences in one call'
        )


def platform() -> str:
    """Return "cpu", "gpu" or "tpu", heeding `jax.default_device`."""
    chosen = jax.default_device.value
    return jax.default_backend() if chosen is None else str(getattr(chosen, "platform", chosen))


def on_cpu() -> bool:
    return platform() == "cpu"


def with_current_settings[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Give one call in another thread this one's device and precision, and NumPy's handling of errors."""
    device, has_x64 = jax.default_device.value, jax.enable_x64.value
    precision = jax.default_matmul_precision.value

    def call(*arguments: P.args, **options: P.kwargs) -> T:
        with jax.default_device(device), jax.enable_x64(has_x64), jax.default_matmul_precision(precision):
            return function(*arguments, **options)

    return functools.partial(contextvars.copy_context().run, call)


def _is_debugging() -> bool:
    return jax.config.jax_disable_jit or jax.config.jax_debug_nans  # type: ignore[attr-defined]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute with float64 allowed, and at once, even while the caller is being traced.

    The caller's debugging aids stay outside: here a NaN only asks for a safer strategy.
    """
    claim()
    with jax.core.eval_context(), jax.enable_x64(True):
        if _is_debugging():  # A tiny call would feel two more scopes.
            with jax.disable_jit(False), jax.debug_nans(False):
                yield
        else:
            yield
