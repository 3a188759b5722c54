"""Check that hmmfix agrees with its peers, then time them side by side, on whichever device JAX finds.

python benchmarks/run.py [--seed 0] [--verbs filter smooth] [--shapes batch long] [--json FILE]

The shapes are drawn from the seed. Tune on seeds under 100; docs/benchmarks.md reports seed 100.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cases
import contenders
import jax
import measure
import numpy as np

from hmmfix import parameters
from hmmfix.backend import on_cpu

CONTENDERS = {"hmmfix": contenders.ours} | contenders.PEERS | contenders.VARIANTS
CHECKED_STEPS = 20_000
PEER_SECONDS = 0.1
FAR_BEHIND = 3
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


class Cell:
    """A verb on some data. Each contender compiles once for each size, to be both checked and timed."""

    def __init__(self, verb, case):
        self.verb, self.case, self._compiled = verb, case, {}

    def contender(self, name, part):
        """Return the call, the function that picks what is compared, and the cost of the first call."""
        if (key := (name, part.steps)) not in self._compiled:
            found = CONTENDERS[name](self.verb, part)
            self._compiled[key] = found and (*found, measure.first_call(found[0]))
        return self._compiled[key]

    def check(self, first):
        """Compare with each peer. Return each one's seconds a step, and who disagrees."""
        verb, case, seconds, dissenters = self.verb, self.case, {}, []
        # hmmlearn and the parallel scan get only the first steps. Where those give the same answer as all
        # the data, or neither takes part, the very calls that are timed are checked.
        is_by_sequence = len(case.sequences) > 1 and len(first.sequences[0]) == len(case.sequences[0])
        is_whole = on_cpu() and (verb == "gradient" or (is_by_sequence and verb != "em_step"))
        checked = case if is_whole else first
        call, pick, _ = self.contender("hmmfix", checked)
        found = pick(call())
        for name in contenders.PEERS:
            part = checked if name == "dynamax" else first
            # On a GPU the parallel scan takes long to compile, and two other peers are enough.
            if (on_cpu() or name != "dynamax parallel") and (peer := self.contender(name, part)):
                start = time.perf_counter()
                result = jax.block_until_ready(peer[0]())
                seconds[name] = (time.perf_counter() - start) / part.steps
                tolerance = PATH_TOLERANCE if verb == "viterbi" else TOLERANCE[name]
                if not agrees(found, peer[1](result), tolerance) and (
                    name == "hmmlearn" or not agrees(found, in_float64(verb, part), tolerance)
                ):
                    dissenters.append(name)
        # dynamax floors tiny probabilities, so where hmmlearn has a say, its float64 decides.
        return seconds, [] if "hmmlearn" in seconds and "hmmlearn" not in dissenters else dissenters


def work(verb, case):
    """The fewest operations, and bytes written, that the job takes."""
    d, (products, written) = case.model.num_states, WORK.get(verb, (1, 0))
    flops, floats = 2 * products * d * d, 1 + written * d
    if verb == "predict":
        symbols = case.model.emission.num_symbols
        flops, floats = flops + 2 * d * symbols, 1 + symbols
    return case.steps * flops, case.steps * 4 * floats


