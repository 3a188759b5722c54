"""Mini-batches on an accelerator. The data, the candidates and their messages stay there for a whole round.

The host sends only each mini-batch's index, and waits for nothing until the round ends.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hmmfix import backend
from hmmfix.engine.staged import run_in_tiles
from hmmfix.engine.tile import Rows
from hmmfix.learn import updates
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import in_lanes, lane_groups
from hmmfix.learn.objectives import EStep, Exact, Expected, LayeredLoss, Slope, Unrolled, as_message
from hmmfix.learn.problem import Priors
from hmmfix.learn.windows import Windows

T = TypeVar("T")


class _Data(NamedTuple):
    """The windows on the device."""

    values: Array
    lengths: Array
    weights: Array
    opens: Array
    continues: Array
    is_followed: Array

    @classmethod
    def of(cls, windows: Windows, values: np.ndarray) -> "_Data":
        links = windows.offsets == 0, windows.continues, windows.is_followed
        with backend.eagerly():
            return cls(*jax.device_put((values, windows.lengths, windows.weights, *links)))

    def take(self, index: Array) -> "_Data":
        """An index past the last window gives an empty one."""
        return _Data(*(array.at[index].get(mode="fill", fill_value=0) for array in self))


@dataclass
class _Held:
    """The messages on the device, which an update replaces where on the host it would edit them."""

    messages: Array


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _expect(
    step: EStep, size: int, messages: Array, parameters: tuple[Array, Array | None], data: _Data, index: Array
) -> tuple[Array, Expected]:
    """As `Exact.expect`."""
    batch, nowhere = data.take(index), len(data.lengths)
    before = messages.at[:, 0, index].get(mode="clip")
    after = messages.at[:, 1, index + 1].get(mode="clip") * batch.is_followed[None, :, None]
    start = jnp.where(batch.opens[None, :, None], jnp.nan, jnp.log(before))
    rows = Rows(batch.values, batch.lengths, None, batch.weights, start.swapaxes(0, 1), after.swapaxes(0, 1))
    found = run_in_tiles(step, size, parameters, rows)

    evidence, end = (
        jnp.nan_to_num(found.first.swapaxes(0, 1) / before),
        jnp.nan_to_num(found.end.swapaxes(0, 1)),
    )
    messages = messages.at[:, 1, index].set(as_message(evidence).astype(messages.dtype), mode="drop")
    following = jnp.where(batch.is_followed, index + 1, nowhere)
    messages = messages.at[:, 0, following].set(as_message(end).astype(messages.dtype), mode="drop")
    agreement = (evidence * messages.at[:, 0, index].get(mode="clip")).sum(-1)
    correction = jnp.log(jnp.where(batch.continues[None] & (agreement > 0), agreement, 1))
    return messages, Expected((found.log_likelihood.T + correction) @ batch.weights, found.totals)


@dataclass(frozen=True)
class _ResidentExact(Exact):
    most: int = 0  # Smaller mini-batches are padded to this size, so that one program serves them all.

    @functools.cached_property
    def _data(self) -> _Data:
        return _Data.of(self.windows, self.values)

    def expect(self, thetas: np.ndarray, messages: _Held, index: np.ndarray) -> Expected:  # type: ignore[override]
        padded = np.pad(index, (0, self.most - len(index)), constant_values=self.windows.count)
        given = (thetas, self.distinct_rows), self._data, padded
        messages.messages, found = _expect(self.step, self.tile_size, messages.messages, *given)
        return found


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _slope(
    loss: LayeredLoss, messages: Array, thetas: Array, data: _Data, index: Array
) -> tuple[Array, Slope]:
    """As `Unrolled.slope`, but for the sum of the loss, and with no prior."""
    batch = data.take(index)

    def of_one(theta: Array, before: Array) -> tuple[Array, Slope]:
        rows = Rows(batch.values, batch.lengths, before=before)
        found = loss(theta, rows)
        carried = jnp.where(jnp.isfinite(found.end).all(-1, keepdims=True), found.end, 1 / before.shape[-1])
        return carried.astype(before.dtype), Slope(found.log_likelihood.sum(), found.totals, rows)

    carried, slope = jax.vmap(of_one)(thetas, messages[:, 0, index])
    following = jnp.where(batch.is_followed, index + 1, len(data.lengths))
    return messages.at[:, 0, following].set(carried, mode="drop"), slope


@dataclass(frozen=True)
class _ResidentUnrolled(Unrolled):
    @functools.cached_property
    def _data(self) -> tuple[_Data, Priors]:
        return _Data.of(self.windows, self.windows.values), jax.device_put(self.problem.priors)

    def slope(self, candidates: Candidates, index: np.ndarray) -> Slope:
        problem, held, (data, priors) = self.problem, candidates.messages, self._data
        assert isinstance(held, _Held)
        held.messages, found = _slope(self.loss, held.messages, candidates.theta, data, index)
        of_prior = in_lanes(updates.gradient_of_prior, problem.space, 1, (candidates.theta,), priors)
        seen = max(self.windows.seen[index].sum(), 1)
        return found._replace(gradient=found.gradient / seen - of_prior / problem.num_observations)


def exact(objective: Exact, batch_sizes: np.ndarray) -> Exact:
    """Return the objective that stepwise EM should use on this platform."""
    if backend.on_cpu():
        return objective
    given = (getattr(objective, field.name) for field in fields(objective))
    return _ResidentExact(*given, int(batch_sizes.max()))  # type: ignore[call-arg]


def unrolled(objective: Unrolled) -> Unrolled:
    if backend.on_cpu():
        return objective
    return _ResidentUnrolled(objective.problem, objective.layers, objective.tile_size)


def placed(objective: Exact | Unrolled, arrays: T) -> T:
    """Put arrays where this objective's rounds run."""
    if not isinstance(objective, _ResidentExact | _ResidentUnrolled):
        return arrays
    with backend.eagerly():
        return jax.device_put(arrays)


Round = Callable[[Candidates], tuple[Candidates, np.ndarray]]


def run_round(
    objective: Exact | Unrolled, play: Round, candidates: Candidates, lanes: int
) -> tuple[Candidates, np.ndarray]:
    """Run a round of updates. On a device there are always `lanes` candidates, so that one shape compiles."""
    if not isinstance(objective, _ResidentExact | _ResidentUnrolled):
        return play(candidates)
    count = len(candidates.theta)
    with backend.eagerly():
        sent = jax.device_put(candidates.take(lane_groups(count, lanes)[0]))
        played, totals = play(sent._replace(messages=_Held(sent.messages)))
        assert isinstance(played.messages, _Held)
        found = played._replace(messages=played.messages.messages), totals  # type: ignore[arg-type]
        return jax.tree.map(lambda array: np.array(array)[:count], found)
