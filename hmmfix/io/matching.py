"""Matching a file's columns with what a model takes."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hmmfix.alphabet import MISSING, Alphabet, UnknownSymbolError
from hmmfix.data import factors
from hmmfix.emissions import Emission
from hmmfix.io.column import Column, Place, observed, recode, stack
from hmmfix.model import HMM

_WAYS_ON = "--unknown-as-missing to ignore such symbols, or fit with --vocabulary to score them as surprises"


class Matched(NamedTuple):
    """A dataset's steps as a model takes them, and which are not wholly missing."""

    values: np.ndarray
    is_observed: np.ndarray
    covariates: dict[str, np.ndarray]  # `[steps, columns]`, by the name of the verbs' argument.

    def covariates_of(self, steps: slice) -> dict[str, np.ndarray]:
        return {name: values[steps] for name, values in self.covariates.items()}

    @property
    def num_observations(self) -> int:
        """Fewer than the dataset's, if unknown symbols or -1 were taken as missing, or regressors lack."""
        return int(np.count_nonzero(self.is_observed))


def match(
    given: Sequence[Column],
    beside: Sequence[Column],
    bounds: np.ndarray,
    model: HMM,
    source: str,
    place: Place,
    unknown_as_missing: bool,
) -> Matched:
    """Put labels into the model's codes and check numbers, naming the place in the file of a bad one."""
    families = model.emission.by_column()
    if len(families) != len(given):
        raise ValueError(f"the model takes {len(families)} columns, but {source} gave {len(given)}")
    columns = []
    for column, family in zip(given, families, strict=True):
        alphabet = family.alphabet
        if (alphabet is None) != (column.alphabet is None):
            held, taken = ("labels", "numbers") if alphabet is None else ("numbers", "labels")
            raise ValueError(f"{source} was read as {held}, but the model takes {taken}")
        if alphabet is not None:
            column = _in_alphabet(place, column, alphabet, unknown_as_missing)
        elif family.is_discrete:
            column = _whole_numbers(place, column, family)
        columns.append(column)
    values = stack([column.values for column in columns]).reshape(-1, *model.emission.event_shape)
    is_observed, covariates = observed(columns), match_covariates(beside, model, place)
    if "covariates" in covariates:
        is_observed &= ~np.isnan(covariates["covariates"]).any(1)
    if lags := model.emission.regressors.lags:
        is_whole = ~np.any([column.missing() for column in columns], 0)
        is_observed &= np.arange(len(values)) - np.repeat(bounds[:-1], np.diff(bounds)) >= lags
        for lag in range(1, lags + 1):
            is_observed[lag:] &= is_whole[:-lag]
    return Matched(values, is_observed, covariates)


def match_covariates(columns: Sequence[Column], model: HMM, place: Place) -> dict[str, np.ndarray]:
    """Code the columns of the emission's covariates, and then of the transition's, as the model does."""
    found, rest = {}, iter(columns)
    for argument, part in (("covariates", model.emission), ("transition_covariates", model.dynamics)):
        if not columns or not (names := part.regressors.names):
            continue
        table = {name: next(rest) for name in names}
        for column, levels in zip(table.values(), part.regressors.levels, strict=False):
            if foreign := set(column.alphabet.labels if column.alphabet else ()) - set(levels):
                step = int((column.decoded() == min(foreign)).argmax())
                raise ValueError(
                    f"{place(step)}: {min(foreign)!r} is none of the model's levels of {column.name!r}"
                )
        if part is model.dynamics:
            require_no_gaps(list(table.values()), place)
        found[argument] = factors.coded(argument, {n: c.decoded() for n, c in table.items()}, part.regressors)
    return found


def require_no_gaps(covariates: Sequence[Column], place: Place) -> None:
    for column in covariates:
        if (gaps := column.missing()).any():
            raise ValueError(
                f"{place(int(gaps.argmax()))}: {column.name!r} is missing, but the step cannot do without it"
            )


def _in_alphabet(place: Place, column: Column, alphabet: Alphabet, unknown_as_missing: bool) -> Column:
    assert column.alphabet is not None
    if column.alphabet.labels == alphabet.labels:
        return column
    # The readers compose accents, which a model made in Python or by hand may have apart.
    spelled = {unicodedata.normalize("NFC", label): label for label in alphabet.labels}
    labels = [label if label in alphabet else spelled.get(label, label) for label in column.alphabet.labels]
    is_unknown = np.array([label not in alphabet and alphabet.unknown is None for label in labels], bool)
    if (
        is_unknown.any()
        and not unknown_as_missing
        and (steps := recode(column.values, is_unknown) == 1).any()
    ):
        label = labels[column.values[step := int(steps.argmax())]]
        hint = "--lines to read each line as a sequence" if label == "\n" else _WAYS_ON
        raise UnknownSymbolError(
            f"{place(step)}: {label[:40]!r} is none of the model's {len(alphabet)} symbols; pass {hint}"
        )
    known = [None if unknown else label for label, unknown in zip(labels, is_unknown, strict=True)]
    return Column(column.name, recode(column.values, alphabet.encode(known)), alphabet)


def _whole_numbers(place: Place, column: Column, family: Emission) -> Column:
    values = column.values
    if (is_wrong := (values < MISSING) | (values >= family.num_outcomes) | (values > np.floor(values))).any():
        step = int(is_wrong.argmax())
        raise ValueError(f"{place(step)}: the value is {values[step]:g}, but it must be {family.support}")
    return column._replace(values=np.where(values == MISSING, np.nan, values))
