"""The beliefs at the boundaries of blocks, however slowly the chain forgets, for d times the work.

A block swept from each state in turn gives its transfer matrix: the log-probability of its observations
and of the state after it, given the state at its start. Those matrices make a short chain of their own.
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from hmmfix.backend import on_cpu
from hmmfix.data.arrays import AnyArray
from hmmfix.engine.executor import Executor
from hmmfix.engine.tile import Job, Result, Rows, Tile, Verb
from hmmfix.kernels import compiled
from hmmfix.kernels.semirings import LogSum, MaxPlus, Scaled, Semiring
from hmmfix.kernels.sweep import Evidence, step_numbers, sweep
from hmmfix.model import HMM
from hmmfix.probabilities import Probabilities
from hmmfix.sizes import pad_axes, round_up


@dataclass(frozen=True)
class _FromEachState(Verb):
    """For each row and state it starts in, the log-likelihood and the log of the final belief."""

    def run(self, tile: Tile) -> Result:
        semiring, d, count = tile.semiring, tile.model.num_states, len(tile.lengths)

        def evidence(x: Array) -> Evidence:
            likelihood, log_scale, observed = tile.chain.evidence(x)
            copies = jnp.concatenate([likelihood] * d, -1 if semiring.rows_last else 0)
            return Evidence(copies, jnp.tile(jnp.broadcast_to(log_scale, count), d), jnp.tile(observed, d))

        start = semiring.arrange(semiring.from_log(jnp.repeat(jnp.log(jnp.eye(d)), count, 0)))
        chain, lengths = tile.chain._replace(evidence=evidence), jnp.tile(tile.lengths, d)
        obs = tile.obs
        if (
            chain.is_fused
        ):  # A kernel scores the observations itself, so their copies must be there beforehand.
            chain, obs = tile.chain, jnp.concatenate([obs] * d, 1)
        found = tile.result(sweep(chain, start, obs, lengths))
        logs = jnp.where(jnp.isnan(found.log_likelihood), -jnp.inf, found.log_likelihood)
        return Result(by_row=(logs.reshape(d, count).T, found.end.reshape(d, count, d).swapaxes(0, 1)))

    def stored_width(self, model: HMM) -> int:
        return 0 if on_cpu() else 3 * model.num_states**2

    def sweeps(self, model: HMM) -> int:
        return model.num_states


@dataclass(frozen=True)
class _AsOneMatrix(_FromEachState):
    """The same up to a factor, in one compiled scan. The starts share a scale, so all moves must be dense."""

    def run(self, tile: Tile) -> Result:
        semiring, chain, d, count = tile.semiring, tile.chain, tile.model.num_states, len(tile.lengths)

        def moved(joint: Float[Array, "d starts rows"]) -> Array:
            return chain.moves.forward(jnp.int32(0), joint.reshape(d, -1)).reshape(joint.shape)

        def advance(joint: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            t, x = step
            likelihood = chain.evidence(x).likelihood
            if isinstance(semiring, Scaled):
                scale = semiring.spread(semiring.total(joint.reshape(-1, count)))
                likelihood = semiring.divide(likelihood, scale)
            likelihood = compiled.apart(lambda same: same)(likelihood)  # Once, and not for each start.
            before = jnp.where((t > 0) & (t < tile.lengths)[None, None], moved(joint), joint)
            return semiring.times(before, likelihood[:, None]), None

        start = jnp.broadcast_to(semiring.from_log(jnp.log(jnp.eye(d)))[..., None], (d, d, count))
        joint = semiring.scan(advance, start, (step_numbers(tile.obs), tile.obs), tile.lengths)[0]
        total = semiring.total(joint.reshape(d, -1)).reshape(d, count)
        ends = semiring.divide(moved(joint), total[None])
        return Result(by_row=(semiring.to_log(total).T, semiring.to_log(ends).T))


def _by_doubling(semiring: Semiring, first: Array, matrices: Array) -> Float[Array, "blocks n d"]:
    """Multiply `first` by the matrices before each block, in as many rounds as their number has bits."""
    logs = jnp.concatenate([jnp.broadcast_to(first[:, None], matrices.shape[1:])[None], matrices[:-1]])
    for reach in (2**power for power in range((len(logs) - 1).bit_length())):
        products = semiring.total(logs[:-reach, ..., None, :] + logs[reach:].mT[..., None, :, :])
        logs = jnp.concatenate([logs[:reach], semiring.divide(products, products.max((2, 3), keepdims=True))])
    return logs[:, :, 0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _link(
    semiring: Semiring,
    looks_back: bool,
    initial: Probabilities,
    start: Float[Array, "n d"],
    evidence: Float[Array, "n blocks d"],
    ends: Float[Array, "n blocks d d"],
    is_followed: Bool[Array, "n blocks"],
) -> tuple[Array, Array | None]:
    """Run the filter and the smoother with a whole block for a step."""
    start = jnp.where(jnp.isnan(start), initial.astype(start.dtype).logs(), start)
    matrices = (evidence[..., None] + jnp.where(is_followed[..., None, None], ends, 0)).swapaxes(0, 1)

    def normalised(logs: Array) -> Array:
        return semiring.divide(logs, semiring.spread(semiring.total(logs)))

    def advance(belief: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        total = semiring.spread(semiring.total(belief + block[0]))
        return semiring.divide(semiring.total(belief[:, None] + block[1].mT), total), belief

    def retreat(likelihood: Array, matrix: Array) -> tuple[Array, Array]:
        return normalised(semiring.total(likelihood[:, None] + matrix)), likelihood

    blocks = (evidence.swapaxes(0, 1), matrices)
    if on_cpu():
        before = lax.scan(advance, start, blocks)[1]
        later = lax.scan(retreat, jnp.zeros_like(start), matrices, reverse=True)[1]
    else:
        # The products give each belief up to a factor, which one more step settles.
        advanced = jax.vmap(advance)(_by_doubling(semiring, start, matrices), blocks)[0]
        before = jnp.concatenate([start[None], advanced[:-1]])
        later = _by_doubling(semiring, jnp.zeros_like(start), matrices[::-1].mT)[::-1]
    if not looks_back:
        return before.swapaxes(0, 1), None
    posterior = normalised(jnp.roll(before, -1, 0) + later)
    if isinstance(semiring, MaxPlus):
        is_best = posterior == 0
        posterior = jnp.where(is_best & (jnp.cumsum(is_best, -1) == 1), 0, -jnp.inf)
    return before.swapaxes(0, 1), jnp.exp(posterior).swapaxes(0, 1) * is_followed[..., None]


def boundaries(
    executor: Executor, job: Job, model: HMM, blocks: Rows, start: AnyArray
) -> tuple[AnyArray, AnyArray | None]:
    """Return `before` and `after` for each block. `start` is each sequence's `before`.

    Underflow is not guarded against here, so the caller must check the result as it would any guess.
    """
    (count, d), semiring = start.shape, job.semiring
    verb = _AsOneMatrix() if semiring.termwise and not semiring.guarded else _FromEachState()
    wide = replace(semiring, dtype=np.dtype(np.float64), guarded=False)
    found = executor.map(Job(verb, wide), model, Rows(blocks.values, blocks.lengths))
    evidence, ends = (array.reshape(count, -1, *array.shape[1:]) for array in found.by_row)
    pieces = evidence.shape[1]
    is_followed = pad_axes(blocks.lengths.reshape(count, pieces)[:, 1:] > 0, count, pieces)

    shape = (round_up(count), round_up(pieces))
    padded = (pad_axes(array, *shape) for array in (evidence, ends, is_followed))
    logs = (MaxPlus if isinstance(semiring, MaxPlus) else LogSum)(np.dtype(np.float64))
    linked = executor.call(
        _link, logs, job.verb.looks_back, model.initial_law, pad_axes(start, shape[0]), *padded
    )
    return jax.tree.map(lambda array: array[:count, :pieces].reshape(-1, d), linked)
