"""From the files and flags of `hmmfix fit` to the arguments of `hf.fit`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hmmfix.io.reading import Kind, Reading

from .output import counted

if TYPE_CHECKING:
    from hmmfix.io.column import Column
    from hmmfix.io.dataset import Dataset

_KINDS: dict[str, Kind] = {"auto": "auto", "categorical": "symbols"}
_STATES_FOR_ANY_DATA = 256
_MOST_LABELS = 200_000


class Input(NamedTuple):
    """The data as it was read, and `obs` with all else that `hf.fit` takes from it."""

    data: Dataset
    arguments: dict[str, Any]
    num_states: int | None  # If a start or the labels tell.


def read_afresh(
    paths: list[str],
    reading: Reading,
    families: list[str],
    vocabulary: int | None,
    covariates: list[str],
    offset: str | None,
    of_transition: list[str],
    labels: str | None,
) -> Input:
    import hmmfix as hf
    from hmmfix.data.survey import Coded
    from hmmfix.io.matching import require_no_gaps

    covariates = [*(name for name in covariates if name != offset), offset] if offset else covariates
    beside: list[tuple[str, Kind]] = [(name, "auto") for name in (*covariates, *of_transition)]
    reading = replace(reading, beside=(*beside, *_labels_column(labels)) or None)
    data = hf.read_data(paths, reading, kinds=[_KINDS.get(name, "numbers") for name in families])
    if vocabulary is not None:
        data = _with_vocabulary(data, vocabulary)
    _require_few_labels(data)
    first, second = data.beside[: len(covariates)], data.beside[len(covariates) : len(beside)]
    require_no_gaps(second, data.place)
    names = None if data.rows is None else tuple(column.name for column in data.columns)
    arguments: dict[str, Any] = {
        "obs": Coded(data.codes, names, [column.alphabet for column in data.columns]),
        "covariates": _tables(data, first),
        "transition_covariates": _tables(data, second),
    }
    arguments["offset"] = first[-1].name if offset else None
    return _with_known_states(Input(data, arguments | _family_arguments(data, families), None), labels)


def read_for_start(start: Path, paths: list[str], reading: Reading, labels: str | None) -> Input:
    """Read the data as the start model takes it."""
    from hmmfix.io.model_file import load_with_reading
    from hmmfix.io.read.for_model import read_for

    model, remembered = load_with_reading(start)
    data = read_for(model, paths, replace(reading, beside=_labels_column(labels)), remembered)
    matched = data.match(model)
    arguments = {
        name: data.split(values) for name, values in {"obs": matched.values, **matched.covariates}.items()
    }
    return _with_known_states(Input(data, arguments | {"start": model}, model.num_states), labels)


def _labels_column(labels: str | None) -> tuple[tuple[str, Kind], ...]:
    return ((labels, "symbols"),) if labels else ()


def _tables(data: Dataset, columns: tuple[Column, ...]) -> list[dict[str, Any]] | None:
    """Return a table of these columns for each sequence."""
    names, pieces = [column.name for column in columns], [data.split(column.decoded()) for column in columns]
    return [dict(zip(names, each, strict=True)) for each in zip(*pieces, strict=True)] or None


def _with_known_states(given: Input, labels: str | None) -> Input:
    if not labels:
        return given
    column = given.data.beside[-1]
    if column.missing().all():
        raise ValueError(f"--labels {column.name}: every cell of that column is empty")
    count = len(column.alphabet) if column.alphabet else int(column.values[~column.missing()].max()) + 1
    arguments = given.arguments | {"labels": given.data.split(column.decoded())}
    return Input(given.data, arguments, given.num_states or count)


def require_few_states(data: Dataset, states: int) -> None:
    if states > (most := max(data.num_observations, _STATES_FOR_ANY_DATA)):
        raise ValueError(
            f"{states:,} states are too many for {counted(data.num_observations, 'observation')}, "
            f"whose limit is {most:,}: ask for fewer, as in --states 2"
        )


def _require_few_labels(data: Dataset) -> None:
    for column in data.columns:
        if column.alphabet is not None and len(column.alphabet) > _MOST_LABELS:
            raise ValueError(
                f"{column.name!r} has {len(column.alphabet):,} different labels, and the limit is "
                f"{_MOST_LABELS:,}: pass --vocabulary 10000 to keep that many of the commonest"
            )


def _with_vocabulary(data: Dataset, count: int) -> Dataset:
    if data.alphabet is not None:
        return data.with_commonest(count)
    if not any(column.alphabet for column in data.columns):
        raise ValueError("--vocabulary is for labels or words")
    # Among several columns, a fit sizes each alphabet by its codes, so each label must occur.
    cut = (c.commonest(count) if len(c.alphabet or ()) > count else c for c in data.columns)
    return replace(data, columns=tuple(cut))


def _refuse_minus_one(data: Dataset, values: Any) -> None:
    """To the library a count or symbol of -1 is missing, but in a file it may well be meant."""
    if (values == -1).any() and not (values % 1 > 0).any():
        raise ValueError(
            f"{data.place(int((values == -1).argmax()))}: -1 may be a value or a gap; "
            "pass --missing=-1 if it is a gap, and otherwise --emission categorical or gaussian"
        )


def _family_arguments(data: Dataset, families: list[str]) -> dict[str, Any]:
    """Say what `hf.fit` cannot see in the codes: which columns hold labels."""
    from hmmfix.data import survey
    from hmmfix.emissions import naming

    if len(families) not in (1, len(data.columns)):
        raise ValueError(
            f"--emission names {len(families)} families for {counted(len(data.columns), 'column')}"
        )
    by_column = {}
    for column, family in zip(data.columns, families * (len(data.columns) // len(families)), strict=True):
        if column.alphabet is not None and family not in _KINDS:
            raise ValueError(f"{data.source} was read as {data.reading.format}, and {family} takes numbers")
        if column.missing().all():
            raise ValueError(f"{data.source} has nothing to fit: every {column.name!r} is missing")
        may_be_whole = column.alphabet is None and naming.expected(family) in ("anything", "counts")
        if may_be_whole and data.reading.format != "npy":
            _refuse_minus_one(data, column.values)
        if column.alphabet is not None:
            family = "categorical"
        elif family == "auto" and data.reading.format == "chromhmm":
            family = "bernoulli"
        elif family == "auto" and (data.reading.format == "table" or len(data.columns) == 1):
            name = column.name if len(data.columns) > 1 else None
            # A file does not say whether its whole numbers are integers.
            surveyed = survey.Column(name, frozenset(), column.values, not (column.values % 1 > 0).any())
            family = naming.family_for(surveyed, "the family with --emission")
        by_column[column.name] = family
    first = next(iter(by_column.values()))
    if len(by_column) == 1 or (len(families) == 1 and "categorical" not in by_column.values()):
        return {"emission": first, "alphabet": data.alphabet}
    return {"emission": by_column}
