"""Spelling statistics."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hmmfix.probes.word_counts import Spelling

from .style import PALETTE, new_figure

_WINDOWS_SHOWN = 300
_LABEL_LENGTH = 22  # What fits beside a row; of a path, the end says most.


def plot_spelling(results: Mapping[str, Spelling]) -> Figure:
    """Draw a row for each named text: words per window against a Poisson law, and their ratio over time."""
    size = (10, 0.5 + 2 * len(results))
    figure, rows = new_figure(len(results), 3, size, squeeze=False, width_ratios=(1, 1, 1.4))
    for (name, result), (*histograms, over_time) in zip(results.items(), rows, strict=True):
        for axis, kind, colour in zip(histograms, ("misspelled", "correct"), PALETTE[1:3], strict=True):
            counts = getattr(result, kind)
            axis.bar(np.arange(len(counts.frequency)), counts.frequency, color=colour)
            axis.plot(counts.poisson, "k.", label="Poisson")
            axis.set_title(f"Fano {counts.fano}, shuffled {counts.shuffled_fano.value:.2f}", fontsize=9)
            axis.set_xlabel(f"{kind} words in {result.window} characters")
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        histograms[0].set_ylabel(name[-_LABEL_LENGTH:], parse_math=False)
        over_time.plot(result.ratio[:_WINDOWS_SHOWN], ".-", markersize=2, linewidth=0.6)
        over_time.set(xlabel="window", ylabel="misspelled / correct")
    rows[0, 0].legend()
    return figure
