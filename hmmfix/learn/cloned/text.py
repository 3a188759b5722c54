"""The observations of a cloned fit as one ring of symbols, and the model that its tables stand for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hmmfix import engine
from hmmfix.data.batch import Batch
from hmmfix.emissions.clustered import Clustered
from hmmfix.learn import tuning
from hmmfix.learn.cloned.design import MARKS, Design
from hmmfix.learn.cloned.steps import Tables
from hmmfix.learn.settings import Settings
from hmmfix.learn.template import template_for
from hmmfix.model import HMM
from hmmfix.transitions.cloned import Cloned


class Text:
    """In `ring`, a mark comes before each sequence, and another stands for each run of missing symbols."""

    def __init__(
        self, obs: Any, lengths: Any, settings: Settings, restrict: Callable[[Batch], Batch] | None = None
    ) -> None:
        one_state = replace(settings, num_states=1, structure=None, emission="categorical")
        obs, self.template = template_for(obs, lengths, one_state)
        if (symbols := self.template.emission.as_categorical()) is None:
            raise ValueError('structure="cloned" takes one column of symbols')
        self.settings, self.num_symbols, self.alphabet = settings, symbols.num_symbols, symbols.alphabet
        self.whole_batch = engine.read(self.template, obs, lengths)._replace(wants_jax=False)
        self.batch = restrict(self.whole_batch) if restrict else self.whole_batch
        engine.total_log_likelihood(self.template, self.batch)  # It refuses a value that is no symbol.

        gap, start = range(self.num_symbols, self.num_symbols + MARKS)
        steps, sizes = self.batch.steps(), np.concatenate([group.lengths for group in self.batch.groups])
        ring = np.where(steps >= 0, steps, np.int32(gap)).astype(np.int32)
        ring = np.insert(ring, (sizes.cumsum() - sizes)[sizes > 0], start)
        self.ring = ring[(ring != gap) | (np.roll(ring, 1) != gap)]
        self.num_observations = int((ring < gap).sum())
        if settings.num_states > max(self.num_observations, tuning.MANY_STATES):
            raise ValueError(
                f"num_states is {settings.num_states:,}, but obs has only {self.num_observations:,} symbols"
            )

    @property
    def unknown(self) -> int | None:
        alphabet = self.alphabet
        return alphabet.labels.index(alphabet.unknown) if alphabet and alphabet.unknown else None

    def model(self, design: Design, tables: Tables) -> HMM:
        """Return the model of the symbols alone. The moves out of the start mark are its initial law."""
        emit, leave, blocks = map(np.asarray, tables)
        group, slot = design.clones.group[:-MARKS], design.clones.slot[:-MARKS]
        sizes, clusters = design.clones.sizes[:-MARKS], design.symbols
        kept, block_of = np.unique(design.block_of[:-MARKS, :-MARKS], return_inverse=True)
        leaving = _normalised(leave[group, :-MARKS, slot])
        within = blocks[kept]
        within /= within.sum(2, keepdims=True, dtype=np.float64).astype(np.float32)
        dynamics = Cloned(sizes, leaving, within, block_of.reshape(len(sizes), -1))
        initial = _normalised(leave[-1, group, 0] * blocks[design.block_of[-1, group], 0, slot])
        shares = _normalised(emit[clusters.members[group], slot[:, None]] * clusters.is_filled[group])
        return HMM(initial, dynamics, Clustered(sizes, clusters.group[:-MARKS], shares, self.alphabet))


def num_parameters(design: Design) -> int:
    """Count the free probabilities of the model. All rows of a shared block are alike."""
    sizes, symbols = design.clones.sizes[:-MARKS], design.symbols.sizes[:-MARKS]
    is_own = design.block_of[:-MARKS, :-MARKS] >= design.clones.count
    rows = sizes @ is_own + ~is_own.all(0)
    return int(sizes.sum() * len(sizes) - 1 + rows @ (sizes - 1) + sizes @ (symbols - 1))


def _normalised(values: np.ndarray) -> np.ndarray:
    return values / values.sum(-1, keepdims=True, dtype=np.float64)
