"""`hmmfix sample`: new sequences from a model, in the form of the file that it was fitted to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from .files import check_outputs
from .options import Covariates, Json, Model, Seed, UnknownAsMissing
from .output import print_json

if TYPE_CHECKING:
    from hmmfix.io.column import Column
    from hmmfix.io.dataset import Dataset
    from hmmfix.io.reading import Reading
    from hmmfix.model import HMM

_FASTA_WIDTH = 70
_LENGTH = 200


def _as_dataset(model: HMM, reading: Reading, drawn: Any, covariates: Sequence[Column]) -> Dataset:
    import numpy as np

    from hmmfix.io.column import Column
    from hmmfix.io.dataset import Dataset
    from hmmfix.io.summary import column_names

    is_live = np.asarray(drawn.states) >= 0  # A chain with end probabilities may stop early.
    count, kept = len(is_live), is_live.ravel()
    columns = []
    by_column = np.asarray(drawn.observations).reshape(is_live.size, -1)[kept].T
    families = model.emission.by_column()
    for name, family, values in zip(column_names(model, reading.columns), families, by_column, strict=True):
        values = values.astype(np.int64) if family.is_discrete else values
        columns.append(Column(name, values, family.alphabet))
    names = [f"sample{index + 1}" for index in range(count)]
    beside = tuple(column._replace(values=np.tile(column.values, count)[kept]) for column in covariates)
    return Dataset("the sample", tuple(columns), is_live.sum(1), names, reading, beside=beside)


def _as_text(data: Dataset, as_fasta: bool) -> Iterator[str]:
    alphabet = data.alphabet
    by_letter = alphabet is not None and alphabet.is_characters and not data.reading.words
    for name, steps in zip(data.names, data.sequences, strict=True):
        text = ("" if by_letter else " ").join(map(str, steps.tolist()))
        if alphabet is None:
            text = text.replace(".", data.reading.decimal or ".")
        elif by_letter and len(alphabet.unknown or "") > 1:  # One step must stay one character.
            text = "".join(label if len(label) == 1 else "\N{REPLACEMENT CHARACTER}" for label in steps)
        if as_fasta:
            lines = (text[start : start + _FASTA_WIDTH] for start in range(0, len(text), _FASTA_WIDTH))
            text = "\n".join([f">{name}", *lines])
        # In a text of several lines, a last line end would be read as one more step.
        yield text + "\n" * (as_fasta or len(data.names) > 1 or "\n" not in text)


def sample(
    model: Model,
    length: Annotated[
        int | None, Option(min=1, help=f"Steps in each sequence: {_LENGTH}, or the rows of --covariates.")
    ] = None,
    covariates: Covariates = None,
    count: Annotated[int, Option(min=1, help="How many sequences.")] = 1,
    text: Annotated[str | None, Option("--text", "--prompt", help="Draw what follows this.")] = None,
    states: Annotated[bool, Option("--states", help="Write a table that has the hidden states too.")] = False,
    unknown_as_missing: UnknownAsMissing = False,
    seed: Seed = 0,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write.")] = None,
    as_json: Json = False,
) -> None:
    """Draw sequences from a model: as text, FASTA or a table, like the data that it was fitted to."""
    import numpy as np

    import hmmfix as hf
    from hmmfix.io.model_file import load_with_reading
    from hmmfix.io.read.for_model import read_covariates
    from hmmfix.io.read.formats import format_named_by
    from hmmfix.io.read.typed import read_typed
    from hmmfix.io.reading import RECORDS, TRACKS
    from hmmfix.io.source import suffix_of
    from hmmfix.io.write import writers

    check_outputs([model, covariates], output)
    named = None if output is None else format_named_by(output)
    if named not in (None, "fasta") and suffix_of(output or "") not in writers.TABLES:
        raise ValueError(
            f"cannot write a sample as {output}: end the name in .txt, .fa, {', '.join(writers.TABLES)}"
        )
    hmm, reading = load_with_reading(model)
    prompt = read_typed(hmm, reading, text, unknown_as_missing) if text else None
    ahead = read_covariates(hmm, covariates, reading, length)
    drawn = hf.sample(seed, hmm, ahead.steps or _LENGTH, count, prompt=prompt, **ahead.coded)
    data, path = _as_dataset(hmm, reading, drawn, ahead.columns), np.asarray(drawn.states)
    path = path[path >= 0]
    is_table = (
        states
        or named == "table"
        or reading.format in ("table", *TRACKS)
        or len(data.columns + data.beside) > 1
    )
    if named == "fasta" and (is_table or data.alphabet is None or not data.alphabet.is_characters):
        raise ValueError(f"cannot write this sample as FASTA: end the name {output} in .csv")
    if as_json:
        print_json({"observations": data.sequences, "states": data.split(path)})
    if as_json and output is None:
        return
    if is_table:
        from hmmfix.io.write import results

        writers.write_table(
            output, results.of_sample(data, path if states else None, hmm.state_names), reading.encoding
        )
    else:
        writers.write_text(
            output, _as_text(data, named == "fasta" or reading.format in RECORDS), reading.encoding
        )
