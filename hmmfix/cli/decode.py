"""`hmmfix decode`: the hidden states behind a file."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from hmmfix.io.reading import TRACKS, Reading

from .files import check_outputs, impossible_step, pick_sequence, read_with_model
from .options import Data, Json, Model, Plot, UnknownAsMissing, listed, with_reading_flags
from .output import note, print_json

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes

    from hmmfix.model import HMM


@with_reading_flags
def decode(
    model: Model,
    data: Data,
    reading: Reading,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .csv, .tsv or .parquet table, or .bed segments.")
    ] = None,
    method: Annotated[
        Literal["viterbi", "posterior"] | None,
        Option(help="The likeliest path (the default), or each step's probabilities and likeliest state."),
    ] = None,
    causal: Annotated[
        bool, Option("--causal/--smoothed", help="Posteriors that see only the steps so far, or all steps.")
    ] = False,
    segments: Annotated[bool, Option("--segments", help="A row for each run of one state.")] = False,
    coordinates: Annotated[
        list[str] | None, Option(help="A table's columns for BED, if not named chrom,start,end.")
    ] = None,
    one_based: Annotated[
        bool | None, Option("--one-based/--zero-based", help="How those columns number the first base.")
    ] = None,
    plot: Plot = None,
    sequence: Annotated[str | None, Option(help="The sequence to plot; by default the longest.")] = None,
    span: Annotated[str, Option(help="The positions to plot, such as 1000:1200; by default all.")] = ":",
    unknown_as_missing: UnknownAsMissing = False,
    as_json: Json = False,
) -> None:
    """Write the hidden state behind each step, or the segments of each state."""
    from hmmfix.engine import verbs
    from hmmfix.io.source import suffix_of
    from hmmfix.io.write import bed, results, writers

    from . import running

    if causal and method == "viterbi":
        raise ValueError("the likeliest path depends on later steps: --causal needs --method posterior")
    as_bed = suffix_of(output or "") == ".bed"
    writers.require_table_name(None if as_bed else output)
    check_outputs([model, *data], output, plot)
    hmm, dataset, matched = read_with_model(model, data, reading, unknown_as_missing)
    num_observations = matched.num_observations
    plotted = pick_sequence(dataset, sequence)
    positions = _positions(span, int(dataset.lengths[plotted]))
    loci = None
    if as_bed or (segments and dataset.reading.format in TRACKS):
        loci = bed.find_loci(dataset, listed(coordinates), one_based)
        if as_bed:
            bed.require_valid_names(loci)

    posteriors = None
    if causal:
        posteriors, totals = running.by_step(verbs.Filter(), hmm, dataset, matched)
    elif method == "posterior":
        posteriors, totals = running.by_step(verbs.Smooth(), hmm, dataset, matched, lambda both: both[0])
    else:
        path, totals = running.by_step(verbs.BestPath(), hmm, dataset, matched)
    if totals.min() == -math.inf:
        raise ValueError(impossible_step(hmm, dataset, matched, int(totals.argmin())))
    columns: dict[str, Any] = {"state": path if posteriors is None else posteriors.argmax(1)}
    if posteriors is not None:
        names = hmm.state_names or range(hmm.num_states)
        columns |= {f"probability_{name}": posteriors[:, state] for state, name in enumerate(names)}

    if loci is not None:
        parts = bed.features(dataset, loci, columns["state"], matched.is_observed)
    elif segments:
        parts = results.by_segment(dataset, columns["state"], hmm.state_names)
    else:
        parts = results.by_step(dataset, columns, hmm.state_names)
    if output is not None or not as_json:
        writers.write_table(output, parts)
    if plot is not None:
        _plot(plot, dataset, plotted, positions, hmm, columns["state"], posteriors)
    if written := [str(path) for path in (output, plot) if path is not None]:
        note(f"wrote {' and '.join(written)}")
    if as_json:
        total = {"log_prob" if posteriors is None else "log_likelihood": totals.sum()}
        table = {} if output else {"table": writers.as_lists(parts)}
        print_json({**total, "num_observations": num_observations, **table})


def _positions(span: str, length: int) -> range:
    ends = re.fullmatch(r"(\d*)[:-](\d*)", span.replace(",", ""))
    if not ends or not (positions := range(length)[int(ends[1] or 0) : int(ends[2] or length)]):
        raise ValueError(
            f"--span is {span!r}, but it must be START:END within the sequence's {length:,} steps"
        )
    return positions


def _plot(
    file: Path, data: Any, index: int, positions: range, model: "HMM", path: Any, posteriors: Any
) -> None:
    from hmmfix import plots
    from hmmfix.io.column import stack

    first, title = data.bounds[index], data.names[index]
    steps = slice(first + positions.start, first + positions.stop)
    if data.reading.group:
        title = f"{data.reading.group} {title}"
    elif data.reading.format in ("bedgraph", "wig"):
        title = f"chromosome {title}"
    values = stack([column.values[steps] for column in data.columns])
    figure = plots.plot_states(
        values,
        path[steps],
        posteriors=None if posteriors is None else posteriors[steps],
        num_states=model.num_states,
        state_names=model.state_names,
        alphabet=[column.alphabet for column in data.columns],
        names=[column.name for column in data.columns],
        title=title,
        start=positions.start,
        keys=data.keys(steps),
    )
    if data.reading.format in TRACKS:
        figure.axes[-1].set_xlabel("base")
    if data.reading.format in ("bedgraph", "wig") and data.alphabet is None:
        _fit_axis_to_bulk(figure.axes[0], values)
    plots.save_figure(figure, file)


def _fit_axis_to_bulk(axis: "Axes", values: "np.ndarray") -> None:
    """Reads pile up at repeats, and an axis that held those few bins would flatten all the others."""
    import numpy as np

    if not len(values := values[~np.isnan(values)]):
        return
    low, high = np.percentile(values, [0.5, 99.5])
    if 0 < 10 * (high - low) < np.ptp(values):
        margin = (high - low) / 4
        axis.set_ylim(max(low - margin, axis.get_ylim()[0]), high + margin)
        axis.set_ylabel(f"{axis.get_ylabel()} (outliers cut off)")
