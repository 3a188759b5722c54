"""Reading a file as a model needs it."""

import math

from hmmfix.io.dataset import Dataset
from hmmfix.io.matching import column_families
from hmmfix.io.read.formats import read_data
from hmmfix.io.reading import Kind, Reading
from hmmfix.io.source import Source
from hmmfix.model import HMM
from hmmfix.storage import PathLike


def implied_reading(model: HMM) -> Reading:
    """Return the settings that follow from a model alone."""
    names = model.emission.names
    words = None if model.alphabet is None else not model.alphabet.is_characters
    return Reading(words=words, vectors=math.prod(model.emission.event_shape) > 1, columns=names)


def read_for(model: HMM, path: PathLike | Source, reading: Reading, remembered: Reading) -> Dataset:
    """Read a file with labels in the columns where the model has an alphabet, and numbers in the others."""
    kinds: list[Kind] = [
        "labels" if getattr(family, "alphabet", None) else "numbers"
        for family in column_families(model.emission)
    ]
    return read_data(path, reading, remembered=remembered.over(implied_reading(model)), kinds=kinds)
