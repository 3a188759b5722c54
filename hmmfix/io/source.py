"""A file or standard input, gzipped or not."""

import gzip
import io
import os
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

from hmmfix.storage import PathLike

STDIN = "-"
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson")
HEAD_SIZE = 1 << 16


def suffix_of(path: PathLike) -> str:
    """Return the ending that tells a file's format, in lower case and without .gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


class Source:
    """Bytes that can be read more than once, so a reader may look at the start before it parses."""

    def __init__(self, path: PathLike, encoding: str | None = None, content: bytes | None = None) -> None:
        self.path, self.encoding = Path(path), encoding or "utf-8"
        self.name = "standard input" if path == STDIN else os.fspath(path)
        self.stem = "stdin" if path == STDIN else Path(self.path.name.removesuffix(".gz")).stem
        self.suffix = suffix_of(path)
        self._content = content
        if content is not None:
            return
        if path == STDIN:
            self._content = sys.stdin.buffer.read()
        elif not self.path.exists():
            raise FileNotFoundError(f"no such file: {path}")
        elif self.path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, not a file")
        elif not self.path.is_file():
            self._content = self.path.read_bytes()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Open the uncompressed bytes."""
        with self.path.open("rb") if self._content is None else io.BytesIO(self._content) as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            try:
                yield gzip.open(file) if is_gzip else file  # type: ignore[misc]  # noqa: SIM115
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise ValueError(f"{self.name} is damaged or cut short ({error})") from error

    @contextmanager
    def lines(self) -> Iterator[IO[str]]:
        """Open the text, past any byte-order mark, with every kind of line end read as a newline."""
        with self.binary() as file:
            try:
                text = io.TextIOWrapper(file, self.encoding)
            except LookupError as error:
                raise ValueError(f"--encoding: there is no text encoding {self.encoding!r}") from error
            try:
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
            except UnicodeError as error:
                raise ValueError(
                    f"{self.name} is not {self.encoding} text: name its --encoding, such as cp1252 or utf-16"
                ) from error

    def text(self) -> str:
        with self.lines() as file:
            return file.read()

    def prose(self) -> str:
        """Return text to model, with an accent as one character whether typed on macOS or elsewhere."""
        text = self.text()
        if "\0" in text:
            raise ValueError(
                f"{self.name} holds NUL bytes: if it is text, name its --encoding, such as utf-16-le"
            )
        return unicodedata.normalize("NFC", text)

    @cached_property
    def signature(self) -> bytes:
        """The first bytes, by which binary formats name themselves."""
        with self.binary() as file:
            return file.read(4)

    @cached_property
    def head(self) -> str:
        """The first lines of the text."""
        with self.lines() as file:
            return file.read(HEAD_SIZE)


def read_string(path: PathLike, encoding: str | None = None) -> str:
    """Return the whole text of a file, or of standard input for "-"."""
    return Source(path, encoding).prose()
