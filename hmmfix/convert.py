"""Models from other libraries."""

from typing import Any

import numpy as np

from hmmfix.emissions import Categorical, Emission, Gaussian, GaussianMixture, Poisson
from hmmfix.model import HMM


def from_hmmlearn(fitted: Any) -> HMM:
    """Convert a fitted `CategoricalHMM`, `GaussianHMM`, `GMMHMM` or `PoissonHMM`.

    A model of one feature becomes a model of scalars, and takes `X[:, 0]` or `hf.split(X, lengths)`.
    """
    kinds = {kind.__name__ for kind in type(fitted).__mro__}
    for kind, convert in _CONVERTERS.items():
        if kind in kinds:
            if not hasattr(fitted, "transmat_"):
                raise ValueError(f"this {kind} has not been fitted")
            return HMM(fitted.startprob_, fitted.transmat_, convert(fitted))
    raise ValueError(f"cannot convert a {type(fitted).__name__}, only {', '.join(_CONVERTERS)}")


def _gaussian(fitted: Any) -> Emission:
    means = np.asarray(fitted.means_)
    d, columns = means.shape
    # A fitted spherical model repeats each matrix once for each feature.
    matrices = np.asarray(fitted.covars_).reshape(d, -1, columns, columns)[:, 0]
    if columns == 1:
        means, matrices = means[:, 0], matrices[:, 0, 0]
    elif fitted.covariance_type in ("diag", "spherical"):
        matrices = np.diagonal(matrices, axis1=1, axis2=2)
    tied = fitted.covariance_type == "tied"
    return Gaussian(means, matrices[0] if tied else matrices, tied)


def _mixture(fitted: Any) -> Emission:
    means, covariances = np.asarray(fitted.means_), np.asarray(fitted.covars_)
    if fitted.covariance_type == "spherical":
        covariances = np.broadcast_to(covariances[..., None], means.shape)
    elif fitted.covariance_type == "tied":
        covariances = np.broadcast_to(covariances[:, None], means.shape + means.shape[-1:])
    if means.shape[-1] == 1:
        means, covariances = means[..., 0], covariances.reshape(means.shape[:2])
    return GaussianMixture(fitted.weights_, means, covariances)


def _poisson(fitted: Any) -> Emission:
    rates = np.asarray(fitted.lambdas_)
    return Poisson(rates[:, 0] if rates.shape[1] == 1 else rates)


_CONVERTERS = {
    "CategoricalHMM": lambda fitted: Categorical(fitted.emissionprob_),
    "GaussianHMM": _gaussian,
    "GMMHMM": _mixture,
    "PoissonHMM": _poisson,
}
