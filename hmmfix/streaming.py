"""Filtering observations as they arrive, in constant memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hmmfix import engine
from hmmfix.data import covariates as regressors
from hmmfix.data.batch import Batch, Group
from hmmfix.data.layout import as_chunk
from hmmfix.engine import verbs
from hmmfix.model import HMM
from hmmfix.pytree import is_traced


@dataclass(frozen=True, eq=False)
class Stream:
    """All that the filter remembers of one sequence. `update` returns a new state and leaves this one."""

    model: HMM
    log_likelihood: float
    num_steps: int
    # Float64 logarithms, so that a state far behind the best can come back in a later chunk.
    log_filtered: np.ndarray | None
    log_predicted: np.ndarray
    lags: np.ndarray  # Those of the next step, latest first.

    @property
    def filtered(self) -> np.ndarray:
        """The law of the state behind the latest observation."""
        if self.log_filtered is None:
            raise ValueError("the stream has taken no observation yet")
        return np.asarray(self.model.dynamics.by_state(np.exp(self.log_filtered)))

    @property
    def predicted(self) -> np.ndarray:
        """The law of the state behind the next observation."""
        if self.model.dynamics.regressors.width:
            raise ValueError(
                "the next state depends on the next step's transition covariates: "
                "use stream.update([None], transition_covariates=...).filtered"
            )
        return np.asarray(self.model.dynamics.by_state(np.exp(self.log_predicted)))

    @property
    def next_symbol(self) -> np.ndarray:
        """The law of the next observation, for a categorical model."""
        emission = self.model.emission
        if (
            not emission.regressors.covariates
            and (table := emission.symbols_given(self.lags[None])) is not None
        ):
            return self.predicted @ np.asarray(table[0])
        return np.asarray(self.model.require_symbols("next_symbol").emitted(self.predicted))

    def update(self, chunk: Any, *, covariates: Any = None, transition_covariates: Any = None) -> "Stream":
        """Take one observation, or a chunk of them, with a row of covariates for each."""
        if is_traced(chunk):
            raise ValueError("a stream runs outside jit, vmap and grad: use hf.filter there")
        model, moves = self.model, self.model.dynamics.num_moves
        if moves:
            model = model.evolve(dynamics=model.dynamics.remaining(self.num_steps))
        try:
            batch = self._read(model, chunk, covariates, transition_covariates)
            lags = self._fill_in_lags(batch)
            result = engine.run(verbs.Continue(), model, batch, before=[self._before(batch)]).results[0]
        except ValueError as error:
            raise type(error)(f"in the chunk that starts at step {self.num_steps}: {error}") from None
        if batch.longest == 0:
            return self
        num_steps = self.num_steps + batch.longest
        is_past_last_transition = moves is not None and num_steps > moves
        if moves is not None and num_steps > moves + 1:
            raise ValueError(f"the model's {moves} transition matrices are used up")
        return replace(
            self,
            log_likelihood=self.log_likelihood + float(result.log_likelihood[0]),
            num_steps=num_steps,
            log_filtered=result.last[0],
            log_predicted=np.full(model.num_states, np.nan) if is_past_last_transition else result.end[0],
            lags=lags,
        )

    @staticmethod
    def _read(model: HMM, chunk: Any, *covariates: Any) -> Batch:
        steps = as_chunk(chunk, model.emission)
        if steps is not chunk:  # It is one observation, so its covariates are one row.
            covariates = tuple(None if row is None else regressors.as_one_row(row) for row in covariates)
        batch = engine.read(model, steps, None, *covariates)
        if batch.size != 1:
            raise ValueError("a stream follows one sequence, but the chunk holds several")
        return batch

    def _fill_in_lags(self, batch: Batch) -> np.ndarray:
        """Give the chunk's first steps the lags that came before it, and return those of the step after."""
        emission, steps = self.model.emission, batch.groups[0].values[0]
        if not (len(self.lags) and len(steps)):
            return self.lags
        start, each = math.prod(emission.event_shape), emission.regressors.lagged_columns
        for t, step in enumerate(steps[: emission.regressors.lags]):
            step[start + t * each : start + len(self.lags)] = self.lags[: len(self.lags) - t * each]
        return np.asarray(emission.next_lags(steps[-1, :start], steps[-1, start:]))

    def _before(self, batch: Batch) -> np.ndarray:
        """Return the log-belief that the chunk starts from. A move may have waited for its covariates."""
        width = self.model.dynamics.regressors.width
        if not width or not batch.longest:
            return self.log_predicted[None]
        if self.log_filtered is None:
            return np.full((1, self.model.num_states), np.nan)
        gap = np.full((1, 1, self.model.num_columns), np.nan)
        gap[..., -2 * width :] = np.tile(batch.groups[0].values[0, 0, -2 * width : -width], 2)
        moving = batch._replace(groups=[Group(gap, np.ones(1, np.int32), [0])])
        return (
            engine.run(verbs.Continue(), self.model, moving, before=[self.log_filtered[None]]).results[0].end
        )


def stream(model: HMM) -> Stream:
    """Start a stream.

    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.2], [0.3, 0.7]])
    >>> print(f"{stream(model).update([0, -1]).update(1).log_likelihood:.4f}")
    -1.6425
    """
    lags = np.full(model.emission.regressors.lags * model.emission.regressors.lagged_columns, np.nan)
    with np.errstate(divide="ignore"):
        return Stream(model, 0.0, 0, None, np.log(model.dynamics.entered(model.initial_law.on_host())), lags)