def prepare(shape, family, verb):
    """Check a cell and compile its contenders. Return the function that times it."""
    case = cases.build(shape, family)
    first = case.first(max(CHECKED_STEPS * 64 // max(shape.states, 64), 2048 if shape.states < 1000 else 64))
    racing = Cell(verb, case)
    probes, dissenters = racing.check(first)

    def timed_part(name):
        """What could take minutes, and grows in proportion, is timed on a part and scaled."""
        if name == "hmmlearn" or (name == "dynamax parallel" and on_cpu()):
            if name not in probes or (name != "hmmlearn" and probes[name] > FAR_BEHIND * probes["dynamax"]):
                return first  # Another size would take seconds to compile, and could not win.
            budget = PEER_SECONDS if on_cpu() else PEER_SECONDS / 10
            return case.first(max(int(budget / probes[name]), first.steps))
        return case.first(4096) if name == "dynamax" and shape.sequences == 1 and not on_cpu() else case

    calls, firsts = {}, {}
    for name in CONTENDERS:
        if contender := racing.contender(name, part := timed_part(name)):
            calls[name], firsts[name] = (contender[0], case.steps / part.steps), contender[2]

    def time_cell():
        label = f"{shape.name} d={shape.states} {shape.sequences}x{shape.steps} {family} {verb}"
        if dissenters:
            return f"{label} differs from the result of {' and '.join(dissenters)}"
        # A peer that is far behind another after one call is not called again.
        tried = {name: measure.once(call) for name, (call, _) in calls.items() if name != "hmmfix"}
        bound = FAR_BEHIND * min(seconds * calls[name][1] for name, seconds in tried.items())
        times = {}
        for name, (call, scale) in calls.items():
            seconds, (first_seconds, growth) = tried.get(name, np.inf), firsts[name]
            if name == "hmmfix" or seconds * scale < bound or seconds < PEER_SECONDS / 10:
                seconds = min(seconds, measure.best_time(call))
            times[name] = measure.Timing(seconds * scale, max(first_seconds - seconds, 0), growth)
        ours, peers = times["hmmfix"], {name: t.seconds for name, t in times.items() if name != "hmmfix"}
        fastest = min(peers, key=peers.get)
        cell = {"family": family, "verb": verb, "ratio": peers[fastest] / ours.seconds, "peer": fastest}
        if on_cpu() and hasattr(os, "sched_setaffinity"):
            cell["one_core_ratio"] = peers[fastest] / measure.on_one_core(calls["hmmfix"][0])
        details = "  ".join(
            f"{name} {t.seconds * 1e3:.3g} (+{t.compile_seconds:.1f}, {t.peak_bytes / 1e6:.0f})"
            for name, t in times.items()
        )
        print(f"{label:56} {cell['ratio']:6.1f}x  {details}", flush=True)
        return shape._asdict() | cell | ours._asdict() | {"peer_seconds": peers, "work": work(verb, case)}

    return time_cell


def configure():
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    jax.config.update("jax_default_matmul_precision", "highest")


def one_by_one(grid):
    for _, cells in itertools.groupby(grid, lambda cell: cell[:2]):
        yield from (prepare(*cell)() for cell in cells)
        jax.clear_caches()


def _take_turns(waiting, all_ready, turn):
    configure()
    try:
        timers = [(number, prepare(*cell)) for number, cell in iter(waiting.get, None)]
    finally:
        all_ready.wait()
    with turn:
        return [(number, timer()) for number, timer in timers]


def side_by_side(grid, jobs):
    """Compile in several processes, and then time in one at a time while the others wait."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        shared = (waiting := manager.Queue(), manager.Barrier(jobs), manager.Lock())
        for task in [*sorted(enumerate(grid), key=lambda task: -task[1][0].steps), *[None] * jobs]:
            waiting.put(task)
        shares = [pool.submit(_take_turns, *shared) for _ in range(jobs)]
        return [cell for _, cell in sorted(timed for share in shares for timed in share.result())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--verbs", nargs="+", default=contenders.CORE_VERBS, help=" ".join(contenders.OTHER_VERBS)
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", nargs="+", help=", ".join(sorted({kind[0] for kind in cases.KINDS})))
    parser.add_argument("--jobs", type=int, default=1, help="how many processes compile, for a GPU")
    parser.add_argument("--json", type=Path, help="also write the cells here, for benchmarks/report.py")
    options = parser.parse_args()
    configure()

    grid = [
        (shape, family, verb)
        for (shape, family), verb in itertools.product(cases.shapes(options.seed), options.verbs)
        if shape.name in (options.shapes or [shape.name])
        and (family == "categorical" or "predict" not in verb)
        and (family in ("categorical", "gaussian") or verb not in ("gradient", "em_step", "sample"))
        and not (verb == "stream" and shape.sequences > 1)
    ]
    print("Each time is: repeated call in ms (+ compiling in s, peak memory growth in MB)")
    cells, failures = [], []
    for cell in one_by_one(grid) if options.jobs == 1 else side_by_side(grid, options.jobs):
        if isinstance(cell, str):
            failures.append(cell)
            continue
        flops, size = cell.pop("work")
        limit = max(flops / measure.matmul_rate(), size / measure.bandwidth())
        cells.append(cell | {"share": limit / cell["seconds"]})
        if options.json:
            options.json.write_text(json.dumps({"machine": measure.machine(), "cells": cells}))
    print(measure.machine())
    print(f"geometric mean: {statistics.geometric_mean(cell['ratio'] for cell in cells):.1f}x")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
