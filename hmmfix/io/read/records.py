"""FASTA, FASTQ and GenBank files of nucleotides or proteins, held at one byte a letter."""

import re
import string
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from Bio import BiopythonWarning, SeqIO
from Bio.SeqIO.FastaIO import SimpleFastaParser
from Bio.SeqIO.QualityIO import FastqGeneralIterator

from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.io.column import Column, count_codes
from hmmfix.io.dataset import Dataset
from hmmfix.io.reading import RECORDS, Molecule, Reading
from hmmfix.io.source import Source

_GAPS = "-."
_AMBIGUOUS_BASES = "NRYSWKMBDHVX"
_AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
_AMBIGUOUS_RESIDUES = "BJZX"
_RARE_RESIDUES = "OU*"
_BY_SUFFIX: dict[str, Molecule] = {
    ".faa": "protein",
    ".gp": "protein",
    ".fna": "nucleotide",
    ".ffn": "nucleotide",
}
_INVALID = -2


def read(source: Source, reading: Reading) -> Dataset:
    names, lengths, letters = _records(source, reading)
    by_byte = count_codes(np.frombuffer(letters, np.uint8), 256)
    counts = {c: int(by_byte[list({ord(c), ord(c.lower())})].sum()) for c in string.ascii_uppercase + "*"}
    molecule = reading.molecule or _BY_SUFFIX.get(source.suffix) or _molecule(source, counts)
    if molecule == "nucleotide":
        alphabet = Alphabet("ACGU" if counts["U"] > counts["T"] else "ACGT")
        codes = dict(A=0, C=1, G=2, T=3, U=3) | dict.fromkeys(_AMBIGUOUS_BASES, MISSING)
    else:
        alphabet = Alphabet([*_AMINO_ACIDS, *(letter for letter in _RARE_RESIDUES if counts[letter])])
        codes = {letter: code for code, letter in enumerate(alphabet.labels)}
        codes |= dict.fromkeys(_AMBIGUOUS_RESIDUES, MISSING)
    table = np.full(256, _INVALID, np.int8)
    for letter, code in (codes | dict.fromkeys(_GAPS, MISSING)).items():
        table[[ord(letter), ord(letter.lower())]] = code

    values = np.frombuffer(letters.translate(table.tobytes()), np.int8)
    column = Column("base" if molecule == "nucleotide" else "residue", values, alphabet)
    data = Dataset(
        source.name, (column,), np.array(lengths, np.int64), names, replace(reading, molecule=molecule)
    )
    if by_byte[table == _INVALID].any():
        step = int(values.argmin())
        found = letters[step : step + 4].decode(errors="ignore")[0]
        hint = "; for amino acids, pass --molecule protein" * (
            found.upper() in counts and not reading.molecule
        )
        raise ValueError(f"{data.place(step)}: {found!r} is not a letter of a {molecule} sequence{hint}")
    return data


def _fastq(file: IO[str]) -> Iterator[tuple[str, str]]:
    return ((title, sequence) for title, sequence, _ in FastqGeneralIterator(file))


def _genbank(file: IO[str]) -> Iterator[tuple[str, str]]:
    for record in SeqIO.parse(file, "genbank"):
        yield record.id if re.match(r"\w", record.id) else record.name, str(record.seq)


_PARSERS = {"fasta": SimpleFastaParser, "fastq": _fastq, "genbank": _genbank}


def _records(source: Source, reading: Reading) -> tuple[list[str], list[int], bytearray]:
    # The parser would pass over anything that stands before the first record.
    if reading.format == "fasta" and source.head.strip() and not re.match(r"(\s*\n)?>", source.head):
        raise ValueError(f"{source.name} is not FASTA: it must begin with '>' and a record's name")
    found = reading.format or "fasta"
    names: list[str] = []
    lengths, letters = [], bytearray()
    with source.lines() as file, warnings.catch_warnings():
        # Biopython only warns of a sequence that is cut short. Its other warnings are about annotations.
        warnings.simplefilter("ignore", BiopythonWarning)
        warnings.filterwarnings("error", "Premature end of file|Expected sequence length")
        try:
            for title, sequence in _PARSERS[found](file):
                names.append(title.split(maxsplit=1)[0] if title else str(len(names) + 1))
                before = len(letters)
                for start in range(0, len(sequence), 1 << 24):
                    letters += sequence[start : start + (1 << 24)].replace("\t", "").encode()
                lengths.append(len(letters) - before)
        except UnicodeError:
            raise  # The source says which flag mends it.
        except (ValueError, IndexError, AssertionError, BiopythonWarning) as error:
            raise ValueError(
                f"{source.name}, record {len(names) + 1} is not {RECORDS[found]}: {error}"
            ) from error
    return names, lengths, letters


def _molecule(source: Source, counts: dict[str, int]) -> Molecule:
    """A few stray letters among bases are a mistake to name, and do not make a protein."""
    total, bases = sum(counts.values()), sum(counts[letter] for letter in "ACGTUN")
    is_all_iupac = sum(counts[letter] for letter in "ACGTU" + _AMBIGUOUS_BASES) == total
    if is_all_iupac and bases + counts["X"] < 0.75 * total:
        raise ValueError(
            f"the letters of {source.name} may be amino acids or ambiguous bases: "
            "pass --molecule protein or --molecule nucleotide"
        )
    return "nucleotide" if is_all_iupac or bases >= 0.9 * total else "protein"
