"""Filtering observations as they arrive, in constant memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hmmfix import engine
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

    @property
    def filtered(self) -> np.ndarray:
        """The law of the state behind the latest observation."""
        if self.log_filtered is None:
            raise ValueError("the stream has taken no observation yet")
        return np.exp(self.log_filtered)

    @property
    def predicted(self) -> np.ndarray:
        """The law of the state behind the next observation."""
        return np.exp(self.log_predicted)

    @property
    def next_symbol(self) -> np.ndarray:
        """The law of the next observation, for a categorical model."""
        return self.predicted @ self.model.require_symbols("next_symbol").table.on_host()

    def update(self, chunk: Any) -> "Stream":
        """Take one observation, or a chunk of them."""
        if is_traced(chunk):
            raise ValueError("a stream runs outside jit, vmap and grad: use hf.filter there")
        model, moves = self.model, self.model.dynamics.num_moves
        if moves:
            model = model.evolve(dynamics=model.dynamics.remaining(self.num_steps))
        try:
            batch = engine.read(model, as_chunk(chunk, model.emission))
            if batch.size != 1:
                raise ValueError("a stream follows one sequence, but the chunk holds several")
            result = engine.run(verbs.Continue(), model, batch, before=[self.log_predicted[None]]).results[0]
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
        )


def stream(model: HMM) -> Stream:
    """Start a stream.

    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.2], [0.3, 0.7]])
    >>> print(f"{stream(model).update([0, -1]).update(1).log_likelihood:.4f}")
    -1.6425
    """
    if model.emission.regressors.width or model.dynamics.regressors.width:
        raise ValueError("a stream takes no covariates or lags: use hf.filter")
    with np.errstate(divide="ignore"):
        return Stream(model, 0.0, 0, None, np.log(model.initial_law.on_host()))
