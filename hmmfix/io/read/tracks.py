"""Values along a genome: bedGraph, WIG and ChromHMM's binarised files.

Each becomes a table with BED's columns chrom, start and end, and a sequence for each chromosome.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hmmfix import memory
from hmmfix.io.column import Column, Place, free_name
from hmmfix.io.dataset import Dataset, FileRows
from hmmfix.io.read import cells
from hmmfix.io.read.header import find_column
from hmmfix.io.read.table import for_each_column
from hmmfix.io.reading import Kind, Reading
from hmmfix.io.source import Source

_HEADING = re.compile(r"(?m)^(#|(track|browser)(?!\S)).*")
_DECLARATION = re.compile(r"(?m)^(fixed|variable)Step\b.*")
_CHROMHMM_BIN, _CHROMHMM_MISSING = 200, 2


class _Block(NamedTuple):
    """What a WIG file declares of the lines below. Lines with no `step` give their own positions."""

    line: int
    chrom: str
    start: int
    step: int
    span: int


def _text(source: Source) -> str:
    """Return the text with its comments and headings blanked, so that lines keep their numbers."""
    text = source.text()
    if len(re.findall(r"(?m)^track\s", text)) > 1:
        raise ValueError(f"{source.name} holds several tracks: put each in a file of its own")
    return _HEADING.sub("", text)


def _fields(source: Source, text: str) -> tuple[pa.Array, np.ndarray, np.ndarray, Place]:
    """Return all fields; for each line that has any, how many and its number; and the words for that line."""
    fields, counts = cells.split(text, r"\s+")
    if not len(fields):
        raise ValueError(f"{source.name} holds no observations")
    lines = np.flatnonzero(counts) + 1
    return fields, counts[lines - 1], lines, lambda row: f"{source.name}, line {lines[row]}"


def _require_fields(counts: np.ndarray, expected: np.ndarray | int, place: Place) -> None:
    if (is_wrong := counts != expected).any():
        row = int(is_wrong.argmax())
        needed = np.broadcast_to(expected, counts.shape)[row]
        raise ValueError(f"{place(row)}: it has {counts[row]} fields, but this format has {needed}")


def read_bedgraph(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    fields, counts, _, place = _fields(source, _text(source))
    _require_fields(counts, 4, place)
    start, end = (cells.coordinates(fields[index::4], ".", place) for index in (1, 2))
    return _track(source, reading, kinds, fields[0::4], start, end, fields[3::4], place)


def read_wig(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    text, blocks = _text(source), []
    line, counted = 1, 0
    for found in _DECLARATION.finditer(text):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        blocks.append(_block(source, found[0], line))
    fields, counts, lines, place = _fields(source, _DECLARATION.sub("", text))
    if not blocks or lines[0] < blocks[0].line:
        advice = "; for lines of chrom, start, end and value, pass --format bedgraph" * bool(counts[0] == 4)
        raise ValueError(f"{place(0)}: no fixedStep or variableStep stands above it{advice}")
    declared_at, chrom, first, step, span = map(np.array, zip(*blocks, strict=True))
    block = np.searchsorted(declared_at, lines) - 1
    _require_fields(counts, np.where(step[block], 1, 2), place)

    last_field, listed = counts.cumsum() - 1, np.flatnonzero(counts == 2)
    position = first[block] + step[block] * (np.arange(len(block)) - np.searchsorted(block, block))
    position[listed] = cells.coordinates(
        fields.take(last_field[listed] - 1), ".", lambda i: place(int(listed[i]))
    )
    start, values = position - 1, fields.take(last_field)  # WIG counts from 1.
    return _track(
        source, reading, kinds, pa.array(chrom).take(block), start, start + span[block], values, place
    )


def _block(source: Source, declaration: str, line: int) -> _Block:
    given = {"step": "1", "span": "1"} | dict(re.findall(r"(\w+)=(\S+)", declaration))
    is_fixed = declaration.startswith("fixed")
    sizes = [given.get(name, "") for name in (("start", "step", "span") if is_fixed else ("span",))]
    if "chrom" not in given or not all(re.fullmatch(r"[1-9]\d{0,11}", size) for size in sizes):
        needed = "start, step and span" if is_fixed else "span"
        raise ValueError(f"{source.name}, line {line}: it needs a chrom, and a {needed} counted from 1")
    return _Block(line, given["chrom"], *map(int, sizes if is_fixed else (0, 0, *sizes)))


def _track(
    source: Source,
    reading: Reading,
    kinds: Sequence[Kind],
    chrom: pa.Array,
    start: np.ndarray,
    end: np.ndarray,
    values: pa.Array,
    place: Place,
) -> Dataset:
    """Make a step of each interval, or with a `bin_size`, of each bin of an interval."""
    if (is_empty := (start < 0) | (end <= start)).any():
        raise ValueError(f"{place(int(is_empty.argmax()))}: the coordinates cover no base")
    (kind,) = for_each_column(kinds, 1, source)
    reading = replace(reading, columns=("value",), group=None, order_by=None)
    column = cells.column("value", values, "numbers" if kind == "auto" else kind, reading, place)
    names, groups = cells.groups(chrom, place)
    rows = np.lexsort((start, groups))
    if (overlaps := (start[rows[1:]] < end[rows[:-1]]) & (np.diff(groups[rows]) == 0)).any():
        raise ValueError(f"{place(int(rows[overlaps.argmax() + 1]))}: the interval overlaps another")
    start, end = start[rows], end[rows]
    if size := reading.bin_size:
        bins = -((start - end) // size)
        memory.require(100 * int(bins.sum()), f"{source.name} in bins of {size}", "pass a larger --bin-size")
        within = np.arange(bins.sum()) - np.repeat(bins.cumsum() - bins, bins)
        rows, start = np.repeat(rows, bins), np.repeat(start, bins) + size * within
        end = np.minimum(start + size, np.repeat(end, bins))
    table = pa.table({"chrom": chrom.take(rows), "start": start, "end": end, "value": values.take(rows)})
    return Dataset(
        source.name,
        (column._replace(values=column.values[rows]),),
        np.bincount(groups[rows]),
        names,
        reading,
        FileRows(table, np.arange(len(rows))),
        locate=lambda step: place(int(rows[step])),
    )


def read_chromhmm(source: Source, reading: Reading, kinds: Sequence[Kind]) -> Dataset:
    """Read a line with the cell type and chromosome, a line of marks, and a line of calls for each bin."""
    with source.lines() as file, warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file.
        title, marks = (file.readline().strip().split("\t") for _ in range(2))
        if len(title) != 2:
            raise ValueError(f"{source.name}, line 1: it must have a cell type, a tab and a chromosome")
        try:
            calls = np.loadtxt(file, np.int8, ndmin=2)
        except ValueError as error:
            cause = str(error).partition(";")[0]
            raise ValueError(
                f"{source.name} is not binarised below its two lines of names: {cause}"
            ) from error

    def place(row: int) -> str:
        return f"{source.name}, line {row + 3}"

    if not len(calls):
        raise ValueError(f"{source.name} holds no observations")
    _require_fields(np.array(calls.shape[1:]), len(marks), place)
    if (is_wrong := ((calls < 0) | (calls > _CHROMHMM_MISSING)).any(1)).any():
        raise ValueError(f"{place(int(is_wrong.argmax()))}: a mark must be 0, 1, or 2 for missing")
    left_out = [find_column(source.name, marks, name) for name in reading.exclude or ()]
    chosen = [
        find_column(source.name, marks, name) for name in reading.columns or marks if name not in left_out
    ]
    if not chosen:
        raise ValueError(f"{source.name} has no column left to model")
    for_each_column(kinds, len(chosen), source)
    by_mark, size = dict(zip(marks, calls.T, strict=True)), reading.bin_size or _CHROMHMM_BIN
    columns = tuple(Column(m, np.where(by_mark[m] == _CHROMHMM_MISSING, np.nan, by_mark[m])) for m in chosen)
    rows = np.arange(len(calls))
    keys = {"cell_type": pa.repeat(title[0], len(rows)), "chrom": pa.repeat(title[1], len(rows))}
    keys |= {"start": size * rows, "end": size * (rows + 1)}
    table = pa.table(keys | {free_name(mark, keys): values for mark, values in by_mark.items()})
    reading = replace(reading, columns=tuple(chosen), group=None, order_by=None)
    return Dataset(
        source.name,
        columns,
        np.array([len(rows)]),
        ["_".join(title)],
        reading,
        FileRows(table, rows),
        locate=place,
    )
