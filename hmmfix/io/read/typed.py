"""A sequence typed on the command line, read as the model's own files would be."""

import unicodedata

import numpy as np

from hmmfix.io.column import Column
from hmmfix.io.dataset import Dataset
from hmmfix.io.read.for_model import read_for
from hmmfix.io.reading import RECORDS, Reading
from hmmfix.io.source import Source
from hmmfix.model import HMM

_NAME = "--text"


def read_typed(model: HMM, remembered: Reading, text: str, unknown_as_missing: bool = False) -> np.ndarray:
    """Return the model's symbols or numbers for letters, labels or numbers typed as one string."""
    alphabet = model.alphabet
    if not text:
        return np.empty((0, *model.emission.event_shape), np.int32)
    if remembered.format in RECORDS:
        source = Source(_NAME, content=f">1\n{text}".encode())
        data = read_for(model, source, Reading("fasta", molecule=remembered.molecule), Reading())
    elif alphabet is None:
        # Semicolons part the steps of a model of several columns.
        source = Source(_NAME, content=text.replace(";", "\n").encode())
        lines = None if model.emission.event_shape else False
        try:
            data = read_for(model, source, Reading("numbers", lines=lines), Reading())
        except ValueError as error:  # The advice for a file is of flags that a typed text does not have.
            cause = str(error).partition("; ")[0]
            raise ValueError(f"{cause}; write numbers like 1234.5, with spaces between") from error
    else:
        labels = _labels(unicodedata.normalize("NFC", text), model, remembered)
        column = Column.of_labels("symbol", np.arange(len(labels)), labels)
        data = Dataset(_NAME, (column,), np.array([len(labels)]), [_NAME], Reading())
    return data.match(model, unknown_as_missing).values


def _labels(text: str, model: HMM, remembered: Reading) -> list[str]:
    alphabet = model.alphabet
    assert alphabet is not None
    if remembered.format == "text" or remembered.format is None:
        by_word = not alphabet.is_characters if remembered.words is None else remembered.words
        return text.split() if by_word else list(text)
    # A table's labels may hold spaces, so commas part them too.
    if text.strip() in alphabet:
        return [text.strip()]
    if "," in text and "," not in alphabet:
        return [label.strip() for label in text.split(",")]
    return list("".join(text.split())) if alphabet.is_characters else text.split()
