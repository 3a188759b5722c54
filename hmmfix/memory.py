"""Refusing a request that cannot fit in memory, before the system kills the process."""

from pathlib import Path

import psutil

_ALWAYS_FITS = 1 << 28
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_bytes() -> int:
    """Return the memory that this process can still take, within its container's limit if it has one."""
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def require(num_bytes: int, what: str, advice: str) -> None:
    """Raise `MemoryError`, naming the array and the way round, unless `num_bytes` are free."""
    if num_bytes > _ALWAYS_FITS and num_bytes > (free := available_bytes()):
        raise MemoryError(
            f"{what} needs {num_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free: {advice}"
        )
