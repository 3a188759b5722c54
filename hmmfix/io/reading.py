"""The settings that say how a file is read. A model file keeps those of its training data."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, get_args

Format = Literal[
    "text", "fasta", "fastq", "genbank", "table", "jsonl", "numbers", "npy", "bedgraph", "wig", "chromhmm"
]
Molecule = Literal["nucleotide", "protein"]
Decimal = Literal[".", ","]
# What a column holds. "symbols" are small whole numbers, which keep their values, or else labels.
# "verbatim" are labels in which white space counts.
Kind = Literal["auto", "numbers", "labels", "symbols", "verbatim"]

RECORDS = {"fasta": "FASTA", "fastq": "FASTQ", "genbank": "GenBank"}
TRACKS = ("bedgraph", "wig", "chromhmm")
_NAMES = ("columns", "missing", "exclude")
_SWITCHES = ("words", "lines", "vectors", "exact_groups", "all_columns")
_LEAST = {"bin_size": 1, "header_rows": 0}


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
    sheet: str | None = None
    bin_size: int | None = None
    exact_groups: bool | None = None
    # A model does not keep the rest: `columns` says what they chose, and the next file has its own header.
    header_rows: int | None = None
    all_columns: bool | None = None
    exclude: tuple[str, ...] | None = None
    # A table's columns that are read but not modelled, such as covariates, with what each holds.
    beside: tuple[tuple[str, Kind], ...] | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if expected := _expected(name, value):
                raise ValueError(f"{name} is {value!r}, but it must be {expected}")

    @property
    def named_columns(self) -> list[str]:
        """Those to model, to group by and to order by."""
        return [name for name in (*(self.columns or ()), self.group, self.order_by) if name]

    def kept(self) -> "Reading":
        """Return the settings that hold for other files too."""
        return replace(self, header_rows=None, all_columns=None, exclude=None, beside=None)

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
            for key in _NAMES
            if isinstance(value := settings.get(key), Iterable)
        }
        return cls(**{**settings, **names})


def _expected(name: str, value: object) -> str | None:
    """Say what a setting must be, unless it is that."""
    if choices := get_args({"format": Format, "molecule": Molecule, "decimal": Decimal}.get(name)):
        return None if value in choices else f"one of {choices}"
    if name in _NAMES:
        are_texts = isinstance(value, tuple | list) and all(isinstance(item, str) for item in value)
        return None if are_texts else "a list of strings, with even a number in quotes"
    if name == "beside":
        return None if isinstance(value, tuple) else "a tuple of pairs of a name and a kind"
    if name in _SWITCHES:
        return None if value in (True, False) else "true or false"
    if name in _LEAST:
        is_in_range = isinstance(value, int) and value >= _LEAST[name]
        return None if is_in_range else f"a whole number from {_LEAST[name]}"
    return None if isinstance(value, str) else "a string"
