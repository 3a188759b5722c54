"""Keeping candidates on an accelerator: through a round of mini-batches, or from cycle to cycle of EM."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from hmmfix import backend
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import lane_groups
from hmmfix.learn.device_passes import Held
from hmmfix.learn.runner import Run

Round = Callable[[Candidates], tuple[Candidates, np.ndarray]]
# Each has the rows that it stands for, and those candidates on the device.
type _Batches = list[tuple[np.ndarray, Candidates]]
# All that a race looks at.
_SCORES = ("log_likelihood", "objective", "collapses", "gains", "iterations", "converged")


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


class Kept:
    """A run's candidates, which a device holds in batches of `lanes`. Each cycle brings back their scores.

    Until `bring_back`, the run's copies of their parameters are out of date, unless it `reads_models`.
    """

    def __init__(self, run: Run, cycle: Callable[..., Candidates], lanes: int) -> None:
        self._run, self._cycle, self._lanes = run, cycle, lanes
        self._batches: _Batches = []

    def advanced(self, rows: np.ndarray) -> Candidates:
        """Return the candidates after a cycle of these rows."""
        run, groups = self._run, [rows[at] for at in lane_groups(len(rows), self._lanes)]
        held = [row for index, _ in self._batches for row in index]
        with backend.eagerly():
            if len(groups) < len(self._batches) or not np.isin(rows, held).all():
                self.bring_back()
                self._batches = [(index, jax.device_put(run.candidates.take(index))) for index in groups]
            most = run.candidates.iterations[rows].max()
            batches = [
                (index, self._cycle(batch, most).where(np.isin(index, rows), batch))
                for index, batch in self._batches
            ]
        moved = _fetched(run.candidates, batches, Candidates._fields if run.reads_models else _SCORES)
        if np.isnan(moved.log_likelihood[rows]).any():  # Only the host can redo a pass with more care.
            self.bring_back()
            return run.candidates.put(rows, self._cycle(run.candidates.take(rows)))
        self._batches = batches
        return moved

    def bring_back(self) -> None:
        """Give the run all that the device holds, and let go of it."""
        if self._batches:
            whole = _fetched(self._run.candidates, self._batches, Candidates._fields)
            self._run.state, self._batches = self._run.state._replace(candidates=whole), []


def _fetched(candidates: Candidates, batches: _Batches, names: Sequence[str]) -> Candidates:
    found = jax.device_get([[getattr(batch, name) for name in names] for _, batch in batches])
    arrays = [getattr(candidates, name).copy() for name in names]
    for (index, _), parts in zip(batches, found, strict=True):
        for array, part in zip(arrays, parts, strict=True):
            array[index] = part
    return candidates._replace(**dict(zip(names, arrays, strict=True)))
