"""`hmmfix forecast`: the states and the observations of the steps after a file's last."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hmmfix.io.reading import Reading

from .files import check_outputs, continued_sequence, impossible_step, read_with_model
from .options import Covariates, Data, Json, Model, UnknownAsMissing, listed, with_reading_flags
from .output import note, print_json

_STEPS = 10


def _levels(given: list[str]) -> list[float]:
    try:
        return [float(level) for level in given] or [0.05, 0.5, 0.95]
    except ValueError:
        raise ValueError("--quantiles takes levels between 0 and 1, as in --quantiles 0.05,0.95") from None


@with_reading_flags
def forecast(
    model: Model,
    data: Data,
    reading: Reading,
    steps: Annotated[
        int | None, Option(min=1, help=f"How far ahead: by default {_STEPS}, or the rows of --covariates.")
    ] = None,
    quantiles: Annotated[list[str] | None, Option(help="Their levels; by default 0.05,0.5,0.95.")] = None,
    covariates: Covariates = None,
    sequence: Annotated[str | None, Option(help="Which of the file's sequences to continue.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .csv, .tsv or .parquet table.")] = None,
    unknown_as_missing: UnknownAsMissing = False,
    as_json: Json = False,
) -> None:
    """Write the mean, deviation and quantiles of each step ahead, and its states' probabilities."""
    import numpy as np

    import hmmfix as hf
    from hmmfix.io.read.for_model import read_covariates
    from hmmfix.io.write import writers

    levels = _levels(listed(quantiles))
    writers.require_table_name(output)
    check_outputs([model, covariates, *data], output)
    hmm, dataset, matched = read_with_model(model, data, reading, unknown_as_missing)
    index = continued_sequence(dataset, sequence)
    past, ahead = (
        slice(*dataset.bounds[index : index + 2]),
        read_covariates(hmm, covariates, dataset.reading, steps),
    )
    steps = ahead.steps or _STEPS
    so_far: dict[str, Any] = matched.covariates_of(past)
    both = {name: np.vstack([before, ahead.coded[name]]) for name, before in so_far.items()}
    found = hf.forecast(hmm, matched.values[past], steps, **both)
    if not found.states.sum() > 0:
        raise ValueError(impossible_step(hmm, dataset, matched, index))

    table: dict[str, Any] = {"step": np.arange(1, steps + 1)}
    families = hmm.emission.by_column()
    measures = {}
    if any(family.alphabet is None for family in families):
        measures = {"mean": found.means, "deviation": found.deviations}
        measures |= {
            f"quantile_{level:g}": q for level, q in zip(levels, found.quantiles(levels), strict=True)
        }
    for number, (column, family) in enumerate(zip(dataset.columns, families, strict=True)):
        prefix = f"{column.name}_" * (len(families) > 1)
        if family.alphabet is None:
            table |= {prefix + name: each.reshape(steps, -1)[:, number] for name, each in measures.items()}
            continue
        if (law := found.symbols) is None:
            at_most = found.cdf(np.arange(len(family.alphabet))).reshape(-1, steps, len(families))
            law = np.diff(at_most[..., number].T, prepend=0)
        table[f"{prefix}likeliest"] = list(family.alphabet.decode(law.argmax(1)))
        table[f"{prefix}its_probability"] = law.max(1)
    for state, name in enumerate(hmm.state_names or range(hmm.num_states)):
        table[f"probability_{name}"] = found.states[:, state]
    if output is not None or not as_json:
        writers.write_table(output, iter([table]))
    if output is not None:
        note(f"wrote {output}")
    if as_json:
        print_json(table)
