"""Time the transformer lab at the size of the `waves` preset: `python benchmarks/gpt.py [--json]`."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

from hmmfix import gpt, probes
from hmmfix.gpt.step import optimiser, pieces_for, train_step

VOCABULARY = 65
SNAPSHOTS = 156


def seconds(call: Callable[[], object], repeats: int) -> float:
    """Return the median time of a call, after one that pays for compiling."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matmul_rate(repeats: int) -> float:
    """Return the device's best FLOP/s on square float32 products, at the precision that the model uses."""
    sizes = (1024, 2048) if jax.default_backend() == "cpu" else (4096, 8192)
    square = jax.jit(lambda a: a @ a)
    matrices = (jax.random.normal(jax.random.key(0), (size, size)) for size in sizes)
    return max(2 * len(a) ** 3 / seconds(lambda a=a: square(a), 4 * repeats) for a in matrices)


def forward_flops(shape: gpt.Architecture) -> int:
    """Count one token's products. Attention counts in full, since its masked half is computed too."""
    return 2 * shape.width * (shape.layers * (12 * shape.width + 2 * shape.context) + VOCABULARY)


def training_rate(recipe: gpt.Recipe, repeats: int) -> float:
    """Return tokens a second, with dropout and the optimiser's update."""
    weights = gpt.GPT.untrained(recipe.architecture, VOCABULARY).weights
    state = optimiser(recipe).init(weights)
    windows = np.random.default_rng(0).integers(
        VOCABULARY, size=(recipe.batch, recipe.architecture.context + 1)
    )

    def step() -> object:
        nonlocal weights, state
        weights, state, _ = train_step(recipe, pieces_for(recipe), weights, state, windows, jax.random.key(0))
        return weights

    return windows[:, 1:].size / seconds(step, repeats)


def measure(recipe: gpt.Recipe, repeats: int) -> dict[str, float]:
    """Return every figure of the benchmark, by name."""
    shape, peak = recipe.architecture, matmul_rate(repeats)
    model, length = gpt.GPT.untrained(shape, VOCABULARY), shape.context
    full = np.zeros(length + 1, np.int32)
    rates = {  # Tokens a second, and the forward passes of one token that each of them costs.
        "training": (training_rate(recipe, repeats), 3),
        "generation with the cache": (length / seconds(lambda: gpt.generate(model, length), repeats), 1),
        "generation past the context": (
            length / seconds(lambda: gpt.generate(model, length, full), repeats),
            length,
        ),
    }
    results = {"matmul, GFLOP/s": peak / 1e9}
    for name, (rate, passes) in rates.items():
        results[f"{name}, tokens/s"] = rate
        results[f"{name}, % of the matmul rate"] = 100 * rate * passes * forward_flops(shape) / peak
    hidden = np.random.default_rng(0).standard_normal(
        (SNAPSHOTS, length, shape.layers, shape.width), np.float32
    )
    size = f"{hidden.size // shape.width:,} x {shape.width}"
    results[f"coherence of {size}, s"] = seconds(lambda: probes.coherence(hidden), repeats)
    results[f"autocorrelation of {size} at every delay, s"] = seconds(
        lambda: probes.autocorrelation(hidden), repeats
    )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=gpt.PRESETS, default="waves")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = measure(gpt.PRESETS[arguments.preset], arguments.repeats)
    device = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    if arguments.json:
        print(json.dumps({"device": device, **results}))
    else:
        print(
            f"| {device} | |\n|---|---:|",
            *(f"| {name} | {value:,.2f} |" for name, value in results.items()),
            sep="\n",
        )


if __name__ == "__main__":
    main()
