"""Arguments and flags that several commands share."""

import functools
import inspect
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hmmfix.io.reading import Decimal, Format, Molecule, Reading

Data = Annotated[
    list[str],
    Argument(
        help="Files of text, FASTA, FASTQ, GenBank, CSV, TSV, Excel, Parquet, JSON Lines, bedGraph, "
        "WIG, ChromHMM, numbers or .npy, gzipped or not; - is stdin."
    ),
]
Model = Annotated[Path, Argument(help="A model file: safetensors from `fit`, or JSON written by hand.")]
Covariates = Annotated[
    Path | None, Option(help="A table of the model's covariates, with a row for each step to come.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The same seed gives the same result.")]
Encoding = Annotated[str | None, Option(help="The encoding of text files, if not UTF-8.")]
Plot = Annotated[Path | None, Option(help="Also draw a picture, as .png, .svg or .pdf.")]
UnknownAsMissing = Annotated[
    bool, Option("--unknown-as-missing", help="Take symbols that the model lacks as missing.")
]


def composed(text: str | None) -> str | None:
    """Spell typed accents as the readers do."""
    return text and unicodedata.normalize("NFC", text)


def listed(values: list[str] | None) -> list[str]:
    """Take `--flag a --flag b` and `--flag a,b` alike. A comma before a space is part of a name."""
    return [name for value in values or () for name in re.split(r",(?! )", value)]


def _reading(
    column: Annotated[
        list[str] | None, Option(help="A table's column to model; repeat it for several.")
    ] = None,
    all_columns: Annotated[
        bool | None, Option("--all-columns", help="Model every column but those that group and order.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help="Model all columns but this one; repeatable.")] = None,
    group: Annotated[str | None, Option(help="The column that tells sequences apart.")] = None,
    exact_groups: Annotated[
        bool | None, Option("--exact-groups", help="Groups such as Ana and ana are different.")
    ] = None,
    order_by: Annotated[str | None, Option(help="The column of numbers or dates to sort rows by.")] = None,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook that has several.")] = None,
    header_rows: Annotated[
        int | None, Option(min=0, help="How many rows with text stand above the data, where it is in doubt.")
    ] = None,
    bin_size: Annotated[
        int | None, Option(min=1, help="The bases in a step of a genomic track; 200 for ChromHMM.")
    ] = None,
    words: Annotated[bool | None, Option("--words/--characters", help="The symbols of a text.")] = None,
    lines: Annotated[bool | None, Option("--lines/--whole", help="Each line is a sequence.")] = None,
    vectors: Annotated[
        bool | None, Option("--vectors", help="Each line of numbers is one observation.")
    ] = None,
    format: Annotated[Format | None, Option(help="The file's format, if its name and start mislead.")] = None,
    molecule: Annotated[Molecule | None, Option(help="What a FASTA, FASTQ or GenBank file holds.")] = None,
    encoding: Encoding = None,
    decimal: Annotated[Decimal | None, Option(help="The decimal mark, where it is in doubt.")] = None,
    date_format: Annotated[str | None, Option(help="How --order-by spells dates, such as %d/%m/%Y.")] = None,
    missing: Annotated[list[str] | None, Option(help="A cell's text that means missing; repeatable.")] = None,
) -> Reading:
    flags = dict(locals())
    names = {"columns": listed(flags.pop("column")), "exclude": listed(flags.pop("exclude"))}
    return Reading.of(names | flags)


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that say how to read a file, gathered in its parameter `reading`."""
    flags = inspect.signature(_reading).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        reading = _reading(**{name: arguments.pop(name) for name in flags})
        command(**arguments, reading=reading)

    merged = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *flags.values())]
    gather.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
    gather.__annotations__ = {p.name: p.annotation for p in merged}
    return gather
