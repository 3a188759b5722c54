"""Lags and covariates, which travel as further columns of the observations.

So tiles, blocks, windows and meshes need know nothing of them. A step holds its observation, the emission's
lags and covariates, then the transition's covariates of this step and of the next.
"""

import math
from typing import Any

import numpy as np

from hmmfix.data.arrays import as_array, is_table, named_columns, namespace
from hmmfix.data.batch import Batch
from hmmfix.part import Regressors
from hmmfix.pytree import is_traced


def describe(name: str, batch: Batch, given: Any) -> Regressors:
    """Return the number and the names of the covariates that a fit was given."""
    if given is None:
        return Regressors()
    first = given[0] if batch.form == "list" and isinstance(given, list | tuple) else given
    if is_table(first):
        return Regressors(len(first.keys()), tuple(first.keys()))
    shape, leading = as_array(first).shape, 1 + (batch.form == "array")
    if len(shape) > leading + 1:
        raise ValueError(f"{name} must be shaped like obs with one more axis, not {shape}")
    return Regressors(math.prod(shape[leading:]))


def of_emission(batch: Batch, regressors: Regressors, given: Any) -> Batch:
    """Add each step's lags and covariates. Those before the start are NaN."""
    widened = []
    for group, covariates in zip(batch.groups, _read("covariates", batch, regressors, given), strict=True):
        xp, values = namespace([group.values, covariates]), _as_columns(group.values)
        gaps = xp.full((len(values), regressors.lags, values.shape[2]), np.nan, values.dtype)
        past = xp.concatenate([gaps, values], 1)
        lags = [past[:, start : start + values.shape[1]] for start in reversed(range(regressors.lags))]
        widened.append(group._replace(values=xp.concatenate([values, *lags, covariates], 2)))
    return batch._replace(groups=widened)


def of_transition(batch: Batch, regressors: Regressors, given: Any) -> Batch:
    """Add the covariates of the move into each step, and of the move out of it."""
    widened, name = [], "transition_covariates"
    for group, covariates in zip(batch.groups, _read(name, batch, regressors, given), strict=True):
        xp, steps = namespace([group.values, covariates, group.lengths]), np.arange(covariates.shape[1])
        if xp is np and (gaps := ~np.isfinite(covariates).all(2) & (steps < group.lengths[:, None])).any():
            row, position = np.argwhere(gaps)[0]
            raise ValueError(
                f"sequence {group.numbers[row]}, position {position}: {name} holds "
                f"{covariates[row, position].tolist()}, but every move needs finite covariates"
            )
        # No move follows the last step, so its own covariates stand in.
        has_next = (steps[None] + 1 < group.lengths[:, None])[..., None]
        following = xp.where(has_next, xp.roll(covariates, -1, 1), covariates)
        widened.append(
            group._replace(values=xp.concatenate([_as_columns(group.values), covariates, following], 2))
        )
    return batch._replace(groups=widened)


def _as_columns(values: Any) -> Any:
    values = values if is_traced(values) else np.asarray(values)
    values = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
    return values if values.dtype.kind == "f" else values.astype(float)


def _read(name: str, batch: Batch, regressors: Regressors, given: Any) -> list[Any]:
    """Return `[n, T, covariates]` for each group."""
    count = regressors.covariates
    if (given is None) != (count == 0):
        raise ValueError(
            f"this model takes {count or 'no'} {name}, but {'none' if count else 'some'} were given"
        )
    if given is None:
        return [np.zeros((*group.values.shape[:2], 0), np.float32) for group in batch.groups]

    def numbers(item: Any) -> Any:
        if not is_traced(item):
            item = (
                named_columns(item, regressors.names or tuple(item.keys()))
                if is_table(item)
                else as_array(item)
            )
            try:
                item = item if item.dtype.kind == "f" else item.astype(float)
            except ValueError as error:
                raise ValueError(
                    f"{name} must be numbers, so code labels as columns of 0 and 1: {error}"
                ) from None
        return item[..., None] if count == 1 and item.ndim == 1 + (batch.form == "array") else item

    if batch.form == "list" and not isinstance(given, list | tuple):
        raise ValueError(f"obs is a list of sequences, so {name} must be a list too")
    return batch.align(name, list(map(numbers, given)) if batch.form == "list" else numbers(given), (count,))
