"""Hidden states as waves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hmmfix.probes.correlations import cross_terms
from hmmfix.probes.wave_summary import Waves
from hmmfix.probes.waveforms import layer_similarity

from .labels import Decode, token_labels
from .signed_image import signed_image
from .style import PALETTE, SEQUENTIAL, new_figure

_POSITIONS_SHOWN = 48
_TOKENS_SHOWN = 16


def _stack(axis: Axes, curves: np.ndarray, gap: float, colours: list[str]) -> np.ndarray:
    """Draw curves one above another and return the height of each one's zero."""
    zeros = np.arange(len(curves)) * (gap or 1.0)
    for curve, zero, colour in zip(curves, zeros, colours, strict=True):
        axis.plot(curve + zero, color=colour, linewidth=0.6)
    axis.set(xlabel="channel", xmargin=0)
    return zeros


def plot_waveforms(waveforms: np.ndarray) -> Figure:
    """Draw one position's hidden states `[layers, channels]`, with each layer's cosine to the first."""
    figure, axis = new_figure(size=(8, 4.5))
    zeros = _stack(axis, waveforms, np.abs(waveforms).max(), [PALETTE[0]] * len(waveforms))
    cosines = layer_similarity(waveforms[None])
    axis.set_yticks(zeros, [f"{layer}: {cosine:.2f}" for layer, cosine in enumerate(cosines)])
    axis.set_ylabel("layer: cosine with layer 0")
    axis.grid(axis="y", linestyle="--")
    return figure


def plot_amplitude(waves: Waves, decode: Decode | None = None) -> Figure:
    """Draw two channels along the context: each token's cell holds its layers in order."""
    figure, axis = new_figure(size=(9, 3))
    tokens, layers = waves.tokens[0, :_POSITIONS_SHOWN], len(waves.similarity)
    for channel, series in waves.amplitude_by_channel.items():
        axis.plot(
            series[: len(tokens) * layers], ".-", markersize=2, linewidth=0.8, label=f"channel {channel}"
        )
    labels = token_labels(tokens, decode)
    rotation = 90 * (max(map(len, labels)) > 2)
    axis.set_xticks(np.arange(len(tokens)) * layers + (layers - 1) / 2, labels, rotation=rotation)
    axis.set(ylabel="amplitude", xmargin=0)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def plot_word(waves: Waves, decode: Decode | None = None) -> Figure:
    """Draw a word's mean waveforms and their spread on one scale, a token's layers rising above its label."""
    figure, axes = new_figure(1, 2, (9, 5), sharey=True)
    word = waves.word_waveform
    length, layers, channels = word.mean.shape
    colours = [PALETTE[token % 4] for token in range(length) for _ in range(layers)]
    titles = (f"mean of {word.occurrences} occurrences", "standard deviation")
    for axis, values, title in zip(axes, (word.mean, word.spread), titles, strict=True):
        zeros = _stack(axis, values.reshape(-1, channels), np.abs(word.mean).max() / 2, colours)
        axis.set_yticks(zeros[::layers], token_labels(waves.word, decode))
        axis.set_title(title)
    return figure


def plot_coherence(waves: Waves) -> Figure:
    """Draw the coherence of each pair of channels, and its histogram."""
    figure, (matrix, histogram) = new_figure(1, 2, (9, 3.8))
    below = np.where(np.tri(len(waves.coherence), k=-1, dtype=bool), waves.coherence, np.nan)
    signed_image(matrix, below, "coherence", 0.99)
    matrix.set(xlabel="channel", ylabel="channel")
    histogram.hist(cross_terms(waves.coherence), bins=60, log=True)
    histogram.set(xlabel="coherence", ylabel="pairs of channels")
    histogram.ticklabel_format(axis="x", scilimits=(-3, 3))
    return figure


def plot_signatures(waves: Waves, decode: Decode | None = None) -> Figure:
    """Draw how hard each of the commonest tokens drives each channel."""
    figure, axis = new_figure(size=(9, 3.8))
    tokens, channels, excess = (part[:_TOKENS_SHOWN] for part in waves.signatures)
    signed_image(axis, excess, "mean square, above that of all tokens", 0.995)
    pairs = zip(token_labels(tokens, decode), channels.tolist(), strict=True)
    axis.set_yticks(range(len(tokens)), [f"{label} {strongest}" for label, strongest in pairs])
    axis.set(xlabel="channel", ylabel="token [signature channels]")
    return figure


def plot_autocorrelation(waves: Waves) -> Figure:
    """Draw each channel's autocorrelation relative to delay 0, sorted by its raw value at one delay."""
    figure, axis = new_figure(size=(9, 4))
    curves = waves.autocorrelation[np.argsort(waves.autocorrelation[:, waves.sorting_delay])]
    scaled = curves / np.where(curves[:, :1] > 0, curves[:, :1], 1)
    signed_image(axis, scaled, "autocorrelation, relative to delay 0", 0.99, origin="lower")
    axis.set(xlabel="delay (layers)", ylabel=f"channels, sorted at delay {waves.sorting_delay}")
    return figure


def plot_channel_map(waves: Waves) -> Figure:
    """Draw the t-SNE map of the channels, coloured by their rank at the sorting delay."""
    figure, axis = new_figure(size=(5, 4))
    rank = waves.autocorrelation[:, waves.sorting_delay].argsort().argsort()
    dots = axis.scatter(*waves.channel_map.T, c=rank, cmap=SEQUENTIAL, s=14)
    figure.colorbar(dots, label=f"rank at delay {waves.sorting_delay}")
    axis.set(xticks=[], yticks=[], title="t-SNE of the channels' autocorrelations")
    return figure


def wave_figures(waves: Waves, decode: Decode | None = None) -> dict[str, Figure]:
    """Return every figure of a `Waves`, by name."""
    return {
        "amplitude": plot_amplitude(waves, decode),
        "word": plot_word(waves, decode),
        "coherence": plot_coherence(waves),
        "signatures": plot_signatures(waves, decode),
        "autocorrelation": plot_autocorrelation(waves),
        "channel-map": plot_channel_map(waves),
    }
