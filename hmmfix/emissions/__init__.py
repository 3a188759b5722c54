"""Emission families: what each state says about an observation."""

from hmmfix.emissions.base import Emission, Limits
from hmmfix.emissions.bernoulli import Bernoulli
from hmmfix.emissions.categorical import Categorical
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.log_likelihoods import LogLikelihoods
from hmmfix.emissions.mixture import GaussianMixture
from hmmfix.emissions.poisson import Poisson
from hmmfix.emissions.product import Product

__all__ = [
    "Bernoulli",
    "Categorical",
    "Emission",
    "Gaussian",
    "GaussianMixture",
    "Limits",
    "LogLikelihoods",
    "Poisson",
    "Product",
]
