"""An emission of two states for each family, with SciPy's log-density and distribution function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import hmmfix as hf


class Example(NamedTuple):
    emission: hf.Emission
    log_density: Callable  # Of x[n, 1, ...], giving [n, 2].
    cdf: Callable | None
    outside: object  # A value outside the support.
    options: dict

    @property
    def model(self):
        return hf.HMM([0.4, 0.6], [[0.9, 0.1], [0.15, 0.85]], self.emission)


def _of(emission, law, outside, **options):
    return Example(emission, getattr(law, "logpmf", None) or law.logpdf, law.cdf, outside, options)


def _inflated(plain, zeros=(0.3, 0.1)):
    zeros = np.array(zeros)

    def log_density(x):
        rest = np.log1p(-zeros) + plain.log_density(x)
        return np.where(x == 0, np.logaddexp(np.log(zeros), rest) if discrete else np.log(zeros), rest)

    discrete, emission = plain.emission.is_discrete, hf.ZeroInflated(plain.emission, zeros)
    return Example(emission, log_density, lambda x: zeros + (1 - zeros) * plain.cdf(x), -2.0, plain.options)


def examples():
    shares, means = np.array([[0.2, 0.3, 0.5], [0.7, 0.2, 0.1]]), np.array([[0.0, 10], [3, 12]])
    weights, centres = np.array([[0.4, 0.6], [0.7, 0.3]]), np.array([[0.0, 6], [12, 20]])
    found = {
        "poisson": _of(hf.Poisson([3, 12]), stats.poisson([3, 12]), 0.5),
        "gamma": _of(hf.Gamma([2, 9], [2, 1]), stats.gamma([2, 9], scale=[0.5, 1]), 0.0),
        "lognormal": _of(
            hf.LogNormal([0, 2], [0.5, 0.7]), stats.lognorm([0.5, 0.7], scale=np.exp([0, 2])), 0.0
        ),
        "student-t": _of(hf.StudentT([0, 6], [1, 2], [3, 7]), stats.t([3, 7], [0, 6], [1, 2]), np.inf),
        "beta": _of(hf.Beta([0.6, 8], [4, 3]), stats.beta([0.6, 8], [4, 3]), 1.0),
        "von-mises": _of(hf.VonMises([0.2, 3], [6, 2]), stats.vonmises([6, 2], [0.2, 3]), 90.0)._replace(
            cdf=None
        ),
        "negative-binomial": _of(
            hf.NegativeBinomial([3, 40], [2, 10]), stats.nbinom([2, 10], [0.4, 0.2]), 0.5
        ),
        "binomial": _of(hf.Binomial([0.2, 0.7], 12), stats.binom(12, [0.2, 0.7]), 13.0, trials=12),
    }
    for name in ("poisson", "gamma", "lognormal", "beta", "negative-binomial", "binomial"):
        found[f"zero-inflated-{name}"] = _inflated(found[name])
    return found | {
        "binomial pairs": Example(
            hf.Binomial([0.2, 0.7], 9, paired=True),
            lambda x: stats.binom.logpmf(x[..., 0], x.sum(-1), [0.2, 0.7]),
            lambda x: stats.binom.cdf(x, x.sum(-1, keepdims=True), [[0.2, 0.8], [0.7, 0.3]]),
            -2.0,
            {},
        ),
        "multinomial": Example(
            hf.Multinomial(shares, 8),
            lambda x: stats.multinomial.logpmf(x, x.sum(-1), shares),
            lambda x: stats.binom.cdf(x, 8, shares),
            0.5,
            {},
        ),
        "gaussian-spherical": Example(
            hf.SphericalGaussian(means, [1, 4]),
            lambda x: stats.norm.logpdf(x, means, [[1], [2]]).sum(-1),
            stats.norm(means, [[1], [2]]).cdf,
            np.inf,
            {},
        ),
        "gaussian-mixture-tied": Example(
            hf.TiedMixture(weights, centres, [1, 4]),
            lambda x: special.logsumexp(stats.norm.logpdf(x[..., None], centres, [[1], [2]]), -1, weights),
            lambda x: (weights * stats.norm.cdf(x[..., None], centres, [[1], [2]])).sum(-1),
            np.inf,
            {},
        ),
    }


EXAMPLES = examples()
