"""A model's transitions and emissions, and the course of a fit."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hmmfix.io.summary import Profile, profiles
from hmmfix.model import HMM
from hmmfix.plots.labels import plain_label
from hmmfix.plots.sequence_plots import state_colours
from hmmfix.plots.style import PALETTE, SEQUENTIAL, new_figure

_MOST_SYMBOLS = 36
_MOST_PANELS = 4


def _draw_matrix(axis: Any, probabilities: np.ndarray) -> None:
    # On a linear scale a sticky diagonal would hide every other entry.
    scale = PowerNorm(0.5, 0, probabilities.max())
    image = axis.imshow(probabilities, SEQUENTIAL, norm=scale, aspect="auto", interpolation="nearest")
    axis.figure.colorbar(image, label="probability")
    for ticks in (axis.xaxis, axis.yaxis):
        ticks.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if max(probabilities.shape) <= 6:
        for (row, column), value in np.ndenumerate(probabilities):
            colour = "black" if scale(value) > 0.6 else "white"
            text = f"{value:.5f}" if 0.999 < value < 1 else f"{value:.3g}" if value > 0.1 else f"{value:.2g}"
            axis.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")


def _name_states(model: HMM, ticks: Any, rotation: int = 0) -> None:
    if model.state_names and model.num_states <= _MOST_SYMBOLS:
        labels = [plain_label(name, 12) for name in model.state_names]
        ticks.set_ticks(range(len(labels)), labels, rotation=rotation, fontsize="small")


def _draw_transition(axis: Any, model: HMM) -> None:
    model.require_constant_transition("a plot of the transitions")
    _draw_matrix(axis, np.asarray(model.transition, float))
    axis.set(title="transitions", xlabel="to state", ylabel="from state")
    _name_states(model, axis.xaxis, rotation=90 * (model.num_states > 4))
    _name_states(model, axis.yaxis)


def _draw_profile(axis: Any, profile: Profile) -> None:
    name = plain_label(profile.name)
    if profile.labels is None:
        states = np.arange(len(profile.means))
        axis.errorbar(profile.means, states, xerr=profile.deviations, fmt="none", color="gray", capsize=4)
        axis.scatter(profile.means, states, c=state_colours(len(states)), s=60, zorder=3)
        axis.set(xlabel=f"{name}: mean ± standard deviation", ylim=(len(states) - 0.5, -0.5))
        axis.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        shown = np.sort(np.argsort(-profile.probabilities.sum(0), kind="stable")[:_MOST_SYMBOLS])
        labels = [plain_label(profile.labels[symbol], 12) for symbol in shown]
        _draw_matrix(axis, profile.of(slice(None), shown))
        is_wide = len(labels) > 6 and max(map(len, labels)) > 2
        axis.set_xticks(range(len(shown)), labels, rotation=90 * is_wide, fontsize="small")
        is_cut = len(shown) < len(profile.labels)
        axis.set_xlabel(name + f" (the likeliest {len(shown)} of {len(profile.labels):,})" * is_cut)
    axis.set(title="emissions", ylabel="state")


def _panels(model: HMM, names: Sequence[str] | None, with_transition: bool) -> Figure:
    columns = profiles(model, names)[:_MOST_PANELS]
    widths = [4.5] * with_transition + [7 if len(each.labels or ()) > 12 else 4.5 for each in columns]
    if not widths:
        raise ValueError(f"{type(model.emission).__name__} emissions have no parameters to plot")
    figure, grid = new_figure(1, len(widths), (sum(widths), 4), squeeze=False, width_ratios=widths)
    if with_transition:
        _draw_transition(grid[0, 0], model)
    for axis, profile in zip(grid[0, with_transition:], columns, strict=True):
        _draw_profile(axis, profile)
        _name_states(model, axis.yaxis)
    return figure


def plot_transition(model: HMM) -> Figure:
    """Draw the transition matrix."""
    figure, axis = new_figure(size=(5, 4))
    _draw_transition(axis, model)
    return figure


def plot_emission(model: HMM, names: Sequence[str] | None = None) -> Figure:
    """Draw what each state emits, a panel for each of the first four columns."""
    return _panels(model, names, with_transition=False)


def plot_model(model: HMM, names: Sequence[str] | None = None) -> Figure:
    """Draw the transitions beside the emissions. Transitions that vary are for `plot_transition_curves`."""
    return _panels(model, names, with_transition=model.dynamics.is_constant or not profiles(model))


def plot_history(history: Any) -> Figure:
    """Draw the loss of a fit, or of its `history`, with a colour for each phase."""
    history = getattr(history, "history", history)
    figure, axis = new_figure(size=(7, 4))
    colours: dict[str, str] = {}
    points: list[tuple[int, float]] = []
    for phase, run in groupby(history, key=lambda record: record.phase):
        points = points[-1:] + [(record.step, record.loss) for record in run]
        label = None if phase in colours else plain_label(str(phase))
        colour = colours.setdefault(phase, PALETTE[len(colours) % len(PALETTE)])
        axis.plot(*zip(*points, strict=True), color=colour, label=label, marker=".", markersize=4)
    axis.set(xlabel="step", ylabel="loss (nats an observation)")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.ticklabel_format(axis="y", useOffset=False)
    if colours:
        axis.legend(title="phase", frameon=False)
    return figure
