"""How many threads work at once on the CPU."""

import math
import os

import proclimits


def thread_count() -> int:
    """Return `HMMFIX_THREADS`, or else the cores that this process's affinity and CPU quota allow."""
    if asked := os.environ.get("HMMFIX_THREADS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"HMMFIX_THREADS is {asked!r}, but it must be a whole number from 1")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, math.ceil(proclimits.get_cpu_limit() or cores))
