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


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute with float64 allowed, and at once, even while the caller is being traced.

    The caller's debugging aids stay outside: here a NaN only asks for a safer rung.
    """
    with jax.core.eval_context(), jax.enable_x64(True), jax.disable_jit(False), jax.debug_nans(False):
        yield
