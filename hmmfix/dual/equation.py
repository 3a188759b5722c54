"""The backward difference equation, and the map N that it defines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hmmfix.data.arrays import AnyArray
from hmmfix.data.batch import Batch, Group
from hmmfix.dual import inputs, shortcuts
from hmmfix.engine import plan
from hmmfix.engine.autodiff import spoil
from hmmfix.engine.tile import Recursion, Result, Rows, Tile, Verb
from hmmfix.kernels import dual, fused, fused_dual
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_LONG = 8192


class Backward(NamedTuple):
    """The solution `y[..., T+1, d]` and the controls `u[..., T]`."""

    y: PyTree
    u: PyTree


@dataclass(frozen=True)
class _OverGuess(Verb):
    """A verb that reads a guess from `by_step`, and returns NaN in `by_row` where it is not finite."""

    recursion = Recursion.UNCHECKED

    def solve(
        self, tile: Tile, tables: dual.Tables, z: Array, first: Array, later: Array
    ) -> tuple[PyTree, Array]:
        """Return the outputs, and a number for each row that every step's guess has entered."""
        raise NotImplementedError

    def run(self, tile: Tile) -> Result:
        semiring, given, lengths = tile.semiring, tile.rows.by_step, tile.lengths
        tables, z, _ = inputs.tables(tile)
        outputs, witness = self.solve(
            tile, tables, z, tables.start(semiring, len(given)), given.astype(tile.dtype)
        )
        # Looking at what came out saves a pass over the guess. Only its last step is never read.
        last = jnp.take_along_axis(given, lengths[:, None, None] - 1, 1, mode="clip").sum((1, 2))
        is_finite = jnp.isfinite(witness) & (jnp.isfinite(last.astype(tile.dtype)) | (lengths == 0))
        return Result(by_step=outputs, by_row=jnp.where(is_finite, witness, jnp.nan))

    def output_width(self, model: HMM) -> int:
        return model.num_states

    def stored_width(self, model: HMM) -> int:
        return 4 * model.num_states


def _by_step(tile: Tile, first: Array, later: Array) -> dual.Guess:
    return dual.guess_by_step(tile.semiring, first, tile.time_first(later), tile.lengths)


def _for_kernels(tile: Tile, tables: dual.Tables, z: Array) -> fused_dual.Sequences | None:
    if not fused.has_loops(tile.semiring, len(tables.initial)):
        return None
    return fused_dual.Sequences.of(tables, z, tile.lengths)


@dataclass(frozen=True)
class _SolveBackward(_OverGuess):
    name = "`y`"

    def solve(
        self, tile: Tile, tables: dual.Tables, z: Array, first: Array, later: Array
    ) -> tuple[Backward, Array]:
        semiring, lengths = tile.semiring, tile.lengths
        f = semiring.arrange(tile.rows.by_row.astype(tile.dtype))
        if data := _for_kernels(tile, tables, z):
            shape, level, u = (
                a.swapaxes(0, 1) for a in fused_dual.solve_backward(semiring, data, first, later, f)
            )
        else:
            shape, level, u = dual.solve_backward(
                semiring, tables, z, _by_step(tile, first, later), f, lengths
            )
        y = jnp.concatenate([shape + semiring.spread(level), f[None]])
        at_end = semiring.spread(jnp.arange(len(y), dtype=jnp.int32)[:, None] == lengths[None])
        y = tile.clear_padding(jnp.where(at_end, f[None], y), semiring.spread(tile.active(1)))
        # The witness is 0 only if y_1 is constant, so that no earlier step would have a control.
        witness = semiring.largest(abs(shape[:2]).max(0)) + (level[0] - level[0])
        return Backward(tile.batch_first(y), tile.by_step(u)), witness


