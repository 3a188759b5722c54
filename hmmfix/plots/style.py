"""Colours, and making and saving figures without pyplot's global state."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hmmfix.storage import PathLike, atomic

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"


def new_figure(rows: int = 1, columns: int = 1, size: tuple[float, float] = (8, 4), **grid: Any) -> Any:
    """Return a figure and its axes, laid out so that labels fit."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(rows, columns, **grid)
    for axis in figure.axes:
        axis.set_prop_cycle(color=PALETTE)
    return figure, axes


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write a figure whole or not at all, in the format that the name's ending asks for."""
    with atomic(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix[1:] or "png", dpi=120)
