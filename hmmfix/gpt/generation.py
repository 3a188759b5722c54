"""Sampling from a transformer, one token at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from .config import Architecture, require_positive
from .model import GPT
from .tokenizers import BytePairs
from .transformer import LayerCache, Weights, forward, unembed


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def _next_logits(
    shape: Architecture, weights: Weights, tokens: Array, cache: list[LayerCache] | None, start: int
) -> tuple[Array, list[LayerCache] | None]:
    trace = forward(shape, weights, tokens[None], cache=cache, start=start)
    return unembed(shape, weights, trace.hidden[-1][0, -1]), trace.cache if cache else None


def _empty_cache(shape: Architecture) -> list[LayerCache]:
    size = (1, shape.heads, shape.context, shape.width // shape.heads)
    return [(jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.float32)) for _ in range(shape.layers)]


def _choose(random: np.random.Generator, logits: np.ndarray, temperature: float, top_k: int | None) -> int:
    if top_k is not None and top_k < len(logits):
        logits = np.where(logits >= np.partition(logits, -top_k)[-top_k], logits, -np.inf)
    return int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))


def generate(
    model: GPT,
    length: int,
    prompt: str | ArrayLike | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], None] | None = None,
) -> np.ndarray:
    """Return `length` tokens that follow `prompt`; temperature 0 takes the likeliest each time.

    The default prompt is token 0, or GPT-2's end-of-text mark. Keys and values are cached while all the
    tokens fit in the context. After that the window slides, which changes every token's position and so
    every key: each step then runs the whole window.
    """
    require_positive(length=length, top_k=1 if top_k is None else top_k)
    if not 0 <= temperature < np.inf:
        raise ValueError(f"temperature must be finite and not negative, not {temperature}")
    if prompt is None:
        prompt = [model.vocabulary - 1 if isinstance(model.tokenizer, BytePairs) else 0]
    given = model.encode_one(prompt)
    shape, random = model.architecture, np.random.default_rng(seed)
    tokens = np.concatenate([given, np.zeros(length, np.int32)])
    cache, cached = _empty_cache(shape), 0
    for end in range(len(given), len(tokens)):
        if end <= shape.context:
            logits, cache = _next_logits(shape, model.weights, tokens[cached:end], cache, cached)
            cached = end
        else:
            logits, _ = _next_logits(shape, model.weights, tokens[end - shape.context : end], None, 0)
        tokens[end] = _choose(random, np.asarray(logits), temperature, top_k)
        if progress:
            progress("generating", end + 1 - len(given), length)
    return tokens[len(given) :]
