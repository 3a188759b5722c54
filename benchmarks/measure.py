"""Timing a call, and the machine's limits."""

import functools
import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from hmmfix.backend import on_cpu
from hmmfix.engine.plan import THREADS


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    peak_bytes: int


def once(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_time(call, budget=None):
    """The best of at least five runs, or of as many as start within a second."""
    times, budget = [once(call)], budget or (0.1 if on_cpu() else 0.02)
    while sum(times) < budget or (len(times) < 5 and sum(times) < 1):
        times.append(once(call))
    return min(times)


def on_one_core(call):
    """Time a call with every thread of this process held to one core."""
    cores, threads = os.sched_getaffinity(0), [thread.id for thread in psutil.Process().threads()]
    try:
        for thread in threads:
            os.sched_setaffinity(thread, {min(cores)})
        return best_time(call)
    finally:
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, cores)


def first_call(call):
    """Return a first call's time, and how far resident memory grew."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    first = once(call)
    done.set()
    watcher.join()
    return first, max(sizes) - sizes[0]


@functools.cache
def matmul_rate():
    """Float32 operations a second, at full precision."""
    size = 2048 if on_cpu() else 8192
    square = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    matrix = jax.random.uniform(jax.random.key(0), (size, size))
    square(matrix)
    return 2 * size**3 / best_time(lambda: square(matrix), 1)


@functools.cache
def bandwidth():
    """Bytes written a second into fresh memory, as a result must be."""
    size = 1 << 28
    if not on_cpu():
        return 8 * size / best_time(jax.jit(lambda: jnp.arange(2 * size, dtype=jnp.float32)), 1)
    with ThreadPoolExecutor(THREADS) as pool:
        return size / best_time(lambda: list(pool.map(np.ones, [size // 8 // THREADS] * THREADS)), 1)


def machine():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].split(": ")[1] if names else platform.machine()
    device = f"{THREADS} cores of {processor}" if on_cpu() else jax.devices()[0].device_kind
    return (
        f"{device}; {matmul_rate() / 1e9:,.0f} GFLOP/s in float32 matmul; {bandwidth() / 1e9:,.0f} GB/s into "
        f"fresh memory; Python {platform.python_version()}, JAX {jax.__version__}"
    )
