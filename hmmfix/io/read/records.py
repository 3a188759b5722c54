"""FASTA files of nucleotides or proteins, held at one byte a letter."""

import re
import string
from dataclasses import replace

import numpy as np
from Bio.SeqIO.FastaIO import SimpleFastaParser

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.io.column import Column, count_codes
from hmmfix.io.dataset import Dataset
from hmmfix.io.reading import Molecule, Reading
from hmmfix.io.source import Source

_GAPS = "-."
_AMBIGUOUS = "NRYSWKMBDHVX"
_INVALID = -2


def read(source: Source, reading: Reading) -> Dataset:
    names, lengths, letters = _records(source)
    by_byte = count_codes(np.frombuffer(letters, np.uint8), 256)
    counts = {c: int(by_byte[ord(c)] + by_byte[ord(c.lower())]) for c in string.ascii_uppercase}
    molecule = reading.molecule or _molecule(counts)
    if molecule == "nucleotide":
        alphabet = Alphabet("ACGU" if counts["U"] > counts["T"] else "ACGT")
        codes = dict(A=0, C=1, G=2, T=3, U=3) | dict.fromkeys(_AMBIGUOUS, MISSING)
    else:
        alphabet = Alphabet([c for c in counts if counts[c]] + ["*"] * bool(by_byte[ord("*")]))
        codes = {letter: code for code, letter in enumerate(alphabet.labels)}
    table = np.full(256, _INVALID, np.int8)
    for letter, code in (codes | dict.fromkeys(_GAPS, MISSING)).items():
        table[[ord(letter), ord(letter.lower())]] = code

    values = np.frombuffer(letters.translate(table.tobytes()), np.int8)
    column = Column("base" if molecule == "nucleotide" else "residue", values, alphabet)
    reading = replace(reading, format="fasta", molecule=molecule)
    data = Dataset(source.name, (column,), np.array(lengths, np.int64), names, reading)
    if by_byte[table == _INVALID].any():
        step = int(values.argmin())
        found = letters[step : step + 4].decode(errors="ignore")[0]
        hint = "; for amino acids, pass --molecule protein" * (found in string.ascii_letters)
        raise ValueError(f"{data.place(step)}: {found!r} is not a letter of a {molecule} sequence{hint}")
    return data


def _records(source: Source) -> tuple[list[str], list[int], bytearray]:
    # The parser would pass over anything that stands before the first record.
    if source.head.strip() and not re.match(r"(\s*\n)?>", source.head):
        raise ValueError(f"{source.name} is not FASTA: it must begin with '>' and a record's name")
    names: list[str] = []
    lengths, letters = [], bytearray()
    with source.lines() as file:
        for title, sequence in SimpleFastaParser(file):
            names.append(title.split(maxsplit=1)[0] if title else str(len(names) + 1))
            before = len(letters)
            for start in range(0, len(sequence), 1 << 24):
                letters += sequence[start : start + (1 << 24)].replace("\t", "").encode()
            lengths.append(len(letters) - before)
    return names, lengths, letters


def _molecule(counts: dict[str, int]) -> Molecule:
    """A few stray letters among bases are a mistake to name, and do not make a protein."""
    total = sum(counts.values())
    is_all_iupac = sum(counts[letter] for letter in "ACGTU" + _AMBIGUOUS) == total
    is_mostly_bases = sum(counts[letter] for letter in "ACGTUN") >= 0.9 * total
    return "nucleotide" if is_all_iupac or is_mostly_bases else "protein"
