"""Lags and covariates, which travel as further columns of the observations.

So tiles, blocks, windows and meshes need know nothing of them. A step holds its observation, the emission's
lags and covariates, then the transition's covariates of this step and of the next.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from hmmfix.alphabet import MISSING
from hmmfix.data import factors
from hmmfix.data.arrays import AnyArray, as_array, is_table, namespace
from hmmfix.data.batch import Batch, Group
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors


def describe(name: str, batch: Batch, given: Any) -> Regressors:
    """Return the number, the names and the levels of the covariates that a fit was given."""
    if given is None:
        return Regressors()
    items = [_as_table(item) for item in _by_sequence(name, batch, given)]
    if is_table(items[0]):
        return factors.describe(name, items)
    shape, leading = as_numbers(name, items[0], Regressors()).shape, 1 + (batch.form == "array")
    if not leading <= len(shape) <= leading + 1 or 0 in shape[leading:]:
        raise ValueError(f"{name} must be shaped like obs with one more axis, not {shape}")
    if batch.form == "one" and shape[0] != batch.longest and shape[1:] == (batch.longest,):
        raise ValueError(f"{name} has shape {shape}, but each step needs a row: pass its transpose")
    return Regressors(math.prod(shape[leading:]))


def as_one_row(given: Any) -> Any:
    """Make a table or a matrix of the covariates of one step."""
    if hasattr(given, "keys") and (is_table(given) or all(isinstance(key, str) for key in given.keys())):  # noqa: SIM118
        return {key: as_array(given[key]).reshape(1) for key in given.keys()}  # noqa: SIM118
    return as_array(given).reshape(1, -1)


def as_lags(values: AnyArray, regressors: Regressors, are_discrete: Sequence[bool]) -> AnyArray:
    """Code observations `[..., columns]` as regressors: a symbol as indicators, and any gap as NaN."""
    if not any(are_discrete):
        return values
    xp, coded = namespace([values]), []
    for index, symbols in enumerate(regressors.lagged_symbols or [0] * len(are_discrete)):
        column = values[..., index, None]
        is_gap = xp.isnan(column) | ((column == MISSING) & are_discrete[index])
        others = np.arange(1, symbols).reshape(*[1] * (column.ndim - 1), -1)
        coded.append(xp.where(is_gap, np.nan, column == others if symbols else column))
    return xp.concatenate(coded, -1).astype(values.dtype)


def of_emission(batch: Batch, regressors: Regressors, given: Any, are_discrete: Sequence[bool]) -> Batch:
    """Add each step's lags and covariates. Those before the start are NaN."""
    widened = []
    for group, covariates in zip(batch.groups, read("covariates", batch, regressors, given), strict=True):
        rule = "they must be finite, or NaN where missing"
        _reject("covariates", group, covariates, np.isinf, rule, regressors.covariate_labels())
        xp, values, lags = namespace([group.values, covariates]), _as_columns(group.values), []
        if regressors.lags:
            past = as_lags(values, regressors, are_discrete)
            past = xp.concatenate(
                [np.full((len(past), regressors.lags, past.shape[2]), np.nan, past.dtype), past], 1
            )
            lags = [past[:, start : start + values.shape[1]] for start in reversed(range(regressors.lags))]
        widened.append(group._replace(values=xp.concatenate([values, *lags, covariates], 2)))
    return batch._replace(groups=widened)


def of_transition(batch: Batch, regressors: Regressors, given: Any) -> Batch:
    """Add the covariates of the move into each step, and of the move out of it."""
    widened = []
    for group, covariates in zip(batch.groups, read_for_moves(batch, regressors, given), strict=True):
        xp, steps = namespace([group.values, covariates, group.lengths]), np.arange(covariates.shape[1])
        # No move follows the last step, so its own covariates stand in.
        has_next = steps[None] + 1 < group.lengths[:, None]
        following = xp.roll(covariates, -1, 1)
        if xp is np:  # Far quicker than choosing along so short an axis.
            following[~has_next] = covariates[~has_next]
        else:
            following = xp.where(has_next[..., None], following, covariates)
        widened.append(
            group._replace(values=xp.concatenate([_as_columns(group.values), covariates, following], 2))
        )
    return batch._replace(groups=widened)


