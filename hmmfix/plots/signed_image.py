"""A heat map of values of both signs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .style import DIVERGING


def signed_image(
    axis: Axes, values: np.ndarray, label: str = "", quantile: float = 1, **options: Any
) -> None:
    """Draw values with white at zero. Sizes past `quantile` saturate, so spikes do not hide the rest."""
    limit = float(np.nanquantile(np.abs(values), quantile)) or 1.0
    image = axis.imshow(values, cmap=DIVERGING, vmin=-limit, vmax=limit, aspect="auto", **options)
    axis.figure.colorbar(image, label=label, extend="both" if quantile < 1 else "neither")
