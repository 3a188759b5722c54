"""Explanations, and the convergence of the layers of N."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hmmfix.dual.explanation import Explanation
from hmmfix.dual.iteration import Iterated
from hmmfix.plots.labels import plain_label
from hmmfix.plots.signed_image import signed_image
from hmmfix.plots.style import DIVERGING, new_figure

_MOST_LABELS = 64
# Float32 cannot tell smaller diagnostics from 0.
_FLOOR = 1e-7


def _one_sequence(found: Explanation, axes: int, tokens: Sequence[Any] | None, call: str) -> np.ndarray:
    if isinstance(found.contributions, list) or np.ndim(found.contributions) != axes:
        raise ValueError(f"this plot takes what hf.{call} returns for one sequence")
    if tokens is not None and len(tokens) != len(found.contributions):
        raise ValueError(f"there are {len(found.contributions)} positions, but {len(tokens)} tokens")
    return np.asarray(found.contributions)


def _label(ticks: Any, positions: range, tokens: Sequence[Any] | None) -> None:
    if tokens is None or len(positions) > _MOST_LABELS:
        ticks.set_major_locator(MaxNLocator(integer=True))
        return
    labels = [str(tokens[t]) for t in positions]
    rotation = 90 * (ticks.axis_name == "x" and any(len(label) > 1 for label in labels))
    ticks.set_ticks(positions, map(plain_label, labels), rotation=rotation, fontsize="small")


def plot_explanation(
    found: Explanation, tokens: Sequence[Any] | None = None, subject: str = "next", last: int = _MOST_LABELS
) -> Figure:
    """Draw the contributions of the `last` tokens to `hf.explain`'s prediction."""
    terms = _one_sequence(found, 1, tokens, "explain")
    shown = range(max(len(terms) - last, 0), len(terms))
    figure, axis = new_figure(size=(8, 3))
    lowers, raises = colormaps[DIVERGING]([0.15, 0.85])
    axis.bar(shown, terms[shown], color=[raises if term > 0 else lowers for term in terms[shown]])
    axis.axhline(0, color="gray", linewidth=0.5)
    _label(axis.xaxis, shown, tokens)
    earlier = f"the {shown.start:,} earlier tokens give {terms[: shown.start].sum():+.2g}" * (shown.start > 0)
    title = f"P({subject}) = {found.probability:.4g}, from a baseline of {found.baseline:.4g}"
    axis.set_title(title, parse_math=False)
    axis.set(xlabel=earlier, ylabel="contribution")
    return figure


def plot_contribution_map(found: Explanation, tokens: Sequence[Any] | None = None) -> Figure:
    """Draw `hf.explain_each`'s causal map: a row for each prediction, a column for each earlier token."""
    terms = _one_sequence(found, 2, tokens, "explain_each")
    if not len(terms):
        raise ValueError("an empty sequence has no map to draw")
    figure, axis = new_figure(size=(7, 6))
    signed_image(axis, terms, "contribution", quantile=0.99)
    axis.images[0].set_interpolation("nearest" if len(terms) <= 512 else "antialiased")
    edges = np.array([-0.5, len(terms) - 0.5])
    axis.fill_between(edges, edges, -0.5, color="0.85", linewidth=0)
    for ticks in (axis.xaxis, axis.yaxis):
        _label(ticks, range(len(terms)), tokens)
    axis.set(xlabel="earlier token", ylabel="predicted position")
    return figure


def plot_layers(runs: Iterated | Mapping[str, Iterated]) -> Figure:
    """Draw `dual.iterate`'s diagnostics for one run or several named ones; for a batch, its worst values."""
    runs = runs if isinstance(runs, Mapping) else {"": runs}
    panels = {"error_by_layer": "true error (L1)", "removed_by_layer": "mass clipped by the projection"}
    if all(run.kl_by_layer is not None for run in runs.values()):
        panels["kl_by_layer"] = "KL from the last layer (nats)"
    figure, axes = new_figure(1, len(panels), (3.3 * len(panels), 3.4))
    for axis, (field, title) in zip(axes, panels.items(), strict=True):
        for run in runs.values():
            values = np.atleast_2d(getattr(run, field)).max(0)
            axis.plot(np.arange(1, len(values) + 1), np.maximum(values, _FLOOR), ".-", markersize=3)
        axis.set(title=title, xlabel="layer", yscale="log")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    names = [f"{name}{' (not converged)' * (not np.all(run.converged))}" for name, run in runs.items()]
    legend = figure.legend(axes[0].lines, names, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