def read_for_moves(batch: Batch, regressors: Regressors, given: Any) -> list[AnyArray]:
    """Read a transition's covariates, which can have no gaps."""
    found = read("transition_covariates", batch, regressors, given)
    for group, covariates in zip(batch.groups, found, strict=True):
        rule = "none can be missing or infinite, since every move needs them"
        _reject(
            "transition_covariates",
            group,
            covariates,
            lambda x: ~np.isfinite(x),
            rule,
            regressors.covariate_labels("z"),
        )
    return found


def read(name: str, batch: Batch, regressors: Regressors, given: Any) -> list[AnyArray]:
    """Return `[n, T, covariates]` for each group."""
    count = regressors.covariates
    if (given is None) != (count == 0):
        named = f" ({', '.join(map(str, regressors.names))})" if regressors.names else ""
        raise ValueError(
            f"this model takes {count or 'no'} {name}, but {'none' if count else 'some'} were given{named}"
        )
    if given is None:
        return [np.zeros((*group.values.shape[:2], 0), np.float32) for group in batch.groups]
    items = [as_numbers(name, item, regressors) for item in _by_sequence(name, batch, given)]
    items = [x[..., None] if count == 1 and x.ndim == 1 + (batch.form == "array") else x for x in items]
    if batch.form == "one" and items[0].ndim and len(items[0]) != batch.longest:
        raise ValueError(
            f"{name} must have shape {(batch.longest, count)} to match obs, not {items[0].shape}: "
            f"its length is {len(items[0])} rows, but each of the {batch.longest} steps needs one"
        )
    return batch.align(name, items if batch.form == "list" else items[0], (count,))


def _by_sequence(name: str, batch: Batch, given: Any) -> list[Any]:
    if batch.form != "list":
        return [given]
    if is_table(given) or not (isinstance(given, list | tuple) or len(given) == batch.size) or not len(given):
        raise ValueError(
            f"obs is a list of sequences, so {name} must be a list too: hf.split cuts a table up"
        )
    return list(given)


def _as_table(item: Any) -> Any:
    """Make a table of a pandas column that has a name."""
    return (
        {item.name: item} if hasattr(item, "iloc") and item.ndim == 1 and isinstance(item.name, str) else item
    )


def as_numbers(name: str, item: Any, regressors: Regressors) -> AnyArray:
    if is_traced(item):
        return (
            jnp.stack([item[key] for key in regressors.names or item], -1)
            if is_table(item)
            else jnp.asarray(item)
        )
    if is_table(item):
        return factors.coded(name, item, regressors)
    if any(regressors.levels) and len(regressors.levels) == 1 and as_array(item).dtype == object:
        return factors.coded(name, dict(zip(regressors.names or (), [item], strict=True)), regressors)
    try:
        values = as_array(item)
        return values if values.dtype.kind == "f" else values.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, or a data frame if some are labels: {error}") from None


def _reject(
    name: str,
    group: Group,
    covariates: AnyArray,
    is_wrong: Callable[[Any], np.ndarray],
    rule: str,
    labels: Sequence[str],
) -> None:
    if is_traced([covariates, group.lengths]) or not (wrong := is_wrong(covariates)).any():
        return
    wrong &= (np.arange(covariates.shape[1]) < group.lengths[:, None])[..., None]
    if wrong.any():
        row, position, column = np.argwhere(wrong)[0].tolist()
        raise ValueError(
            f"sequence {group.numbers[row]}, position {position}: {name} holds "
            f"{covariates[row, position, column]} in column {labels[column]!r}, but {rule}"
        )


def _as_columns(values: AnyArray) -> AnyArray:
    values = values if is_traced(values) else np.asarray(values)
    values = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
    return values if values.dtype.kind == "f" else values.astype(float)
