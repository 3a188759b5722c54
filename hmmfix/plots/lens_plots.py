"""The lens."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hmmfix.probes.logit_lens import Lens

from .labels import Decode, token_labels
from .style import SEQUENTIAL, new_figure

_TOKENS_SHOWN = 10
_LEAST_PROBABILITY = 1e-5


def plot_lens(lenses: Mapping[str, Lens], decode: Decode | None = None) -> Figure:
    """Draw each named lens's KL curve, and the first one's next-token probabilities by layer."""
    figure, (curve, table) = new_figure(1, 2, (9, 3.5))
    for name, lens in lenses.items():
        curve.plot(lens.kl_by_layer, "o-", label=name)
    largest = [
        np.max(lens.kl_by_layer, where=np.isfinite(lens.kl_by_layer), initial=0) for lens in lenses.values()
    ]
    if max(largest) > 10:
        curve.set_yscale("symlog", linthresh=1)
    curve.set(xlabel="layer", ylabel="mean KL from the last layer (nats)", ylim=(0, None))
    curve.legend()

    next_token = next(iter(lenses.values())).next_token
    likeliest = np.argsort(-next_token[-1])[:_TOKENS_SHOWN]
    shown = np.maximum(next_token[:, likeliest].T, _LEAST_PROBABILITY)
    image = table.imshow(shown, cmap=SEQUENTIAL, norm="log", aspect="auto")
    table.set_yticks(range(len(likeliest)), token_labels(likeliest, decode))
    table.set(xlabel="layer", title="the token after the text")
    figure.colorbar(image, label="probability")
    for axis in (curve, table):
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
