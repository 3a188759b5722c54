"""Check that time and memory grow linearly: each verb at the usual size, and with ten times B or T."""

import subprocess
import sys

import measure
import numpy as np

import hmmfix as hf

SIZES = {"B": [(1024, 1024), (10_240, 1024)], "T": [(1, 10**6), (1, 10**7)]}
STATES = 16


def run(verb, sequences, steps):
    rng = np.random.default_rng(0)
    model = hf.HMM(*(rng.dirichlet(np.ones(STATES), rows) for rows in (None, STATES, STATES)))
    obs = rng.integers(STATES, size=(int(sequences), int(steps)), dtype=np.int32)
    found = measure.timing(lambda: getattr(hf, verb)(model, obs))
    print(found.seconds, found.peak_bytes)


def main():
    for verb in ("log_likelihood", "filter", "smooth", "viterbi", "em_step"):
        for axis, sizes in SIZES.items():
            # A new process for each, so that memory is not hidden by what an earlier call freed.
            commands = ([sys.executable, __file__, verb, *map(str, size)] for size in sizes)
            small, large = (
                list(map(float, subprocess.check_output(command).split())) for command in commands
            )
            print(
                f"{verb:15} 10 x {axis}: {large[0] / small[0]:4.1f} x the time; "
                f"{small[1] / 1e6:.0f} MB, then {large[1] / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else main()
