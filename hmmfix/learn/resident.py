"""Where a round of mini-batches runs. An accelerator keeps the candidates, and the host waits once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from hmmfix import backend
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import lane_groups
from hmmfix.learn.device_passes import Held

Round = Callable[[Candidates], tuple[Candidates, np.ndarray]]


class Rounds(NamedTuple):
    batch_sizes: np.ndarray  # The windows in each update.
    is_on_device: bool

    def placed[T](self, arrays: T) -> T:
        """Put arrays where the rounds run."""
        with backend.eagerly():
            return jax.device_put(arrays) if self.is_on_device else arrays

    def run(self, play: Round, candidates: Candidates, lanes: int) -> tuple[Candidates, np.ndarray]:
        """Run one round. On a device there are always `lanes` candidates, so that one shape compiles."""
        if not self.is_on_device:
            return play(candidates)
        count = len(candidates.theta)
        with backend.eagerly():
            sent = jax.device_put(candidates.take(lane_groups(count, lanes)[0]))
            held = Held(sent.messages, int(self.batch_sizes.max()))
            played, totals = play(sent._replace(messages=held))
            found = played._replace(messages=held.messages), totals  # type: ignore[arg-type]
            return jax.tree.map(lambda array: np.array(array)[:count], found)
