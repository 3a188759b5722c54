"""A step's product on a GPU, for more states than a kernel can keep on chip for a whole loop."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from hmmfix import backend
from hmmfix.kernels import fused
from hmmfix.kernels.folding import fold
from hmmfix.kernels.moves import MatrixMoves, Moves
from hmmfix.kernels.semirings import MaxPlus, Mixer, Scaled, Semiring, in_three_parts
from hmmfix.sizes import pad_axes

# Tensor cores round their sums down, so they add up no more terms than this at a time.
_MOST_TERMS = 512
# The width of a program's tile in the product of maxima: four columns for each thread of one warp.
_COLUMNS = 128


class _WideMoves(MatrixMoves):
    def __init__(self, semiring: Semiring, matrix: Float[Array, "d d"]) -> None:
        super().__init__(semiring, matrix)
        if isinstance(semiring, MaxPlus) and semiring.fused:
            self._forward = _max_product(matrix)
        elif not isinstance(semiring, Scaled):
            self._forward, self._backward = _of_logs(semiring, matrix), _of_logs(semiring, matrix.T)
        elif fused.on_tensor_cores(semiring, len(matrix)) and not jax.default_matmul_precision.value:
            self._forward, self._backward = _keeping_mass(_product(matrix)), _product(matrix.T)


def matrix_moves(semiring: Semiring, matrix: Float[Array, "d d"]) -> Moves:
    """Return the moves of one matrix whose rows sum to 1."""
    is_wide = len(matrix) > fused.MOST_STATES and backend.platform() == "gpu"
    return (_WideMoves if is_wide else MatrixMoves)(semiring, matrix)


def _product(matrix: Array) -> Mixer:
    """Multiply on the tensor cores, at float32's accuracy."""
    d, diagonal = len(matrix), jnp.diagonal(matrix)
    chunks = -(-d // _MOST_TERMS)
    size = 8 * -(-d // (8 * chunks))
    # The diagonal stays out, or a sticky chain would add up the bias of that rounding.
    others = pad_axes(jnp.where(jnp.eye(d, dtype=bool), 0, matrix), chunks * size).reshape(chunks, size, d)
    operand = lax.optimization_barrier(in_three_parts(others, 1, is_left=False))

    def mix(beliefs: Array) -> Array:
        chunked = pad_axes(beliefs, len(beliefs), chunks * size).reshape(-1, chunks, size)
        parts = in_three_parts(chunked, 2, is_left=True)
        sums = jnp.einsum("nck,ckj->cnj", parts, operand, precision=lax.Precision.HIGH)
        return sums.sum(0) + beliefs * diagonal[None]

    return mix


def _keeping_mass(mix: Mixer) -> Mixer:
    """Give back the mass that rounding down loses, which would otherwise count against the likelihood."""
    plain = Scaled(np.dtype(np.float32))

    def kept(beliefs: Array) -> Array:
        mixed = mix(beliefs)
        return mixed * plain.spread(plain.divide(plain.total(beliefs), plain.total(mixed)))

    return kept


def _of_logs(semiring: Semiring, matrix: Array) -> Mixer:
    @jax.checkpoint  # Otherwise a gradient would store every partial result.
    def mixed(beliefs: Array, matrix: Array) -> Array:
        factors, nothing = (beliefs.T[..., None], matrix[:, None]), jnp.full_like(beliefs, -jnp.inf)
        peak = fold(lambda best, a, b: jnp.maximum(best, a + b), nothing, factors, -np.inf)
        if isinstance(semiring, MaxPlus):
            return peak
        peak = lax.stop_gradient(peak)
        is_empty = peak == -jnp.inf
        shift = jnp.where(is_empty, 0, peak)
        total = fold(lambda total, a, b: total + jnp.exp(a + b - shift), 0 * shift, factors, -np.inf)
        return peak + jnp.log(jnp.where(is_empty, 1, total))

    return lambda beliefs: mixed(beliefs, matrix)


def _max_product(matrix: Array) -> Mixer:
    d, tiles = len(matrix), -(-len(matrix) // _COLUMNS)
    padded = pad_axes(matrix, d, tiles * _COLUMNS)

    def mix(beliefs: Array) -> Array:
        rows = len(beliefs)
        each, like = 8 if rows >= 256 else 2, (beliefs.shape, beliefs.dtype)
        constants = {"STATES": d, "ROWS": each, "WIDTH": _COLUMNS, "UNROLL": 8}
        return fused.run(
            "exact.max_product", (beliefs, padded), [like], (rows,), -(-rows // each) * tiles, 1, **constants
        )[0]

    return mix
