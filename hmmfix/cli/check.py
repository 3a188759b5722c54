"""`hmmfix check`: how well a model describes a file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hmmfix.io.reading import Reading

from .files import check_outputs, impossible_step, read_with_model
from .options import Data, Json, Model, Seed, UnknownAsMissing, with_reading_flags
from .output import note, print_json, print_rows


@with_reading_flags
def check(
    model: Model,
    data: Data,
    reading: Reading,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write each step's pseudo-residuals, as a table.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the pseudo-residuals, as .png, .svg or .pdf.")] = None,
    plot_laws: Annotated[Path | None, Option(help="Draw each state's law over the data's histogram.")] = None,
    plot_transitions: Annotated[Path | None, Option(help="Draw the transitions against a covariate.")] = None,
    against: Annotated[str | None, Option(help="That covariate; by default the first.")] = None,
    seed: Seed = 0,
    unknown_as_missing: UnknownAsMissing = False,
    as_json: Json = False,
) -> None:
    """Print the mean, deviation and autocorrelation of the pseudo-residuals, which should be 0, 1 and 0."""
    import numpy as np

    import hmmfix as hf
    from hmmfix.io.write import results, writers

    from .running import log_likelihoods

    writers.require_table_name(output)
    check_outputs([model, *data], output, None, plot, plot_laws, plot_transitions)
    for picture in (plot, plot_laws, plot_transitions):
        check_outputs([], None, picture)
    hmm, dataset, matched = read_with_model(model, data, reading, unknown_as_missing)
    if (scores := log_likelihoods(hmm, dataset, matched)).min() == -np.inf:
        raise ValueError(impossible_step(hmm, dataset, matched, int(scores.argmin())))
    obs, names = dataset.split(matched.values), [column.name for column in dataset.columns]
    given: dict[str, Any] = {name: dataset.split(values) for name, values in matched.covariates.items()}
    found = np.concatenate(hf.residuals(hmm, obs, seed=seed, **given)).reshape(dataset.num_steps, -1)

    figures = {}
    if plot:
        figures[plot] = hf.plots.plot_residuals(hmm, obs, names=names, seed=seed, **given)
    if plot_laws:
        figures[plot_laws] = hf.plots.plot_laws(hmm, obs, names=names, **given)
    if plot_transitions:
        of_moves = given.get("transition_covariates")
        figures[plot_transitions] = hf.plots.plot_transition_curves(hmm, of_moves, against or 0)
    for path, figure in figures.items():
        hf.plots.save_figure(figure, path)
    if output is not None:
        columns = {f"residual_{name}": found[:, number] for number, name in enumerate(names)}
        writers.write_table(output, results.by_step(dataset, columns))
    for path in filter(None, (output, *figures)):
        note(f"wrote {path}")

    # A gap between sequences keeps the last step of one from pairing with the first of the next.
    centred = np.insert(found - np.nanmean(found, 0), dataset.bounds[1:-1], np.nan, 0)
    measures = {"mean": np.nanmean(found, 0), "deviation": np.nanstd(found, 0)}
    products, squares = centred[1:] * centred[:-1], centred**2
    measures["autocorrelation"] = np.nansum(products, 0) / np.nansum(squares, 0)
    by_column = {name: {key: each[i] for key, each in measures.items()} for i, name in enumerate(names)}
    if as_json:
        print_json(by_column)
    else:
        rows = [[name, *(f"{value:.3f}" for value in row.values())] for name, row in by_column.items()]
        print_rows([["pseudo-residuals", *measures], *rows], "<>")
