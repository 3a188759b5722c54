"""The public readers. Each takes a path, or "-" for standard input, gzipped or not."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hmmfix.io.dataset import Dataset
from hmmfix.io.reading import Decimal, Format, Kind, Molecule, Reading
from hmmfix.io.source import Source
from hmmfix.storage import PathLike

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".fa", ".fasta", ".fna", ".faa", ".ffn", ".fas"), "fasta"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
}
_BY_SIGNATURE: dict[bytes, Format] = {b"PAR1": "table", b"\x93NUM": "npy"}
# These would decode as text, or ask for an encoding, and be fitted a character at a time.
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".json", ".jsonl"), "save the table as CSV"),
    **dict.fromkeys((".fq", ".fastq", ".gb", ".gbk"), "convert it to FASTA"),
    **dict.fromkeys((".zip", ".bz2", ".xz", ".zst", ".npz"), "unpack it"),
    ".safetensors": "it is a model, and a data file belongs here",
}
# A quoted email also opens with ">", but goes on in words.
_FASTA = re.compile(r"\s*(>.*\n\s*)+([A-Za-z*.-]+|[A-Z *-]+|[acgtun ]+)[ \t]*(\n|$)")
# Long runs of digits, and those that start with 0, are strings of symbols such as rolls of a die.
_NUMBER = re.compile(r"[-+\u2212]?(0|[1-9]\d{0,14})?(\.\d+)?(?<=\d)\.?(e[-+]?\d+)?|nan?", re.IGNORECASE)


def read_data(
    path: PathLike | Source,
    reading: Reading = Reading(),  # noqa: B008
    *,
    remembered: Reading = Reading(),  # noqa: B008
    kinds: Sequence[Kind] = ("auto",),
) -> Dataset:
    """Read a file of any format, with `remembered` settings where `reading` and the file leave them open."""
    source = path if isinstance(path, Source) else Source(path, reading.over(remembered).encoding)
    found = reading.format or _format(source, reading, remembered)
    if found != "table" and (reading.columns or reading.group or reading.order_by):
        raise ValueError(
            f"--column, --group and --order-by are for tables, but {source.name} is read as {found}"
        )
    if found in ("table", "fasta") and (reading.words or reading.lines):
        raise ValueError(f"--words and --lines are for text, but {source.name} is read as {found}")
    reading = replace(reading.over(remembered), format=found)
    # Each format's library loads only when a file needs it.
    if found == "text":
        from hmmfix.io.read import text

        return text.read(source, reading)
    if found == "fasta":
        from hmmfix.io.read import records

        return records.read(source, reading)
    from hmmfix.io.read import arrays, table

    readers = {"table": table.read, "numbers": arrays.read_list, "npy": arrays.read_npy}
    return readers[found](source, reading, kinds)


def _format(source: Source, given: Reading, remembered: Reading) -> Format:
    if source.suffix in _UNREAD:
        raise ValueError(f"hmmfix does not read {source.name} as data: {_UNREAD[source.suffix]}")
    if found := _BY_SIGNATURE.get(source.signature) or _BY_SUFFIX.get(source.suffix):
        return found
    if source.suffix in (".parquet", ".npy"):
        raise ValueError(f"{source.name} is damaged: it does not begin as a {source.suffix} file does")
    if given.columns or given.group or given.order_by:
        return "table"
    if given.words is not None or remembered.format == "text":
        return "text"
    if _FASTA.match(source.head):
        return "fasta"
    body = re.sub(r"(?m)^#.*", "", source.head)
    are_numbers = [bool(_NUMBER.fullmatch(token)) for token in re.findall(r"[^\s,;\[\]]+", body)[:1000]]
    if remembered.format == "table" and not all(are_numbers[:2]):
        return "table"
    if given.lines and not re.search(r"\S[ \t,;]+\S", body):
        return "text"  # Lines such as 1101 are sequences of digits, not of one number each.
    if remembered.format == "numbers" or sum(are_numbers) > max(len(are_numbers) / 2, 1):
        return "numbers"
    return "text"


def read_text(
    path: PathLike, *, words: bool = False, lines: bool = False, encoding: str = "utf-8"
) -> Dataset:
    """Read a text by character, or by `words` between white space; whole, or with `lines` as sequences."""
    return read_data(path, Reading("text", encoding, words, lines))


def read_fasta(path: PathLike, *, molecule: Molecule | None = None, encoding: str = "utf-8") -> Dataset:
    """Read each record as a sequence, in upper case. Among nucleotides, ambiguity codes are missing."""
    return read_data(path, Reading("fasta", encoding, molecule=molecule))


def read_table(
    path: PathLike,
    columns: str | Sequence[str] | None = None,
    *,
    group: str | None = None,
    order_by: str | None = None,
    kinds: Sequence[Kind] = ("auto",),
    **settings: Any,
) -> Dataset:
    """Read columns of a CSV, TSV or Parquet file, with a sequence for each value of `group`.

    `kinds` says of each column whether it holds "numbers" or "labels". `settings` are further fields of
    `Reading`: `decimal`, `date_format`, `missing` and `encoding`.
    """
    settings |= {"format": "table", "columns": columns, "group": group, "order_by": order_by}
    return read_data(path, Reading.of(settings), kinds=kinds)


def read_numbers(
    path: PathLike,
    *,
    lines: bool | None = None,
    vectors: bool | None = None,
    decimal: Decimal | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Read a bare list of numbers; with `lines`, each line is a sequence, and with `vectors` a step."""
    return read_data(path, Reading("numbers", encoding, lines=lines, vectors=vectors, decimal=decimal))


def read_npy(path: PathLike, *, lines: bool | None = None, vectors: bool | None = None) -> Dataset:
    """Read `[T]`, `[T, D]` reals, `[B, T]` with `lines`, or `[B, T, D]`. Nothing is ever unpickled."""
    return read_data(path, Reading("npy", lines=lines, vectors=vectors))
