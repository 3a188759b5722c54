"""Hidden states as waveforms across channels: by layer, along the context, by word and by token."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from .arrays import as_hidden, as_tokens


class WordWaveform(NamedTuple):
    occurrences: int
    mean: np.ndarray  # [the word's tokens, layers, channels]
    spread: np.ndarray  # the standard deviation over occurrences, in the same shape

    @property
    def relative_spread(self) -> float:
        """The size of the spread over the size of the mean, both as root mean squares."""
        return float(np.linalg.norm(self.spread) / np.linalg.norm(self.mean))


class Signatures(NamedTuple):
    tokens: np.ndarray  # [n], those that occur, commonest first
    channels: np.ndarray  # [n, top], strongest first
    excess_power: np.ndarray  # [n, channels]: a channel's mean square on this token, less that on all tokens


def layer_similarity(hidden: ArrayLike) -> np.ndarray:
    """Return the cosine of each layer's waveform with the first layer's, averaged over positions."""
    hidden = as_hidden(hidden)
    products = np.einsum("stlc,stc->stl", hidden, hidden[:, :, 0])
    lengths = np.sqrt(np.einsum("stlc,stlc->stl", hidden, hidden))
    scale = lengths * lengths[..., :1]
    return np.divide(products, scale, out=np.zeros(scale.shape), where=scale > 0).mean((0, 1))


def channel_amplitude(hidden: ArrayLike, channel: int) -> np.ndarray:
    """Return one channel's series: sequence by sequence, position by position, layers varying fastest."""
    hidden = as_hidden(hidden)
    if not 0 <= channel < hidden.shape[-1]:
        raise ValueError(f"channel must be from 0 to {hidden.shape[-1] - 1}, not {channel}")
    return hidden[..., channel].ravel()


def find_word(tokens: np.ndarray, word: ArrayLike) -> np.ndarray:
    """Return the sequence and starting position of each run of tokens equal to `word`, as `[n, 2]`."""
    word = np.atleast_1d(word)
    if not 0 < len(word) <= tokens.shape[1]:
        return np.empty((0, 2), int)
    return np.argwhere((sliding_window_view(tokens, len(word), axis=1) == word).all(-1))


def word_waveform(hidden: ArrayLike, tokens: ArrayLike, word: ArrayLike) -> WordWaveform:
    """Return the mean and spread of the waveforms wherever the tokens of `word` occur in a row."""
    hidden, word = as_hidden(hidden), np.atleast_1d(word)
    found = find_word(as_tokens(tokens, hidden), word)
    if not len(found):
        raise ValueError(f"the word with tokens {word.tolist()} does not occur")
    waveforms = hidden[found[:, :1], found[:, 1:] + np.arange(len(word))].astype(np.float64)
    return WordWaveform(len(found), waveforms.mean(0), waveforms.std(0))


def signature_channels(hidden: ArrayLike, tokens: ArrayLike, top: int = 3) -> Signatures:
    """Return the channels that each token drives hardest.

    The measure is the diagonal of that token's own coherence matrix. The diagonal over all tokens is
    subtracted, or the channels that are always loud would be every token's signature.
    """
    hidden = as_hidden(hidden)
    tokens = as_tokens(tokens, hidden)
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    power = np.einsum("stlc,stlc->stc", hidden, hidden).astype(np.float64) / hidden.shape[2]
    present, counts = np.unique(tokens, return_counts=True)
    present = present[np.argsort(-counts, kind="stable")]
    excess = np.stack([power[tokens == token].mean(0) for token in present]) - power.mean((0, 1))
    return Signatures(present, np.argsort(-excess, axis=1)[:, :top], excess)
