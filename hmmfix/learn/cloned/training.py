"""Stepwise EM for a cloned model, on streams that each advance by a few steps an update.

Some streams run through the text. The others are drawn from its Kneser-Ney model, and so act as a prior that
gives the clones that model's back-off to shorter contexts. The more there is to learn, the more are drawn.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from hmmfix import backend, memory
from hmmfix.learn import tuning
from hmmfix.learn.cloned import steps
from hmmfix.learn.cloned.design import MARKS, design
from hmmfix.learn.cloned.kneser_ney import KneserNey, Level, levels
from hmmfix.learn.cloned.start import guess_clones
from hmmfix.learn.cloned.steps import Layout, Steps, Tables
from hmmfix.sizes import round_up
from hmmfix.threads import thread_count

# A fixed number, so that a seed gives the same model however many cores there are.
_SHARDS = 2


class Shard(NamedTuple):
    """A share of the streams, with the running counts that they have given."""

    counts: Tables
    beliefs: PyTree
    ahead: np.ndarray  # The symbols that the drawn streams have looked ahead to,
    contexts: np.ndarray  # and the prior's node after those.


def _grams(text: np.ndarray) -> list[Level]:
    """Return the n-grams up to the length at which longer ones would add little."""
    found, (least, most) = [], tuning.ORDERS
    for order, level in enumerate(levels(text), 1):
        found.append(level)
        if order == most or (order >= least and len(level.first_place) >= tuning.DISTINCT_GRAMS * len(text)):
            break
    return found


def _sample(text: np.ndarray) -> np.ndarray:
    """Return a long text's evenly spaced passages, or all of a short one."""
    if len(text) <= tuning.CLONED_SAMPLE:
        return text.astype(np.int64)
    starts, length = np.arange(256) * (len(text) // 256), tuning.CLONED_SAMPLE // 256
    return text[starts[:, None] + np.arange(length)].ravel().astype(np.int64)


class Training:
    """All that follows from the text and the seed. `text` is a ring that holds the marks of `design`."""

    def __init__(
        self,
        text: np.ndarray,
        num_symbols: int,
        unknown: int | None,
        states: int,
        seed: int,
        most: int | None,
    ) -> None:
        self.text, self.seed, self.unknown, rng = text, seed, unknown, np.random.default_rng(seed)
        self.is_rare = np.bincount(text, minlength=num_symbols + MARKS) == 1
        self.is_rare[num_symbols:] = False
        self._sample = self._with_unknowns(rng, _sample(text))
        self.design = design(rng, self._sample, num_symbols, states)
        self.layout, width = Layout.of(self.design), self.design.clones.width
        # The training's tables, and then the model's.
        size = 4 * (_SHARDS + 6) * self.design.num_blocks * width**2
        memory.require(size, f"fitting {states:,} states, {width:,} to a group", "use fewer states")
        self._grams = _grams(self._sample)
        self.prior = KneserNey(self._sample, num_symbols + MARKS, self._grams)

        worth = tuning.DRAWN_A_MOVE * states * width
        drawn = min(worth / (worth + len(text)), tuning.MOST_DRAWN)
        wanted = round_up(1 + len(text) // (tuning.CLONED_BATCHES_A_PASS * tuning.CLONED_STEPS), 1)
        self.rows = int(np.clip(wanted, 32, tuning.CLONED_STREAMS)) // _SHARDS
        # Of a shard's streams, those that run through the text.
        self.read = self.rows - int(drawn * self.rows)
        self.a_pass = len(text) / (_SHARDS * self.read * tuning.CLONED_STEPS)
        symbols = max(tuning.CLONED_SYMBOLS_A_STATE * states, tuning.CLONED_LEAST_SYMBOLS)
        updates = np.clip(symbols / (_SHARDS * self.rows * tuning.CLONED_STEPS), *tuning.CLONED_UPDATES)
        self.updates = int(min(max(updates, 3 * self.a_pass), most or np.inf))

    def _with_unknowns(self, rng: np.random.Generator, symbols: np.ndarray) -> np.ndarray:
        """Let symbols that were seen once stand in for those never seen, as Good and Turing would."""
        if self.unknown is None:
            return symbols
        is_hidden = self.is_rare[symbols] & (rng.random(symbols.shape) < tuning.UNKNOWN_SHARE)
        return np.where(is_hidden, self.unknown, symbols)

    def start(self) -> list[Shard]:
        rng, shape = np.random.default_rng([self.seed, 1]), (self.rows, self.design.clones.width)
        slots = guess_clones(rng, self._sample, self._grams, self.design)
        weight = len(self.text) / len(slots) / _SHARDS
        counts, shards = steps.count_path(self.design, self._sample, slots, weight), []
        for _ in range(_SHARDS):
            drawn = self._draw(rng, np.zeros(self.rows - self.read, np.int64), tuning.CLONED_LOOKAHEAD + 1)
            # Every group has a first clone.
            shards.append(Shard(counts, np.eye(1, shape[1], dtype=np.float32).repeat(shape[0], 0), *drawn))
        return shards

    def _draw(
        self, rng: np.random.Generator, contexts: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        symbols = np.empty((length, len(contexts)), np.int32)
        for step in symbols:
            step[:], contexts = self.prior.draw(rng, contexts)
        return symbols, contexts

    def maximise(self, shards: list[Shard], spent: Tables | None = None) -> Tables:
        # The first call gets tables to spend too, so that all calls share one program.
        spent = spent or jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), shards[0].counts)
        return steps.maximise([shard.counts for shard in shards], self.layout, spent)

    def update(self, number: int, shards: list[Shard], tables: Tables) -> tuple[list[Shard], Tables, float]:
        """Take an update, which uses up the arguments' memory. Also return the loss on the text before it."""
        length, left, device = tuning.CLONED_STEPS, 1 - number / self.updates, jax.default_device.value
        # The last weights average over a few passes, which is all that the text has to tell.
        weight = max(tuning.CLONED_FIRST_WEIGHT * left**1.5, 1 / (tuning.CLONED_MEMORY * self.a_pass))
        weight = min(weight, tuning.CLONED_MOST_WEIGHT)
        worth = weight * len(self.text) / (_SHARDS * self.rows * length)

        def advance(index: int, shard: Shard) -> tuple[Shard, float]:
            rng = np.random.default_rng([self.seed, 2, number, index])
            origins = (index * self.read + np.arange(self.read)) * len(self.text) // (_SHARDS * self.read)
            places = origins + number * length + np.arange(length + len(shard.ahead))[:, None]
            drawn, contexts = self._draw(rng, shard.contexts, length)
            drawn = np.vstack([shard.ahead, drawn])
            symbols = np.hstack([self._with_unknowns(rng, self.text.take(places, mode="wrap")), drawn])
            # Like dropout, this lets a clone learn from steps that a like one would have had to itself.
            last = tuning.LAST_HANDICAP * (1 - self.read / self.rows)
            spread = last + (tuning.CLONED_HANDICAP - last) * left
            handicaps = np.exp(spread * rng.standard_normal(shard.beliefs.shape, np.float32) - spread**2 / 2)
            given = (Steps.of(self.design, symbols, length), shard.beliefs, handicaps)
            with jax.default_device(device), backend.eagerly():
                found = steps.expect(shard.counts, tables, *given, np.float32(1 - weight), np.float32(worth))
            loss = -np.asarray(found[2])[: self.read].mean() / length
            return Shard(found[0], found[1], drawn[length:], contexts), float(loss)

        with ThreadPoolExecutor(min(_SHARDS, thread_count())) as pool:
            advanced, losses = zip(*pool.map(advance, range(_SHARDS), shards), strict=True)
        return list(advanced), self.maximise(list(advanced), tables), float(np.mean(losses))
