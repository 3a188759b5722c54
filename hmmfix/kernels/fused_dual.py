"""N, the layers and the backward equation by the GPU kernels. Here arrays have their rows first.

A guess gives no bound on how an error grows, so blocks of N count only if neighbours agree to rounding where
they meet. If any do not, longer blocks are tried, and at last whole sequences.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from hmmfix import parameters
from hmmfix.kernels import dual, fused
from hmmfix.kernels.semirings import Semiring, outer_sum
from hmmfix.kernels.symbols import sum_by_symbol

Beliefs = Float[Array, "n T d"]

# Each layer is a launch of its own in the program. With more, they run side by side in one scan.
MOST_LAYERS = 16
# The lengths of blocks and of their run-ups, in the order of trying.
_CUTTINGS = ((128, 32), (2048, 512))
# This many rows fill a GPU without being cut: on the tensor cores, and off them.
_WIDE_FOR_PRODUCTS, _WIDE = 16384, 2048
_ROUNDING_STEPS = 64
# How many steps of the backward equation pass between looks at whether it has faded.
_RUN = 32


class Sequences(NamedTuple):
    """A model and its data. `z` is as in `kernels/dual.py`, but for the order of its axes."""

    tables: dual.Tables
    z: Array
    lengths: Int[Array, " n"]

    @classmethod
    def of(cls, tables: dual.Tables, z: Array, lengths: Array) -> "Sequences":
        """Take time-major data. A length that a trace let through must not lead a kernel off its arrays."""
        return cls(tables, z.swapaxes(0, 1), lengths.astype(jnp.int32).clip(0, len(z)))

    def layout(self, semiring: Semiring, rows: int, is_reverse: bool = False) -> fused.Layout:
        table, d = self.tables.likelihood, len(self.tables.initial)
        form = ("given", 0) if table is None else ("table", len(table))
        return fused.Layout.of(semiring, d, rows, *form, "counting" if is_reverse else "heavy")

    def operands(self) -> tuple[Array | None, ...]:
        """Return the matrix, e, 1 - e and the symbols. Without symbols, the kernel finds 1 - e itself."""
        tables, z = self.tables, self.z
        if tables.likelihood is None:
            return tables.transition, jnp.exp(z), None, jnp.zeros(z.shape[:2], jnp.int32)
        return tables.transition, tables.likelihood, tables.complement, z

    def active(self) -> Bool[Array, "n T 1"]:
        return (jnp.arange(self.z.shape[1], dtype=jnp.int32)[None] < self.lengths[:, None])[..., None]


def _limits(semiring: Semiring) -> dict[str, float]:
    return {"CERTAIN": dual.NEARLY_CERTAIN, "LEAST": dual.least_divisor(semiring.dtype)}


class _Blocks:
    """The ways to cut some sequences. Each has `slots` for its blocks; longer blocks fill only some."""

    def __init__(self, semiring: Semiring, data: Sequences, is_reverse: bool) -> None:
        (rows, steps), d = data.z.shape[:2], len(data.tables.initial)
        is_wide = rows >= (_WIDE_FOR_PRODUCTS if fused.on_tensor_cores(semiring, d) else _WIDE)
        self.cuttings = [cut for cut in _CUTTINGS if steps >= 4 * cut[0] and not is_wide] + [(steps, 0)]
        self.lengths, self.slots = data.lengths, -(-steps // self.cuttings[0][0])
        self.layout, self.sizes = (
            data.layout(semiring, rows * self.slots, is_reverse),
            (rows, steps, self.slots),
        )
        self.programs, self.edges = (
            self.layout.programs(rows * self.slots),
            ((rows, self.slots, d), semiring.dtype),
        )

    def are_used(self, cutting: Array) -> Bool[Array, "n slots 1"]:
        return (jnp.arange(self.slots, dtype=jnp.int32)[None] <= (self.lengths[:, None] - 1) // cutting[0])[
            ..., None
        ]

    def agree(self, cutting: Array, one: Array, other: Array, scale: Array) -> Bool[Array, ""]:
        """Tell whether the two sides of each join within a sequence differ by no more than rounding."""
        is_near = abs(one - other) <= _ROUNDING_STEPS * float(np.finfo(one.dtype).eps) * scale
        return (is_near | ~self.are_used(cutting)[:, 1:]).all()

    def first_sound(
        self, launch: Callable[..., list[Array]], is_sound: Callable[..., Array]
    ) -> tuple[Array, list[Array]]:
        """Return the first cutting whose blocks agree, and its outputs, which end with the blocks' edges.

        Every cutting is launched, so that the host is never asked. Those that are not needed do nothing.
        """
        cutting, *longer = (jnp.array(each, jnp.int32) for each in self.cuttings)
        found = launch(cutting)
        for other in longer:
            is_done = is_sound(cutting, *found[-2:])
            found = launch(jnp.where(is_done, 0, other), found)
            cutting = jnp.where(is_done, cutting, other)
        return cutting, found


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def apply_map(
    semiring: Semiring, clips: bool, data: Sequences, start: Array, first: Array, later: Beliefs
) -> Beliefs:
    """Return N at steps 1..T from `start`, and zeros past a row's end. The guess is `first`, then `later`."""
    return _forward(semiring, clips, data, start, first, later)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    semiring: Semiring, clips: bool, data: Sequences, start: Array, first: Array, later: Beliefs
) -> Beliefs:
    blocks, operands = _Blocks(semiring, data, False), data.operands()

    def launch(cutting: Array, into: Sequence[Array] = ()) -> list[Array]:
        return fused.run(
            "dual.apply_map",
            (cutting, *operands, start, first, later, data.lengths),
            [(later.shape, later.dtype), blocks.edges, blocks.edges],
            blocks.sizes,
            blocks.programs,
            blocks.layout.warps,
            into,
            K=blocks.layout,
            CLIP=clips,
            **_limits(semiring),
        )

    def is_sound(cutting: Array, begun: Array, ended: Array) -> Array:
        # An entry may be small by cancellation, so the terms of the next product count towards its scale.
        sizes = abs(ended[:, :-1])
        return blocks.agree(cutting, begun[:, 1:], ended[:, :-1], sizes + sizes @ data.tables.transition)

    return blocks.first_sound(launch, is_sound)[1][0]


