"""The models and data of the grid."""

import functools
from pydoc_data import topics
from typing import Any, NamedTuple

import jax
import numpy as np

import hmmfix as hf
from hmmfix.backend import on_cpu


class Shape(NamedTuple):
    name: str
    states: int
    symbols: int
    sequences: int
    steps: int


SHAPES = [
    *(
        Shape("batch", d, v, b, 1024)
        for d, v, b in [(2, 4, 1024), (4, 4, 1024), (16, 32, 1024), (64, 65, 256)]
    ),
    Shape("batch", 384, 65, 64, 1024),
    Shape("batch", 7, 19, 700, 900),
    Shape("batch", 45, 300, 333, 1100),
    Shape("sticky batch", 4, 4, 1024, 1000),
    *(Shape("long", d, v, 1, 10**6) for d, v in [(2, 4), (4, 4), (16, 32), (64, 65)]),
    Shape("long", 384, 65, 1, 10**5),
    Shape("long", 4, 4, 1, 10**7),
    Shape("sticky long", 3, 4, 1, 10**6),
    Shape("genome-like", 2, 4, 1, 10**6),
    Shape("left-to-right", 4, 4, 1, 10**6),
    Shape("English", 32, 0, 1, 400_000),
    *(Shape("ragged", d, v, 1000, 2000) for d, v in [(4, 4), (16, 32)]),
    Shape("tiny", 4, 4, 1, 100),
    *(Shape("wide batch", d, 65, b, 1024) for d, b in [(1024, 256), (4096, 128)]),  # Only when asked for.
]


class Case(NamedTuple):
    model: hf.HMM
    sequences: list[np.ndarray]

    @property
    def is_gaussian(self):
        return isinstance(self.model.emission, hf.Gaussian)

    @property
    def steps(self):
        return sum(map(len, self.sequences))

    @property
    def obs(self) -> Any:
        """The data as a user would hold it: an array if it is rectangular, on the device if that is a GPU."""
        if len({len(sequence) for sequence in self.sequences}) > 1:
            return self.sequences
        array = np.stack(self.sequences) if len(self.sequences) > 1 else self.sequences[0]
        return array if on_cpu() else jax.device_put(array)

    def first(self, steps):
        """The same model with only about this many steps of data."""
        count = max(1, steps // len(self.sequences[0]))
        return Case(self.model, [sequence[:steps] for sequence in self.sequences[:count]])


@functools.lru_cache(maxsize=1)
def build(shape, family):
    rng, d = np.random.default_rng(0), shape.states
    if shape.name == "English":
        text = "".join(topics.topics.values())[: shape.steps]
        model = hf.fit(text, d).model
        return Case(model.without_labels(), [model.alphabet.encode(text)])
    transition = rng.dirichlet(np.ones(d), d)
    if "sticky" in shape.name:
        transition = 0.999 * np.eye(d) + 0.001 * transition
    if family == "gaussian":
        emission = hf.Gaussian(rng.normal(0, 2, d), rng.uniform(0.5, 2, d))
    else:
        emission = hf.Categorical(rng.dirichlet(np.ones(shape.symbols), d))
    if shape.name == "genome-like":  # Long segments that differ a little, so the filter is slow to forget.
        transition = 0.9998 * np.eye(d) + 0.0002 / d
        emission = hf.Categorical([[0.27, 0.21, 0.2, 0.32], [0.25, 0.25, 0.3, 0.2]])
    initial = rng.dirichlet(np.ones(d))
    if shape.name == "left-to-right":
        initial, leaving = np.eye(d)[0], d / shape.steps * np.eye(d, k=1)
        transition = leaving + np.diag(1 - leaving.sum(1))
    model = hf.HMM(initial, transition, emission)
    with jax.default_device(jax.devices("cpu")[0]):
        sequences = list(np.array(hf.sample(0, model, shape.steps, shape.sequences).observations))
    if shape.name == "ragged":
        lengths = [shape.steps, *rng.integers(2, shape.steps, shape.sequences - 1)]
        sequences = [sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)]
    return Case(model, sequences)
