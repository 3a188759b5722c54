"""Data and states along a sequence. Long ones are drawn as summaries of bins, so any length is quick."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from hmmfix.alphabet import Alphabet
from hmmfix.plots.labels import plain_label
from hmmfix.plots.style import PALETTE, SEQUENTIAL, new_figure

_BINS = 2000
_SYMBOL_BINS = 100
_SPELLED_OUT = 100
_MOST_SYMBOLS = 4
_MOST_COLUMNS = 6
_SHADE = 0.35


def state_colours(count: int) -> np.ndarray:
    if count < len(PALETTE):
        return np.array([to_rgb(colour) for colour in PALETTE[:count]])
    return colormaps[SEQUENTIAL](np.linspace(0, 1, count))[:, :3]


def _edges(steps: int, bins: int) -> np.ndarray:
    if not steps:
        raise ValueError("there are no steps to plot")
    return np.linspace(0, steps, min(bins, steps) + 1).round().astype(np.int64)


def _shares(codes: np.ndarray, count: int, edges: np.ndarray) -> np.ndarray:
    """Return each code's share `[bins, count]` of the steps in each bin that are not missing."""
    parts = np.split(codes, edges[1:-1])
    counts = np.array([np.bincount(part[part >= 0].astype(np.intp), minlength=count) for part in parts])
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(1, keepdims=True)


