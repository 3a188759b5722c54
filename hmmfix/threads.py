"""How many threads work at once on the CPU."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import proclimits


def thread_count() -> int:
    """Return `HMMFIX_THREADS`, or else the cores that this process's affinity and CPU quota allow."""
    if asked := os.environ.get("HMMFIX_THREADS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"HMMFIX_THREADS is {asked!r}, but it must be a whole number from 1")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, math.ceil(proclimits.get_cpu_limit() or cores))


def side_by_side[A, B](function: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
    """Map a function that spends its time in NumPy over all the cores."""
    if len(arguments) < 2:
        return list(map(function, arguments))
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(function, arguments))
