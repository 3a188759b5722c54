"""Reaching the fixed point by layers, as a transformer might, and saying how near they came."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from hmmfix import engine, memory, parameters
from hmmfix.dual import inputs
from hmmfix.engine import verbs
from hmmfix.engine.tile import Recursion, Result, Tile, Verb
from hmmfix.kernels.diagnostics import diagnose_layers
from hmmfix.kernels.semirings import einsum
from hmmfix.model import HMM
from hmmfix.pytree import is_traced


class Iterated(NamedTuple):
    """The last layer's `beliefs[..., T, d]`, and for each sequence `[..., layers]` diagnostics.

    `error_by_layer` is the L1 distance from `filter(...).predicted` at the worst step. `converged` says
    that `beliefs` is within the tolerance by that measure; it is False for an impossible sequence.
    `removed_by_layer` is the most negative mass that the projection clipped at a step. `kl_by_layer`, if
    asked for, is the mean KL divergence of each layer's next-symbol prediction from the last layer's.
    """

    beliefs: PyTree
    error_by_layer: PyTree
    converged: PyTree
    removed_by_layer: PyTree
    kl_by_layer: PyTree


@dataclass(frozen=True)
class _Layers(Verb):
    """Run the layers beside the exact filtered beliefs in `by_step`."""

    name = "`beliefs`"
    recursion = Recursion.UNCHECKED
    count: int
    from_token: bool
    with_kl: bool

    def run(self, tile: Tile) -> Result:
        semiring, (tables, z, _) = tile.semiring, inputs.tables(tile)
        pi = einsum("nti,ij->tnj", tile.rows.by_step, jax.lax.stop_gradient(tables.transition))
        beliefs, found = diagnose_layers(
            semiring, tables, z, tile.lengths, semiring.arrange(pi), self.count, self.from_token, self.with_kl
        )
        by_layer = jax.tree.map(lambda values: values[1:].T, found)
        return Result(by_step=tile.batch_first(beliefs), by_row=(by_layer, found.error[-1]))

    def output_width(self, model: HMM) -> int:
        return model.num_states

    def stored_width(self, model: HMM) -> int:
        return 2 * model.num_states


def iterate(
    model: HMM,
    obs: Any,
    layers: int,
    lengths: Any = None,
    *,
    start: Literal["uniform", "token"] = "uniform",
    tolerance: float = 1e-5,
    kl: bool = False,
    covariates: Any = None,
) -> Iterated:
    """Apply exactly `layers` layers, each N followed by clipping and renormalising.

    The first guess is uniform, or with `start="token"` what each position's own observation suggests.
    The first `layers` steps are then exact; the rest may be far off, and `converged` says whether they are.

    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.2], [0.3, 0.7]])
    >>> [bool(iterate(model, [0, 1, 1, 0], layers).converged) for layers in (1, 4)]
    [False, True]
    """
    layers = parameters.require_whole("layers", layers)
    if start not in ("uniform", "token"):
        raise ValueError(f'start must be "uniform" or "token", not {start!r}')
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance}")
    batch = inputs.read("iterate", model, obs, lengths, covariates)
    width = model.num_states + (model.require_symbols("iterate with kl=True").num_symbols if kl else 0)
    working = 4 * layers * min(batch.size, 2048) * width * model.dtype.itemsize
    memory.require(working, f"a step of {layers:,} layers", "T layers are already exact, as is hf.filter")

    # A small change from one layer to the next bounds nothing, so the error is taken from the filter.
    exact = engine.run(verbs.Filter(), jax.lax.stop_gradient(model) if is_traced(model) else model, batch)
    verb = _Layers(layers, start == "token", bool(kl))
    answer = engine.run(verb, model, batch, by_step=[result.by_step for result in exact.results])
    by_layer, error = answer.by_row
    converged = (error <= tolerance) & (exact.log_likelihood > -jnp.inf)
    return Iterated(answer.by_step, by_layer.error, converged, by_layer.removed, by_layer.kl)
