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


def profiles(model: HMM, names: Sequence[str] | None = None) -> list[Profile]:
    """Describe each column of an observation."""
    found = list(_profiles(model.emission))
    names = names or model.emission.names
    if names is None or len(names) != len(found):
        names = [f"column{index + 1}" if len(found) > 1 else each.name for index, each in enumerate(found)]
    return [each._replace(name=name) for each, name in zip(found, names, strict=True)]


def _profiles(emission: Emission) -> Iterator[Profile]:
    if (moments := emission.moments()) is None:
        return
    for family, means, variances in zip(emission.by_column(), moments[0].T, moments[1].T, strict=True):
        if symbols := family.as_categorical():
            labels = (
                symbols.alphabet.labels if symbols.alphabet else tuple(map(str, range(symbols.num_symbols)))
            )
            yield Profile("symbol", labels, symbols.table.on_host())
        else:
            yield Profile("value", means=means, deviations=np.sqrt(variances))


def dwell_times(model: HMM) -> np.ndarray:
    """Return the mean number of steps in a visit to each state; infinite where it is never left."""
    model.require_constant_transition("a dwell time")
    return model.dynamics.dwell_times()
