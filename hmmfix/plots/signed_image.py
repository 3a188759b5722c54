"""A heat map of values of both signs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .style import DIVERGING


def signed_image(
    axis: Axes, values: np.ndarray, label: str = "", quantile: float = 1, **options: Any
) -> None:
    """Draw values with white at zero. Sizes past `quantile` saturate, so spikes do not hide the rest."""
    limit = float(np.nanquantile(np.abs(values), quantile)) or 1.0
    # Smoothing stops moire in a long series, but would smear a few rows into each other.
    options["interpolation"] = "nearest" if len(values) < 32 else "antialiased"
    image = axis.imshow(values, cmap=DIVERGING, vmin=-limit, vmax=limit, aspect="auto", **options)
    for ticks in (axis.xaxis, axis.yaxis):
        ticks.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axis.figure.colorbar(image, label=label, extend="both" if quantile < 1 else "neither")
