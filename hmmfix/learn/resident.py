"""Keeping candidates on an accelerator: through a round of mini-batches, or from cycle to cycle of EM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hmmfix import backend
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import lane_groups
from hmmfix.learn.device_passes import Held

Round = Callable[[Candidates], tuple[Candidates, np.ndarray]]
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
    """Candidates that a device holds in batches of `lanes`. Each cycle brings back only their scores.

    Until they are `returned`, the host's copies of their parameters are out of date, unless it `is_read`.
    """

    def __init__(self, cycle: Callable[..., Candidates], lanes: int, is_read: bool) -> None:
        self._cycle, self._lanes, self._is_read = cycle, lanes, is_read
        self._batches: list[tuple[np.ndarray, Candidates]] = []

    def advanced(self, candidates: Candidates, rows: np.ndarray) -> Candidates:
        """Take a cycle with these rows."""
        groups = [rows[at] for at in lane_groups(len(rows), self._lanes)]
        held = [row for index, _ in self._batches for row in index]
        with backend.eagerly():
            if len(groups) < len(self._batches) or not np.isin(rows, held).all():
                candidates = self.returned(candidates)
                self._batches = [(index, jax.device_put(candidates.take(index))) for index in groups]
            most = candidates.iterations[rows].max()
            batches = [
                (index, self._cycle(batch, most).where(np.isin(index, rows), batch))
                for index, batch in self._batches
            ]
        moved = _fetched(candidates, batches, Candidates._fields if self._is_read else _SCORES)
        if np.isnan(moved.log_likelihood[rows]).any():  # Only the host can redo a pass with more care.
            candidates = self.returned(candidates)
            return candidates.put(rows, self._cycle(candidates.take(rows)))
        self._batches = batches
        return moved

    def returned[C: Candidates | None](self, candidates: C) -> C:
        """Return the candidates with all that the device holds of them, and let go of that."""
        batches, self._batches = self._batches, []
        return _fetched(candidates, batches, Candidates._fields) if batches else candidates


def _fetched(candidates: Any, batches: list[tuple[np.ndarray, Candidates]], names: Sequence[str]) -> Any:
    found = jax.device_get([[getattr(batch, name) for name in names] for _, batch in batches])
    arrays = [getattr(candidates, name).copy() for name in names]
    for (index, _), parts in zip(batches, found, strict=True):
        for array, part in zip(arrays, parts, strict=True):
            array[index] = part
    return candidates._replace(**dict(zip(names, arrays, strict=True)))
