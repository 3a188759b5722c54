"""What fitting knows about the built-in families on the host: units, order, size and collapse."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hmmfix import parameters
from hmmfix.emissions import (
    Bernoulli,
    Categorical,
    Emission,
    Gaussian,
    GaussianMixture,
    Poisson,
    Product,
    moments,
)
from hmmfix.model import HMM

# In units of the data's spread. A variance within `_NEAR` times its floor has collapsed.
VARIANCE_FLOOR = 1e-10
_NEAR = 4
# So has one that rests on few points, is under this share of the typical variance, and lies within another.
_FEW_POINTS, _SHARP = 10, 0.1


class Units(NamedTuple):
    """The map `x -> shift + scale * x` of each column."""

    shift: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, emission: Emission) -> "Units":
        """Find each real column's centre and spread, such that neither outliers nor ties mislead."""
        shift, scale = np.zeros(values.shape[1]), np.ones(values.shape[1])
        for index, part in enumerate(by_column(emission)):
            if isinstance(part, Gaussian | GaussianMixture):
                column = values[:, index][np.isfinite(values[:, index])].astype(np.float64)
                shift[index] = np.median(column) if len(column) else 0
                away = abs(column - shift[index])
                scale[index] = np.quantile(away[away > 0], 0.7) if away.any() else abs(shift[index]) or 1
        return cls(shift, scale)

    @classmethod
    def none(cls, emission: Emission) -> "Units":
        columns = math.prod(emission.event_shape)
        return cls(np.zeros(columns), np.ones(columns))

    @property
    def inverse(self) -> "Units":
        return Units(-self.shift / self.scale, 1 / self.scale)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        is_same = not self.shift.any() and (self.scale == 1).all()
        return values if is_same else (values - self.shift) / self.scale


def by_column(emission: Emission) -> list[Emission]:
    """Return the family that each column belongs to."""
    return [part for part in parts(emission) for _ in range(math.prod(part.event_shape))]


def parts(emission: Emission) -> list[Emission]:
    if isinstance(emission, Product):
        return [leaf for part in emission.parts for leaf in parts(part)]
    return [emission]


def rebuild(model: HMM, units: Units, order: Any = slice(None)) -> HMM:
    """Return the model for data mapped by `units`, with its states reordered, in the widest dtype."""
    initial, transition = (
        parameters.on_host(*model.stored_initial),
        parameters.on_host(*model.stored_transition),
    )
    return HMM(initial[order], transition[order][:, order], rebuild_emission(model.emission, units, order))


def rebuild_emission(emission: Any, units: Units, order: Any) -> Emission:
    family = type(emission)
    if family is Product:
        pieces = zip(emission.columns(units.shift), emission.columns(units.scale), strict=True)
        rebuilt = [
            rebuild_emission(part, Units(np.ravel(a), np.ravel(b)), order) for (part, a), (_, b) in pieces
        ]
        return emission.evolve(parts=tuple(rebuilt))
    if family is Categorical:
        return Categorical(parameters.on_host(*emission.stored)[order], emission.alphabet)
    if family is Bernoulli:
        outcomes, tail = parameters.store_probabilities("probs", parameters.on_host(*emission.stored)[order])
        return emission.evolve(_outcomes=outcomes, _tail=tail)
    if family is Poisson:
        return Poisson(np.asarray(emission.rates, np.float64)[order])
    if family is Gaussian:
        shift, scale = (array.reshape(emission.event_shape) for array in units)
        covariances = np.asarray(emission.covariances, np.float64)
        covariances = covariances * (np.outer(scale, scale) if emission.is_full else scale**2)
        means = (shift + scale * emission.means)[order]
        return Gaussian(means, covariances if emission.tied else covariances[order], emission.tied)
    if family is GaussianMixture:
        components = np.arange(emission.weights.size).reshape(emission.weights.shape)[order].ravel()
        return emission.evolve(
            choice=rebuild_emission(emission.choice, units, order),
            components=rebuild_emission(emission.components, units, components),
        )
    return jax.tree.map(lambda leaf: parameters.store(np.asarray(leaf, np.float64)), emission)


def canonical_order(emission: Emission) -> np.ndarray:
    """Sort the states by their mean observation, column by column, with real columns first."""
    keys: list[np.ndarray] = []
    for part in sorted(parts(emission), key=lambda part: isinstance(part, Categorical | Bernoulli)):
        if isinstance(part, Categorical):
            means = np.asarray(part.probs) @ np.arange(part.num_symbols)
        elif isinstance(part, GaussianMixture):
            means = np.einsum("dk,dk...->d...", np.asarray(part.weights), part.means)
        else:
            means = next(getattr(part, name) for name in ("means", "rates", "probs") if hasattr(part, name))
        keys.extend(np.asarray(means).reshape(part.num_states, -1).T)
    return np.lexsort(keys[::-1])


def free_in_rows(stored: tuple[Any, Any]) -> int:
    """Count the free parameters of distributions, leaving out structural zeros."""
    return int(((parameters.on_host(*stored) > 0).sum(-1) - 1).sum())


def free_parameters(emission: Emission, frozen: frozenset[str]) -> int:
    if isinstance(emission, Product):
        return sum(free_parameters(part, frozen) for part in emission.parts)
    if isinstance(emission, Categorical | Bernoulli):
        return free_in_rows(emission.stored)
    if isinstance(emission, GaussianMixture):
        return free_in_rows(emission.choice.stored) + free_parameters(emission.components, frozen)
    if isinstance(emission, Gaussian):
        spreads, columns = emission.covariances.size, math.prod(emission.event_shape)
        spreads = spreads * (columns + 1) // (2 * columns) if emission.is_full else spreads
        return emission.means.size * ("means" not in frozen) + spreads * ("covariances" not in frozen)
    return sum(np.size(leaf) for leaf in jax.tree.leaves(emission))


def gaussians(emission: Emission) -> list[Gaussian]:
    found = (part.components if isinstance(part, GaussianMixture) else part for part in parts(emission))
    return [part for part in found if isinstance(part, Gaussian)]


def collapses(emission: Emission, visits: Any) -> Any:
    """Count the variances that are at the floor, or that a few points made sharp by chance."""
    total = 0
    for part in parts(emission):
        weights = visits[:, None]
        if isinstance(part, GaussianMixture):
            weights = (weights * part.weights).reshape(-1, 1)
            part = part.components
        if not isinstance(part, Gaussian):
            continue
        variances, means = part.covariances_by_state, part.means.reshape(len(weights), -1)
        few = _FEW_POINTS
        if part.is_full:  # The variance of each column given the earlier ones.
            given = jax.numpy.linalg.cholesky(variances).diagonal(axis1=1, axis2=2) ** 2
            variances = given - 2 * moments.OF_DIAGONAL * variances.diagonal(axis1=1, axis2=2)
            few += means.shape[1]
        variances = variances.reshape(means.shape)
        typical = (weights * variances).sum(0, keepdims=True) / weights.sum()
        is_within = ((means[:, None] - means[None]) ** 2 < 16 * variances[None]).all(-1)
        is_chance = (weights < few) & (variances < _SHARP * typical) & (is_within.sum(1, keepdims=True) > 1)
        is_floored = variances < _NEAR * moments.least_variance(VARIANCE_FLOOR, means)
        total += ((is_chance | is_floored) & (weights > 1e-3)).sum()
    return total
