"""One step of training, as a pure function."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from hmmfix.backend import on_cpu

from .config import Architecture, Recipe
from .dropout import dropout
from .transformer import Weights, forward

_PIECE_ELEMENTS = 100_000


def optimiser(recipe: Recipe) -> optax.GradientTransformation:
    """Return AdamW with clipped gradients; gains and biases do not decay."""
    rate = recipe.learning_rate
    schedule = optax.cosine_decay_schedule(rate, recipe.decay_steps, 0.01) if recipe.decay_steps else rate
    matrices = partial(jax.tree.map, lambda weight: weight.ndim == 2)
    adamw = optax.adamw(schedule, b2=0.99, weight_decay=recipe.weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def window_losses(
    shape: Architecture,
    weights: Weights,
    windows: Int[Array, "B T"],
    rate: float = 0,
    key: Array | None = None,
) -> Float[Array, " B"]:
    """Return each window's mean loss in nats on its tokens after the first, with dropout at `rate`."""
    sites = itertools.count()

    def drop(x: Array) -> Array:
        return dropout(jax.random.fold_in(key, next(sites)), rate, x) if rate and key is not None else x

    logits = forward(shape, weights, windows[:, :-1], drop).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean(1)


def pieces_for(recipe: Recipe) -> int:
    """Return how many equal parts to cut a batch into: on a CPU, enough to keep activations in cache."""
    if not on_cpu():
        return 1
    rows = max(1, _PIECE_ELEMENTS // (recipe.architecture.context * recipe.architecture.width))
    return next(n for n in range(1, recipe.batch + 1) if recipe.batch % n == 0 and recipe.batch // n <= rows)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def train_step(
    recipe: Recipe,
    pieces: int,
    weights: Weights,
    state: optax.OptState,
    windows: Int[Array, "B T"],
    key: Array,
) -> tuple[Weights, optax.OptState, Float[Array, ""]]:
    """Take one step on a batch, summing its gradient over `pieces` equal parts; return the loss too."""

    def loss(weights: Weights, piece: Array, key: Array) -> Array:
        return window_losses(recipe.architecture, weights, piece, recipe.dropout, key).mean() / pieces

    def add_piece(total: Weights, inputs: tuple[Array, Array]) -> tuple[Weights, Array]:
        value, gradient = jax.value_and_grad(loss)(weights, *inputs)
        return jax.tree.map(jnp.add, total, gradient), value

    inputs = (windows.reshape(pieces, -1, windows.shape[1]), jax.random.split(key, pieces))
    gradient, losses = jax.lax.scan(add_piece, jax.tree.map(jnp.zeros_like, weights), inputs)
    updates, state = optimiser(recipe).update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state, losses.sum()
