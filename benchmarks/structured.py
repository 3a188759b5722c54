"""Chains with structure against their peers: `python benchmarks/structured.py left-to-right profile large`."""

import argparse
import resource
import time

import numpy as np
import scipy.sparse
from cases import Case
from contenders import CORE_VERBS, dynamax, hmmlearn, ours
from measure import best_time

import hmmfix as hf
from hmmfix.engine.plan import THREADS

# States, sequences and steps.
CHAINS = [(4, 1, 500_000), (33, 1, 200_000), (400, 1, 50_000), (4, 512, 1000), (33, 256, 1000), (400, 64, 1000)]
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


def left_to_right(states, sequences, steps, family="categorical", seed=0):
    """A dense array, as a user would write it, and sequences that reach about the last state."""
    rng = np.random.default_rng(seed)
    onward = np.diag(rng.uniform(0.7, 1.3, states - 1) * states / steps, 1)
    if family == "gaussian":
        emission = hf.Gaussian(rng.normal(0, 2, states), rng.uniform(0.5, 2, states))
    else:
        emission = rng.dirichlet(np.ones(16), states)
    model = hf.HMM(np.eye(states)[0], onward + np.diag(1 - onward.sum(1)), emission)
    return Case(model, list(np.array(hf.sample(seed, model, steps, sequences).observations)))


def nanoseconds_a_step(contender, verb, case):
    if (found := contender(verb, case)) is None:
        return np.inf
    found[0]()
    return best_time(found[0], 0.05) / case.steps * 1e9


def compare_chains(options):
    print("| states | sequences x steps | " + " | ".join(options.verbs) + " |", flush=True)
    for states, sequences, steps in CHAINS:
        case, cells = left_to_right(states, sequences, steps, options.family, options.seed), []
        for verb in options.verbs:
            own = nanoseconds_a_step(ours, verb, case)
            # A dense peer's time is in proportion to the steps, so the slow ones get only the first.
            peers = [
                nanoseconds_a_step(dynamax, verb, case.first(10**9 // states**2) if sequences == 1 else case),
                nanoseconds_a_step(hmmlearn, verb, case.first(2 * 10**7 // states**2)) if states < 100 else np.inf,
            ]
            cells.append(f"{min(peers) / own:.1f} ({own:.0f} ns)")
        print(f"| {states} | {sequences} x {steps:,} | " + " | ".join(cells) + " |", flush=True)


def score_large_chain(options):
    states, rng = 100_000, np.random.default_rng(options.seed)
    moves = np.arange(states).repeat(4), rng.integers(states, size=4 * states)
    matrix = scipy.sparse.csr_array((rng.dirichlet(np.ones(4), states).ravel(), moves), (states, states))
    model = hf.HMM(np.full(states, 1 / states), matrix, rng.dirichlet(np.ones(16), states))
    obs, times = np.asarray(hf.sample(0, model, 1000).observations), []
    for _ in range(2):
        start = time.perf_counter()
        hf.log_likelihood(model, obs)
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{states:,} states, 1,000 steps: {times[0]:.1f} s, then {times[1]:.2f} s; peak memory {peak:.2f} GB")


if __name__ == "__main__":
    parts = {"large": score_large_chain, "left-to-right": compare_chains}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--verbs", nargs="+", default=CORE_VERBS)
    parser.add_argument("--family", choices=["categorical", "gaussian"], default="categorical")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)
