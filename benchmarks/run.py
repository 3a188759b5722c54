"""Check that hmmfix agrees with its peers, then time them side by side, on whichever device JAX finds.

python benchmarks/run.py [--verbs filter smooth] [--shapes batch long] [--states 4 16] [--json FILE]
"""

import argparse
import itertools
import json
import logging
import statistics
from pathlib import Path

import cases
import contenders
import jax
import measure
import numpy as np

from hmmfix import parameters

CHECKED_STEPS = 20_000
PEER_SECONDS = 0.1
# Mean absolute difference over mean size.
TOLERANCE = {"hmmlearn": 1e-4, "dynamax": 2e-3, "dynamax parallel": 2e-3}
PATH_TOLERANCE = 1e-5
# Multiply-adds a step in units of d^2, and numbers written a step in units of d.
WORK = {"smooth": (2, 1), "filter": (1, 1), "gradient": (3, 0), "em_step": (3, 0), "counts": (3, 1)}


def agrees(found, expected, tolerance):
    return (
        expected is None or np.abs(np.asarray(found) - expected).mean() <= tolerance * np.abs(expected).mean()
    )


def in_float64(verb, case):
    """dynamax's answer with more digits, for when its float32 is what is off, as in a long gradient."""
    with jax.enable_x64(True):
        call, pick = contenders.dynamax(verb, case._replace(model=parameters.cast(case.model, np.float64)))
        return np.asarray(pick(call()))


def check_agreement(verb, case):
    """Compare with each peer on the first steps of the data. Return each one's time, and who disagrees."""
    call, pick = contenders.ours(verb, case)
    found, seconds, dissenters = pick(call()), {}, []
    for name, peer in contenders.PEERS.items():
        if contender := peer(verb, case):
            expected = contender[1](contender[0]())
            seconds[name] = measure.once(contender[0])
            tolerance = PATH_TOLERANCE if verb == "viterbi" else TOLERANCE[name]
            if not agrees(found, expected, tolerance) and (
                name == "hmmlearn" or not agrees(found, in_float64(verb, case), tolerance)
            ):
                dissenters.append(name)
    # dynamax floors tiny probabilities, so where hmmlearn has a say, its float64 decides.
    return seconds, [] if "hmmlearn" in seconds and "hmmlearn" not in dissenters else dissenters


def limit_seconds(verb, case):
    """The least time that the machine's matmul rate and memory bandwidth allow."""
    d, (products, written) = case.model.num_states, WORK.get(verb, (1, 0))
    flops, floats = 2 * products * d * d, 1 + written * d
    if verb == "predict":
        symbols = case.model.emission.num_symbols
        flops, floats = flops + 2 * d * symbols, 1 + symbols
    return case.steps * max(flops / measure.matmul_rate(), 4 * floats / measure.bandwidth())


def run_cell(verb, case):
    checked = case.first(max(CHECKED_STEPS * 64 // max(case.model.num_states, 64), 2048))
    probes, dissenters = check_agreement(verb, checked)
    ours, peers = measure.timing(contenders.ours(verb, case)[0]), {}
    for name, probe in probes.items():
        # hmmlearn and the parallel scan can take minutes, so they are timed on a part and scaled.
        part = case if name == "dynamax" else case.first(int(checked.steps * max(PEER_SECONDS / probe, 1)))
        if contender := contenders.PEERS[name](verb, part):
            found = measure.timing(contender[0])
            peers[name] = found._replace(seconds=found.seconds * case.steps / part.steps)
    return ours, peers, dissenters


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--verbs", nargs="+", default=contenders.CORE_VERBS, help=" ".join(contenders.OTHER_VERBS)
    )
    parser.add_argument("--families", nargs="+", default=["categorical", "gaussian"])
    parser.add_argument("--shapes", nargs="+", help=", ".join(sorted({shape.name for shape in cases.SHAPES})))
    parser.add_argument("--states", nargs="+", type=int)
    parser.add_argument("--json", type=Path, help="also write the cells here, for benchmarks/report.py")
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    jax.config.update("jax_default_matmul_precision", "highest")

    machine, cells, failures = measure.machine(), [], []
    print(machine)
    print("Each time is: repeated call in ms (+ compiling in s, peak memory growth in MB)")
    shapes = cases.SHAPES + (cases.GPU_SHAPES if jax.default_backend() != "cpu" else [])
    for shape, family in itertools.product(shapes, options.families):
        if shape.name not in (options.shapes or [shape.name]) or shape.states not in (
            options.states or [shape.states]
        ):
            continue
        if family == "gaussian" and shape.name in ("English", "genome-like"):
            continue
        case = cases.build(shape, family)
        for verb in options.verbs:
            if (case.is_gaussian and "predict" in verb) or (verb == "stream" and shape.sequences > 1):
                continue
            ours, peers, dissenters = run_cell(verb, case)
            fastest = min(peers, key=lambda name: peers[name].seconds)
            ratio, share = peers[fastest].seconds / ours.seconds, limit_seconds(verb, case) / ours.seconds
            times = "  ".join(
                f"{name} {t.seconds * 1e3:.3g} (+{t.compile_seconds:.1f}, {t.peak_bytes / 1e6:.0f})"
                for name, t in {"hmmfix": ours, **peers}.items()
            )
            label = f"{shape.name} d={shape.states} {shape.sequences}x{shape.steps} {family} {verb}"
            if dissenters:
                failures.append(f"{label} differs from the result of {' and '.join(dissenters)}")
                print(failures[-1], flush=True)
                continue
            print(f"{label:56} {ratio:6.1f}x {share:4.0%} of limit  {times}", flush=True)
            cell = {"family": family, "verb": verb, "ratio": ratio, "share": share, "peer": fastest}
            cell["peer_seconds"] = {name: found.seconds for name, found in peers.items()}
            cells.append(shape._asdict() | cell | ours._asdict())
            if options.json:
                options.json.write_text(json.dumps({"machine": machine, "cells": cells}))
        jax.clear_caches()
    print(f"geometric mean: {statistics.geometric_mean(cell['ratio'] for cell in cells):.1f}x")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
