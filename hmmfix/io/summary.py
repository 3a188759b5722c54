"""What a model says about each state, as plain numbers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmmfix import parameters
from hmmfix.emissions import Bernoulli, Categorical, Emission, Gaussian, GaussianMixture, Poisson, Product
from hmmfix.model import HMM


class Profile(NamedTuple):
    """One column in each state: the probabilities of its labels, or else its mean and deviation."""

    name: str
    labels: Sequence[str] | None = None
    probabilities: Any = None
    means: Any = None
    deviations: Any = None


def profiles(model: HMM, names: Sequence[str] | None = None) -> list[Profile]:
    """Describe each column of an observation."""
    found = list(_profiles(model.emission))
    names = names or model.emission.names
    if names is None or len(names) != len(found):
        names = [f"column{index + 1}" if len(found) > 1 else each.name for index, each in enumerate(found)]
    return [each._replace(name=name) for each, name in zip(found, names, strict=True)]


def _profiles(emission: Emission) -> Iterator[Profile]:
    if isinstance(emission, Product):
        for part in emission.parts:
            yield from _profiles(part)
    elif isinstance(emission, Categorical):
        labels = (
            emission.alphabet.labels if emission.alphabet else tuple(map(str, range(emission.num_symbols)))
        )
        yield Profile("symbol", labels, parameters.on_host(*emission.stored))
    elif isinstance(emission, Gaussian | GaussianMixture | Poisson | Bernoulli):
        for means, variances in zip(*(moment.T for moment in _moments(emission)), strict=True):
            yield Profile("value", means=means, deviations=np.sqrt(variances))


def _moments(emission: Gaussian | GaussianMixture | Poisson | Bernoulli) -> tuple[np.ndarray, np.ndarray]:
    """Return means and variances, each `[d, D]`."""

    def table(values: Any) -> np.ndarray:
        return np.asarray(values, np.float64).reshape(emission.num_states, -1)

    if isinstance(emission, Poisson):
        return table(emission.rates), table(emission.rates)
    if isinstance(emission, Bernoulli):
        outcomes = parameters.on_host(*emission.stored)
        return table(outcomes[..., 1]), table(outcomes.prod(-1))
    if isinstance(emission, Gaussian):
        spread = np.asarray(emission.covariances_by_state)
        return table(emission.means), table(np.diagonal(spread, 0, -2, -1) if emission.is_full else spread)
    weights = np.asarray(emission.weights, np.float64)[..., None]
    weights = weights / weights.sum(1, keepdims=True)
    means, variances = (m.reshape(*weights.shape[:2], -1) for m in _moments(emission.components))
    mean = (weights * means).sum(1)
    return mean, (weights * (variances + (means - mean[:, None]) ** 2)).sum(1)


def dwell_times(model: HMM) -> np.ndarray:
    """Return the mean number of steps in a visit to each state; infinite where it is never left."""
    model.require_constant_transition("a dwell time")
    # One minus the diagonal would lose a sticky state's digits.
    leaving = (parameters.on_host(*model.stored_transition) * (1 - np.eye(model.num_states))).sum(1)
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / leaving
