"""The public readers. Each takes a path, a list of paths, or "-" for standard input, gzipped or not."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hmmfix.io.dataset import Dataset
from hmmfix.io.read.joining import join
from hmmfix.io.reading import RECORDS, TRACKS, Decimal, Format, Kind, Molecule, Reading
from hmmfix.io.source import JSON_LINES, WORKBOOKS, Source, suffix_of
from hmmfix.storage import PathLike

Paths = PathLike | Source | Sequence[PathLike]

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas"), "fasta"),
    **dict.fromkeys((".fq", ".fastq"), "fastq"),
    **dict.fromkeys((".gb", ".gbk", ".gbff", ".genbank", ".gp"), "genbank"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".bed", *WORKBOOKS, *JSON_LINES), "table"),
}
# With a table's flags, these are read as the tables that they also are.
_TRACK_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".bedgraph", ".bdg", ".bg"), "bedgraph"),
    **dict.fromkeys((".wig", ".wiggle"), "wig"),
}
_BY_SIGNATURE: dict[bytes, Format] = {b"PAR1": "table", b"\x93NUM": "npy"}
# These would decode as text, or ask for an encoding, and be fitted a character at a time.
_UNREAD = {
    ".json": "pass --format jsonl if it has an object a line, or else save the table as CSV",
    **dict.fromkeys((".bw", ".bigwig"), "convert it to bedGraph"),
    **dict.fromkeys((".zip", ".bz2", ".xz", ".zst", ".npz"), "unpack it"),
    ".safetensors": "it is a model, and a data file belongs here",
}
_BY_START: dict[Format, str] = {
    # A quoted email also opens with ">", but goes on in words.
    "fasta": r"\s*(>.*\n\s*)+([A-Za-z*.-]+|[A-Z *-]+|[acgtun ]+)[ \t]*(\n|$)",
    "fastq": r"@.*\n[A-Za-z.]+\n\+",
    "genbank": r"LOCUS {2}",
    "wig": r"((#|track |browser ).*\n)*(fixed|variable)Step\s",
    "bedgraph": r"((#|browser ).*\n)*track .*type=bedGraph",
}
# Long runs of digits, and those that start with 0, are strings of symbols such as rolls of a die.
_NUMBER = re.compile(r"[-+\u2212]?(0|[1-9]\d{0,14})?(\.\d+)?(?<=\d)\.?(e[-+]?\d+)?|nan?", re.IGNORECASE)


def read_data(
    path: Paths,
    reading: Reading = Reading(),  # noqa: B008
    *,
    remembered: Reading = Reading(),  # noqa: B008
    kinds: Sequence[Kind] = ("auto",),
) -> Dataset:
    """Read a file of any format, or a list of files that are alike, each of which gives its own sequences.

    `remembered` settings hold where `reading` and the file leave them open.
    """
    if reading.columns and (reading.all_columns or reading.exclude):
        raise ValueError(
            "--column names the columns to model, so it goes without --all-columns and --exclude"
        )
    paths = [path] if isinstance(path, str | os.PathLike | Source) else list(path)
    encoding = reading.over(remembered).encoding
    sources = [each if isinstance(each, Source) else Source(each, encoding) for each in paths]
    if not sources:
        raise ValueError("there is no file to read")
    ((twice, count),) = Counter(source.path.resolve() for source in sources).most_common(1)
    if count > 1:
        raise ValueError(f"{twice.name} is named more than once among the data files")
    first = _read(sources[0], reading, remembered, kinds)
    others = [_read(source, reading, first.reading, kinds) for source in sources[1:]]
    return join([first, *others]) if others else first


def _table_flags(reading: Reading) -> list[str]:
    names = ("columns", "exclude", "group", "order_by", "sheet", "header_rows")
    given = [name for name in names if getattr(reading, name) not in (None, "")]
    return ["--" + name.replace("columns", "column").replace("_", "-") for name in given]


def _read(source: Source, given: Reading, remembered: Reading, kinds: Sequence[Kind]) -> Dataset:
    found = given.format or _format(source, given, remembered)
    if given.beside and found not in ("table", "jsonl"):
        raise ValueError(
            f"{given.beside[0][0]!r} must be a column of a table, but {source.name} is read as {found}"
        )
    allowed = ("--column", "--exclude") if found == "chromhmm" else ()
    if found not in ("table", "jsonl") and (flags := [f for f in _table_flags(given) if f not in allowed]):
        raise ValueError(f"flags such as {flags[0]} are for tables, but {source.name} is read as {found}")
    if found not in ("text", "numbers", "npy") and (given.words or given.lines):
        raise ValueError(f"--words and --lines are for text, but {source.name} is read as {found}")
    data = _reader(found)(source, replace(given.over(remembered), format=found), kinds)
    return replace(data, reading=data.reading.kept())


def _reader(found: Format) -> Callable[[Source, Reading, Sequence[Kind]], Dataset]:
    """Each format's library loads only when a file needs it."""
    if found == "text":
        from hmmfix.io.read import text

        return lambda source, reading, _: text.read(source, reading)
    if found in RECORDS:
        from hmmfix.io.read import records

        return lambda source, reading, _: records.read(source, reading)
    from hmmfix.io.read import arrays, table, tracks

    return {
        "table": table.read,
        "jsonl": table.read,
        "numbers": arrays.read_list,
        "npy": arrays.read_npy,
        "bedgraph": tracks.read_bedgraph,
        "wig": tracks.read_wig,
        "chromhmm": tracks.read_chromhmm,
    }[found]


