"""What a model says about each state, as plain numbers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmmfix.emissions import Emission
from hmmfix.model import HMM


class Profile(NamedTuple):
    """One column in each state: the probabilities of its labels, or else its mean and deviation."""

    name: str
    labels: Sequence[str] | None = None
    probabilities: Any = None
    means: Any = None
    deviations: Any = None

    def of(self, states: Any, symbols: Any = slice(None)) -> np.ndarray:
        """Return some of the probabilities, which a cloned model gives as a sparse array."""
        picked = self.probabilities[states][:, symbols]
        return picked if isinstance(picked, np.ndarray) else picked.toarray()


def profiles(model: HMM, names: Sequence[str] | None = None) -> list[Profile]:
    """Describe each column of an observation, unless its law depends on covariates."""
    pairs = zip(_profiles(model.emission), column_names(model, names), strict=False)
    return [each._replace(name=name) for each, name in pairs]


def column_names(model: HMM, names: Sequence[str] | None = None) -> Sequence[str]:
    """Return the names that a file gave the columns, or else the model's own, or else plain ones."""
    families, names = model.emission.by_column(), names or model.emission.names
    if names is not None and len(names) == len(families):
        return names
    if len(families) > 1:
        return [f"column{index + 1}" for index in range(len(families))]
    return ["symbol" if families[0].as_categorical() else "value"]


def _profiles(emission: Emission) -> Iterator[Profile]:
    if (moments := emission.moments()) is None:
        return
    for family, means, variances in zip(emission.by_column(), moments[0].T, moments[1].T, strict=True):
        if symbols := family.as_categorical():
            labels = (
                symbols.alphabet.labels if symbols.alphabet else tuple(map(str, range(symbols.num_symbols)))
            )
            yield Profile("symbol", labels, symbols.rows_on_host())
        else:
            yield Profile("value", means=means, deviations=np.sqrt(variances))


def dwell_times(model: HMM) -> np.ndarray:
    """Return the mean number of steps in a visit to each state; infinite where it is never left."""
    model.require_constant_transition("a dwell time")
    return model.dynamics.dwell_times()
