"""The backward difference equation, and the map N that it defines."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from hmmfix import engine
from hmmfix.batch import Batch
from hmmfix.engine.tile import Result, Tile, Verb
from hmmfix.kernels import dual
from hmmfix.model import HMM
from hmmfix.pytree import is_traced


class Backward(NamedTuple):
    """The solution `y[..., T+1, d]` and the controls `u[..., T]`."""

    y: Any
    u: Any


def read_symbols(call: str, model: HMM, obs: Any, lengths: Any) -> Batch:
    """Read observations for a dual call, which needs symbols and one transition matrix."""
    batch = engine.read(model, obs, lengths)
    model.require_symbols(call)
    model.require_constant_transition(call)
    return batch


def tables(model: HMM) -> dual.Tables:
    return dual.Tables.of(model.initial, model.transition, model.require_symbols("N").probs)


@dataclass(frozen=True)
class _OverGuess(Verb):
    exact = False

    def guess(self, tile: Tile) -> Any:
        """The beliefs, time-major, with whatever lay in their padding cleared."""
        active = jnp.arange(len(tile.obs))[:, None] < tile.rows.lengths[None]
        return jnp.where(active[..., None], tile.rows.by_step.swapaxes(0, 1), 0).astype(tile.dtype)

    def output_width(self, model: HMM) -> int:
        return model.num_states


@dataclass(frozen=True)
class _SolveBackward(_OverGuess):
    name = "`y`"

    def run(self, tile: Tile) -> Result:
        terminal = tile.rows.by_row.astype(tile.dtype)
        y, u = dual.solve_backward(
            tables(tile.model), tile.obs, self.guess(tile), terminal, tile.rows.lengths
        )
        return Result(by_step=Backward(tile.by_step(y), tile.by_step(u)))


@dataclass(frozen=True)
class _ApplyMap(_OverGuess):
    name = "N(beliefs)"

    def run(self, tile: Tile) -> Result:
        return Result(by_step=tile.by_step(dual.apply_map(tables(tile.model), tile.obs, self.guess(tile))))


def solve_backward(model: HMM, obs: Any, beliefs: Any, terminal: Any, lengths: Any = None) -> Backward:
    """Solve `y_s = A y_{s+1} + c_{s+1} u_s` back from `y_T = terminal`, with controls set by `beliefs`.

    `beliefs` is rho_1..rho_T, shaped like `filter(...).predicted`; `terminal` is `[d]`, or `[B, d]`.
    Then `initial @ y[0] - u.sum()` is `N(beliefs)[-1] @ terminal`.
    """
    batch = read_symbols("solve_backward", model, obs, lengths)
    d, xp = model.num_states, jnp if is_traced(terminal) else np
    terminal = xp.asarray(terminal)
    if terminal.shape not in ((d,), (batch.size, d)):
        raise ValueError(f"terminal must have shape ({d},) or ({batch.size}, {d}), not {terminal.shape}")
    by_row = [
        xp.broadcast_to(terminal, (batch.size, d))[np.asarray(group.index, int)] for group in batch.groups
    ]
    guesses = batch.align("beliefs", beliefs, (d,))
    return engine.run(_SolveBackward(), model, batch, by_step=guesses, by_row=by_row).by_step


def apply_map(model: HMM, obs: Any, beliefs: Any, lengths: Any = None) -> Any:
    """Return N(beliefs), unprojected, in O(T d^2). Its only fixed point is `filter(...).predicted`."""
    batch = read_symbols("apply_map", model, obs, lengths)
    return engine.run(
        _ApplyMap(), model, batch, by_step=batch.align("beliefs", beliefs, (model.num_states,))
    ).by_step
