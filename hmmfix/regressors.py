"""What a part depends on beside the state, and what each of those numbers is called."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Regressors(NamedTuple):
    """A step holds the lags, latest first, and then the covariates.

    A column of labels is coded as R codes a factor: by an indicator for each level but the first.
    """

    covariates: int = 0  # How many numbers they are once coded.
    names: tuple[str, ...] | None = None  # If set, a data frame's columns are picked by these names.
    lags: int = 0
    lagged_columns: int = 0  # How many numbers each lag is once coded.
    levels: tuple[tuple[str, ...], ...] = ()  # For each name, its labels if it has any.
    offset: int | None = None  # The covariate that is added to the predictor as it is.
    lagged_names: tuple[str, ...] = ()
    lagged_symbols: tuple[int, ...] = ()  # For each column of an observation, its number of symbols or 0.

    @classmethod
    def of(cls, covariates: int | Sequence[str]) -> "Regressors":
        """Declare this number of covariates, or those so named."""
        if isinstance(covariates, int):
            return cls(covariates)
        names = (covariates,) if isinstance(covariates, str) else tuple(covariates)
        return cls(len(names), names)

    @property
    def width(self) -> int:
        return self.lags * self.lagged_columns + self.covariates

    def covariate_labels(self, stem: str = "x") -> tuple[str, ...]:
        """Name the coded covariates. Those of a bare array are numbered from 1."""
        if self.names is None:
            return tuple(f"{stem}{number + 1}" for number in range(self.covariates))
        pairs = zip(self.names, self.levels or [()] * len(self.names), strict=True)
        return tuple(
            label for name, levels in pairs for label in [f"{name}={x}" for x in levels[1:]] or [str(name)]
        )

    def labels(self, stem: str = "x") -> tuple[str, ...]:
        """Name all the regressors, as "lag1" or "lag1.price" and then the covariates."""
        numbered = [f"y{number + 1}" for number in range(self.lagged_columns)]
        endings = [f".{name}" for name in self.lagged_names or numbered]
        if len(self.lagged_symbols) == 1:  # A lone column needs no name, as in "lag1=rain".
            endings = [f"={ending.partition('=')[2] or number + 1}" for number, ending in enumerate(endings)]
        elif len(endings) == 1:
            endings = [""]
        lagged = (f"lag{lag + 1}{ending}" for lag in range(self.lags) for ending in endings)
        return (*lagged, *self.covariate_labels(stem))

    def with_offset(self, offset: str | int | None) -> "Regressors":
        """Make an offset of the covariate that has this name or number."""
        if offset is None:
            return self
        labels = self.covariate_labels()
        if isinstance(offset, str) and offset in labels:
            return self._replace(offset=labels.index(offset))
        if isinstance(offset, int) and -len(labels) <= offset < len(labels):
            return self._replace(offset=offset % len(labels))
        shown = repr(offset) if isinstance(offset, str | int) else f"a {type(offset).__name__}"
        raise ValueError(
            f"offset is {shown}, but it must be the name or the number of a column of `covariates` "
            f"({', '.join(labels) or 'there are none'})"
        )

    def to_layout(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value != self._field_defaults[key]}

    @classmethod
    def from_layout(cls, layout: Mapping[str, Any]) -> "Regressors":
        def hashable(value: Any) -> Any:
            return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value

        if unknown := layout.keys() - set(cls._fields):
            raise ValueError(
                f"{min(unknown)!r} is no key of regressors, which takes {', '.join(cls._fields)}"
            )
        found = cls(**{key: hashable(value) for key, value in layout.items()})
        if len(labels := found.covariate_labels()) != found.covariates:
            raise ValueError(f"regressors has {found.covariates} covariates, but names {len(labels)}")
        return found
