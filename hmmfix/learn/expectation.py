"""E-steps for several starts at once.

Windows are not independent: each hands its last belief forward and its evidence backward, and those
messages are kept from one E-step to the next. They settle as the model does, and then the E-step is exact,
however slow the chain. Until then, the mismatch corrects the log-likelihood to second order.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix import engine, parameters
from hmmfix.batch import Batch
from hmmfix.engine import plan
from hmmfix.engine.tile import Rows, Tile, Verb
from hmmfix.kernels.semirings import Scaled
from hmmfix.kernels.sweep import Swept
from hmmfix.learn.space import Counts, Space, decode, in_lanes, pack
from hmmfix.learn.windows import Windows
from hmmfix.model import HMM

_POOL = ThreadPoolExecutor(plan.THREADS, "hmmfix-fit")
_LEAST_MESSAGE = 1e-20
_WORTH_THREADS = 1 << 15


class Expected(NamedTuple):
    """A row for each start."""

    log_likelihood: np.ndarray
    counts: np.ndarray


class _LinkedTile(Tile):
    """A tile whose `rows.after` is the likelihood of all that follows, given the next state."""

    def after(self, swept: Swept) -> Any:
        joint = self.probabilities(swept.predicted) * self.rows.after
        total = joint.sum(1, keepdims=True)
        return joint / jnp.where(total > 0, total, 1)


def _run_tile(static: tuple[Space, Verb, Scaled], theta: Any, before: Any, after: Any, *data: Any) -> Any:
    (space, verb, semiring), (values, lengths, opens) = static, data
    model = parameters.cast(space.model(theta), semiring.dtype)
    rows = Rows(values, lengths, before=jnp.where(opens[:, None], jnp.nan, jnp.log(before)), after=after)
    result = verb.run(_LinkedTile(model, rows, semiring))
    initial = jnp.sum(result.first * opens[:, None], 0)
    return result.log_likelihood, pack(Counts(initial, *result.totals)), result.first, jnp.exp(result.end)


def exact_counts(verb: Verb, model: HMM, batch: Batch) -> tuple[np.ndarray, Counts]:
    """Return each sequence's log-likelihood, and the counts, with all of the engine's safeguards."""
    answer = engine.run(verb, model, batch)
    results = answer.results
    totals = jax.tree.map(lambda *parts: sum(parts), *[Counts(r.first.sum(0), *r.totals) for r in results])
    return batch._replace(wants_jax=False).per_sequence([r.log_likelihood for r in results]), totals


@dataclass(frozen=True)
class Expectation:
    """The E-step over some windows, in tiles of `rows` windows and `lanes` starts."""

    space: Space
    verb: Verb
    semiring: Scaled
    windows: Windows
    rows: int
    lanes: int
    batch: Batch | None  # The same data uncut, unless the windows are a subset.
    is_exact: bool = False  # Whether whole passes leave the windows aside and use the engine.

    def fresh_messages(self, starts: int, states: int) -> np.ndarray:
        """Return `[starts, 2, windows, d]`: the belief before each window, and the evidence from it on."""
        return np.full((starts, 2, len(self.windows.lengths), states), 1 / states, self.semiring.dtype)

    def whole(self, thetas: np.ndarray, messages: np.ndarray) -> Expected:
        """Pass over all the data, updating `messages` in place."""
        if self.is_exact:
            return Expected(*map(np.array, zip(*map(self._exact, thetas), strict=True)))
        found = self.some(thetas, messages, np.arange(len(self.windows.lengths)))
        for doubted in np.flatnonzero(np.isnan(found.log_likelihood)):
            if self.batch is not None and np.isfinite(thetas[doubted]).all():
                found.log_likelihood[doubted], found.counts[doubted] = self._exact(thetas[doubted])
        return found

    def some(self, thetas: np.ndarray, messages: np.ndarray, index: np.ndarray) -> Expected:
        """Pass over the windows in `index`, updating `messages` in place."""
        windows = self.windows
        has_next = np.append(windows.continues[1:], False)[index]
        following = np.where(has_next, index + 1, index)
        before, after = messages[:, 0, index], messages[:, 1, following] * has_next[:, None]
        log_likelihoods, counts, first, end = self._run(thetas, index, before, after)
        if not (has_next.any() or windows.continues[index].any()):
            return Expected(log_likelihoods.sum(1), counts)

        evidence = np.nan_to_num(first / before)
        messages[:, 1, index] = _as_message(evidence)
        messages[:, 0, following[has_next]] = _as_message(np.nan_to_num(end[:, has_next]))
        agreement = np.where(windows.continues[index], (evidence * messages[:, 0, index]).sum(-1), 1)
        return Expected((log_likelihoods + np.log(np.where(agreement > 0, agreement, 1))).sum(1), counts)

    def _run(self, thetas: np.ndarray, index: np.ndarray, before: np.ndarray, after: np.ndarray) -> Any:
        windows, static = self.windows, (self.space, self.verb, self.semiring)
        tiles = np.arange(-(-len(index) // self.rows) * self.rows).reshape(-1, self.rows)

        def run(task: tuple[slice, np.ndarray]) -> Any:
            starts, tile = task
            used, at = tile < len(index), np.minimum(tile, len(index) - 1)
            rows = (thetas[starts], before[starts, at], after[starts, at] * used[:, None])
            data = (
                windows.values[index[at]],
                windows.lengths[index[at]] * used,
                windows.opens[index[at]] & used,
            )
            return in_lanes(_run_tile, static, self.lanes, rows, *data)

        groups = [slice(start, start + self.lanes) for start in range(0, len(thetas), self.lanes)]
        tasks = [(starts, tile) for starts in groups for tile in tiles]
        work = self.lanes * self.rows * windows.values.shape[1] * before.shape[-1]
        results = (_POOL.map if len(tasks) > 1 and work >= _WORTH_THREADS else map)(run, tasks)
        shape = (len(thetas), tiles.size, before.shape[-1])
        logs, first, end = np.empty(shape[:2]), np.empty(shape), np.empty(shape)
        counts = np.zeros((len(thetas), self.space.counts.size))
        for (starts, tile), found in zip(tasks, results, strict=True):
            logs[starts, tile], more, first[starts, tile], end[starts, tile] = found
            counts[starts] += more
        return logs[:, : len(index)], counts, first[:, : len(index)], end[:, : len(index)]

    def _exact(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        assert self.batch is not None
        log_likelihoods, counts = exact_counts(self.verb, decode(self.space, theta), self.batch)
        return np.sum(log_likelihoods), pack(counts, np)


def _as_message(values: np.ndarray) -> np.ndarray:
    # The floor lets a neighbour overrule a message that an earlier model made certain.
    values = values / np.maximum(values.sum(-1, keepdims=True), 1e-300) + _LEAST_MESSAGE
    return values / values.sum(-1, keepdims=True)
