"""Numbers with no header: bare lists in text, and NumPy's .npy."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hmmfix.io.column import Column
from hmmfix.io.dataset import Dataset
from hmmfix.io.read import cells
from hmmfix.io.read.table import for_each_column
from hmmfix.io.reading import Kind, Reading
from hmmfix.io.source import Source

# A spreadsheet's #N/A or #DIV/0! is a step, and no comment.
_COMMENT = re.compile(r"(?m)^#(?!N/A|[A-Z/0]+[!?]).*")
# Marks at the end of a line are a spreadsheet's padding, so a value must follow.
_EMPTY_ENTRY = re.compile(r"([,;])[ \t]*(?=\1[,; \t]{0,999}[^,;\s])")
# No one number has a point on both sides of a comma.
_POINTS_AND_COMMAS = re.compile(r".*\.\d+,[-+]?\d*\.")
_NEXT_LIST = re.compile(r"\][, \t]*\[")


def _column_names(width: int) -> list[str]:
    return ["value"] if width == 1 else [f"column{index + 1}" for index in range(width)]


def _or_vectors(reading: Reading) -> str:
    """A model of one column has no use for this advice."""
    return ", or --vectors if each line is one observation" * (reading.vectors is not False)


def read_list(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    text = source.text()
    text = _COMMENT.sub("", text) if "#" in text else text
    if reading.lines is not False and "]" in text and (joined := _NEXT_LIST.search(text)):
        line = text.count("\n", 0, joined.start()) + 1
        raise ValueError(
            f"{source.name}, line {line}: it has several lists; put each on a line of its own, "
            "or pass --whole if they are one series"
        )
    separator = _separator(source, text, reading)
    has_comma = "," in text
    text = _EMPTY_ENTRY.sub(r"\1 NaN", text) if has_comma or ";" in text else text
    tokens, counts = cells.split(text, separator)
    line_of_token = np.repeat(np.arange(1, len(counts) + 1), counts)
    lines = np.flatnonzero(counts)
    counts, width = counts[lines], 1
    lengths, names = counts.sum(keepdims=True), [source.stem]
    if reading.lines:
        lengths, names = counts, (lines + 1).astype(str).tolist()
    elif reading.vectors and len(counts):
        width, lengths = int(counts[0]), np.array([len(counts)])
        if (is_ragged := counts != width).any():
            line, count = lines[is_ragged][0] + 1, counts[is_ragged][0]
            raise ValueError(f"{source.name}, line {line}: it has {count} numbers, but the first has {width}")

    def if_header(misfits: np.ndarray) -> str | None:
        if len(counts) < 2 or width > 1 or misfits[-1] >= counts[0]:
            return None
        as_table = "pass --format table, or " if counts[1:].max() == 1 else ""
        return f"if its line is a header, {as_table}begin it with #"

    def column(index: int, name: str, kind: Kind) -> Column:
        def place(row: int) -> str:
            return f"{source.name}, line {line_of_token[row * width + index]}"

        found = tokens[index::width]
        doubt = not has_comma and cells.hints_at_thousands(found)
        return cells.column(
            name, found, "numbers" if kind == "auto" else kind, reading, place, doubt, if_header
        )

    columns = tuple(
        map(column, range(width), _column_names(width), for_each_column(kinds, width, source), strict=True)
    )
    # Asked last, since no answer would help if a line of several words is a header.
    if reading.lines is None and not reading.vectors and len(counts) > 1 and counts.max() > 1:
        raise ValueError(
            f"{source.name} has several lines of several numbers; pass --whole if they are one series, "
            "or --lines if each line is a sequence" + _or_vectors(reading)
        )
    return Dataset(source.name, columns, lengths, names, replace(reading, format="numbers"))


def _separator(source: Source, text: str, reading: Reading) -> str:
    """A comma with a space after it separates. Between digits it may also be part of a number."""
    spaces = r"[\s;\[\]]+"
    inner = re.search(r"\S*\d,\d\S*", text) if "," in text else None
    if reading.decimal == ",":
        return rf",?{spaces}|,$" if ", " in text else spaces
    if inner is None or reading.vectors or inner[0].count(",") > 2 or _POINTS_AND_COMMAS.match(inner[0]):
        return rf"\s*,\s*|{spaces}"
    if reading.decimal == ".":
        return rf",\s|{spaces}"
    line = text.count("\n", 0, inner.start()) + 1
    raise ValueError(
        f"{source.name}, line {line}: {inner[0][:40]!r} may be one number or several; pass --decimal , for "
        "decimal commas, or --decimal . for commas between thousands" + _or_vectors(reading)
    )


def read_npy(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    with source.binary() as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{source.name} is not a .npy file of numbers or strings ({error})") from error
    if array.dtype.kind not in "biufU" or not 1 <= array.ndim <= 3 or not array.size:
        raise ValueError(f"{source.name} holds {array.dtype} of shape {array.shape}, which is no sequence")
    if array.ndim == 2 and array.shape[1] > 1 and not reading.lines and reading.vectors is None:
        if array.dtype.kind != "f" or len(array) == 1:
            raise ValueError(
                f"{source.name} has shape {array.shape}; pass --lines if each row is a sequence, "
                "or --vectors if each row is one observation"
            )
        reading = replace(reading, vectors=True)
    if array.ndim == 1 or (
        array.ndim == 2 and (array.shape[1] == 1 or (reading.vectors and not reading.lines))
    ):
        array = array[None]
    count, steps = array.shape[:2]
    array = array.reshape(count * steps, -1)

    def column(values: np.ndarray, name: str, kind: Kind) -> Column:
        values = values.astype(
            {"b": "int8", "f": "float64"}.get(values.dtype.kind, values.dtype.newbyteorder("="))
        )
        return cells.column(name, pa.array(values), kind, reading, lambda row: f"{source.name}, entry {row}")

    width = array.shape[1]
    columns = tuple(
        map(column, array.T, _column_names(width), for_each_column(kinds, width, source), strict=True)
    )
    names = [source.stem] if count == 1 else list(map(str, range(count)))
    return Dataset(source.name, columns, np.full(count, steps), names, replace(reading, format="npy"))
