"""Models from other libraries."""

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hmmfix.emissions import Categorical, Emission
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.mixture import GaussianMixture
from hmmfix.emissions.poisson import Poisson
from hmmfix.model import HMM


def from_hmmlearn(fitted: Any) -> HMM:
    """Convert a fitted `CategoricalHMM`, `GaussianHMM`, `GMMHMM` or `PoissonHMM`.

    A model of one feature becomes a model of scalars, and takes `X[:, 0]` or `hf.split(X, lengths)`.
    A row of zeros, which hmmlearn leaves where it had nothing to count, becomes uniform.
    """
    kinds = {kind.__name__ for kind in type(fitted).__mro__}
    for kind, convert in _CONVERTERS.items():
        if kind in kinds:
            if not hasattr(fitted, "transmat_"):
                raise ValueError(f"this {kind} has not been fitted")
            return HMM(fitted.startprob_, _laws(fitted.transmat_), convert(fitted))
    raise ValueError(f"cannot convert a {type(fitted).__name__}, only {', '.join(_CONVERTERS)}")


def _laws(rows: ArrayLike) -> np.ndarray:
    """Make uniform each row of zeros, such as the transitions of a state that was seen only last."""
    rows = np.asarray(rows)
    return np.where(rows.any(-1, keepdims=True), rows, 1 / rows.shape[-1])


def _gaussian(fitted: Any) -> Emission:
    means = np.asarray(fitted.means_)
    d, columns = means.shape
    # `covars_` needs `n_features`, which a model built by hand lacks until it is first used.
    fitted = copy.copy(fitted)
    fitted.n_features = columns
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
    return GaussianMixture(_laws(fitted.weights_), means, covariances)


def _poisson(fitted: Any) -> Emission:
    rates = np.asarray(fitted.lambdas_)
    return Poisson(rates[:, 0] if rates.shape[1] == 1 else rates)


_CONVERTERS = {
    "CategoricalHMM": lambda fitted: Categorical(_laws(fitted.emissionprob_)),
    "GaussianHMM": _gaussian,
    "GMMHMM": _mixture,
    "PoissonHMM": _poisson,
}
