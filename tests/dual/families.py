"""A model of each kind of family, with data and log-densities that owe nothing to the library."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import hmmfix as hf
from tests import reference

MEANS = np.array([-2.0, 0.5, 3.0])
NAMES = ["categorical", "gaussian", "poisson", "own", "conditional"]


class Laplace(hf.Emission):
    num_states = 3

    def __init__(self, centres):
        self.centres = jnp.asarray(centres)

    def log_prob(self, x):
        return -abs(x[:, None] - self.centres[None]) - float(np.log(2))


class Regression(hf.Conditional):
    num_states = 3

    def __init__(self, slopes):
        self.slopes = jnp.asarray(slopes)

    def log_prob(self, x, covariates):
        return -((x[:, None] - covariates * self.slopes[None]) ** 2 + float(np.log(2 * np.pi))) / 2


class Example(NamedTuple):
    model: hf.HMM
    mu: np.ndarray
    A: np.ndarray
    x: np.ndarray
    logs: np.ndarray  # 0 at a gap
    observed: np.ndarray
    options: dict


def example(name, kind="dense", steps=12, outlier=None):
    rng = np.random.default_rng(1)
    mu, A, C = reference.random_parameters(rng, kind, 3, 4)
    x, observed, options = 2 * rng.normal(size=steps), np.arange(steps) % 7 != 4, {}
    if outlier:
        x[2::9] = outlier * np.sign(x[2::9])
    if name == "categorical":
        x = rng.integers(0, 4, steps)
        emission, logs = C, reference.symbol_logs(C, x)
    elif name == "poisson":
        x, rates = abs(x).astype(int), np.exp(MEANS / 2)
        emission, logs = hf.Poisson(rates), stats.poisson.logpmf(x[:, None], rates)
    elif name == "gaussian":
        emission, logs = hf.Gaussian(MEANS, np.ones(3)), stats.norm.logpdf(x[:, None], MEANS)
    elif name == "own":
        emission, logs = Laplace(MEANS), -abs(x[:, None] - MEANS) - np.log(2)
    else:
        options = {"covariates": rng.normal(size=(steps, 1))}
        emission = Regression(MEANS).given(1)
        logs = stats.norm.logpdf(x[:, None], options["covariates"] * MEANS)
    x = np.where(observed, x, -1 if x.dtype.kind == "i" else np.nan)
    return Example(hf.HMM(mu, A, emission), mu, A, x, np.where(observed[:, None], logs, 0), observed, options)


def log_events(case):
    """Return log e and log(1 - e) `[T, 2, d]`, the latter from the other states' shares."""
    log_e = case.logs
    if case.model.emission.as_categorical() is not None:
        return np.stack([log_e, reference.log(1 - np.exp(log_e))], 1)
    log_e = log_e - np.logaddexp.reduce(log_e, 1, keepdims=True)
    others = np.stack([np.logaddexp.reduce(np.delete(log_e, i, 1), 1) for i in range(3)], 1)
    return np.where(case.observed[:, None, None], np.stack([log_e, others], 1), [[0], [-np.inf]])


def as_symbols(case):
    """Return C and z for `paper`'s functions, which read only the column C[:, z[s]] = e at step s."""
    return np.exp(log_events(case)[:, 0]).T, np.where(case.observed, np.arange(len(case.x)), -1)