@dataclass(frozen=True)
class _ApplyMap(_OverGuess):
    name = "N(beliefs)"

    def solve(
        self, tile: Tile, tables: dual.Tables, z: Array, first: Array, later: Array
    ) -> tuple[Array, Array]:
        if data := _for_kernels(tile, tables, z):
            nu = fused_dual.apply_map(tile.semiring, False, data, first, first, later)
            return nu, jnp.take_along_axis(nu, data.lengths[:, None, None] - 1, 1, mode="clip").sum((1, 2))
        nu = dual.apply_map(tile.semiring, tables, z, _by_step(tile, first, later), first)
        cleared = tile.clear_padding(nu, tile.semiring.spread(tile.active()))
        return tile.batch_first(cleared), tile.semiring.total(nu[-1])


Shortcut = Callable[[Verb, HMM, Rows], PyTree]


def _run(
    verb: _OverGuess,
    shortcut: Shortcut,
    model: HMM,
    batch: Batch,
    beliefs: Any,
    terminal: AnyArray | None = None,
) -> PyTree:
    guesses = batch.align("beliefs", beliefs, (model.num_states,))
    if wrong := [guess.dtype for guess in guesses if np.dtype(guess.dtype).kind not in "biuf"]:
        raise ValueError(f"beliefs must be real numbers, not {wrong[0]}")

    def solve_group(group: Group, guess: AnyArray, f: AnyArray | None) -> PyTree:
        rows = Rows(group.values, group.lengths, by_step=guess, by_row=f)
        # The GPU kernels have these shortcuts built in.
        if group.values.shape[1] >= _LONG and not (is_traced((model, rows)) or plan.has_loops(model)):
            on_host = jax.tree.map(np.asarray, rows)
            if shortcuts.can_take(model, on_host) and (found := shortcut(verb, model, on_host)) is not None:
                return found
        result = inputs.run_rows(verb, model, rows, group, batch.wants_jax)
        if is_traced(result):
            return spoil(result.by_step, jnp.isnan(result.by_row))
        for row in np.flatnonzero(np.isnan(result.by_row)).tolist():
            _require_finite(np.asarray(guess[row, : group.lengths[row]]), group.numbers[row], model.dtype)
        return result.by_step

    terminals = [None] * len(guesses) if terminal is None else inputs.by_group(terminal, batch)
    solved = map(solve_group, batch.groups, guesses, terminals, strict=True)
    return jax.tree.map(lambda *parts: batch.per_step(parts), *solved)


def _require_finite(guess: np.ndarray, sequence: int, dtype: np.dtype) -> None:
    if len(wrong := np.argwhere(~(abs(guess) <= np.finfo(dtype).max))):
        step, state = wrong[0]
        raise ValueError(
            f"sequence {sequence}, position {step}: beliefs holds {guess[step, state]}, "
            f"but it must be finite in {dtype}"
        )


def solve_backward(
    model: HMM, obs: Any, beliefs: Any, terminal: Any, lengths: Any = None, *, covariates: Any = None
) -> Backward:
    """Solve `y_s = A y_{s+1} + c_{s+1} u_s` back from `y_T = terminal`, with controls set by `beliefs`.

    `beliefs` is rho_1..rho_T, shaped like `filter(...).predicted`; `terminal` is `[d]`, or `[B, d]`.
    Then `initial @ y[0] - u.sum()` is `N(beliefs)[-1] @ terminal`.
    """
    batch = inputs.read("solve_backward", model, obs, lengths, covariates)
    terminal = inputs.read_function("terminal", terminal, model, batch)
    return _run(_SolveBackward(), shortcuts.solve_recent, model, batch, beliefs, terminal)


def apply_map(model: HMM, obs: Any, beliefs: Any, lengths: Any = None, *, covariates: Any = None) -> Any:
    """Return N(beliefs), unprojected, in O(T d^2). Its only fixed point is `filter(...).predicted`.

    A step that is missing, or whose e has mean 0 or 1 under the guess, gets no control. For symbols, e is
    the likelihood in each state; for any other family, that divided by its sum over the states.
    """
    batch = inputs.read("apply_map", model, obs, lengths, covariates)
    return _run(_ApplyMap(), shortcuts.map_in_blocks, model, batch, beliefs)
