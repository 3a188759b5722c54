"""From the name of a family, or from the data alone, to an emission of the right shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hmmfix import memory
from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.emissions import Bernoulli, Categorical, Emission, Gaussian, GaussianMixture, Poisson, Product
from hmmfix.learn.settings import Settings
from hmmfix.learn.survey import Survey, kind_of, present, survey

FAMILIES = (
    "categorical",
    "gaussian",
    "gaussian-full",
    "gaussian-tied",
    "gaussian-mixture",
    "poisson",
    "bernoulli",
)


def template(obs: Any, lengths: Any, settings: Settings) -> tuple[Any, Emission]:
    """Return `obs` as the engine should read it, and an emission whose shape fits it."""
    asked = settings.emission
    if not isinstance(asked, str | list | tuple | Mapping):
        raise ValueError("emission must be a family's name; to begin from given parameters, pass `start`")
    if asked == "auto" and (settings.alphabet is not None or settings.unknown is not None):
        asked = "auto" if hasattr(obs, "keys") and np.ndim(obs) != 1 else "categorical"
    found = survey(obs, lengths, asked if isinstance(asked, str) else "product")
    if not any(len(present(column)) for column in found.columns):
        raise ValueError("there are no observations to fit: obs is empty, or all of it is missing")
    if isinstance(asked, str):
        kinds = set(map(kind_of, found.columns)) if asked == "auto" and not found.names else set()
        is_real_array = "reals" in kinds and "labels" not in kinds
        names = ["gaussian" if is_real_array else asked] * len(found.columns)
        chosen = _choose(names, found)
        is_one_family = len(set(chosen)) == 1 and (chosen[0] != "categorical" or not found.is_vector)
        if is_one_family and not isinstance(obs, Mapping):
            family = _build(chosen[0], found.columns, found.is_vector, settings)
            return found.obs, family.evolve(names=found.names if found.is_vector else None)
    else:
        found = _named_columns(found, asked) if isinstance(asked, Mapping) else found
        if len(asked) != len(found.columns):
            raise ValueError(
                f"emission names {len(asked)} families, but obs has {len(found.columns)} columns"
            )
        chosen = _choose(list(asked.values() if isinstance(asked, Mapping) else asked), found)
    parts = [
        _build(name, [column], False, settings) for name, column in zip(chosen, found.columns, strict=True)
    ]
    return found.obs, Product(dict(zip(found.names, parts, strict=True)) if found.names else parts)


def name_of(emission: Emission) -> str:
    """Return the name that `fit` knows this family by; for a product, those of its parts."""
    if isinstance(emission, Product):
        return " x ".join(map(name_of, emission.parts))
    if isinstance(emission, Gaussian):
        return "gaussian-tied" if emission.tied else "gaussian-full" if emission.is_full else "gaussian"
    return "gaussian-mixture" if isinstance(emission, GaussianMixture) else type(emission).__name__.lower()


def _named_columns(found: Survey, asked: Mapping[str, str]) -> Survey:
    if found.names is None:
        return found._replace(names=tuple(asked))
    if absent := [name for name in asked if name not in found.names]:
        raise ValueError(f"the column {absent[0]!r} is absent")
    return found._replace(
        columns=[found.columns[found.names.index(name)] for name in asked], names=tuple(asked)
    )


def _choose(names: list[str], found: Survey) -> list[str]:
    chosen = []
    for index, (name, column) in enumerate(zip(names, found.columns, strict=True)):
        if name != "auto" and name not in FAMILIES:
            raise ValueError(f"emission is {name!r}, but it must be auto or one of {', '.join(FAMILIES)}")
        chosen.append(
            family_for(column, found.names[index] if found.names else None) if name == "auto" else name
        )
    return chosen


def family_for(column: np.ndarray, name: Any, remedy: str = "the emission family") -> str:
    """The rule of `emission="auto"`, for one column."""
    if (kind := kind_of(column)) == "counts":
        what = "these integers" if name is None else f"the integers in column {name!r}"
        raise ValueError(
            f"{what} look like counts or measurements rather than symbols: name {remedy}, "
            "as poisson, gaussian or categorical"
        )
    return "gaussian" if kind == "reals" else "categorical"


def _build(name: str, columns: list[np.ndarray], is_vector: bool, settings: Settings) -> Emission:
    if name == "categorical":
        return _categorical(present(columns[0]), settings)
    event = (len(columns),) * is_vector
    shape = (settings.num_states, *event)
    if name in ("poisson", "bernoulli"):
        return Poisson(np.ones(shape)) if name == "poisson" else Bernoulli(np.full(shape, 0.5))
    if name == "gaussian-mixture":
        shape = (settings.num_states, settings.components)
        spread = np.linspace(-0.5, 0.5, settings.components).reshape(-1, *[1] * is_vector)
        return GaussianMixture(
            np.full(shape, 1 / shape[1]), spread + np.zeros(shape + event), np.ones(shape + event)
        )
    unit = np.eye(len(columns)) if is_vector and name != "gaussian" else np.ones(event)
    tied = name == "gaussian-tied"
    return Gaussian(np.zeros(shape), unit if tied else np.stack([unit] * settings.num_states), tied)


def _categorical(values: np.ndarray, settings: Settings) -> Categorical:
    given, unknown = settings.alphabet, settings.unknown
    if isinstance(given, Alphabet):
        unknown = given.unknown if unknown is None else unknown
        given = given.labels
    if given is None and values.dtype == object:
        given = sorted({str(value) for value in set(values.tolist()) if value != MISSING})
    if given is None:
        if unknown is not None:
            raise ValueError("`unknown` is a label, but these symbols are integers: make strings of them")
        alphabet, size = None, int(values[np.isfinite(values)].max(initial=0)) + 1
    else:
        labels = list(Alphabet(given).labels)
        alphabet = Alphabet(labels + [unknown] * (unknown not in (None, *labels)), unknown)  # type: ignore[list-item]
        size = len(alphabet)
    memory.require(200 * settings.num_states * size, f"fitting {size:,} symbols", "number the symbols from 0")
    return Categorical(np.full((settings.num_states, size), 1 / max(size, 1)), alphabet)
