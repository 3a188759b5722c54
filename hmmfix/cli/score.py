"""`hmmfix score`: how likely a file is under a model."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from hmmfix.io.reading import Reading

from .files import check_outputs, impossible_step, read_with_model
from .options import Data, Json, Model, UnknownAsMissing, with_reading_flags
from .output import note, print_json, print_rows


def likelihood_rows(log_likelihood: float, num_observations: int) -> list[tuple[str, str]]:
    loss = -log_likelihood / num_observations if num_observations else math.nan
    return [
        ("log-likelihood", f"{log_likelihood:.4f}"),
        ("observations", f"{num_observations:,}"),
        ("loss", f"{loss:.6f} nats an observation"),
    ]


@with_reading_flags
def score(
    model: Model,
    data: Data,
    reading: Reading,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write each sequence's score, as .csv, .tsv or .parquet.")
    ] = None,
    per_step: Annotated[
        bool, Option("--per-step", help="Write each step's instead, to find anomalies.")
    ] = False,
    unknown_as_missing: UnknownAsMissing = False,
    as_json: Json = False,
) -> None:
    """Print the log-likelihood of a file under a model."""
    from hmmfix.engine import verbs
    from hmmfix.io.write import writers

    from . import running

    if per_step and output is None:
        raise ValueError("--per-step writes a table: name its file with -o")
    writers.require_table_name(output)
    check_outputs([model, *data], output)
    hmm, dataset, matched = read_with_model(model, data, reading, unknown_as_missing)
    num_observations = matched.num_observations
    if output is not None:
        from hmmfix.io.write import results  # It loads pyarrow, which a bare score does without.
    if per_step:
        terms, scores = running.by_step(verbs.ScoreSteps(), hmm, dataset, matched)
        writers.write_table(output, results.by_step(dataset, {"log_likelihood": terms}))
    else:
        scores = running.log_likelihoods(hmm, dataset, matched)
        if output is not None:
            writers.write_table(output, results.by_sequence(dataset, matched.is_observed, scores))
    impossible = scores == -math.inf
    if impossible.any():
        note(impossible_step(hmm, dataset, matched, int(impossible.argmax())))
    total = float(scores.sum())
    if as_json:
        print_json(
            {
                "log_likelihood": total,
                "num_observations": num_observations,
                "num_missing": dataset.num_steps - num_observations,
                "num_sequences": len(scores),
                "num_impossible": impossible.sum(),
            }
        )
    else:
        print_rows(likelihood_rows(total, num_observations))
