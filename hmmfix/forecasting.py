"""Where the chain goes once the observations end."""

import functools
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from hmmfix import backend, engine, memory, parameters, part
from hmmfix.data.batch import Batch
from hmmfix.engine import verbs
from hmmfix.kernels.semirings import einsum
from hmmfix.model import HMM
from hmmfix.pytree import is_traced
from hmmfix.sizes import pad_axes, round_up


class Laws(NamedTuple):
    """Row h - 1 is the law of the state, and for a categorical model of the symbol, h steps after `obs`."""

    states: Any
    symbols: Any


def next_belief(model: HMM, batch: Batch) -> Any:
    """Return the law of the (sub-)state behind the observation that follows each sequence."""
    ends = [result.end for result in engine.run(verbs.Continue(), model, batch).results]
    return batch.per_sequence([(jnp if is_traced(end) else np).exp(end).astype(model.dtype) for end in ends])


@functools.partial(jax.jit, static_argnums=2)
def _run_on(belief: Array, model: HMM, steps: int) -> Laws:
    states = (_by_matrix if model.dynamics.has_one_matrix else _by_moves)(belief, model, steps).swapaxes(0, 1)
    symbols = model.emission.as_categorical()
    return Laws(states, symbols and symbols.emitted(states))


def _by_moves(belief: Array, model: HMM, steps: int) -> Float[Array, "steps n d"]:
    wide = parameters.widest_float()
    dynamics = part.at_precision(model.dynamics, wide)

    def advance(belief: Array, _: None) -> tuple[Array, Array]:
        return dynamics.advanced(belief), dynamics.by_state(belief).astype(model.dtype)

    return lax.scan(advance, belief.astype(wide), length=steps)[1]


def _by_matrix(belief: Array, model: HMM, steps: int) -> Float[Array, "steps n d"]:
    transition = model.dynamics.matrix().linear().astype(model.dtype)
    # Summing the flows in and out, with the rounding error carried along, keeps a slow drift from stalling.
    moves = jnp.where(jnp.eye(len(transition), dtype=bool), 0, transition)
    rates = moves - jnp.diag(moves.sum(1))

    def advance(carry: Any, _: None) -> Any:
        belief, owed = carry
        change = einsum("...i,ij->...j", belief, rates) + owed
        moved = belief + change
        return (moved, change - (moved - belief)), jnp.maximum(belief, 0)

    return lax.scan(advance, (belief, jnp.zeros_like(belief)), length=steps)[1]


def run_on(model: HMM, batch: Batch, steps: int) -> Laws:
    """Return the laws of the next `steps` states, `[..., steps, d]`, and symbols, `[..., steps, V]`."""
    model.require_constant_transition("forecast")
    symbols = model.emission.as_categorical()
    width = model.num_states + (symbols.num_symbols if symbols else 0)
    memory.require(
        2 * batch.size * steps * width * model.dtype.itemsize, "the forecast", "ask for fewer steps"
    )
    beliefs = next_belief(model, batch._replace(wants_jax=False))
    # Padded, so that few programs are compiled however many horizons are asked for.
    rows = pad_axes(beliefs.reshape(batch.size, model.dynamics.num_substates), round_up(batch.size, 4))
    with nullcontext() if is_traced((rows, model)) else backend.eagerly():
        found = _run_on(rows, model.without_labels(), round_up(steps, 4 if steps > 256 else 1))

    def cut(laws: Any) -> Any:
        laws = laws if is_traced(laws) else np.asarray(laws)
        return batch.deliver(laws[: batch.size, :steps].reshape(*beliefs.shape[:-1], steps, -1).copy())

    return jax.tree.map(cut, found)


@jax.jit
def long_run(initial: Float[Array, " d"], transition: Float[Array, "d d"]) -> Float[Array, " d"]:
    """Square the lazy chain (I + A) / 2 until it stops changing; with no subtraction, nothing cancels."""

    def square(power: Array) -> tuple[Array, Array]:
        squared = einsum("ij,jk->ik", power, power)
        squared = squared / squared.sum(1, keepdims=True)
        return squared, jnp.all(abs(squared - power) <= 32 * jnp.finfo(power.dtype).eps * power)

    def advance(carry: Any, _: None) -> Any:
        return lax.cond(carry[1], lambda power: (power, carry[1]), square, carry[0]), None

    lazy = (jnp.eye(len(initial), dtype=transition.dtype) + transition) / 2
    # That many squarings draw out even the smallest transition that the dtype holds.
    (power, _), _ = lax.scan(advance, (lazy, jnp.bool_(False)), length=16 - jnp.finfo(lazy.dtype).minexp)
    return einsum("i,ij->j", initial, power)


def stationary(model: HMM) -> Any:
    """Return the long-run share of time in each state. If there are several, the one `initial` leads to."""
    model.require_constant_transition("stationary")
    if model.dynamics.has_end:
        raise ValueError("this model's sequences end by chance, so it has no long run")
    if is_traced(model):
        return long_run(model.initial, model.transition)
    with backend.eagerly():
        initial = model.initial_law.on_host()
        if (shares := model.dynamics.long_run(initial)) is None:
            shares = np.asarray(long_run(initial, model.dynamics.matrix().on_host()))
    return shares.astype(model.dtype)
