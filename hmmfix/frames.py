"""The verbs for pandas: a series or frame in gives a frame out, with its index and the states' names.

A list of them gives a list. Further arguments, such as `covariates`, go to the verb of the same name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hmmfix import inference
from hmmfix.model import HMM

type Indexed = pd.Series | pd.DataFrame
type Observations = Indexed | Sequence[Indexed]


def log_likelihood(model: HMM, obs: Observations, **options: Any) -> pd.Series | list[pd.Series]:
    """Return each step's term of the log-likelihood."""
    return _indexed(
        obs,
        inference.log_likelihood(model, obs, per_step=True, **options),
        lambda terms: pd.Series(terms, name="log_likelihood"),
    )


def filter(model: HMM, obs: Observations, **options: Any) -> pd.DataFrame | list[pd.DataFrame]:
    """Return a column for each state: its probability given the steps so far."""
    return _by_state(model, obs, inference.filter(model, obs, **options).filtered)


def smooth(model: HMM, obs: Observations, **options: Any) -> pd.DataFrame | list[pd.DataFrame]:
    """Return a column for each state: its probability given the whole sequence."""
    return _by_state(model, obs, inference.smooth(model, obs, **options).smoothed)


def viterbi(model: HMM, obs: Observations, **options: Any) -> pd.Series | list[pd.Series]:
    """Return the likeliest path: the states' numbers or, if they have names, categories."""

    def named(path: np.ndarray) -> pd.Series:
        names = model.state_names
        return pd.Series(pd.Categorical.from_codes(path, names) if names else path, name="state")

    return _indexed(obs, inference.viterbi(model, obs, **options).path, named)


def predict(model: HMM, obs: Observations, **options: Any) -> pd.DataFrame | list[pd.DataFrame]:
    """Return a column for each symbol: the probability that it comes at the step after."""
    labels = model.alphabet and model.alphabet.labels
    return _indexed(obs, inference.predict(model, obs, **options), lambda p: pd.DataFrame(p, columns=labels))


def _by_state(model: HMM, obs: Observations, beliefs: Any) -> Any:
    states = pd.Index(model.state_names or range(model.num_states), name="state")
    return _indexed(obs, beliefs, lambda each: pd.DataFrame(each, columns=states))


def _indexed(obs: Observations, found: Any, wrap: Callable[[np.ndarray], Indexed]) -> Any:
    if isinstance(obs, list | tuple) and isinstance(found, list):
        return [_indexed(*pair, wrap) for pair in zip(obs, found, strict=True)]
    if not isinstance(obs, pd.Series | pd.DataFrame) or isinstance(found, list):
        raise TypeError(
            "hmmfix.frames takes a pandas series or frame with a row for each step, or a list of them"
        )
    return wrap(found).set_axis(obs.index)
