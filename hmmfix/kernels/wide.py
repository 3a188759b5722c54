"""A step's product on a GPU, for more states than a kernel can keep on chip for a whole loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from hmmfix import backend
from hmmfix.kernels import fused
from hmmfix.kernels.moves import MatrixMoves, Moves
from hmmfix.kernels.semirings import MaxPlus, Mixer, Scaled, Semiring, in_three_parts
from hmmfix.sizes import pad_axes

# Tensor cores round their sums down, so they add up no more terms than this at a time.
_MOST_TERMS = 512


class _WideMoves(MatrixMoves):
    def __init__(self, semiring: Semiring, matrix: Float[Array, "d d"]) -> None:
        super().__init__(semiring, matrix)
        if isinstance(semiring, MaxPlus) and semiring.fused:
            self._forward = functools.partial(_max_product, matrix=matrix)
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


def _max_product(beliefs: Array, matrix: Array) -> Array:
    rows, d = beliefs.shape
    each, width = (32, 128) if rows >= 128 else (4, 128)
    programs = -(-rows // each) * -(-d // width)
    like, constants = (beliefs.shape, beliefs.dtype), {"STATES": d, "ROWS": each, "WIDTH": width, "UNROLL": 8}
    return fused.run("exact.max_product", (beliefs.T, matrix), [like], (rows,), programs, 4, **constants)[0]
