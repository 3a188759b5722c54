"""Reading a file as a model needs it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hmmfix.alphabet import Alphabet
from hmmfix.io.column import Column
from hmmfix.io.dataset import Dataset
from hmmfix.io.matching import match_covariates, require_no_gaps
from hmmfix.io.read.formats import Paths, read_data
from hmmfix.io.reading import RECORDS, Kind, Molecule, Reading
from hmmfix.model import HMM
from hmmfix.storage import PathLike


def implied_reading(model: HMM) -> Reading:
    """Return the settings that follow from a model alone."""
    alphabet = model.alphabet
    return Reading(
        words=None if alphabet is None else not alphabet.is_characters,
        vectors=math.prod(model.emission.event_shape) > 1,
        molecule=None if alphabet is None else _molecule(alphabet),
        columns=model.emission.names,
    )


def _molecule(alphabet: Alphabet) -> Molecule | None:
    """A short peptide may be spelled in the codes of bases, but the model knows what it takes."""
    if set(alphabet.labels) <= set("ACGTUN"):
        return "nucleotide"
    return "protein" if alphabet.is_characters and set(alphabet.labels) >= set("EFILPQ") else None


def _kind(alphabet: Alphabet | None) -> Kind:
    if not alphabet:
        return "numbers"
    return "verbatim" if any(map(str.isspace, alphabet.labels)) else "labels"


def covariate_columns(model: HMM) -> tuple[tuple[str, Kind], ...]:
    """Name the emission's covariates and then the transition's, with what each holds."""
    found: list[tuple[str, Kind]] = []
    for regressors in (model.emission.regressors, model.dynamics.regressors):
        names = regressors.names or ()
        if regressors.covariates and not names:
            raise ValueError("this model's covariates have no names to find them by: fit it to a data frame")
        levels = regressors.levels or [()] * len(names)
        found += [(name, "labels" if each else "numbers") for name, each in zip(names, levels, strict=True)]
    return tuple(found)


class Ahead(NamedTuple):
    """The covariates of steps that are yet to be observed: as read, and as the verbs take them."""

    steps: int | None
    columns: tuple[Column, ...]
    coded: dict[str, np.ndarray]


def read_covariates(model: HMM, path: PathLike | None, remembered: Reading, steps: int | None) -> Ahead:
    """Read a table of a model's covariates alone: all its rows, or the first `steps`."""
    wanted = covariate_columns(model)
    if not (kinds := dict(wanted)):
        if path is not None:
            raise ValueError("this model has no covariates, so leave out --covariates")
        return Ahead(steps, (), {})
    if path is None:
        raise ValueError(f"pass --covariates FILE, with {', '.join(kinds)} for each step to come")
    spelling = {name: getattr(remembered, name) for name in ("encoding", "decimal", "missing")}
    data = read_data(path, Reading("table", columns=tuple(kinds), **spelling), kinds=list(kinds.values()))
    if (steps := steps or data.num_steps) > data.num_steps:
        raise ValueError(f"{data.source} has covariates for {data.num_steps:,} steps, not {steps:,}")
    found = {
        name: Column(name, c.values[:steps], c.alphabet) for name, c in zip(kinds, data.columns, strict=True)
    }
    require_no_gaps(list(found.values()), data.place)
    return Ahead(
        steps, tuple(found.values()), match_covariates([found[name] for name, _ in wanted], model, data.place)
    )


def read_for(model: HMM, path: Paths, reading: Reading, remembered: Reading) -> Dataset:
    """Read a file with labels in the columns where the model has an alphabet, and numbers in the others."""
    kinds = [_kind(getattr(family, "alphabet", None)) for family in model.emission.by_column()]
    reading = replace(reading, beside=(*covariate_columns(model), *(reading.beside or ())) or None)
    data = read_data(path, reading, remembered=remembered.over(implied_reading(model)), kinds=kinds)
    if data.reading.format in RECORDS and data.reading.molecule == "nucleotide" and model.alphabet:
        # T and U are one base, so the file takes the model's spelling of it.
        bases = Alphabet("ACGU" if "U" in model.alphabet and "T" not in model.alphabet else "ACGT")
        return replace(data, columns=(data.columns[0]._replace(alphabet=bases),))
    return data
