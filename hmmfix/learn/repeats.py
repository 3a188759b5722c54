"""Data whose rows repeat, as ten bits a step must, is fitted as symbols: each distinct row is scored once."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hmmfix.data.arrays import AnyArray
from hmmfix.emissions import Categorical, Emission
from hmmfix.learn import tuning
from hmmfix.probabilities import Probabilities
from hmmfix.sizes import round_up


def distinct_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the distinct rows of `values[n, L, ...]` and each step's number among them, if they are few."""
    steps = values.reshape(values.shape[0] * values.shape[1], -1)
    most = min(tuning.MOST_DISTINCT_ROWS, len(steps) // tuning.LEAST_REPEATS)
    # Sorting one number a row is far quicker than sorting rows. The last line checks for a collision.
    mixer = np.random.default_rng(0).normal(size=steps.shape[1])

    def hashed(rows: np.ndarray) -> np.ndarray:
        return np.einsum("nc,c->n", np.nan_to_num(rows, nan=np.pi) if rows.dtype.kind == "f" else rows, mixer)

    if len(np.unique(hashed(steps[:: max(len(steps) // (8 * most + 1), 1)]))) > most:
        return None
    keys = hashed(steps)
    if len(distinct := np.unique(keys)) > most:
        return None
    codes, examples = (
        np.searchsorted(distinct, keys).astype(np.int32),
        np.zeros(round_up(len(distinct), 4), int),
    )
    examples[codes] = np.arange(len(codes))
    rows = steps[examples]
    is_exact = np.array_equal(rows[codes], steps, equal_nan=steps.dtype.kind == "f")
    return (rows.reshape(-1, *values.shape[2:]), codes.reshape(values.shape[:2])) if is_exact else None


class Tabulated(NamedTuple):
    """An emission's likelihoods of the distinct rows, each row's scaled by its `peak`."""

    emission: Emission
    rows: Array
    likelihoods: Float[Array, "V d"]
    peaks: Float[Array, " V"]

    @classmethod
    def of(cls, emission: Emission, rows: Array) -> "Tabulated":
        # The zeros that pad a window are among the rows, and may lie outside the support.
        rows = emission.clean(rows[None], jnp.array([len(rows)]))[0][0]
        logs = emission.scorer()(rows)
        peaks = jnp.nan_to_num(logs.max(1), neginf=0)
        return cls(emission, rows, jnp.exp(logs - peaks[:, None]), peaks)

    def as_symbols(self, dtype: np.dtype) -> Categorical:
        """Its rows do not sum to 1, which the recursions do not need."""
        return Categorical.assemble(_probs=Probabilities.plain(self.likelihoods.T.astype(dtype)))

    def shift(self, codes: AnyArray, lengths: AnyArray) -> Float[Array, " n"]:
        """Return what the scaling took from each window's log-likelihood."""
        is_step = jnp.arange(codes.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
        return jnp.where(is_step, self.peaks[codes], 0).sum(1, dtype=jnp.float64)

    def statistics(self, counts: Float[Array, "d V"]) -> PyTree:
        return self.emission.statistics(self.rows, counts.T)
