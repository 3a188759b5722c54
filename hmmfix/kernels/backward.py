"""The backward pass that smoothing, EM and the exact gradient share.

It carries the smoothed belief itself, `gamma_t = filtered_t * (A @ (gamma_{t+1} / predicted_t))`.
That map is stochastic, so it cannot overflow or amplify an error, and it needs no emissions.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.backend import on_cpu
from hmmfix.kernels import compiled, fused
from hmmfix.kernels.folding import fold
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import Scaled, Semiring, einsum, outer_sum
from hmmfix.kernels.sweep import Chain, Scored, Swept, step_numbers

# The most steps that a kernel adds up in float32.
_LONGEST_SUM = 2048
# With more states, a GPU adds up pairs of logarithms a few rows at a time.
_MOST_AT_ONCE = 64
# Up to this many states, the CPU adds up pairs term by term sooner than it would lay them out for a product.
_FEW_TO_PAIR = 12


class Past(NamedTuple):
    """What a sweep found at some consecutive steps."""

    steps: Int[Array, " T"]
    filtered: Array
    predicted: Array | None  # None if finding it again is quicker than storing it.


class Future(NamedTuple):
    """The smoothed belief one step later; or zeros, and the step at which the sequence ends."""

    smoothed: Array
    last_step: Int[Array, " rows"]

    def stops(self, semiring: Semiring, steps: Array | int) -> Int[Array, " rows"]:
        """Return each row's length, which is `steps` if its sequence goes on."""
        return jnp.where(semiring.largest(self.smoothed) > semiring.zero, steps, self.last_step + 1)


class Posterior(NamedTuple):
    """P(X_t = i, X_{t+1} = j given all) is `filtered[t, i] * A[i, j] * ratio[t, j]`."""

    steps: Int[Array, " T"]
    filtered: Array
    smoothed: Array
    ratio: Array


def smooth_back(moves: Moves, past: Past, future: Future, swept_to: Array | None = None) -> Posterior:
    """Smooth the beliefs of a sweep. Those past a sequence's end come out as zeros.

    Given the lengths that were swept, it keeps no ratios and may overwrite all that the sweep stored.
    """
    semiring, in_place = moves.semiring, swept_to is not None

    def retreat(later: Array, step: Past) -> tuple[Array, PyTree]:
        t, filtered, predicted = step
        ratio = semiring.divide(later, moves.forward(t, filtered) if predicted is None else predicted)
        # At the last step of a sequence, nothing later favours any state.
        least = jnp.where(t == future.last_step, semiring.one, semiring.zero).astype(ratio.dtype)
        evidence = jnp.maximum(moves.backward(t, ratio), semiring.spread(least))
        joint = semiring.times(filtered, evidence)
        smoothed = semiring.divide(joint, semiring.spread(semiring.total(joint)))
        return smoothed, (smoothed, None if in_place else ratio)

    stops = future.stops(semiring, past.steps[-1] + 1) - past.steps[0] if swept_to is None else swept_to
    smoothed, ratio = semiring.scan(retreat, future.smoothed, past, stops, True, in_place)[1]
    return Posterior(past.steps, past.filtered, smoothed, ratio)


class Smoothing(NamedTuple):
    """What the backward kernel found. `posterior` and `counts` are there if asked for."""

    probabilities: Float[Array, "rows T d"]  # Times each row's weight.
    first: Float[Array, "rows d"]
    posterior: Posterior | None
    counts: Float[Array, "d d"] | None
    # What the probabilities go with. If the kernel has summed them by symbol, it is one row of all symbols.
    obs: Float[Array, "rows T ..."]


