"""HMMs in the lab: as data for a transformer, and as a layered model that the probes read like one."""

from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import ArrayLike

import hmmfix as hf
from hmmfix import gpt
from hmmfix.gpt.tokenizers import Characters, Numbers
from hmmfix.model import HMM


def emission_matrix(hmm: HMM) -> np.ndarray:
    """Return C `[d, V]`, refusing a model that the lab cannot use."""
    hmm.require_constant_transition("the transformer lab")
    return np.asarray(hmm.require_symbols("the transformer lab").probs)


def tokenizer_of(hmm: HMM) -> Characters | Numbers:
    """Return a tokenizer whose tokens are the HMM's symbols: its characters if it has them."""
    labels = hmm.alphabet.labels if hmm.alphabet else ()
    return Characters("".join(labels)) if labels and all(len(label) == 1 for label in labels) else Numbers()


def sample_symbols(hmm: HMM, seed: int, count: int, length: int) -> np.ndarray:
    """Return `[count, length]` symbols drawn from the HMM."""
    return np.asarray(hf.sample(jax.random.key(seed), hmm, length, count).observations)


def hmm_data(hmm: HMM) -> gpt.Data:
    """Return training data that is drawn afresh from the HMM at every step."""
    vocabulary = emission_matrix(hmm).shape[1]
    return gpt.sampled_data(lambda *request: sample_symbols(hmm, *request), vocabulary, tokenizer_of(hmm))


def exact_beliefs(hmm: HMM, symbols: np.ndarray) -> np.ndarray:
    """Return the fixed point of N, refusing symbols that the HMM could not have made."""
    if symbols.size == 0:
        raise ValueError("there are no tokens to read")
    beliefs = np.asarray(hf.filter(hmm, symbols).predicted)
    if len(impossible := np.argwhere(beliefs.sum(-1) == 0)):
        raise ValueError(f"the symbol at {impossible[0].tolist()} has probability 0 under the HMM")
    return beliefs


def exact_loss(hmm: HMM, windows: np.ndarray) -> float:
    """Return the exact filter's counterpart of `gpt.mean_loss`: on average, no model does better."""
    predicted = exact_beliefs(hmm, windows[:, :-1]) @ emission_matrix(hmm)
    of_next = np.take_along_axis(predicted, windows[:, 1:, None], -1)
    return float(-np.log(of_next, dtype=np.float64).mean())


@dataclass(frozen=True)
class FixedPointLayers:
    """An HMM's map N, applied `layers` times from the uniform guess. Its channels are the HMM's states."""

    hmm: HMM
    layers: int = 8

    def __post_init__(self) -> None:
        emission_matrix(self.hmm)
        if self.layers < 1:
            raise ValueError(f"layers must be at least 1, not {self.layers}")

    def encode_one(self, text: str | ArrayLike) -> np.ndarray:
        """Return the symbols of one sequence."""
        if isinstance(text, str):
            return np.asarray((self.hmm.alphabet or Numbers()).encode(text), np.int32)
        return np.asarray(text)

    def decode(self, tokens: list[int] | np.ndarray) -> str:
        """Return the text of one sequence of symbols."""
        return self.hmm.alphabet.text(tokens) if self.hmm.alphabet else Numbers().decode(list(tokens))

    def hidden_states(self, text: str | ArrayLike) -> np.ndarray:
        """Return the guess and then the beliefs after each layer, `[..., T, layers + 1, d]`."""
        symbols = self.encode_one(text) if isinstance(text, str) else np.asarray(text)
        layers = [np.full_like(exact_beliefs(self.hmm, symbols), 1 / self.hmm.num_states)]
        for _ in range(self.layers):  # `dual.iterate` takes these steps too, but keeps only the last.
            clipped = np.maximum(np.asarray(hf.dual.apply_map(self.hmm, symbols, layers[-1])), 0)
            layers.append(clipped / clipped.sum(-1, keepdims=True))
        return np.stack(layers, axis=-2)

    def unembed(self, hidden: ArrayLike) -> np.ndarray:
        """Return the next symbol's log-probabilities under beliefs `[..., d]`."""
        with np.errstate(divide="ignore"):
            return np.log(np.asarray(hidden) @ emission_matrix(self.hmm))


Layered = gpt.GPT | FixedPointLayers
