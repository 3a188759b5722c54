"""Text, by character or by word, whole or one sequence a line."""

from dataclasses import replace

import numpy as np

from hmmfix.alphabet import Alphabet
from hmmfix.io.column import Column, count_codes, recode
from hmmfix.io.dataset import Dataset
from hmmfix.io.reading import Reading
from hmmfix.io.source import Source


def read(source: Source, reading: Reading) -> Dataset:
    column, lengths = (_words if reading.words else _characters)(source.prose(), bool(reading.lines))
    filled = np.flatnonzero(lengths)
    names = (filled + 1).astype(str).tolist() if reading.lines else [source.stem]
    reading = replace(reading, format="text", words=bool(reading.words), lines=bool(reading.lines))
    return Dataset(source.name, (column,), lengths[filled], names, reading)


def _characters(text: str, by_line: bool) -> tuple[Column, np.ndarray]:
    # In a text of one line, the line end is the editor's and not part of the data.
    if "\n" not in (trimmed := text.rstrip("\n")):
        text = trimmed
    encoding, dtype = ("ascii", np.uint8) if text.isascii() else ("utf-32-le", np.uint32)
    points = np.frombuffer(text.encode(encoding), dtype)
    lengths = np.array([len(points)])
    if by_line:
        is_end = points == ord("\n")
        lengths = np.diff(np.flatnonzero(is_end), prepend=-1, append=len(points)) - 1
        points = points[~is_end]
    is_present = count_codes(points, int(points.max(initial=0)) + 1) > 0
    alphabet = Alphabet(map(chr, np.flatnonzero(is_present)))
    return Column("character", recode(points, np.cumsum(is_present) - 1), alphabet), lengths


def _words(text: str, by_line: bool) -> tuple[Column, np.ndarray]:
    from hmmfix.io.read import cells

    words, lengths = cells.split(text, r"[\s\pZ]+")
    return cells.labels("word", words), lengths if by_line else lengths.sum(keepdims=True)
