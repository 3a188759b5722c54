"""`hmmfix show`: what a model's states are like."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hmmfix.safe_text import visible
from hmmfix.tables import as_text

from .files import check_outputs
from .options import Json, Model, Plot
from .output import counted, mean_and_spread, print_json, print_rows

if TYPE_CHECKING:
    from hmmfix.io.summary import Profile
    from hmmfix.model import HMM


def _emits(profile: Profile, state: int, top: int) -> str:
    if profile.labels is None:
        return mean_and_spread(profile.means[state], profile.deviations[state])
    row = profile.of(slice(state, state + 1))[0]
    likeliest = sorted((row >= 0.005).nonzero()[0], key=lambda symbol: -row[symbol])[:top]
    return "  ".join(f"{visible(profile.labels[symbol])} {row[symbol]:.2f}" for symbol in likeliest)


def _long_run(model: HMM) -> dict[str, Any]:
    from hmmfix.forecasting import stationary
    from hmmfix.io.summary import dwell_times

    if not model.dynamics.is_constant:
        return {}
    shares = {} if model.dynamics.has_end else {"stationary": stationary(model)}
    spreads = {} if (spread := model.dynamics.dwell_deviations()) is None else {"dwell_deviations": spread}
    return shares | {"dwell_times": dwell_times(model)} | spreads


def print_states(
    model: HMM, names: Sequence[str] | None = None, top: int = 6, most: int | None = None
) -> None:
    """Print the long-run share, mean length of a visit and emissions of each state, or the `most` busiest."""
    from hmmfix.io.summary import profiles

    columns = {"state": [visible(str(state)) for state in model.state_names or range(model.num_states)]}
    long_run = _long_run(model)
    if "stationary" in long_run:
        columns["long-run share"] = [f"{share:.3f}" for share in long_run["stationary"]]
    for heading, key in (("dwell", "dwell_times"), ("its sd", "dwell_deviations")):
        if key in long_run:
            columns[heading] = [
                f"{steps:,.1f}" if steps < 1e12 else f"{steps:.3g}" for steps in long_run[key]
            ]
    align = ">" * len(columns) + "<"
    for profile in profiles(model, names):
        heading = "likeliest" if profile.labels else "mean ± sd"
        cells = [_emits(profile, state, top) for state in range(model.num_states)]
        columns[f"{visible(profile.name)}: {heading}"] = cells
    rows = list(zip(*columns.values(), strict=True))
    if most is not None and most < len(rows):
        rows = [
            rows[state]
            for state in (-long_run.get("stationary", model.initial)).argsort(kind="stable")[:most]
        ]
    print_rows([list(columns), *rows], align)


def show(
    model: Model,
    top: Annotated[int, Option(min=1, help="How many of each state's likeliest symbols to list.")] = 6,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save a copy; as .json, one to edit.")
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Describe a model: each state's emissions, dwell time and long-run share."""
    from hmmfix.io import model_file, model_layout

    check_outputs([model], output, plot)
    hmm, reading = model_file.load_with_reading(model)
    if plot is not None:
        from hmmfix import plots

        plots.save_figure(plots.plot_model(hmm, reading.columns), plot)
    if output is not None:
        model_file.save(output, hmm, reading=reading)
    if as_json:
        about = {"num_states": hmm.num_states, **_long_run(hmm), "reading": reading.given()}
        print_json(about | model_layout.describe(hmm))
        return
    print(f"{counted(hmm.num_states, 'state')}, {hmm.emission.saved_as} emissions")
    if settings := [
        f"{name}={shlex.quote(','.join(value) if isinstance(value, tuple) else str(value))}"
        for name, value in reading.given().items()
        if value is not False
    ]:
        print_rows([["reads data with", " ".join(settings)]])
    print()
    print_states(hmm, reading.columns, top)
    print()
    print(as_text(hmm.page()[1:]))