def _by_scan(
    semiring: Semiring, clips: bool, data: Sequences, start: Array, first: Array, later: Beliefs
) -> Beliefs:
    plain, (first, later) = (
        replace(semiring, fused=False),
        (dual.clip(a) if clips else a for a in (first, later)),
    )
    rho = dual.guess_by_step(plain, first, later.swapaxes(0, 1), data.lengths)
    nus = dual.apply_map(plain, data.tables, data.z.swapaxes(0, 1), rho, start)
    return jnp.where(data.active(), nus.swapaxes(0, 1), 0)


def _remember(semiring: Semiring, clips: bool, *inputs: PyTree) -> PyTree:
    try:
        nus = _forward(semiring, clips, *inputs)
    except fused.CannotBuild:
        nus = _by_scan(semiring, clips, *inputs)
    return nus, (inputs, nus)


def _reverse(semiring: Semiring, clips: bool, residuals: PyTree, sources: Beliefs) -> PyTree:
    inputs, nus = residuals
    try:
        return _pull_back(semiring, clips, *inputs, nus, sources)
    except fused.CannotBuild:
        return jax.vjp(functools.partial(_by_scan, semiring, clips), *inputs)[1](sources)


apply_map.defvjp(_remember, _reverse)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pull_back(
    semiring: Semiring,
    clips: bool,
    data: Sequences,
    start: Array,
    first: Array,
    later: Beliefs,
    nus: Beliefs,
    sources: Beliefs,
) -> PyTree:
    """Return the derivatives by the inputs of `apply_map`, by the backward equation with these sources."""
    blocks, operands, tables, (steps, d) = (
        _Blocks(semiring, data, True),
        data.operands(),
        data.tables,
        later.shape[1:],
    )
    layout, beliefs, wide = blocks.layout, (later.shape, later.dtype), parameters.widest_float()
    on_chip, pairs = (
        layout.can_count(min(steps, blocks.cuttings[0][0])),
        (blocks.programs, layout.width, layout.width),
    )
    factors = (
        [fused.UNUSED, fused.UNUSED, (pairs, later.dtype)] if on_chip else [beliefs, beliefs, fused.UNUSED]
    )

    def launch(cutting: Array, into: Sequence[Array] = ()) -> list[Array]:
        return fused.run(
            "dual.pull_back",
            (cutting, *operands, start, first, later, data.lengths, nus, sources),
            [
                (first.shape, first.dtype),
                beliefs,
                beliefs,
                blocks.edges,
                *factors,
                blocks.edges,
                blocks.edges,
            ],
            blocks.sizes,
            blocks.programs,
            layout.warps,
            into,
            K=layout,
            CLIP=clips,
            PAIRS=on_chip,
            **_limits(semiring),
        )

    def is_sound(cutting: Array, begun: Array, ended: Array) -> Array:
        return blocks.agree(cutting, begun[:, :-1], ended[:, 1:], abs(ended[:, 1:]).max(2, keepdims=True))

    cutting, found = blocks.first_sound(launch, is_sound)
    by_first, by_later, by_seen, by_unseen, mixed, duals, sums, _, ended = found
    by_unseen = jnp.where(blocks.are_used(cutting), by_unseen, 0).sum((0, 1), dtype=wide)
    by_transition = sums[:, :d, :d].sum(0, dtype=wide) if on_chip else outer_sum(mixed, duals)
    by_tables = jax.tree.map(jnp.zeros_like, tables)._replace(transition=by_transition.astype(later.dtype))
    if tables.likelihood is None:
        by_z = by_seen * jnp.exp(data.z)
    else:  # A symbol's 1 - e is the sum of the others' e, so its derivative is passed on to those.
        by_symbol = sum_by_symbol(data.z.ravel(), lax.collapse(by_seen, 0, 2), len(tables.likelihood) - 1)
        by_rows = jnp.pad(by_symbol.T + by_unseen[None], ((1, 0), (0, 0))).astype(later.dtype)
        by_tables, by_z = by_tables._replace(likelihood=by_rows), None
    return Sequences(by_tables, by_z, None), ended[:, 0], by_first, by_later.at[:, -1].set(0)  # type: ignore[arg-type]