def _finish(
    figure: Figure, axes: Sequence[Any], steps: int, title: str | None, handles: list[Any], start: int = 0
) -> Figure:
    axes[-1].set(xlabel="position", xlim=(0, steps))
    axes[-1].xaxis.set(major_locator=MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes[-1].xaxis.set_major_formatter(lambda x, _: f"{start + x:,.0f}")
    axes[0].set_title(plain_label(title or "", 80), loc="left")
    if handles:
        figure.legend(handles=handles, loc="outside right upper", frameon=False, ncols=1 + len(handles) // 14)
    return figure


def _state_legend(colours: np.ndarray, alpha: float, names: Sequence[str] | None) -> list[Any]:
    if len(colours) > 26:
        return []
    labels = [plain_label(name) for name in names] if names else [f"state {i}" for i in range(len(colours))]
    return [Patch(color=c, alpha=alpha, label=label) for c, label in zip(colours, labels, strict=True)]


def _dates(values: Any) -> Sequence[str] | None:
    return values.index.astype(str) if hasattr(getattr(values, "index", None), "strftime") else None


def _label_steps(axis: Any, keys: Sequence[Any] | None) -> None:
    if keys is not None:
        ticks = np.unique(np.linspace(0, len(keys) - 1, 5).round().astype(int))
        axis.set_xticks(ticks + 0.5, [plain_label(str(keys[tick])) for tick in ticks.tolist()])
        axis.set_xlabel("")


def _draw_numbers(axis: Any, values: np.ndarray) -> None:
    edges = _edges(len(values), _BINS)
    if len(values) <= _BINS:
        axis.plot(edges[:-1] + 0.5, values, color="black", linewidth=0.8, marker=".", markersize=2)
        return
    middles = (edges[:-1] + edges[1:]) / 2
    low, high = (extreme.reduceat(values, edges[:-1]) for extreme in (np.fmin, np.fmax))
    totals, counts = (
        np.add.reduceat(a, edges[:-1], dtype=float) for a in (np.nan_to_num(values), values == values)
    )
    axis.fill_between(middles, low, high, color="black", alpha=0.25, linewidth=0)
    axis.plot(middles, totals / np.where(counts, counts, np.nan), color="black", linewidth=0.6)


def _draw_symbols(axis: Any, codes: np.ndarray, alphabet: Alphabet, name: str) -> None:
    if len(codes) <= _SPELLED_OUT and alphabet.is_characters:
        for step, letter in enumerate(alphabet.decode(codes)):
            axis.text(
                step + 0.5, 0.5, plain_label(letter or "", 2), ha="center", va="center", family="monospace"
            )
        axis.set(ylabel=name, yticks=[])
        return
    if len(codes) < 10 * _SYMBOL_BINS:
        used = np.unique(codes[codes >= 0])
        axis.plot(
            np.flatnonzero(codes >= 0) + 0.5, np.searchsorted(used, codes[codes >= 0]), "k.", markersize=3
        )
        shown = range(0, len(used), -(-len(used) // 20) or 1)
        axis.set_yticks(shown, [plain_label(alphabet[used[i]]) for i in shown], fontsize="small")
        axis.set(ylabel=name, ylim=(-0.5, max(len(used), 1) - 0.5))
        return
    edges = _edges(len(codes), min(_SYMBOL_BINS, len(codes) // 50))
    shares, middles = _shares(codes, len(alphabet), edges), (edges[:-1] + edges[1:]) / 2
    window = f"in windows of {edges[1]:,}"
    if alphabet.labels in (tuple("ACGT"), tuple("ACGU")):
        axis.plot(middles, shares[:, 1] + shares[:, 2], color="black", linewidth=1.2)
        axis.set_ylabel(f"G + C share\n{window}")
        return
    commonest = np.argsort(-np.nansum(shares, 0), kind="stable")[:_MOST_SYMBOLS]
    styles = zip(commonest, ("-", "--", ":", "-."), strict=False)
    lines = [
        axis.plot(middles, shares[:, code], style, color="black", linewidth=1)[0] for code, style in styles
    ]
    axis.legend(lines, [plain_label(alphabet[code]) for code in commonest], ncols=4, fontsize="small")
    axis.set_ylabel(f"{name}: share\n{window}")


def _draw_column(axis: Any, column: np.ndarray, alphabet: Alphabet | None, name: str | None) -> None:
    labels = (
        {value for value in column.tolist() if isinstance(value, str)} if column.dtype.kind in "OUT" else ()
    )
    if labels:
        alphabet = alphabet or Alphabet(sorted(labels))
        column = alphabet.encode(column)
    if alphabet is None:
        _draw_numbers(axis, column.astype(float))
        axis.set_ylabel(plain_label(name or "value"))
    else:
        codes = column if column.dtype.kind in "iu" else np.nan_to_num(column, nan=-1).astype(int)
        _draw_symbols(axis, codes, alphabet, plain_label(name or "symbol"))


def _draw_posteriors(axis: Any, posteriors: np.ndarray) -> None:
    if posteriors.ndim != 2:
        raise ValueError(f"plot one sequence's posteriors [T, states], not shape {posteriors.shape}")
    steps, states = posteriors.shape
    edges = _edges(steps, _BINS // 2)
    means = np.array([part.mean(0, dtype=float) for part in np.split(posteriors, edges[1:-1])])
    meaning = "probability" + f"\nmean of {edges[1]:,} steps" * (steps >= _BINS)
    if states < len(PALETTE):
        colours = list(state_colours(states))
        axis.stackplot(edges, np.vstack([means, means[-1]]).T, colors=colours, step="post", linewidth=0)
        axis.set(ylabel=meaning, ylim=(0, 1))
        return
    extent = (0, steps, states - 0.5, -0.5)
    image = axis.imshow(means.T, "Greys", vmin=0, extent=extent, aspect="auto", interpolation="nearest")
    axis.figure.colorbar(image, label=meaning, pad=0.01)
    axis.set_ylabel("state")
    axis.yaxis.set_major_locator(MaxNLocator(integer=True))


def plot_states(
    obs: Any,
    path: Any,
    *,
    posteriors: Any = None,
    num_states: int | None = None,
    alphabet: Alphabet | Sequence[Alphabet | None] | None = None,
    names: Sequence[str] | None = None,
    title: str | None = None,
    start: int = 0,
    keys: Sequence[Any] | None = None,
    state_names: Sequence[str] | None = None,
) -> Figure:
    """Draw one sequence over its states as shading: a panel for each of six columns, and for `posteriors`.

    `obs` holds numbers or labels, or the codes of `alphabet`, which may be given for each column.
    `start` is the position of the first step, for a stretch cut from a longer sequence. `keys`, such as
    dates, label the steps instead. A data frame brings its own names, and dates if it is indexed by them.
    A path from `hmmfix.frames` brings the `state_names`.
    """
    names = names or [str(name) for name in getattr(obs, "columns", ())] or None
    if hasattr(path, "cat"):
        state_names, path = state_names or [str(name) for name in path.cat.categories], path.cat.codes
    if state_names:
        num_states = len(state_names)
    path = np.asarray(path)
    values = np.asarray(list(obs) if isinstance(obs, str) else obs)
    if path.ndim != 1 or values.ndim not in (1, 2) or len(values) != len(path):
        raise ValueError(f"plot one sequence and its path, not shapes {values.shape} and {path.shape}")
    edges = _edges(len(path), _BINS)
    columns = values.reshape(len(path), -1).T[:_MOST_COLUMNS]
    alphabets = alphabet if isinstance(alphabet, Sequence) else [alphabet] * len(columns)
    if num_states is None:
        num_states = max(int(path.max()) + 1, 1) if posteriors is None else np.shape(posteriors)[-1]
    colours = state_colours(num_states)
    shading = np.nan_to_num(_shares(path, num_states, edges) @ colours, nan=1).clip(0, 1)
    panels = len(columns) + (posteriors is not None)
    figure, grid = new_figure(panels, size=(10, 1.2 + 2 * panels), sharex=True, squeeze=False)
    for index, (axis, column) in enumerate(zip(grid[:, 0], columns, strict=False)):
        _draw_column(axis, column, alphabets[index], None if names is None else names[index])
        extent = (0, len(path), *axis.get_ylim())
        axis.imshow(shading[None], extent=extent, aspect="auto", alpha=_SHADE, zorder=0)
    if posteriors is not None:
        _draw_posteriors(grid[-1, 0], np.asarray(posteriors))
    _finish(figure, grid[:, 0], len(path), title, _state_legend(colours, _SHADE, state_names), start)
    _label_steps(grid[-1, 0], _dates(obs) if keys is None else keys)
    return figure


def plot_posteriors(posteriors: Any, *, title: str | None = None) -> Figure:
    """Draw `[T, d]` probabilities of the states: stacked for a few states, and as a map for many.

    A data frame brings the states' names, and dates if it is indexed by them.
    """
    names = [name for name in getattr(posteriors, "columns", ()) if isinstance(name, str)]
    dates = _dates(posteriors)
    posteriors = np.asarray(posteriors)
    figure, axis = new_figure(size=(10, 3.2))
    _draw_posteriors(axis, posteriors)
    steps, states = posteriors.shape
    legend = _state_legend(state_colours(states), 1, names) if states < len(PALETTE) else []
    _finish(figure, [axis], steps, title, legend)
    _label_steps(axis, dates)
    return figure
