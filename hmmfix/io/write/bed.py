"""Runs of one state as BED features, at their true coordinates or not at all."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hmmfix.io.dataset import Dataset
from hmmfix.io.read import cells
from hmmfix.io.read.header import find_column, folded
from hmmfix.io.reading import RECORDS, TRACKS
from hmmfix.io.segments import segments
from hmmfix.safe_text import flag

# Assemblies write a gap of unknown size as this many N. Across fewer, their neighbours tell the state.
_SHORTEST_GAP = 100
_USUAL_NAMES = (
    ("chrom", "chr", "chromosome", "contig", "seqnames", "seqname"),
    ("start", "chromstart"),
    ("end", "chromend", "stop"),
)
# Printable ASCII with no space or quote, that starts no comment, no header line and no spreadsheet formula.
_CHROMOSOME = re.compile(r"(?!#|(track|browser)$|'*[-+=@])[!#-~]{1,255}")
_INSTEAD = "pass --segments -o segments.tsv for runs of row numbers"


class Loci(NamedTuple):
    """Where the steps lie. Without the arrays, each sequence is a chromosome and each step a base."""

    names: Sequence[str]
    chromosome: np.ndarray | None = None
    start: np.ndarray | None = None
    end: np.ndarray | None = None

    def breaks(self) -> np.ndarray:
        """Return the steps that do not go on from where the one before ends."""
        if self.chromosome is None or self.start is None or self.end is None:
            return np.empty(0, np.int64)
        return np.flatnonzero((np.diff(self.chromosome) != 0) | (self.start[1:] > self.end[:-1])) + 1

    def of_runs(self, data: Dataset, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the chromosome, start and end of the steps between each edge and the next."""
        first = edges[:-1]
        if self.chromosome is None or self.start is None or self.end is None:
            sequence = data.sequence_of(first)
            return sequence, first - data.bounds[sequence], edges[1:] - data.bounds[sequence]
        return self.chromosome[first], self.start[first], np.maximum.reduceat(self.end, first)


def find_loci(data: Dataset, columns: Sequence[str] = (), one_based: bool | None = None) -> Loci:
    """Return the steps' coordinates, or say why they have none that BED could hold."""
    if data.reading.format in TRACKS:
        return _in_rows(data, ("chrom", "start", "end"), one_based=False)
    if data.rows is not None:
        return _in_rows(data, _coordinate_columns(data, data.rows.table.column_names, columns), one_based)
    if data.reading.format not in RECORDS and not _is_bare_sequence(data):
        raise ValueError(f"{data.source} has no genomic coordinates to write as BED: {_INSTEAD}")
    names = data.names_in_files or data.names
    _require_different(data, names)
    return Loci(names)


def require_valid_names(loci: Loci) -> None:
    """Refuse a chromosome's name that BED cannot hold. Changing it would part it from its genome."""
    for name in loci.names:
        if not _CHROMOSOME.fullmatch(name):
            raise ValueError(
                f"{name[:40]!r} cannot name a chromosome in BED: rename it with letters, digits and "
                "underscores, or pass --segments -o segments.tsv"
            )


def _is_bare_sequence(data: Dataset) -> bool:
    """In a text of letters with no line ends or spaces, a step's number is its coordinate."""
    reading, labels = data.reading, data.alphabet.labels if data.alphabet else ()
    return reading.format == "text" and not (reading.words or reading.lines or any(map(str.isspace, labels)))


def _require_different(data: Dataset, names: Sequence[str]) -> None:
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(
            f"{count} sequences in {data.source} are named {name!r}, and BED could not tell them apart: "
            "rename them, or decode one at a time"
        )


