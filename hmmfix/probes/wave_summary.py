"""Every wave analysis of one set of hidden states, in one call."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from .arrays import as_hidden, as_tokens
from .correlations import autocorrelation, channel_map, coherence
from .waveforms import (
    Signatures,
    WordWaveform,
    channel_amplitude,
    layer_similarity,
    signature_channels,
    word_waveform,
)

_WORD_LENGTH = 4
_SEQUENCES_OF_DELAY = 4


class Waves(NamedTuple):
    tokens: np.ndarray  # [sequences, positions]
    similarity: np.ndarray  # [layers]
    signatures: Signatures
    amplitude_by_channel: dict[int, np.ndarray]  # [positions * layers] of the first sequence
    word: np.ndarray
    word_waveform: WordWaveform
    coherence: np.ndarray  # [channels, channels]
    autocorrelation: np.ndarray  # [channels, delays]
    sorting_delay: int  # half a sequence less one step, 511 for 128 positions by 8 layers
    channel_map: np.ndarray  # [channels, 2]


def _commonest_run(tokens: np.ndarray) -> np.ndarray:
    length = min(_WORD_LENGTH, tokens.shape[1])
    every = sliding_window_view(tokens, length, axis=1).reshape(-1, length)
    runs, counts = np.unique(every, axis=0, return_counts=True)
    return runs[counts.argmax()]


def waves(hidden: ArrayLike, tokens: ArrayLike, word: ArrayLike | None = None, seed: int = 0) -> Waves:
    """Run all the wave probes. `word` is a few tokens, by default the commonest run of four.

    Amplitudes are those of the two signature channels of the commonest token. Delays span four sequences.
    """
    hidden = as_hidden(hidden)
    tokens = as_tokens(tokens, hidden)
    word = _commonest_run(tokens) if word is None else np.atleast_1d(word)
    signatures = signature_channels(hidden, tokens)
    period = hidden.shape[1] * hidden.shape[2]
    curves = autocorrelation(hidden, _SEQUENCES_OF_DELAY * period)
    return Waves(
        tokens,
        layer_similarity(hidden),
        signatures,
        {int(channel): channel_amplitude(hidden[0], channel) for channel in signatures.channels[0, :2]},
        word,
        word_waveform(hidden, tokens, word),
        coherence(hidden),
        curves,
        max(0, period // 2 - 1),
        channel_map(curves, seed),
    )
