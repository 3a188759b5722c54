"""Refusing a request that cannot fit in memory, before the system kills the process."""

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