def _coordinate_columns(data: Dataset, names: Sequence[str], given: Sequence[str]) -> list[str]:
    if len(given) not in (0, 2, 3):
        raise ValueError("--coordinates takes the columns CHROMOSOME,START,END or CHROMOSOME,POSITION")
    if not given:
        chromosome, start, end = (
            next((name for name in names if folded(name).lstrip("#") in usual), "") for usual in _USUAL_NAMES
        )
        given = [chromosome or data.reading.group or "", start, end]
    if not all(given):
        raise ValueError(
            f"{data.source} has no columns chrom, start and end to write as BED: "
            f"name them, as --coordinates CHROMOSOME,START,END, or {_INSTEAD}"
        )
    return [find_column(data.source, names, name) for name in given]


def _in_rows(data: Dataset, columns: Sequence[str], one_based: bool | None) -> Loci:
    names, chromosome = cells.groups(data.cells(columns[0]).combine_chunks(), data.place)
    start, end = (
        cells.coordinates(data.cells(name).combine_chunks(), data.reading.decimal, data.place)
        for name in (columns[1], columns[-1])
    )
    steps_apart = start[1:] - end[:-1]
    if one_based is None and ((start == end).any() or (1 in steps_apart and 0 not in steps_apart)):
        raise ValueError(
            f"the coordinates in {data.source} may not count from 0, as BED's do: "
            "pass --one-based if the first base is 1, or --zero-based if it is 0"
        )
    start = start - bool(one_based)
    end = start + 1 if len(columns) == 2 else end
    if (is_wrong := (start < 0) | (end <= start)).any():
        raise ValueError(f"{data.place(int(is_wrong.argmax()))}: the coordinates cover no base")
    goes_back = np.flatnonzero((np.diff(start) < 0) & (np.diff(chromosome) == 0)) + 1
    if len(goes_back := np.setdiff1d(goes_back, data.bounds)):
        raise ValueError(
            f"{data.place(int(goes_back[0]))}: the row starts before the one above it; "
            f"pass {flag('--group', columns[0])} {flag('--order-by', columns[1])}"
        )
    return Loci(names, chromosome, start, end)


def features(
    data: Dataset, loci: Loci, path: np.ndarray, is_observed: np.ndarray
) -> Iterator[dict[str, pa.Array]]:
    """Yield the runs of one state, sorted, and without long stretches in which nothing was observed."""
    cuts = np.union1d(data.bounds, loci.breaks())
    edges = np.union1d(cuts, np.flatnonzero(is_observed[1:] != is_observed[:-1]) + 1)
    _, start, end = loci.of_runs(data, edges)
    is_gap = ~is_observed[edges[:-1]] & (end - start >= _SHORTEST_GAP)
    gap_starts, gap_ends = edges[:-1][is_gap], edges[1:][is_gap]

    cuts = np.unique(np.concatenate([cuts, gap_starts, gap_ends]))
    runs = segments(path, cuts)
    first = cuts[runs.sequence] + runs.start
    chromosome, start, end = loci.of_runs(data, np.append(first, data.num_steps))
    kept = np.flatnonzero(~np.isin(cuts[runs.sequence], gap_starts))
    kept = kept[np.lexsort((start[kept], chromosome[kept]))]
    yield {
        "chrom": pa.DictionaryArray.from_arrays(chromosome[kept], pa.array(loci.names, pa.string())),
        "start": pa.array(start[kept]),
        "end": pa.array(end[kept]),
        "state": _labels(data, runs.state[kept], data.sequence_of(first[kept]), chromosome[kept]),
    }


def _labels(data: Dataset, states: np.ndarray, sequence: np.ndarray, chromosome: np.ndarray) -> pa.Array:
    """Where several sequences lie on one chromosome, as cell types do, a feature also says whose it is."""
    pairs = np.unique(chromosome.astype(np.int64) * len(data.names) + sequence)
    if len(pairs) == len(np.unique(chromosome)):
        return pa.array(states)
    names = [re.sub(r"[^!#-~]", "_", name)[-240:] for name in data.names]
    _require_different(data, names)
    return pa.array([f"{state}:{names[index]}" for state, index in zip(states, sequence, strict=True)])
