"""Check that time and memory grow only as the job needs: each verb at a size, and at ten times that.

python benchmarks/scaling.py [sequences] [steps] [columns] [covariates]
"""

import ctypes
import ctypes.util
import gc
import sys

import measure
import numpy as np

import hmmfix as hf

STATES = 16
VERBS = ("log_likelihood", "filter", "smooth", "viterbi", "em_step")
_LIBC = ctypes.CDLL(ctypes.util.find_library("c"))


def symbols(rng, sequences, steps):
    obs = rng.integers(STATES, size=(sequences, steps), dtype=np.int32)
    return rng.dirichlet(np.ones(STATES), STATES), obs, {}


def columns(rng, count):
    emission = hf.Gaussian(rng.normal(0, 0.3, (STATES, count)), np.ones((STATES, count)))
    return emission, rng.standard_normal((256, 1024, count), np.float32), {}


def covariates(rng, count):
    emission = hf.GaussianRegression(
        rng.normal(size=STATES), rng.normal(0, 0.1, (STATES, count)), np.ones(STATES)
    )
    obs, given = (rng.standard_normal((256, 1024, *shape), np.float32) for shape in ([], [count]))
    return emission, obs, {"covariates": given}


AXES = {
    "sequences": lambda rng, factor: symbols(rng, 1024 * factor, 1024),
    "steps": lambda rng, factor: symbols(rng, 1, 10**6 * factor),
    "columns": lambda rng, factor: columns(rng, 3 * factor),
    "covariates": lambda rng, factor: covariates(rng, 3 * factor),
}


def cost(verb, axis, factor):
    """Return a repeated call's seconds, and by how many bytes it makes the process grow."""
    rng = np.random.default_rng(0)
    emission, obs, options = AXES[axis](rng, factor)
    model = hf.HMM(*(rng.dirichlet(np.ones(STATES), rows) for rows in (None, STATES)), emission)

    def call():
        return getattr(hf, verb)(model, obs, **options)

    measure.once(call)
    # Memory that an earlier call has freed would hide what this one takes.
    gc.collect()
    getattr(_LIBC, "malloc_trim", lambda _: None)(0)
    seconds, growth = measure.first_call(call)
    return min(seconds, *(measure.once(call) for _ in range(2 if seconds > 0.1 else 8))), growth


def main(axes):
    print(f"| | {' | '.join(f'10 x {axis}: time | memory, MB' for axis in axes)} |")
    print("|---|" + "--:|" * 2 * len(axes))
    for verb in VERBS:
        cells = []
        for axis in axes:
            (before, held), (after, holds) = (cost(verb, axis, factor) for factor in (1, 10))
            cells += [
                f"{after / before:.1f}x of {before * 1e3:.0f} ms",
                f"{held / 1e6:.0f} to {holds / 1e6:.0f}",
            ]
        print(f"| `{verb}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(AXES))
