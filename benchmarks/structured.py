"""Chains with structure against their peers: `structured.py large left-to-right profile`."""

import argparse
import logging
import re
import resource
import time
from pathlib import Path

import numpy as np
import scipy.sparse
from cases import Case
from contenders import CORE_VERBS, dynamax, hmmlearn, ours
from measure import once

import hmmfix as hf
from hmmfix.engine.plan import THREADS

# States, sequences and steps.
CHAINS = [
    (4, 1, 500_000),
    (33, 1, 200_000),
    (400, 1, 50_000),
    (4, 512, 1000),
    (33, 256, 1000),
    (400, 64, 1000),
]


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
    once(found[0])
    return min(once(found[0]) for _ in range(3)) / case.steps * 1e9


def compare_chains(options):
    print("| states | sequences x steps | " + " | ".join(options.verbs) + " |", flush=True)
    for states, sequences, steps in (CHAINS[row] for row in options.rows):
        case, cells = left_to_right(states, sequences, steps, options.family, options.seed), []
        for verb in options.verbs:
            own = nanoseconds_a_step(ours, verb, case)
            # A peer's time is in proportion to the steps, so it gets only the first where it is slow and
            # gains nothing from more. A batch of matrix products does gain.
            is_whole = sequences > 1 and verb != "viterbi"
            peers = [
                nanoseconds_a_step(dynamax, verb, case if is_whole else case.first(10**8 // states**2)),
                nanoseconds_a_step(hmmlearn, verb, case.first(max(10**7 // states**2, 500))),
            ]
            cells.append(f"{min(peers) / own:.1f} ({own:.0f} ns)")
        print(f"| {states} | {sequences} x {steps:,} | " + " | ".join(cells) + " |", flush=True)


def compare_profile(_):
    """Score a bacterium's proteins against a Pfam family, both of which come with pyhmmer."""
    import pyhmmer

    page, names = (
        (Path(__file__).parents[1] / "docs/structures.md").read_text(),
        {"np": np, "scipy": scipy, "hf": hf},
    )
    exec(re.search(r"def profile\(.*?(?=\n\n\n)", page, re.S)[0], names)
    data = Path(pyhmmer.__file__).parent / "tests/data"
    with pyhmmer.plan7.HMMFile(data / "hmms/txt/Thioesterase.hmm") as file:
        family = file.read()
    with pyhmmer.easel.SequenceFile(data / "seqs/938293.PRJEB85.HG003687.faa", digital=True) as file:
        proteins = file.read_block()
    background = pyhmmer.plan7.Background(family.alphabet).residue_frequencies
    matches, moves = (
        np.asarray(table)[1:] for table in (family.match_emissions, family.transition_probabilities)
    )
    model = names["profile"](matches, np.asarray(background), moves)
    codes = [np.asarray(protein.sequence).astype(np.int32) for protein in proteins]
    obs = [np.where(each < 20, each, -1) for each in codes]

    def search(threshold):
        options = dict(cpus=THREADS, parallel="targets", F1=1.0, F2=1.0, F3=threshold, bias_filter=False)
        return next(iter(pyhmmer.hmmsearch([family], proteins, **options)))

    print(f"{family.M} positions, {len(obs):,} proteins, {sum(map(len, obs)):,} residues")
    for name, call in [
        ("hmmfix", lambda: hf.log_likelihood(model, obs)),
        ("pyhmmer, filters off", lambda: search(1.0) and None),
        ("pyhmmer, stopped after Forward", lambda: search(1e-300) and None),
    ]:
        print(f"{name}: {once(call):.2f} s, then {min(once(call) for _ in range(2)):.3f} s")
    # The null model emits the background, and ends as the flanks do.
    nulls = [
        np.log(np.asarray(background))[each[each >= 0]].sum() + len(each) * np.log(0.997) for each in obs
    ]
    best = proteins[int(np.argmax(hf.log_likelihood(model, obs) - nulls))].name
    print(f"best hit: {best} here, {search(1.0)[0].name} in pyhmmer")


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
    print(
        f"{states:,} states, 1,000 steps: {times[0]:.1f} s, then {times[1]:.2f} s; peak memory {peak:.2f} GB"
    )


if __name__ == "__main__":
    parts = {"large": score_large_chain, "left-to-right": compare_chains, "profile": compare_profile}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--verbs", nargs="+", default=CORE_VERBS)
    parser.add_argument("--family", choices=["categorical", "gaussian"], default="categorical")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", nargs="+", type=int, default=range(len(CHAINS)), help="which of the chains")
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    for name in options.parts:
        parts[name](options)
