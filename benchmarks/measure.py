"""Timing a call, and the machine's limits."""

import functools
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

from hmmfix.engine.plan import THREADS


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    peak_bytes: int


def once(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_time(call, budget=0.1):
    """The best of at least five runs, or of as many as start within a second."""
    times = [once(call)]
    while sum(times) < budget or (len(times) < 5 and sum(times) < 1):
        times.append(once(call))
    return min(times)


def timing(call):
    """Time a first call, watching how far resident memory grows, and then repeated ones."""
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
    seconds = best_time(call)
    return Timing(seconds, max(first - seconds, 0), max(sizes) - sizes[0])


@functools.cache
def matmul_rate():
    """Float32 operations a second, at full precision."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square, matrix = jax.jit(lambda x: jnp.matmul(x, x, precision="highest")), jnp.ones((size, size))
    square(matrix)
    return 2 * size**3 / best_time(lambda: square(matrix), 1)


@functools.cache
def bandwidth():
    """Bytes written a second into fresh memory, as a result must be."""
    size = 1 << 28
    if jax.default_backend() != "cpu":
        return size / best_time(lambda: jnp.ones(size // 4), 1)
    with ThreadPoolExecutor(THREADS) as pool:
        return size / best_time(lambda: list(pool.map(np.ones, [size // 8 // THREADS] * THREADS)), 1)


def machine():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].split(": ")[1] if names else platform.machine()
    device = (
        f"{THREADS} cores of {processor}" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    )
    return (
        f"{device}; {matmul_rate() / 1e9:,.0f} GFLOP/s in float32 matmul; {bandwidth() / 1e9:,.0f} GB/s into "
        f"fresh memory; Python {platform.python_version()}, JAX {jax.__version__}"
    )