def can_layer(semiring: Semiring, states: int, layers: int) -> bool:
    return fused.has_loops(semiring, states) and layers <= MOST_LAYERS


def each_layer(
    semiring: Semiring, data: Sequences, stack: Array, from_token: bool = False
) -> Iterator[Beliefs]:
    """Yield steps 1..T of the first guess, and then of each unprojected layer. `stack` has their step 0."""
    guess = dual.first_guesser(semiring, data.tables, from_token)
    beliefs = guess(data.tables.rows(semiring, lax.collapse(data.z, 0, 2))[0]).reshape(*data.z.shape[:2], -1)
    yield beliefs
    for below, start in itertools.pairwise(stack):
        yield (beliefs := apply_map(semiring, True, data, start, below, beliefs))


def run_layers(
    semiring: Semiring, tables: dual.Tables, z: Array, lengths: Array, stack: Array
) -> tuple[Array, Array]:
    """As `dual.run_layers`, with its order of axes."""
    data = Sequences.of(tables, z, lengths)
    layers, last = list(each_layer(semiring, data, stack)), jnp.maximum(lengths - 1, 0)[:, None, None]
    ends = jnp.stack([jnp.take_along_axis(layer, last, 1, mode="clip")[:, 0] for layer in layers])
    before = jnp.where(data.active(), jnp.concatenate([stack[-1][:, None], layers[-1][:, :-1]], 1), 1)
    return dual.project(semiring, before)[0].swapaxes(0, 1), jnp.where(
        lengths[None, :, None] > 0, ends, stack
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_backward(
    semiring: Semiring, data: Sequences, first: Array, later: Beliefs, f: Array
) -> tuple[Array, ...]:
    """As `dual.solve_backward`, but with the rows first, and with anything past their ends."""
    (rows, steps, _), dtype, layout = later.shape, later.dtype, data.layout(semiring, len(later))
    shapes, levels, controls, reached, last_level = fused.run(
        "dual.solve_backward",
        (*data.operands(), first, later, data.lengths, f),
        [
            (later.shape, dtype),
            ((rows, steps), dtype),
            ((rows, steps), dtype),
            ((rows,), np.int32),
            ((rows,), dtype),
        ],
        (rows, steps),
        layout.programs(rows),
        layout.warps,
        K=layout,
        RUN=_RUN,
        **_limits(semiring),
    )
    is_solved = (jnp.arange(steps, dtype=jnp.int32)[None] >= reached[:, None]) & data.active()[..., 0]
    # A guess that is not finite must show in the result, also at a step that the kernel had no need of.
    last_level += jnp.where(data.active(), later - later, 0).sum((1, 2))
    levels = jnp.where(is_solved, levels, last_level[:, None])
    return jnp.where(is_solved[..., None], shapes, 0), levels, jnp.where(is_solved, controls, 0)


@solve_backward.defjvp
def _solve_backward_jvp(semiring: Semiring, primals: PyTree, tangents: PyTree) -> PyTree:
    plain = replace(semiring, fused=False)

    def by_scan(data: Sequences, first: Array, later: Beliefs, f: Array) -> tuple[Array, ...]:
        rho = dual.guess_by_step(plain, first, later.swapaxes(0, 1), data.lengths)
        found = dual.solve_backward(plain, data.tables, data.z.swapaxes(0, 1), rho, f, data.lengths)
        return tuple(array.swapaxes(0, 1) for array in found)

    return jax.jvp(by_scan, primals, tangents)
