"""A transformer with its weights and tokenizer: the checked, compiled way in to the pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from . import transformer
from .config import Architecture, require_positive
from .tokenizers import Numbers, Tokenizer
from .transformer import Weights

# Positions in one compiled call, which bounds the memory that a large batch needs.
_POSITIONS_PER_CALL = 2048


@partial(jax.jit, static_argnums=(0, 1))
def _traced(shape: Architecture, part: str, weights: Weights, tokens: Array) -> Array:
    found = getattr(transformer.forward(shape, weights, tokens), part)
    return jnp.stack(found, axis=1) if isinstance(found, list) else found


class AttentionSublayer(NamedTuple):
    """One attention sublayer at work. Its matrices multiply row vectors from the right."""

    input: np.ndarray  # [T, width], after the layer norm in a pre-norm model
    attention: np.ndarray  # [heads, t, s]
    value: np.ndarray  # [width, width], the heads side by side
    mix: np.ndarray  # [width, width]
    bias: np.ndarray  # [width]
    output: np.ndarray  # [T, width], before it joins the residual stream


@dataclass(frozen=True, eq=False)
class GPT:
    """A decoder-only transformer. Its methods take a string, tokens `[T]` or a batch `[B, T]`."""

    architecture: Architecture
    weights: Weights = field(repr=False)
    tokenizer: Tokenizer = field(default_factory=Numbers)

    def __post_init__(self) -> None:
        expected = transformer.weight_shapes(self.architecture, len(self.weights.get("token.weight", ())))
        found = {name: weight.shape for name, weight in self.weights.items()}
        for name in sorted(expected.keys() | found.keys()):
            if expected.get(name) != found.get(name):
                raise ValueError(f"weight {name} has shape {found.get(name)}, not {expected.get(name)}")

    @classmethod
    def untrained(
        cls, architecture: Architecture, vocabulary: int, tokenizer: Tokenizer | None = None, seed: int = 0
    ) -> "GPT":
        """Return a model with random weights."""
        require_positive(vocabulary=vocabulary)
        weights = transformer.initial_weights(seed, architecture, vocabulary)
        return cls(architecture, weights, tokenizer or Numbers())

    @property
    def vocabulary(self) -> int:
        return len(self.weights["token.weight"])

    @property
    def num_parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    def encode(self, text: str | ArrayLike) -> np.ndarray:
        """Return the token numbers of a string; numbers are checked and passed through."""
        tokens = np.asarray(self.tokenizer.encode(text) if isinstance(text, str) else text)
        if tokens.size == 0:
            raise ValueError("there are no tokens to read")
        if tokens.ndim not in (1, 2) or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"tokens must be integers [T] or [B, T], not {tokens.dtype} {list(tokens.shape)}"
            )
        if len(bad := np.argwhere((tokens < 0) | (tokens >= self.vocabulary))):
            raise ValueError(
                f"token {tokens[tuple(bad[0])]} at {bad[0].tolist()} is outside 0 to {self.vocabulary - 1}"
            )
        return tokens.astype(np.int32)

    def encode_one(self, text: str | ArrayLike) -> np.ndarray:
        """Return the tokens of one sequence, refusing a batch."""
        tokens = self.encode(text)
        if tokens.ndim != 1:
            raise ValueError(f"expected one sequence of tokens, not a batch {list(tokens.shape)}")
        return tokens

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """Return the text of one sequence of tokens."""
        return self.tokenizer.decode(self.encode_one(tokens).tolist())

    def logits(self, text: str | ArrayLike) -> np.ndarray:
        """Return the next token's logits, `[..., T, V]`."""
        return self._run("logits", text)

    def hidden_states(self, text: str | ArrayLike) -> np.ndarray:
        """Return each block's input and then the last block's output, `[..., T, layers + 1, width]`."""
        return np.swapaxes(self._run("hidden", text), -3, -2)

    def attention(self, text: str | ArrayLike) -> np.ndarray:
        """Return the weight that position t gives position s, `[..., layers, heads, t, s]`."""
        return self._run("attention", text)

    def unembed(self, hidden: ArrayLike, final_norm: bool = True) -> np.ndarray:
        """Return the logits that hidden states `[..., width]` would give if they came from the last block."""
        return np.asarray(
            transformer.unembed(self.architecture, self.weights, jnp.asarray(hidden), final_norm)
        )

    def attention_sublayer(self, text: str | ArrayLike, layer: int) -> AttentionSublayer:
        """Return what one block's attention reads, holds and writes on one sequence; blocks count from 0."""
        shape, weights = self.architecture, self.weights
        if not 0 <= layer < shape.layers:
            raise ValueError(f"layer must be from 0 to {shape.layers - 1}, not {layer}")
        hidden = jnp.asarray(self.hidden_states(self.encode_one(text))[None, :, layer])
        read = transformer.sublayer_input(shape, weights, f"{layer}.attention_norm", hidden)
        output, attention, _ = transformer.attend(shape, weights, layer, read)
        value, mix = weights[f"{layer}.qkv.weight"][:, -shape.width :], weights[f"{layer}.mix.weight"]
        # A row of attention sums to 1, so the values' bias passes through it unchanged.
        bias = weights[f"{layer}.qkv.bias"][-shape.width :] @ mix + weights[f"{layer}.mix.bias"]
        return AttentionSublayer(*map(np.asarray, (read[0], attention[0], value, mix, bias, output[0])))

    def _run(self, part: str, text: str | ArrayLike) -> np.ndarray:
        tokens = self.encode(text)
        length, context = tokens.shape[-1], self.architecture.context
        if length > context:
            raise ValueError(f"{length} tokens do not fit in the model's context of {context}")
        batch, rows = np.atleast_2d(tokens), max(1, _POSITIONS_PER_CALL // length)
        calls = np.split(batch, range(rows, len(batch), rows))
        result = np.concatenate([_traced(self.architecture, part, self.weights, call) for call in calls])
        return result if tokens.ndim == 2 else result[0]