def format_named_by(path: PathLike) -> str | None:
    """Return the format that a file of this name is expected to have, if any."""
    suffix = suffix_of(path)
    binary = {".parquet": "table", ".npy": "npy"} | dict.fromkeys(_UNREAD, "other")
    return {**_BY_SUFFIX, **_TRACK_BY_SUFFIX, **binary}.get(suffix)


def _format(source: Source, given: Reading, remembered: Reading) -> Format:
    if source.suffix in _UNREAD:
        raise ValueError(f"hmmfix does not read {source.name} as data: {_UNREAD[source.suffix]}")
    if found := _BY_SIGNATURE.get(source.signature) or _BY_SUFFIX.get(source.suffix):
        return found
    if source.suffix in (".parquet", ".npy"):
        raise ValueError(f"{source.name} is damaged: it does not begin as a {source.suffix} file does")
    # ChromHMM names its files so, but others may too.
    if "_binary" in source.stem and re.match(r"[^\t\n]+\t[^\t\n]+\n.*[A-Za-z].*\n[012]\s", source.head):
        return "chromhmm"
    if _table_flags(given) or given.all_columns or given.beside:
        return "table"
    if found := _TRACK_BY_SUFFIX.get(source.suffix):
        return found
    if given.words is not None or remembered.format == "text":
        return "text"
    for candidate, start in _BY_START.items():
        if re.match(start, source.head):
            return candidate
    if remembered.format in TRACKS:
        return "table" if "," in source.head.partition("\n")[0] else remembered.format
    body = re.sub(r"(?m)^#.*", "", source.head)
    are_numbers = [bool(_NUMBER.fullmatch(token)) for token in re.findall(r"[^\s,;\[\]]+", body)[:1000]]
    if remembered.format == "table" and not all(are_numbers[:2]):
        return "table"
    if given.lines and not re.search(r"\S[ \t,;]+\S", body):
        return "text"  # Lines such as 1101 are sequences of digits, not of one number each.
    if remembered.format == "numbers" or sum(are_numbers) > max(len(are_numbers) / 2, 1):
        return "numbers"
    return "text"


def read_text(path: Paths, *, words: bool = False, lines: bool = False, encoding: str = "utf-8") -> Dataset:
    """Read a text by character, or by `words` between white space; whole, or with `lines` as sequences."""
    return read_data(path, Reading("text", encoding, words, lines))


def read_fasta(path: Paths, *, molecule: Molecule | None = None, encoding: str = "utf-8") -> Dataset:
    """Read each record as a sequence, in upper case. Gaps and ambiguity codes are missing."""
    return read_data(path, Reading("fasta", encoding, molecule=molecule))


def read_table(
    path: Paths,
    columns: str | Sequence[str] | None = None,
    *,
    group: str | None = None,
    order_by: str | None = None,
    kinds: Sequence[Kind] = ("auto",),
    **settings: Any,
) -> Dataset:
    """Read columns of CSV, TSV, Parquet, JSON Lines or a workbook, with a sequence for each `group`.

    `kinds` says of each column whether it holds "numbers" or "labels". `settings` are further fields of
    `Reading`: `all_columns`, `exclude`, `sheet`, `header_rows`, `decimal`, `date_format`, `missing` and
    `encoding`.
    """
    settings |= {"format": "table", "columns": columns, "group": group, "order_by": order_by}
    return read_data(path, Reading.of(settings), kinds=kinds)


def read_numbers(
    path: Paths,
    *,
    lines: bool | None = None,
    vectors: bool | None = None,
    decimal: Decimal | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read a bare list of numbers; with `lines`, each line is a sequence, and with `vectors` a step."""
    return read_data(path, Reading("numbers", encoding, lines=lines, vectors=vectors, decimal=decimal))


def read_npy(path: Paths, *, lines: bool | None = None, vectors: bool | None = None) -> Dataset:
    """Read `[T]`, `[T, D]` reals, `[B, T]` with `lines`, or `[B, T, D]`. Nothing is ever unpickled."""
    return read_data(path, Reading("npy", lines=lines, vectors=vectors))
