"""The settings that say how a file is read. A model file keeps those of its training data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, get_args

Format = Literal["text", "fasta", "table", "numbers", "npy"]
Molecule = Literal["nucleotide", "protein"]
Decimal = Literal[".", ","]
# What a column holds. "symbols" are small whole numbers, which keep their values, or else labels.
Kind = Literal["auto", "numbers", "labels", "symbols"]


@dataclass(frozen=True)
class Reading:
    """Each setting is the command line's flag of the same name; None leaves it to the file."""

    format: Format | None = None
    encoding: str | None = None
    words: bool | None = None
    lines: bool | None = None
    vectors: bool | None = None
    molecule: Molecule | None = None
    columns: tuple[str, ...] | None = None
    group: str | None = None
    order_by: str | None = None
    decimal: Decimal | None = None
    date_format: str | None = None
    missing: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name, kind in {"format": Format, "molecule": Molecule, "decimal": Decimal}.items():
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                raise ValueError(f"{name} is {value!r}, but it must be one of {get_args(kind)}")

    def given(self) -> dict[str, Any]:
        """Return the settings that are set."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def over(self, fallback: "Reading") -> "Reading":
        """Return these settings, with `fallback`'s for those not set."""
        return replace(fallback, **self.given())

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Reading":
        """Make one from JSON's or a caller's values, in which names come singly or in lists."""
        if unknown := settings.keys() - {field.name for field in fields(cls)}:
            raise ValueError(f"there is no reading setting {min(unknown)!r}")
        names = {
            key: (value,) if isinstance(value, str) else tuple(value) or None
            for key in ("columns", "missing")
            if (value := settings.get(key)) is not None
        }
        return cls(**{**settings, **names})
