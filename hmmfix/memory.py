"""Refusing a request that cannot fit in memory, before the system kills the process."""

import jax
import proclimits
import psutil

_ALWAYS_FITS = 1 << 28


def available_bytes() -> int:
    """Return the memory that this process can still take, within the limits of its container or job."""
    available = psutil.virtual_memory().available
    budget = proclimits.get_memory_budget()
    return available if budget is None else min(available, budget.available)


def require(num_bytes: int, what: str, advice: str) -> None:
    """Raise `MemoryError`, naming the array and the way round, unless `num_bytes` are free."""
    if num_bytes > _ALWAYS_FITS and num_bytes > (free := available_bytes()):
        raise MemoryError(
            f"{what} needs {num_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free: {advice}"
        )


def _device_stats() -> dict[str, int]:
    chosen = jax.default_device.value
    device = chosen if hasattr(chosen, "memory_stats") else jax.local_devices(backend=chosen)[0]
    return device.memory_stats() or {}


def device_bytes() -> int | None:
    """Return the memory that JAX may take on the default device, if it is an accelerator that tells."""
    return _device_stats().get("bytes_limit")


def free_on_device(num_bytes: int) -> int | None:
    """Return the default device's free memory, unless it is unknown or `num_bytes` are too few to matter."""
    if num_bytes <= _ALWAYS_FITS or "bytes_limit" not in (stats := _device_stats()):
        return None
    return max(stats["bytes_limit"] - stats.get("bytes_in_use", 0), 1)


def require_on_device(num_bytes: int, what: str, advice: str) -> None:
    """As `require`, for the default device."""
    if (free := free_on_device(num_bytes)) and num_bytes > free:
        raise MemoryError(
            f"{what} needs {num_bytes / 1e9:,.1f} GB of the device's memory, "
            f"and {free / 1e9:,.1f} GB are free: {advice}"
        )
