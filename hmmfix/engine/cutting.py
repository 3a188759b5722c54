"""The one way to cut long sequences into pieces that run side by side as the rows of a batch."""

import jax
import numpy as np

from hmmfix.data.arrays import namespace
from hmmfix.engine.tile import Rows


def cut(rows: Rows, length: int) -> Rows:
    """Cut each row into equally many pieces of `length` steps, in order. Those past its end are empty."""
    xp, pieces = namespace(jax.tree.leaves(rows)), -(-rows.values.shape[1] // length)
    count = len(rows.lengths)
    rows = rows.padded(count, pieces * length)
    values, by_step = jax.tree.map(
        lambda array: array.reshape(count * pieces, length, *array.shape[2:]), (rows.values, rows.by_step)
    )
    lengths = xp.clip(rows.lengths[:, None] - length * xp.arange(pieces, dtype=np.int32)[None], 0, length)
    return Rows(
        values, lengths.ravel(), by_step, jax.tree.map(lambda a: xp.repeat(a, pieces, 0), rows.by_row)
    )
