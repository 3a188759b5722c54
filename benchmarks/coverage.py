"""How often the 95% intervals of `fit.summary()` hold the truth, over many simulated data sets.

    python benchmarks/coverage.py [--sets 200] [--steps 1000] [gaussian poisson regression]

The data is simulated with NumPy alone, and each fit is a default one, with no start.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import hmmfix as hf
from hmmfix.tables import Table, as_text


class Case(NamedTuple):
    truth: dict[str, float]
    fit: Callable[[np.random.Generator, int], hf.Fit]


def _states(rng: np.random.Generator, leaving: np.ndarray) -> np.ndarray:
    """Walk a chain of two states, given the probability of leaving each at each step."""
    states = [int(rng.random() < leaving[0, 0] / leaving[0].sum())]
    for chances, uniform in zip(leaving[1:], rng.random(len(leaving) - 1), strict=True):
        states.append(states[-1] ^ int(uniform < chances[states[-1]]))
    return np.array(states)


def _gaussian(rng: np.random.Generator, steps: int) -> hf.Fit:
    states = _states(rng, np.tile([0.05, 0.1], (steps, 1)))
    return hf.fit(rng.normal(2.5 * states, 1 + 0.5 * states), 2)


def _poisson(rng: np.random.Generator, steps: int) -> hf.Fit:
    states = _states(rng, np.tile([0.05, 0.1], (steps, 1)))
    return hf.fit(rng.poisson(2 + 4 * states), 2, emission="poisson", stationary=True)


def _regression(rng: np.random.Generator, steps: int) -> hf.Fit:
    x, z = rng.normal(size=(2, steps, 1))
    states = _states(rng, 1 / (1 + np.exp(-([-2.5, -2.0] + z * [0.8, -0.5]))))
    y = rng.normal(3 * states + (1 - 1.5 * states) * x[:, 0])
    return hf.fit(
        y, 2, emission="gaussian-tied", covariates={"x": x[:, 0]}, transition_covariates={"z": z[:, 0]}
    )


_STAYING = {"transition[0, 0]": 0.95, "transition[1, 1]": 0.9}
CASES = {
    "gaussian": Case(
        _STAYING | {"means[0]": 0, "means[1]": 2.5, "variances[0]": 1, "variances[1]": 2.25}, _gaussian
    ),
    "poisson": Case(_STAYING | {"initial[0]": 2 / 3, "rates[0]": 2, "rates[1]": 6}, _poisson),
    "regression": Case(
        {"transition.intercept[0->1]": -2.5, "transition.intercept[1->0]": -2.0}
        | {"transition.slope.z[0->1]": 0.8, "transition.slope.z[1->0]": -0.5}
        | {"intercept[0]": 0, "intercept[1]": 3, "slope.x[0]": 1, "slope.x[1]": -0.5, "variances": 1},
        _regression,
    ),
}


def coverage(case: Case, sets: int, steps: int) -> dict[str, float]:
    """Return the share of intervals that hold each true value. A missing interval counts as a miss."""
    hits = dict.fromkeys(case.truth, 0)
    for seed in range(sets):
        summary = case.fit(np.random.default_rng(seed), steps).summary()
        for name, value in case.truth.items():
            hits[name] += summary[name].lower <= value <= summary[name].upper
    return {name: count / sets for name, count in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--steps", type=int, default=1000)
    given = parser.parse_args()
    for name in given.cases:
        shares = coverage(CASES[name], given.sets, given.steps)
        shares["all"] = float(np.mean(list(shares.values())))
        rows = [[row, f"{share:.1%}"] for row, share in shares.items()]
        print(as_text([Table([[name, "covered"], *rows]), ""]), flush=True)


if __name__ == "__main__":
    main()
