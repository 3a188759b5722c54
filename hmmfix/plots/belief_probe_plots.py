"""A transformer beside the HMM that made its data: beliefs, attention and backward signals."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hmmfix.probes.regression import BeliefProbe
from hmmfix.probes.signals import Readings

from .labels import Decode, token_labels
from .signed_image import signed_image
from .style import PALETTE, SEQUENTIAL, new_figure

_POINTS_SHOWN = 20_000


def plot_belief_scores(probe: BeliefProbe) -> Figure:
    """Draw the share of the beliefs' variance that each layer, and each control, leaves unexplained."""
    figure, axis = new_figure(size=(6.5, 3.5))
    axis.plot(1 - probe.r2_by_layer, "o-", label="the model")
    if probe.r2_untrained_by_layer is not None:
        axis.plot(1 - probe.r2_untrained_by_layer, "s-", label="untrained")
    axis.axhline(1 - probe.r2_recent_linear, color=PALETTE[2], ls="--", label=f"last {probe.recent}, linear")
    axis.axhline(1 - probe.r2_recent_table, color=PALETTE[3], ls=":", label=f"last {probe.recent}, table")
    axis.set(xlabel="layer", ylabel="held-out 1 - R²", yscale="log")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right center")
    return figure


def plot_belief_simplex(probe: BeliefProbe) -> Figure:
    """Draw exact and decoded beliefs on a polygon with a corner for each state, coloured by the exact ones.

    Three states give the simplex itself and more give a shadow of it. Two are drawn against each other.
    """
    exact, decoded = probe.exact[:_POINTS_SHOWN], probe.decoded[:_POINTS_SHOWN]
    states = exact.shape[1]
    if states == 2:
        figure, axis = new_figure(size=(4.5, 4))
        axis.scatter(exact[:, 1], decoded[:, 1], s=1, linewidths=0)
        axis.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axis.set(xlabel="exact belief in state 1", ylabel="read from the last layer")
        return figure
    figure, axes = new_figure(1, 2, (8, 3.8), sharex=True, sharey=True)
    angles = np.pi / 2 + 2 * np.pi * np.arange(states) / states
    corners = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    hues = (1 + 2 * np.cos(angles[:, None] - np.pi / 2 - 2 * np.pi * np.arange(3) / 3)) / 3
    for axis, beliefs, title in zip(
        axes, (exact, decoded), ("exact", "read from the last layer"), strict=True
    ):
        axis.fill(*corners.T, facecolor="none", edgecolor="grey", linewidth=0.8)
        size = 1.5 if len(np.unique(beliefs.round(3), axis=0)) > 200 else 20
        axis.scatter(*(beliefs @ corners).T, c=np.clip(exact @ hues, 0, 1), s=size, linewidths=0)
        axis.set(title=title, aspect="equal")
        axis.set_axis_off()
    return figure


def plot_attention(readings: Readings, decode: Decode | None = None) -> Figure:
    """Draw the last position's attention above the HMM's exact contributions to the same prediction."""
    figure, (attention, contributions) = new_figure(2, 1, (8, 4.2), sharex=True)
    image = attention.imshow(readings.attention, cmap=SEQUENTIAL, vmin=0, aspect="auto", origin="lower")
    figure.colorbar(image, label="mean over heads")
    attention.set(
        ylabel="block", yticks=range(len(readings.attention)), title="attention from the last token"
    )
    positions = np.arange(len(readings.tokens))
    colours = np.where(readings.contributions >= 0, PALETTE[0], PALETTE[5])
    contributions.bar(positions, readings.contributions, color=colours)
    (symbol,) = token_labels([readings.symbol], decode)
    contributions.set(ylabel="probability", title=f"the HMM's contributions to {symbol} coming next")
    contributions.set_xticks(positions, token_labels(readings.tokens, decode), fontsize=8)
    return figure


def plot_signals(readings: Readings) -> Figure:
    """Draw attention's backward signals y above those of the HMM's backward equation."""
    figure, axes = new_figure(2, 1, (8, 4.5), sharex=True)
    # A constant added to the HMM's y passes through the equation unchanged, so it says nothing.
    centred = readings.hmm_signals - readings.hmm_signals.mean(1, keepdims=True)
    panels = (
        (readings.attention_signals, 1, "channel", f"y of block {readings.layer}'s attention"),
        (centred, 0, "state", "y of the backward equation, less its mean over states"),
    )
    for axis, (signals, first, rows, title) in zip(axes, panels, strict=True):
        extent = (first - 0.5, first + len(signals) - 0.5, signals.shape[1] - 0.5, -0.5)
        signed_image(axis, signals.T, extent=extent)
        axis.set(ylabel=rows, title=title)
    axes[1].set_xlabel("s, the tokens seen")
    return figure