def smooth_by_kernel(
    chain: Chain, obs: Array, swept: Swept, future: Future, weights: Array | None = None, ratios: bool = False
) -> Smoothing:
    """Smooth a sweep that kept its filtered beliefs. With `weights`, count the moves, and symbols if few."""
    semiring, matrix, filtered = chain.semiring, chain.moves.after(jnp.int32(0))[0], swept.kept.swapaxes(0, 1)
    (rows, steps, d), dtype, scored = filtered.shape, filtered.dtype, Scored.of(chain, obs)
    counts_here = weights is not None and (dtype != np.float32 or steps <= _LONGEST_SUM)
    layout = fused.Layout.of(
        semiring, d, rows, scored.form, scored.entries, "counting" if counts_here else "heavy"
    )
    on_chip = counts_here and layout.can_count(steps)
    symbols = layout.symbols_to_count(steps, dtype) if on_chip else 0
    ratios |= weights is not None and not on_chip
    stops, beliefs = future.stops(semiring, steps), (filtered.shape, dtype)

    def sums_of(height: int) -> fused.Like:
        return (layout.programs(rows), height, layout.width), dtype

    first, probabilities, ratio, sums = fused.run(
        "exact.backward",
        (
            *(matrix, scored.table, scored.symbols, scored.values, filtered),
            semiring.divide(future.smoothed, swept.predicted).astype(dtype),
            *(array.astype(jnp.int32) for array in (stops, future.last_step)),
            jnp.ones(rows, dtype) if weights is None else weights,
        ),
        [
            ((rows, d), dtype),
            sums_of(symbols) if symbols else beliefs,
            beliefs if ratios else fused.UNUSED,
            sums_of(layout.width) if on_chip else fused.UNUSED,
        ],
        (rows, steps),
        layout.programs(rows),
        layout.warps,
        K=layout,
        RATIOS=ratios,
        PAIRS=on_chip,
        SYMBOLS=symbols,
    )
    smoothed = semiring.from_log(jnp.log(probabilities)).swapaxes(0, 1)
    posterior = Posterior(step_numbers(obs), swept.kept, smoothed, ratio.swapaxes(0, 1)) if ratios else None
    if weights is None:
        counts = None
    elif on_chip:
        counts = sums[:, :d, :d].sum(0, dtype=jnp.float64).T * (matrix if isinstance(semiring, Scaled) else 1)
    elif isinstance(semiring, Scaled):
        counts = outer_sum(filtered * weights[:, None, None], ratio) * matrix
    else:
        assert posterior is not None
        counts = transition_counts(chain.moves, posterior, weights)
    if not symbols:
        return Smoothing(probabilities, first, posterior, counts, obs.swapaxes(0, 1))
    by_symbol = probabilities[:, : scored.entries - 1, :d].sum(0, dtype=jnp.float64)
    return Smoothing(by_symbol[None], first, None, counts, jnp.arange(len(by_symbol), dtype=obs.dtype)[None])


def pairs(moves: Moves, t: Array, filtered: Array, ratio: Array) -> Float[Array, "rows d d"]:
    """Return P(X_t = i, X_{t+1} = j given all) at one step."""
    semiring = moves.semiring
    leaving = semiring.times(semiring.arrange(filtered)[:, :, None], moves.after(t))
    return semiring.to_probability(semiring.times(leaving, semiring.arrange(ratio)[:, None, :]))


def pair_posteriors(moves: Moves, posterior: Posterior) -> Float[Array, "T rows d d"]:
    steps = (posterior.steps, posterior.filtered, posterior.ratio)
    return lax.map(lambda step: pairs(moves, *step), steps)


def _sums_by_terms(posterior: Posterior) -> Float[Array, "d d rows"]:
    def add(sums: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        return sums + step[0][:, None] * step[1][None], None

    _, d, rows = posterior.ratio.shape
    zeros = jnp.zeros((d, d, rows), posterior.ratio.dtype)
    return compiled.scan(add, zeros, (posterior.filtered, posterior.ratio))[0]


def transition_counts(moves: Moves, posterior: Posterior, weights: Array | None) -> Array:
    """Sum the pair posteriors over time, without storing them.

    The result is `[rows, d, d]`; or, with a weight for each row, their weighted sum, `[d, d]`.
    """
    semiring = moves.semiring
    if isinstance(semiring, Scaled) and moves.matrix is not None:
        if semiring.termwise and weights is not None and len(moves.matrix) <= _FEW_TO_PAIR:
            return (_sums_by_terms(posterior) * weights[None, None]).sum(2) * moves.matrix
        filtered, ratio = semiring.arrange(posterior.filtered), semiring.arrange(posterior.ratio)
        if weights is None:
            return einsum("tni,tnj->nij", filtered, ratio) * moves.matrix[None]
        return outer_sum(filtered * weights[None, :, None], ratio) * moves.matrix

    def add_row(total: Array, filtered: Array, ratio: Array, weight: Array) -> Array:
        return total + weight * jnp.exp(filtered[:, None] + moves.after(jnp.int32(0))[0] + ratio[None])

    def add(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        if weights is not None and moves.matrix is not None and d > _MOST_AT_ONCE and not on_cpu():
            rows = (semiring.arrange(step[1]), semiring.arrange(step[2]), weights)
            return fold(add_row, total, rows, 0), None
        found = pairs(moves, *step)
        return total + (found if weights is None else einsum("n,nij->ij", weights, found)), None

    rows, d = semiring.arrange(posterior.ratio).shape[1:]
    zeros = jnp.zeros((rows, d, d) if weights is None else (d, d), jnp.float64)
    return lax.scan(add, zeros, (posterior.steps, posterior.filtered, posterior.ratio))[0]
