"""The decoder-only transformer: pure functions of an architecture and a flat dictionary of weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .config import Architecture

Weights = dict[str, Array]
Drop = Callable[[Array], Array]
# A layer's keys and values at every position of the context, each [B, heads, context, width / heads].
LayerCache = tuple[Array, Array]


class Trace(NamedTuple):
    """Everything a forward pass computes. Under `jit`, the parts that go unused cost nothing."""

    logits: Float[Array, "B T V"]
    hidden: list[Float[Array, "B T width"]]  # The input of each block, then the last block's output.
    attention: list[Float[Array, "B heads T S"]]
    cache: list[LayerCache]


def weight_shapes(shape: Architecture, vocabulary: int) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of every weight."""
    width, inner = shape.width, shape.inner or 4 * shape.width
    linear = {
        "qkv": (width, 3 * width),
        "mix": (width, width),
        "expand": (width, inner),
        "contract": (inner, width),
    }
    shapes: dict[str, tuple[int, ...]] = {"token.weight": (vocabulary, width)}
    if shape.positions == "learned":
        shapes["position.weight"] = (shape.context, width)
    if not shape.tied:
        shapes["output.weight"] = (vocabulary, width)
    if shape.norm == "pre":
        shapes |= {"final_norm.gain": (width,), "final_norm.bias": (width,)}
    for layer in range(shape.layers):
        for name in ("attention_norm", "mlp_norm"):
            shapes |= {f"{layer}.{name}.gain": (width,), f"{layer}.{name}.bias": (width,)}
        for name, (inputs, outputs) in linear.items():
            shapes[f"{layer}.{name}.weight"] = (inputs, outputs)
            shapes[f"{layer}.{name}.bias"] = (outputs,)
    return shapes


def initial_weights(seed: int, shape: Architecture, vocabulary: int) -> Weights:
    """Return GPT-2's start: unit gains, zero biases and normal weights of deviation 0.02."""
    random = np.random.default_rng(seed)
    weights = {}
    for name, size in weight_shapes(shape, vocabulary).items():
        start = random.normal(0, 0.02, size) if len(size) == 2 else np.full(size, name.endswith("gain"))
        weights[name] = jnp.asarray(start.astype(np.float32))
    return weights


def _linear(weights: Weights, name: str, x: Array) -> Array:
    flat = x.reshape(-1, x.shape[-1]) @ weights[f"{name}.weight"] + weights[f"{name}.bias"][None]
    return flat.reshape(*x.shape[:-1], -1)


def layer_norm(weights: Weights, name: str, x: Array) -> Array:
    """Standardise the last axis, then apply the named gain and bias."""
    centred = x - x.mean(-1, keepdims=True)
    standard = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    gain, bias = (jnp.broadcast_to(weights[f"{name}.{part}"], x.shape) for part in ("gain", "bias"))
    return standard * gain + bias


def _sinusoids(shape: Architecture) -> np.ndarray:
    """Return sin and cos, interleaved, of t / 10000^(2i / width) for t and i from 1."""
    channel = np.arange(shape.width)
    angle = np.arange(1, shape.context + 1)[:, None] * 1e4 ** (-2 * (channel // 2 + 1) / shape.width)
    return np.where(channel % 2, np.cos(angle), np.sin(angle)).astype(np.float32)


def _embed(shape: Architecture, weights: Weights, tokens: Array, start: Array | int) -> Array:
    table = weights["position.weight"] if shape.positions == "learned" else _sinusoids(shape)
    return weights["token.weight"][tokens] + jax.lax.dynamic_slice_in_dim(table, start, tokens.shape[1])[None]


def _identity(x: Array) -> Array:
    return x


def attend(
    shape: Architecture,
    weights: Weights,
    layer: int,
    x: Float[Array, "B T width"],
    drop: Drop = _identity,
    cache: LayerCache | None = None,
    start: Array | int = 0,
) -> tuple[Float[Array, "B T width"], Float[Array, "B heads T S"], LayerCache]:
    """Return causal attention's output and weights for positions from `start`, and the keys and values."""
    batch, length, _ = x.shape
    qkv = _linear(weights, f"{layer}.qkv", x).reshape(batch, length, 3, shape.heads, -1)
    query, key, value = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
    if cache is not None:
        key = jax.lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=2)
        value = jax.lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=2)
    scores = jnp.einsum("bhtc,bhsc->bhts", query * query.shape[-1] ** -0.5, key)
    visible = jnp.arange(key.shape[2])[None] <= start + jnp.arange(length)[:, None]
    attention = jax.nn.softmax(jnp.where(visible[None, None], scores, -jnp.inf))
    heads = jnp.einsum("bhts,bhsc->bhtc", drop(attention), value)
    output = _linear(weights, f"{layer}.mix", heads.transpose(0, 2, 1, 3).reshape(x.shape))
    return output, attention, (key, value)


def _mlp(shape: Architecture, weights: Weights, layer: int, x: Array) -> Array:
    activation = jax.nn.gelu if shape.activation == "gelu" else jax.nn.relu
    return _linear(weights, f"{layer}.contract", activation(_linear(weights, f"{layer}.expand", x)))


def sublayer_input(shape: Architecture, weights: Weights, norm: str, x: Array) -> Array:
    """Return what a sublayer reads: the residual stream, normalised first in a pre-norm model."""
    return layer_norm(weights, norm, x) if shape.norm == "pre" else x


def _add_residual(shape: Architecture, weights: Weights, norm: str, x: Array, update: Array) -> Array:
    return x + update if shape.norm == "pre" else layer_norm(weights, norm, x + update)


def unembed(shape: Architecture, weights: Weights, hidden: Array, final_norm: bool = True) -> Array:
    """Return the logits of hidden states. A post-norm model has no final norm, as each block ends in one."""
    if final_norm:
        hidden = sublayer_input(shape, weights, "final_norm", hidden)
    return hidden @ weights["token.weight" if shape.tied else "output.weight"].T


def forward(
    shape: Architecture,
    weights: Weights,
    tokens: Int[Array, "B T"],
    drop: Drop = _identity,
    cache: list[LayerCache] | None = None,
    start: Array | int = 0,
) -> Trace:
    """Run the model on tokens at positions from `start`; `cache` holds the positions before that."""
    x = _embed(shape, weights, tokens, start)
    hidden, attentions, caches = [x], [], []
    for layer in range(shape.layers):
        norm = f"{layer}.attention_norm"
        read = sublayer_input(shape, weights, norm, x)
        update, attention, kept = attend(
            shape, weights, layer, read, drop, cache[layer] if cache else None, start
        )
        x = _add_residual(shape, weights, norm, x, drop(update))
        norm = f"{layer}.mlp_norm"
        update = _mlp(shape, weights, layer, sublayer_input(shape, weights, norm, x))
        x = _add_residual(shape, weights, norm, x, drop(update))
        hidden.append(x)
        attentions.append(attention)
        caches.append(kept)
    return Trace(unembed(shape, weights, x), hidden, attentions, caches)
