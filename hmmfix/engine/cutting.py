"""The one way to cut long sequences: into pieces that run side by side as rows, or down to a window."""

from collections.abc import Callable

import jax
import numpy as np

from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.engine.tile import Rows


def _picked(rows: Rows, pick: Callable[[AnyArray], AnyArray], lengths: AnyArray) -> Rows:
    """Pick the same steps from every input that has steps. The beliefs at the old edges no longer apply."""
    values, by_step = jax.tree.map(pick, (rows.values, rows.by_step))
    return Rows(values, lengths, by_step, rows.by_row)


def cut(rows: Rows, length: int, overlap: int = 0) -> Rows:
    """Cut each row into equally many pieces of `length` steps, in order. Those past its end are empty.

    With `overlap`, which is at most `length`, each piece runs on for that many steps into the next.
    """
    xp, (count, steps) = namespace(jax.tree.leaves(rows)), rows.values.shape[:2]
    pieces = -(-(steps - overlap) // length)

    def pick(array: AnyArray) -> AnyArray:
        shape = (count, pieces, length, *array.shape[2:])
        parts = array[:, : pieces * length].reshape(shape)
        if overlap:
            parts = xp.concatenate([parts, array[:, overlap:].reshape(shape)[:, :, -overlap:]], 2)
        return parts.reshape(count * pieces, *parts.shape[2:])

    starts = length * xp.arange(pieces, dtype=np.int32)
    lengths = xp.clip(rows.lengths[:, None] - starts[None], 0, length + overlap)
    found = _picked(rows.padded(count, pieces * length + overlap), pick, lengths.ravel())
    return found._replace(by_row=jax.tree.map(lambda array: xp.repeat(array, pieces, 0), rows.by_row))


def join(pieces: AnyArray, steps: int, overlap: int = 0) -> AnyArray:
    """Undo `cut` for an output `[n, pieces, length, ...]`. An overlap comes from the earlier piece."""
    count, number, length, *rest = pieces.shape
    if not overlap:
        return pieces.reshape(count, number * length, *rest)[:, :steps]
    parts = [pieces[:, 0], *(pieces[:, piece, overlap:] for piece in range(1, number))]
    return namespace([pieces]).concatenate(parts, 1)[:, :steps]


def window(rows: Rows, start: int, length: int) -> Rows:
    """Keep `length` steps of each row, from `start`."""
    lengths = (rows.lengths - start).clip(0, length)
    return _picked(rows, lambda array: array[:, start : start + length], lengths)


def last_steps(rows: Rows, length: int) -> tuple[Rows, tuple[np.ndarray, np.ndarray]]:
    """Keep the last `length` steps of each concrete row. Also return the index that picks them."""
    starts = np.maximum(rows.lengths - length, 0)
    index = np.arange(len(starts))[:, None], starts[:, None] + np.arange(length)[None]
    return _picked(rows, lambda array: np.asarray(array)[index], rows.lengths - starts), index
