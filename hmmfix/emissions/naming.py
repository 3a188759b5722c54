"""From the names of families, or from the data alone, to an emission of the right shape."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmmfix import memory
from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.data.survey import Column, Expected, Survey
from hmmfix.emissions.base import Emission
from hmmfix.emissions.categorical import Categorical
from hmmfix.emissions.product import Product
from hmmfix.emissions.regression import SPREADS
from hmmfix.part import Regressors

# A name, "auto" or a class of the user's own; or one of these for each column.
Family = str | type[Emission]
Asked = Family | Sequence[Family] | Mapping[str, Family]

# "auto" takes integers below this for symbols. Larger ones may as well be counts or measurements.
FEW_SYMBOLS = 8
_SAMPLE = 2048


class Request(NamedTuple):
    """What `fit` was told of the emission. Each of `options` that is not None must apply to some column."""

    asked: Asked
    num_states: int
    options: Mapping[str, Any]
    regressors: Regressors


def families(with_covariates: bool = False) -> dict[str, type[Emission]]:
    """Return the families that `fit` can be asked for, by name."""
    found = [family for family in Emission.subclasses() if family.takes_covariates == with_covariates]
    return dict(sorted((name, family) for family in found for name in family.fit_names))


def expected(asked: Asked) -> Expected:
    """Say what the family tells of a step of data."""
    if isinstance(asked, list | tuple | Mapping):
        return "columns"
    if asked == "auto":
        return "anything"
    family = families(True).get(asked) if isinstance(asked, str) and asked not in families() else None
    family = family or _innermost(*_look_up(asked, getattr(asked, "takes_covariates", False)))
    if family.needs_vectors:
        return "columns"
    return "symbols" if issubclass(family, Categorical) else "counts" if family.is_discrete else "reals"


def family_for(column: Column, remedy: str = "the emission family") -> str:
    """The rule of `emission="auto"`: labels and integers under 8 are symbols, and reals are Gaussian."""
    numbers = column.numbers[column.numbers == column.numbers]
    if column.labels or (column.is_integer and ((numbers >= MISSING) & (numbers < FEW_SYMBOLS)).all()):
        return "categorical"
    if not column.is_integer and (numbers % 1 != 0).any():
        return "gaussian"
    what = "these whole numbers" if column.name is None else f"the whole numbers in column {column.name!r}"
    raise ValueError(
        f"{what} may be counts, measurements or symbols: name {remedy}, as poisson, gaussian or categorical"
    )


def template(found: Survey, request: Request) -> Emission:
    """Return an emission with the shape and the labels that the data needs. Its parameters mean nothing."""
    asked, columns = request.asked, found.columns
    if isinstance(asked, Mapping):
        columns = _named(columns, list(asked))
    if isinstance(asked, str | type):
        chosen = _guessed(columns) if asked == "auto" else [asked] * len(columns)
    elif len(asked) != len(columns):
        raise ValueError(f"emission names {len(asked)} families, but obs has {len(columns)} columns")
    else:
        given = asked.values() if isinstance(asked, Mapping) else asked
        chosen = [family_for(c) if name == "auto" else name for name, c in zip(given, columns, strict=True)]

    names = tuple(column.name for column in columns if column.name is not None) or None
    builder = _Builder(request, chosen, columns)
    is_one_family = (
        isinstance(asked, str | type) and len(set(chosen)) == 1 and not isinstance(found.obs, Mapping)
    )
    groups = list(builder.grouped(chosen, columns))
    if is_one_family and (not found.is_vector or builder.takes_vectors(chosen[0], len(columns))):
        emission = builder.build(chosen[0], columns, found.is_vector)
    elif len(groups) == 1 < len(columns):
        emission = builder.build(chosen[0], columns, True)
    else:
        emission = Product([builder.build(name, own, len(own) > 1) for name, own in groups])
    builder.require_all_used()
    return emission.evolve(names=names if emission.event_shape else None)


def _named(columns: list[Column], names: list[str]) -> list[Column]:
    if columns[0].name is None:
        return [column._replace(name=name) for column, name in zip(columns, names, strict=False)] + columns[
            len(names) :
        ]
    by_name = {column.name: column for column in columns}
    if absent := [name for name in names if name not in by_name]:
        raise ValueError(f"the column {absent[0]!r} is absent")
    return [by_name[name] for name in names]


def _guessed(columns: list[Column]) -> list[Family]:
    """Whole numbers beside reals are reals too, if they share an array with them or never change."""
    are_reals = [not (c.labels or c.is_integer) and bool((c.numbers % 1 > 0).any()) for c in columns]

    def is_real_too(column: Column) -> bool:
        return not column.labels and (
            column.name is None or np.nanmin(column.numbers) == np.nanmax(column.numbers)
        )

    return [
        "gaussian" if any(are_reals) and is_real_too(column) else family_for(column) for column in columns
    ]


def _look_up(asked: Any, with_covariates: bool) -> tuple[type[Emission], Mapping[str, Any]]:
    if isinstance(asked, type) and issubclass(asked, Emission):
        if asked.takes_covariates != with_covariates:
            raise ValueError(
                f"{asked.__name__} {'takes no' if with_covariates else 'needs'} covariates or lags"
            )
        return asked, {}
    if not isinstance(asked, str):
        raise ValueError(
            "emission must be a family's name or class; to begin from given parameters, pass `start`"
        )
    if asked not in (known := families(with_covariates)):
        choices = f"with covariates or lags it must be one of {', '.join(known) or 'your own classes'}"
        choices = choices if with_covariates else f"it must be auto or one of {', '.join(known)}"
        raise ValueError(f"emission is {asked!r}, but {choices}")
    return known[asked], known[asked].fit_names[asked]


def _innermost(family: type[Emission], meant: Mapping[str, Any]) -> type[Emission]:
    """A wrapper, such as zero inflation, takes the data and the options of the family in it."""
    return meant.get("family", family)


class _Builder:
    def __init__(self, request: Request, chosen: list[Family], columns: list[Column]) -> None:
        self.request, self.regressors = request, request.regressors
        self.unused = {name for name, value in request.options.items() if value is not None}
        self.lacks_spread = bool(
            set(request.options.get("shared") or ()) & set(SPREADS) - set(self.regressors.labels())
        )
        # Beside a regression, a column whose family is given as a plain class goes without the regressors.
        self.plain = {
            name for name in chosen if isinstance(name, type) and not getattr(name, "takes_covariates", True)
        }
        self.plain = set() if self.plain == set(chosen) else self.plain
        if self.regressors.lags:
            self.regressors = self._with_lagged(chosen, columns)

    def _with_lagged(self, chosen: list[Family], columns: list[Column]) -> Regressors:
        """Name the columns of a lag. A symbol becomes an indicator for each of its values but the first."""
        names, symbols = [], []
        for number, (family, column) in enumerate(zip(chosen, columns, strict=True)):
            name = f"y{number + 1}" if column.name is None else column.name
            takes = inspect.signature(_look_up(family, family not in self.plain)[0].from_weights).parameters
            is_symbol = "alphabet" in takes
            found: dict[str, Any] = self._symbols(column) if is_symbol else {"alphabet": None, "symbols": 0}
            labels = found["alphabet"].labels if found["alphabet"] else range(found["symbols"])
            names += [f"{name}={label}" for label in labels[1:]] if is_symbol else [name]
            symbols.append(found["symbols"])
        return self.regressors._replace(
            lagged_columns=len(names), lagged_names=tuple(names), lagged_symbols=tuple(symbols) * any(symbols)
        )

    def _joint_columns(self, name: Family, available: int) -> int | None:
        family = _look_up(name, bool(self.regressors.width) and name not in self.plain)[0]
        given = {key: value for key, value in self.request.options.items() if value is not None}
        return family.joint_columns(available, given)

    def grouped(self, chosen: list[Family], columns: list[Column]) -> Iterator[tuple[Family, list[Column]]]:
        """Give each column a family of its own, except neighbours that are one observation together."""
        for name, run in itertools.groupby(zip(chosen, columns, strict=True), key=lambda pair: pair[0]):
            left = [column for _, column in run]
            while left:
                count = self._joint_columns(name, len(left)) or 1
                yield name, left[:count]
                left = left[count:]

    def takes_vectors(self, name: Family, count: int) -> bool:
        if (joint := self._joint_columns(name, count)) is not None:
            return joint == count > 1
        return _look_up(name, bool(self.regressors.width))[0].event_shape is not Emission.event_shape

    def build(self, name: Family, columns: list[Column], is_vector: bool) -> Emission:
        regressors = Regressors() if name in self.plain else self.regressors
        family, meant = _look_up(name, bool(regressors.width))
        inner = _innermost(family, meant)
        takes, options = inspect.signature(inner.from_weights).parameters, dict(meant)
        if "alphabet" in takes:
            options |= self._symbols(columns[0])
        elif labelled := [column for column in columns if column.labels]:
            raise ValueError(
                f"{family.__name__} emissions take numbers, not labels like {min(labelled[0].labels)!r}"
            )
        given = {key: value for key, value in self.request.options.items() if value is not None}
        options = {key: value for key, value in given.items() if key in takes} | options
        self.unused -= {*takes, "unknown"} if "alphabet" in takes else set(takes)
        if not any(column.labels for column in columns):
            options = inner.options_from_data(np.stack([column.numbers for column in columns], 1), options)

        rng = np.random.default_rng(0)
        x = np.stack([_sample(rng, column, inner) for column in columns], 1)
        if regressors.width:
            options["covariates"] = rng.normal(size=(len(x), regressors.width))
            options |= {"regressors": regressors} if "regressors" in takes else {}
        weights = rng.dirichlet(np.ones(self.request.num_states), len(x))
        with np.errstate(all="ignore"):  # A value outside the support is named later, with its place.
            emission = family.from_weights(x if is_vector else x[:, 0], weights, **options)
        if emission.num_states != self.request.num_states:
            raise ValueError(
                f"{family.__name__}.from_weights gave {emission.num_states} states, not {weights.shape[1]}"
            )
        self.unused -= {"offset"} if getattr(family, "takes_offset", False) else set()
        self.lacks_spread &= not getattr(family, "spread_names", ())
        return emission.evolve(regressors=regressors)

    def _symbols(self, column: Column) -> dict[str, Any]:
        given, unknown = self.request.options.get("alphabet"), self.request.options.get("unknown")
        if isinstance(given, Alphabet):
            unknown = given.unknown if unknown is None else unknown
            given = given.labels
        if given is None and not column.labels:
            if unknown is not None:
                raise ValueError("`unknown` is a label, but these symbols are integers: make strings of them")
            alphabet, size = None, int(column.numbers[np.isfinite(column.numbers)].max(initial=0)) + 1
        else:
            labels = list(Alphabet(sorted(column.labels) if given is None else given).labels)
            alphabet = Alphabet(
                labels if unknown is None or unknown in labels else [*labels, unknown], unknown
            )
            size = len(alphabet)
        advice = "number the symbols from 0, or keep only the commonest labels"
        memory.require(400 * self.request.num_states * size, f"fitting {size:,} symbols", advice)
        return {"alphabet": alphabet, "symbols": size}

    def require_all_used(self) -> None:
        if self.unused:
            raise ValueError(f"`{min(self.unused)}` applies to none of the emission families of this fit")
        if self.lacks_spread:
            raise ValueError("`shared` names a spread, but none of the emission families of this fit has one")


def _sample(rng: np.random.Generator, column: Column, family: type[Emission]) -> np.ndarray:
    """Return values to shape a family by. Its own example is safe even if the data is outside its support."""
    if family.example is not None:
        return np.full(8, family.example)
    is_present = np.isfinite(column.numbers) & ((column.numbers != MISSING) | (not family.is_discrete))
    return rng.choice(column.numbers[is_present] if is_present.any() else [1.0], _SAMPLE).astype(float)
