"""The E-step and the M-step of a cloned model, on a mini-batch of streams. They are all in float32."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from hmmfix.data.arrays import AnyArray
from hmmfix.kernels.grouped import Runs, add_counts, products
from hmmfix.kernels.semirings import lookup
from hmmfix.learn import tuning
from hmmfix.learn.cloned.design import Design


class Tables(NamedTuple):
    """Probabilities, or counts. The last axis of `emit` and `leave` is the clone that acts."""

    emit: Float[Array, "symbols c"]
    leave: Float[Array, "groups groups c"]
    blocks: Float[Array, "K c c"]


def count_path(design: Design, text: np.ndarray, slots: np.ndarray, weight: float) -> Tables:
    """Count a known path of clones through a ring of text."""
    count, c = design.clones.is_filled.shape
    shapes = (len(design.symbols.group), c), (count, count, c), (design.num_blocks, c, c)
    found, groups = [np.zeros(shape, np.float32) for shape in shapes], design.symbols.group[text]
    pairs = (groups, np.roll(groups, -1))
    places = (text, slots), (*pairs, slots), (design.block_of[pairs], slots, np.roll(slots, -1))
    for table, place in zip(found, places, strict=True):
        np.add.at(table.reshape(-1), np.ravel_multi_index(place, table.shape), np.float32(weight))
    return Tables._make(found)


class Steps(NamedTuple):
    """Some steps of each stream, time-major. Only the first are counted; the rest inform their posteriors."""

    symbols: Array
    groups: Array
    by_step: Runs
    counted: Runs

    @classmethod
    def of(cls, design: Design, symbols: np.ndarray, counted: int) -> "Steps":
        groups = design.symbols.group[symbols]
        blocks = design.block_of[groups[:-1], groups[1:]]
        return cls._make(
            (symbols.astype(np.int32), groups, Runs.of(blocks), Runs.of(blocks[:counted].ravel()))
        )


@functools.partial(jax.jit, donate_argnums=0)
def expect(
    counts: Tables, tables: Tables, steps: Steps, beliefs: Array, handicaps: Array, kept: Array, weight: Array
) -> tuple[Tables, Array, Array]:
    """Return `kept * counts + weight * expected counts`, the beliefs to go on from, and each log-likelihood.

    A stream's belief is that of its first step here, filtered.
    """
    used = len(steps.counted.order) // len(beliefs)

    def leaving(t: Array) -> Array:
        return tables.leave[lookup(steps.groups, t), lookup(steps.groups, t + 1)]

    def advance(belief: Array, step: tuple[Array, Runs]) -> PyTree:
        t, runs = step
        likelihood = lookup(tables.emit, lookup(steps.symbols, t + 1)) * jnp.roll(handicaps, t, 0)
        joint = products(belief * leaving(t), tables.blocks, runs) * likelihood
        total = joint.sum(1, keepdims=True)
        return joint / total, (belief, likelihood / total, jnp.log(total[:, 0]))

    def retreat(later: Array, step: tuple[Array, Runs, Array]) -> PyTree:
        t, runs, scaled = step
        future = products(scaled * later, tables.blocks, runs, transposed=True) * leaving(t)
        return future, (future, scaled * later)

    numbered = (jnp.arange(len(steps.symbols) - 1, dtype=jnp.int32), steps.by_step)
    filtered, scaled, logs = lax.scan(advance, beliefs, numbered)[1]
    futures, ratios = lax.scan(retreat, jnp.ones_like(beliefs), (*numbered, scaled), reverse=True)[1]
    pairs, weighted = (steps.groups[:used], steps.groups[1 : used + 1]), weight * filtered[:used]
    smoothed, ends = weighted * futures[:used], (weighted * tables.leave[pairs], ratios[:used])
    left, right = (lax.collapse(end, 0, 2) for end in ends)
    counts = Tables(
        (kept * counts.emit).at[steps.symbols[:used]].add(smoothed),
        (kept * counts.leave).at[pairs].add(smoothed),
        add_counts(kept * counts.blocks, left, tables.blocks, right, steps.counted),
    )
    return counts, filtered[used], logs[:used].sum(0)


class Layout(NamedTuple):
    """A design as arrays, so that the M-step compiles by shape alone."""

    group_of: AnyArray
    is_filled: AnyArray
    block_of: AnyArray
    sources: AnyArray  # Those of each block. A shared block's is its target.
    targets: AnyArray

    @classmethod
    def of(cls, design: Design) -> "Layout":
        ends = (np.concatenate([np.arange(design.clones.count), own]) for own in design.own_pairs)
        return cls(design.symbols.group, design.clones.is_filled, design.block_of, *ends)


def _shares(counts: Array, axis: int = -1) -> Array:
    return counts / counts.sum(axis, keepdims=True)


@functools.partial(jax.jit, donate_argnums=2, keep_unused=True)
def maximise(shards: list[Tables], layout: Layout, spent: Tables) -> Tables:
    """Each clone backs off to its group, and each pair of groups to all that enters its target.

    The result takes the memory of the `spent` tables.
    """
    emit, leave, blocks = jax.tree.map(lambda *parts: functools.reduce(jnp.add, parts), *shards)
    count, is_filled = len(leave), layout.is_filled.astype(jnp.float32)

    def by_group(values: Array) -> Array:
        return jax.ops.segment_sum(values, layout.group_of, count)

    visits, seen = by_group(emit), emit.sum(1, keepdims=True) + tuning.UNSEEN_COUNT
    emit += tuning.CLUSTER_SMOOTHING * seen / by_group(seen)[layout.group_of]
    emit = is_filled[layout.group_of] * emit / by_group(emit)[layout.group_of]

    next_group = _shares(leave.sum(2) + tuning.UNSEEN_COUNT * count * _shares(by_group(seen).T))
    leave = _shares(leave + tuning.MOVE_SMOOTHING * next_group[..., None], 1)
    leave = _shares(leave + 10 * tuning.LEAST_MOVE * is_filled.sum(1)[None, :, None], 1)

    entry = _shares((visits + 1) * is_filled)[layout.targets]
    is_own = (jnp.arange(len(blocks)) >= count)[:, None]
    pooled = _shares(jnp.where(is_own, blocks.sum(1), 0) + entry)
    borrowed = (tuning.MOVE_SMOOTHING * next_group[layout.sources, layout.targets])[:, None]
    totals = jnp.where(is_own, blocks.sum(2), 0) + borrowed
    # An even share of each row lifts every move, which is `leave * block`, to the least allowed.
    least_leave = jnp.where(
        is_own, leave[layout.sources, layout.targets], leave.min((0, 2))[layout.targets, None]
    )
    floor, is_target = tuning.LEAST_MOVE / least_leave, is_filled[layout.targets]
    scale = (1 - floor * is_target.sum(1, keepdims=True)) / totals
    blocks = jnp.where(is_own[..., None], blocks, 0) + (borrowed * pooled)[:, None]
    return Tables(emit, leave, blocks * scale[..., None] + floor[..., None] * is_target[:, None])
