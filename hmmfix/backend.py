"""Where JAX computes, and computing there at once."""

import contextlib
from collections.abc import Iterator

import jax


def platform() -> str:
    """Return "cpu", "gpu" or "tpu", heeding `jax.default_device`."""
    chosen = jax.default_device.value
    return jax.default_backend() if chosen is None else str(getattr(chosen, "platform", chosen))


def on_cpu() -> bool:
    return platform() == "cpu"


def _is_debugging() -> bool:
    return jax.config.jax_disable_jit or jax.config.jax_debug_nans  # type: ignore[attr-defined]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute with float64 allowed, and at once, even while the caller is being traced.

    The caller's debugging aids stay outside: here a NaN only asks for a safer strategy.
    """
    with jax.core.eval_context(), jax.enable_x64(True):
        if _is_debugging():  # A tiny call would feel two more scopes.
            with jax.disable_jit(False), jax.debug_nans(False):
                yield
        else:
            yield
