"""Plots that hold a fitted model against its data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from hmmfix import engine
from hmmfix.data import covariates as reader
from hmmfix.emissions import Emission
from hmmfix.emissions.circular import wrapped
from hmmfix.emissions.laws import Law
from hmmfix.engine import verbs
from hmmfix.model import HMM
from hmmfix.plots.labels import plain_label
from hmmfix.plots.sequence_plots import state_colours
from hmmfix.plots.style import PALETTE, new_figure
from hmmfix.predictive import transitions_at
from hmmfix.pseudo_residuals import read_on_host, residuals, steps_with_gaps

_MOST_COLUMNS, _MOST_STATES_NAMED, _MOST_PANELS = 6, 10, 12
_MOST_POINTS, _MOST_LAGS, _MOST_BARS = 5000, 30, 60
# A law with covariates is averaged over this many steps, and a curve has this many points for each bar.
_STEPS_AVERAGED, _POINTS_A_BAR = 400, 4


def _column_names(model: HMM, names: Sequence[str] | None) -> list[str]:
    count = len(model.emission.by_column())
    numbered = [f"column {index + 1}" for index in range(count)] if count > 1 else ["value"]
    return [plain_label(str(name)) for name in names or model.emission.names or numbered][:_MOST_COLUMNS]


def _state_names(model: HMM) -> list[str]:
    return [
        plain_label(name) for name in model.state_names or [f"state {i}" for i in range(model.num_states)]
    ]


def _say_if_cut(figure: Figure, model: HMM) -> None:
    if (count := len(model.emission.by_column())) > _MOST_COLUMNS:
        figure.suptitle(f"the first {_MOST_COLUMNS} of {count} columns")


def plot_residuals(
    model: HMM, obs: Any, lengths: Any = None, *, names: Sequence[str] | None = None, **options: Any
) -> Figure:
    """Plot each column's pseudo-residuals: against normal quantiles, their autocorrelation, and in time.

    `options` are those of `hf.residuals`.
    """
    found, labels = residuals(model, obs, lengths, **options), _column_names(model, names)
    is_one = not isinstance(found, list) and found.ndim == 1 + len(model.emission.event_shape)
    sequences = [found] if is_one else list(found)
    if lengths is not None and not is_one:
        sequences = [each[:length] for each, length in zip(sequences, lengths, strict=True)]
    joined = np.concatenate(sequences).reshape(-1, len(model.emission.by_column()))
    numbers = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    if not np.isfinite(joined).any():
        raise ValueError("there are no observations to plot")
    size = (11, 0.4 + 2.6 * len(labels))
    figure, axes = new_figure(len(labels), 3, size, squeeze=False, width_ratios=[1, 1.2, 2])
    for (quantiles, correlations, course), z, label in zip(axes, joined.T, labels, strict=False):
        z = np.where(np.isfinite(z), z, np.nan)
        quantiles.set_ylabel(f"residual of {label}")
        if not np.isnan(z).all():
            _draw_quantiles(quantiles, np.sort(z[~np.isnan(z)]))
            _draw_autocorrelation(correlations, z, numbers)
            _draw_course(course, z)
    _say_if_cut(figure, model)
    return figure


def _draw_quantiles(axis: Axes, ordered: np.ndarray) -> None:
    expected = ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))
    # Even steps in the quantile thin out the crowded middle and keep every point of the tails.
    at = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], _MOST_POINTS)))
    axis.axline((0, 0), slope=1, color="gray", linewidth=1)
    axis.plot(expected[at], ordered[at], ".", markersize=3)
    axis.set_xlabel("normal quantile")


def _draw_autocorrelation(axis: Axes, z: np.ndarray, sequence: np.ndarray) -> None:
    is_seen, lags = ~np.isnan(z), np.arange(1, min(_MOST_LAGS, len(z) // 2) + 1)
    centred = np.nan_to_num(z - np.nanmean(z)) / (np.nanstd(z) or 1)
    are_pairs = [(sequence[lag:] == sequence[:-lag]) & is_seen[lag:] & is_seen[:-lag] for lag in lags]
    sums = [centred[lag:][pairs] @ centred[:-lag][pairs] for lag, pairs in zip(lags, are_pairs, strict=True)]
    counts = np.array([pairs.sum() or np.nan for pairs in are_pairs])
    band = 1.96 / np.sqrt(counts)
    axis.fill_between(lags, -band, band, color="0.88")
    axis.bar(lags, sums / counts, 0.5)
    axis.axhline(0, color="gray", linewidth=1)
    axis.set(xlabel="lag (grey: 95% if independent)", ylabel="autocorrelation")


def _draw_course(axis: Axes, z: np.ndarray) -> None:
    shown = np.zeros(len(z), bool)
    shown[:: -(-len(z) // _MOST_POINTS)] = True
    shown[np.argsort(-np.nan_to_num(abs(z)))[:100]] = True  # Thinning must not hide an outlier.
    axis.axhspan(-1.96, 1.96, color="0.88")
    axis.plot(np.flatnonzero(shown), z[shown], ".", markersize=2)
    axis.set(xlabel="step", ylabel="residual")


def plot_laws(
    model: HMM,
    obs: Any,
    lengths: Any = None,
    *,
    covariates: Any = None,
    transition_covariates: Any = None,
    names: Sequence[str] | None = None,
) -> Figure:
    """Plot each state's law, scaled by its share of the steps, over each column's histogram.

    A law that depends on covariates or lags is averaged over those of the steps spent in the state.
    """
    batch = read_on_host("plot_laws", model, obs, lengths, covariates, transition_covariates)
    results, emission = engine.run(verbs.Smooth(), model, batch).results, model.emission
    weights = np.concatenate([np.asarray(r.by_step[0]).reshape(-1, model.num_states) for r in results])
    steps = np.concatenate([steps_with_gaps(model, group) for group in batch.groups])
    is_usable = ~np.isnan(steps[:, len(emission.by_column()) :]).any(1) & weights.any(1)
    labels = _column_names(model, names)
    if np.isnan(steps[is_usable, : len(labels)]).all():
        raise ValueError("there are no observations to plot that are possible under this model")
    across = min(len(labels), 3)
    down = -(-len(labels) // across)
    figure, axes = new_figure(down, across, (3 + 3.5 * across, 3.8 * down), squeeze=False)
    for column, axis in enumerate(axes.flat):
        at = np.flatnonzero(is_usable & ~np.isnan(steps[:, column]) if column < len(labels) else [])
        if len(at):
            axis.set_xlabel(labels[column])
            _draw_laws(axis, model, column, steps[at], weights[at])
        else:
            axis.set_axis_off()
    axes.flat[0].legend(fontsize="small", frameon=False)
    _say_if_cut(figure, model)
    return figure


def _draw_laws(axis: Axes, model: HMM, column: int, steps: np.ndarray, weights: np.ndarray) -> None:
    emission, x = model.emission, steps[:, column]
    family, shares = emission.by_column()[column], weights.mean(0, np.float64)
    some = np.unique(np.linspace(0, len(x) - 1, _STEPS_AVERAGED).astype(int))
    law = emission.laws(steps[some].reshape(-1, *emission.step_shape))[column]
    x = wrapped(x) if law.is_circular else x
    edges = _edges(x, family, law)
    heights = np.histogram(x, edges)[0] / len(x) / np.diff(edges)
    axis.stairs(heights, edges, fill=True, color="0.85", label="data")
    if not family.is_discrete:
        edges = np.linspace(edges[0], edges[-1], _POINTS_A_BAR * len(heights) + 1)
    own = weights[some] + 1e-12
    masses = np.nansum(law.mass(edges[:, None, None]) * (shares * own / own.sum(0)), 1)
    centres, curves = (edges[1:] + edges[:-1]) / 2, masses / np.diff(edges)[:, None]
    marker = "o" if family.is_discrete and len(centres) <= 25 else None
    for curve, colour, name in zip(curves.T, state_colours(len(shares)), _state_names(model), strict=True):
        label = name if len(shares) <= _MOST_STATES_NAMED else None
        axis.plot(centres, curve, color=colour, marker=marker, markersize=4, label=label)
    axis.plot(centres, curves.sum(1), "k--", linewidth=1, label="all states")
    top = 1.1 * min(max(heights.max(), curves.sum(1).max()), 2 * heights.max())
    axis.set(ylabel="probability" if family.is_discrete else "density", ylim=(0, top))
    if family.alphabet and len(centres) <= 25:
        axis.set_xticks(centres, [plain_label(family.alphabet.labels[round(at)], 8) for at in centres])
    elif family.is_discrete:
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _edges(x: np.ndarray, family: Emission, law: Law) -> np.ndarray:
    """Return the bars of a histogram. The farthest outliers are left out, so as not to flatten the rest."""
    bars = int(np.clip(1.5 * len(x) ** 0.5, 8, _MOST_BARS))
    if law.is_circular:
        return np.linspace(-math.pi, math.pi, min(bars, 24) + 1)
    low, high = np.quantile(x, [0.005, 0.995], method="nearest")
    margin = math.inf if family.alphabet else (high - low) / 4
    low, high = max(x.min(), low - margin), min(x.max(), high + margin)
    if family.is_discrete:
        width = -(-(high - low + 1) // _MOST_BARS)
        return np.arange(np.floor(low), high + width + 0.5, width) - 0.5
    margin = 1e-9 * (high - low) or 0.5  # So that the first bar holds an atom at the least value.
    return np.linspace(low - margin, high + margin, bars + 1)


def plot_transition_curves(model: HMM, transition_covariates: Any, covariate: str | int = 0) -> Figure:
    """Plot the probability of each move against one covariate, by name or number, over its range in the data.

    The other covariates are held at their means.
    """
    regressors, d = model.dynamics.regressors, model.num_states
    if not regressors.width:
        raise ValueError("this model's transitions take no covariates: use plot_transition")
    if d > _MOST_PANELS:
        raise ValueError(f"this plot shows at most {_MOST_PANELS} states, but the model has {d}")
    labels, given = regressors.covariate_labels("z"), transition_covariates
    if covariate not in (*labels, *range(len(labels))):
        raise ValueError(f"covariate is {covariate!r}, but the transitions take {', '.join(labels)}")
    index = labels.index(covariate) if isinstance(covariate, str) else covariate
    is_list = isinstance(given, list | tuple) and not np.isscalar(given[0])
    pieces = [
        reader.as_numbers("transition_covariates", z, regressors) for z in (given if is_list else [given])
    ]
    if len(labels) > 1 and any(np.shape(z)[-1:] != (len(labels),) for z in pieces):
        raise ValueError(f"the transitions take {len(labels)} covariates on a last axis: {', '.join(labels)}")
    seen = np.concatenate([np.reshape(z, (-1, len(labels))) for z in pieces])
    grid = np.tile(np.nanmean(seen, 0), (200, 1))
    grid[:, index] = np.linspace(np.nanmin(seen[:, index]), np.nanmax(seen[:, index]), len(grid))
    matrices, names = transitions_at(model.dynamics, np.tile(grid, 2)[:, None])[0], _state_names(model)

    across = min(d, 4)
    down = -(-d // across)
    figure, axes = new_figure(down, across, (1 + 3.3 * across, 3.2 * down), squeeze=False, sharey=True)
    rug = seen[:: -(-len(seen) // 1000), index]
    for state, axis in enumerate(axes.flat[:d]):
        for curve, colour, name in zip(matrices[:, state].T, state_colours(d), names, strict=True):
            axis.plot(grid[:, index], curve, color=colour, label=f"to {name}")
        axis.plot(rug, np.full(len(rug), -0.025), "|", color=PALETTE[-1], alpha=0.2)
        axis.set(title=f"from {names[state]}", xlabel=plain_label(labels[index]), ylim=(-0.05, 1.02))
    for axis in axes.flat[d:]:
        axis.set_axis_off()
    axes.flat[0].set_ylabel("probability")
    axes.flat[0].legend(fontsize="small", frameon=False)
    return figure
