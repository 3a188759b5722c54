"""Guarding a command's outputs, and reading its inputs with a word on what was found."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hmmfix.io.reading import RECORDS
from hmmfix.safe_text import flag

from .output import counted, note

if TYPE_CHECKING:
    from hmmfix.io.dataset import Dataset
    from hmmfix.io.matching import Matched
    from hmmfix.io.reading import Reading
    from hmmfix.model import HMM

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path | str | None]) -> None:
    """Stop before an output would replace an input, under any of its names."""
    held = []
    for name in filter(None, inputs):
        with suppress(OSError, ValueError):
            held.append(os.fstat(sys.stdin.fileno()) if name == "-" else os.stat(name))
    for output in outputs:
        if output.is_file() and any(os.path.samestat(output.stat(), status) for status in held):
            raise ValueError(f"{output} is an input of this command: choose another output")


def check_outputs(
    inputs: Iterable[Path | str | None], output: Path | None, plot: Path | None = None, *more: Path | None
) -> None:
    """Refuse, before any work, outputs that could not be written or would destroy something."""
    from hmmfix.storage import require_writable

    paths = [path for path in (output, plot, *more) if path is not None]
    if Path("-") in paths:
        raise ValueError("an output must be a file; without -o, results go to standard output")
    if plot is not None and plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot {plot}: the name must end in one of {', '.join(_PICTURES)}")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"each output needs a file of its own, not {' and '.join(map(str, paths))}")
    refuse_overwriting(paths, inputs)
    for path in paths:
        require_writable(path)


def tell_what_was_read(data: Dataset, num_observations: int) -> None:
    columns = [
        f"{column.name} ({counted(len(column.alphabet), 'symbol') if column.alphabet else 'numbers'})"
        for column in data.columns
    ]
    kind = (
        f"{data.reading.molecule} {RECORDS[found]}"
        if (found := data.reading.format or "") in RECORDS
        else found
    )
    missing = f"{data.num_steps - num_observations:,} missing"
    if len(columns) > 1 and (gaps := sum(int(column.missing().sum()) for column in data.columns)):
        missing += f" wholly ({counted(gaps, 'empty cell')})"
    note(
        f"read {data.source} as {kind}: "
        f"{counted(len(data.lengths), 'sequence')}, {counted(num_observations, 'observation')}, {missing}; "
        + ", ".join(columns[:8])
        + ", ..." * (len(columns) > 8)
    )
    for remark in data.notes:
        note(f"note: {remark}")


def read_with_model(
    model_path: Path, paths: list[str], reading: Reading, unknown_as_missing: bool
) -> tuple[HMM, Dataset, Matched]:
    """Load a model, and read a file as its training data was read unless `reading` says otherwise."""
    from hmmfix.io.model_file import load_with_reading
    from hmmfix.io.read.for_model import read_for

    model, remembered = load_with_reading(model_path)
    data = read_for(model, paths, reading, remembered)
    matched = data.match(model, unknown_as_missing)
    tell_what_was_read(data, matched.num_observations)
    return model, data, matched


def pick_sequence(data: Dataset, name: str | None) -> int:
    """Return the index of the named sequence, or else of the longest."""
    if name is None:
        return int(data.lengths.argmax())
    if name not in data.names:
        raise ValueError(f"{data.source} has no sequence named {name!r}; the first is {data.names[0]!r}")
    if (count := data.names.count(name)) > 1:
        raise ValueError(f"{count} sequences in {data.source} are named {name!r}: rename them")
    return data.names.index(name)


def continued_sequence(data: Dataset, name: str | None) -> int:
    """Return the index of the sequence to go on from, which must be named if there are several."""
    if name is None and len(data.lengths) > 1:
        raise ValueError(
            f"{data.source} has several sequences: name one, as in {flag('--sequence', data.names[0])}"
        )
    return pick_sequence(data, name)


def impossible_step(model: HMM, data: Dataset, matched: Matched, index: int) -> str:
    """Say where a sequence of probability 0 first becomes impossible."""
    import hmmfix as hf

    start, stop = data.bounds[index : index + 2]
    steps = slice(start, stop)
    terms = hf.log_likelihood(model, matched.values[steps], per_step=True, **matched.covariates_of(steps))
    step = int(start + (terms == -float("inf")).argmax())
    return f"{data.place(step)}: the model gives this observation probability 0 after those before it"
