"""The models and data of the grid."""

import functools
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


# Each kind of data, with the range of its states and the family that emits.
KINDS = [
    ("batch", 2, 5, "categorical"),
    ("batch", 6, 15, "gaussian"),
    ("batch", 6, 15, "categorical"),
    ("batch", 16, 63, "categorical"),
    ("batch", 64, 400, "categorical"),
    ("batch", 3, 12, "gamma"),
    ("long", 2, 5, "gaussian"),
    ("long", 6, 40, "categorical"),
    ("long", 3, 12, "negative-binomial"),
    ("sticky batch", 2, 8, "gaussian"),
    ("sticky long", 2, 8, "categorical"),
    ("genome-like", 2, 2, "categorical"),
    ("ragged", 3, 30, "categorical"),
]


def shapes(seed):
    """Draw a shape and a family of each kind, so that no constant can be fitted to the grid."""
    rng, drawn = np.random.default_rng(seed), []

    def between(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    for name, fewest, most, family in KINDS:
        states = between(fewest, most)
        size = between(400_000, 1_200_000) * 32 // max(states, 32)
        steps = between(300, 3000) if "batch" in name or name == "ragged" else size
        symbols = 4 if name == "genome-like" else between(2, 100)
        drawn.append((Shape(name, states, symbols, size // steps, steps), family))
    return [*drawn, *((Shape("tiny", 4, 4, 1, 100), family) for family in ("categorical", "gaussian"))]


class Case(NamedTuple):
    model: hf.HMM
    sequences: list[np.ndarray]

    @property
    def is_gaussian(self):
        return isinstance(self.model.emission, hf.Gaussian)

    @property
    def is_classic(self):
        """Whether the peers have the family built in. dynamax can be handed any log-densities."""
        return isinstance(self.model.emission, hf.Gaussian | hf.Categorical)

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
    transition = rng.dirichlet(np.ones(d), d)
    if "sticky" in shape.name:
        transition = 0.999 * np.eye(d) + 0.001 * transition
    if family == "gaussian":
        emission = hf.Gaussian(rng.normal(0, 2, d), rng.uniform(0.5, 2, d))
    elif family == "gamma":
        emission = hf.Gamma(rng.uniform(1, 9, d), rng.uniform(0.5, 2, d))
    elif family == "negative-binomial":
        emission = hf.NegativeBinomial(rng.uniform(1, 60, d), rng.uniform(2, 20, d))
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
    sequences = [each.astype(np.float32) if each.dtype.kind == "f" else each for each in sequences]
    if shape.name == "ragged":
        lengths = [shape.steps, *rng.integers(2, shape.steps, shape.sequences - 1)]
        sequences = [sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)]
    return Case(model, sequences)
