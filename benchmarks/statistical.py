"""Models with covariates: the published optima, and the time to a fit with its standard errors.

    python benchmarks/statistical.py long [--steps N] [--peer]    simulated steps, beside statsmodels
    python benchmarks/statistical.py published [--data DIR]       each case in a new process
    python benchmarks/statistical.py seeds [--data DIR]           how many of 20 seeds reach each optimum

statsmodels' cases are read from its installed tests. DIR holds speed.csv (from depmixS4) and elk.csv (from
moveHMM). Every time is that of a new process with no compilation cache.
"""

import argparse
import ast
import importlib
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

TOLERANCE = 0.002


def simulated(steps, seed=2024):
    """Two regimes, two regressors, and one covariate on the transitions."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(steps, 2)), rng.normal(size=steps)
    leaves = rng.logistic(size=(steps, 1)) < np.array([-3, -2.2]) + np.outer(z, [0.6, -0.9])
    states = [0]
    for row in leaves[1:].tolist():
        states.append(states[-1] ^ row[states[-1]])
    lines, deviations = np.array([[-0.5, 0.8, 0.2], [1, -0.2, 0.6]])[states], np.array([0.6, 1.3])[states]
    return rng.normal(lines[:, 0] + (lines[:, 1:] * x).sum(1), deviations), x, z


def of_statsmodels():
    """The cases of Stata's manual that statsmodels tests, as the arguments of `fit` and the optimum."""
    tests = Path(importlib.util.find_spec("statsmodels").origin).parent / "tsa/regime_switching/tests"
    series = {
        node.targets[0].id: np.array(eval(ast.unparse(node.value), {"np": np}), float)
        for node in ast.parse((tests / "test_markov_regression.py").read_text()).body
        if isinstance(node, ast.Assign) and node.targets[0].id in ("fedfunds", "ogap", "inf", "areturns")
    }
    rate, tied = series["fedfunds"], {"emission": "gaussian-tied", "stationary": True}
    taylor = tied | {"obs": rate[4:], "covariates": np.c_[rate[3:-1], series["ogap"][4:], series["inf"][4:]]}
    returns = {"obs": series["areturns"], "emission": "gaussian", "lags": 1, "stationary": True}
    return {
        "switching mean": (tied | {"obs": rate}, -508.63592),
        "federal funds, one lag": (tied | {"obs": rate, "lags": 1}, -264.71069),
        "regressors, 2 states": (taylor, -229.25614),
        # The highest peak that we know. Stata's is -189.89493, and statsmodels' test expects -182.27188.
        "regressors, 3 states": (taylor | {"num_states": 3}, -180.8056),
        "switching variance": (returns, -745.7977),
    }


def of_r_packages(folder):
    speed, elk = (pd.read_csv(Path(folder) / name) for name in ("speed.csv", "elk.csv"))
    pay = ((speed.Pacc - speed.Pacc.mean()) / speed.Pacc.std()).shift().bfill()
    series, tracks = ([part for _, part in groups] for groups in (speed.groupby("series"), elk.groupby("ID")))
    responses = {
        "obs": [part[["rt", "corr"]] for part in series],
        "transition_covariates": [part[["Pacc"]].shift().bfill() for part in series],
    }
    movement = {
        "obs": [track[["step", "angle"]] for track in tracks],
        "emission": {"step": "zero-inflated-gamma", "angle": "von-mises"},
        "transition_covariates": [track[["water"]] for track in tracks],
    }
    return {
        "speed": ({"obs": speed.rt.to_numpy(), "transition_covariates": pay}, -44.19948),
        "speed, two responses": (responses, -248.9722),
        "elk": (movement, -1884.7467),
    }


def cases(folder):
    return of_statsmodels() | (of_r_packages(folder) if folder else {})


def time_here(name, options):
    """Print the seconds that importing takes, those of a fit with its standard errors, and its optimum."""
    if name in ("long", "peer"):
        y, x, z = simulated(options.steps)
        arguments = {"obs": y, "covariates": x, "transition_covariates": z, "stationary": True}
    else:
        arguments = cases(options.data)[name][0]
    start = time.perf_counter()
    if name == "peer":
        regression = importlib.import_module("statsmodels.tsa.regime_switching.markov_regression")
        imported, tvtp = time.perf_counter(), np.c_[np.ones(len(z)), z]
        found = regression.MarkovRegression(y, 2, exog=x, exog_tvtp=tvtp, switching_variance=True).fit()
        assert np.isfinite(found.bse).all()
        optimum = found.llf
    else:
        fit = importlib.import_module("hmmfix").fit
        imported, found = time.perf_counter(), fit(**{"num_states": 2} | arguments)
        assert found.summary().rows
        optimum = found.log_likelihood
    print(imported - start, time.perf_counter() - imported, optimum)


def report(name, label):
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    output = subprocess.check_output([sys.executable, *sys.argv, "--here", name], env=environment)
    importing, fitting, optimum = map(float, output.split())
    print(
        f"{label:24} import {importing:4.1f} s, fit {fitting:5.1f} s, log-likelihood {optimum:.4f}",
        flush=True,
    )
    return np.array([fitting, importing + fitting])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["long", "published", "seeds"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--data")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        time_here(options.here, options)
    elif options.check == "long":
        ours = report("long", "hmmfix")
        if options.peer:
            print(
                "{:.1f} times sooner, or {:.1f} with the imports".format(
                    *report("peer", "statsmodels") / ours
                )
            )
    elif options.check == "published":
        for name in cases(options.data):
            report(name, name)
    else:
        fit = importlib.import_module("hmmfix").fit
        for name, (arguments, optimum) in cases(options.data).items():
            found = [fit(**{"num_states": 2} | arguments, seed=seed).log_likelihood for seed in range(20)]
            print(f"{name:24} {(abs(np.array(found) - optimum) < TOLERANCE).sum()} of 20", flush=True)


if __name__ == "__main__":
    main()
