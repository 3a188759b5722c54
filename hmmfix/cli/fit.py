"""`hmmfix fit`: from a file to a model."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from hmmfix.io.reading import Kind, Reading

from .files import check_outputs, tell_what_was_read
from .options import Data, Json, Plot, Seed, listed, with_reading_flags
from .output import counted, note, print_json, print_rows, progress_bar
from .score import likelihood_rows
from .show import print_states

if TYPE_CHECKING:
    from hmmfix.io.dataset import Dataset
    from hmmfix.learn.choice import Choice
    from hmmfix.learn.result import Fit
    from hmmfix.model import HMM

_KINDS: dict[str, Kind] = {"auto": "auto", "categorical": "symbols"}
_MOST_STATES_LISTED = 12
_MOST_CANDIDATES = 100
_STATES_FOR_ANY_DATA = 256
_MOST_LABELS = 200_000
_REPORTED = "log_likelihood num_observations converged status family method starts starts_agreed aic bic"


def _candidates(states: str) -> list[int]:
    found = re.fullmatch(r"(\d+)(?:(?::|-|\.\.)(\d+))?|\d+(?:,\d+)+", states.replace(" ", ""))
    if found and found[1]:
        candidates = list(range(int(found[1]), int(found[2] or found[1]) + 1)[: _MOST_CANDIDATES + 1])
    else:
        candidates = sorted({int(number) for number in found[0].split(",")}) if found else []
    if not candidates or candidates[0] < 1:
        raise ValueError(
            f"--states is {states!r}: give a number from 1, a range like 2:6, or a list like 2,4,8"
        )
    if len(candidates) > _MOST_CANDIDATES:
        raise ValueError(
            f"--states {states} asks for more than the limit of {_MOST_CANDIDATES} fits: "
            "list a few, as in --states 2,4,8,16"
        )
    return candidates


def _require_within_limits(data: Dataset, states: int) -> None:
    if states > (most := max(data.num_observations, _STATES_FOR_ANY_DATA)):
        raise ValueError(
            f"{states:,} states are too many for {counted(data.num_observations, 'observation')}, "
            f"whose limit is {most:,}: ask for fewer, as in --states 2"
        )
    for column in data.columns:
        if column.alphabet is not None and len(column.alphabet) > _MOST_LABELS:
            raise ValueError(
                f"{column.name!r} has {len(column.alphabet):,} different labels, and the limit is "
                f"{_MOST_LABELS:,}: pass --vocabulary 10000 to keep that many of the commonest"
            )


def _with_vocabulary(data: Dataset, count: int) -> Dataset:
    if data.alphabet is not None:
        return data.with_commonest(count)
    if not any(column.alphabet for column in data.columns):
        raise ValueError("--vocabulary is for labels or words")
    # Among several columns, a fit sizes each alphabet by its codes, so each label must occur.
    cut = (c.commonest(count) if len(c.alphabet or ()) > count else c for c in data.columns)
    return replace(data, columns=tuple(cut))


def _refuse_minus_one(data: Dataset, values: Any) -> None:
    """To the library a count or symbol of -1 is missing, but in a file it may well be meant."""
    if (values == -1).any() and not (values % 1 > 0).any():
        raise ValueError(
            f"{data.place(int((values == -1).argmax()))}: -1 may be a value or a gap; "
            "pass --missing=-1 if it is a gap, and otherwise --emission categorical or gaussian"
        )


def _family_arguments(data: Dataset, families: list[str]) -> dict[str, Any]:
    """Say what `hf.fit` cannot see in the codes: which columns hold labels."""
    from hmmfix.data.survey import Column
    from hmmfix.emissions import naming

    if len(families) not in (1, len(data.columns)):
        raise ValueError(
            f"--emission names {len(families)} families for {counted(len(data.columns), 'column')}"
        )
    by_column = {}
    for column, family in zip(data.columns, families * (len(data.columns) // len(families)), strict=True):
        if column.alphabet is not None and family not in _KINDS:
            raise ValueError(f"{data.source} was read as {data.reading.format}, and {family} takes numbers")
        if column.missing().all():
            raise ValueError(f"{data.source} has nothing to fit: every {column.name!r} is missing")
        may_be_whole = column.alphabet is None and naming.expected(family) in ("anything", "counts")
        if may_be_whole and data.reading.format != "npy":
            _refuse_minus_one(data, column.values)
        if column.alphabet is not None:
            family = "categorical"
        elif family == "auto" and data.reading.format == "chromhmm":
            family = "bernoulli"
        elif family == "auto" and (data.reading.format == "table" or len(data.columns) == 1):
            name = column.name if len(data.columns) > 1 else None
            # A file does not say whether its whole numbers are integers.
            surveyed = Column(name, frozenset(), column.values, not (column.values % 1 > 0).any())
            family = naming.family_for(surveyed, "the family with --emission")
        by_column[column.name] = family
    first = next(iter(by_column.values()))
    if len(by_column) == 1 or (len(families) == 1 and "categorical" not in by_column.values()):
        return {"emission": first, "alphabet": data.alphabet}
    return {"emission": by_column}


def _with_labels(model: HMM, data: Dataset) -> HMM:
    """Give the model its columns' names and alphabets, as a fit to a data frame does."""
    is_named = data.rows is not None or len(set(map(id, model.emission.by_column()))) > 1
    names = tuple(column.name for column in data.columns) if is_named else None
    return model.evolve(emission=model.emission.labelled(names, [column.alphabet for column in data.columns]))


def _solve(
    data: Dataset, candidates: list[int], criterion: str, options: dict[str, Any]
) -> tuple[Fit, Choice | None]:
    import hmmfix as hf

    with progress_bar() as progress:
        options = {name: value for name, value in options.items() if value is not None} | {
            "progress": progress
        }
        if len(candidates) == 1:
            return hf.fit(data.codes, candidates[0], **options), None
        choice = hf.choose_states(data.codes, candidates, criterion=criterion, **options)
        return choice.best, choice


def _print_report(fitted: Fit, choice: Choice | None, model: HMM, data: Dataset) -> None:
    if choice is not None:
        print(choice, end="\n\n")
    status = f"{fitted.status}; {fitted.starts_agreed} of {counted(fitted.starts, 'start')} reached this fit"
    likelihood = likelihood_rows(fitted.log_likelihood, fitted.num_observations)
    layers = [] if fitted.layered_gap is None else [("layers alone", f"{fitted.layered_gap:.2f} nats lower")]
    print_rows([*likelihood, *layers, ("BIC", f"{fitted.bic:.2f}"), ("status", status)])
    print()
    print_states(model, [column.name for column in data.columns], most=_MOST_STATES_LISTED)
    if (others := model.num_states - _MOST_STATES_LISTED) > 0:
        print(f"and {others} more, which `hmmfix show` lists")


@with_reading_flags
def fit(
    data: Data,
    reading: Reading,
    states: Annotated[str, Option(help="The number of states; or 2:6 or 2,4,8 to compare several.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The model file; by default a new one named after DATA.")
    ] = None,
    emission: Annotated[
        list[str] | None,
        Option(
            help="A family such as categorical, gaussian, poisson or gamma (an unknown name lists them all); "
            "once, or once for each column. By default, what the data suggest."
        ),
    ] = None,
    structure: Annotated[
        str | None,
        Option(help="The kind of transition, such as dense (the default), banded or left-to-right."),
    ] = None,
    method: Annotated[str, Option(help="auto, em, stepwise, gradient or unrolled.")] = "auto",
    seed: Seed = 0,
    criterion: Annotated[
        Literal["bic", "aic", "held-out"], Option(help="How to compare numbers of states.")
    ] = "bic",
    starts: Annotated[int | None, Option(min=1, help="How many starting points to try.")] = None,
    max_iterations: Annotated[
        int | None, Option(min=1, help="The most updates of a start in each phase.")
    ] = None,
    layers: Annotated[int | None, Option(min=1, help="Layers of N, for --method unrolled.")] = None,
    polish: Annotated[
        bool, Option(help="Run the best model to convergence on all the data, exactly.")
    ] = True,
    components: Annotated[int | None, Option(min=1, help="Gaussians in each state of a mixture.")] = None,
    vocabulary: Annotated[
        int | None, Option(min=1, help="Keep this many commonest labels, and one for all others.")
    ] = None,
    checkpoint: Annotated[Path | None, Option(help="Keep progress in this file, and go on from it.")] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Fit a model to a file, and save it with its alphabet and the way the file was read."""
    import hmmfix as hf
    from hmmfix.storage import free_names, new_file

    candidates, families = _candidates(states), [name.lower() for name in listed(emission)] or ["auto"]
    # Without -o, the model's name is chosen as it is saved, so only its folder can be checked now.
    stem = Path(data[0]).name.partition(".")[0].lstrip("-") or "model"
    check_outputs(data, output or next(free_names(Path(f"{stem}.safetensors"))), plot, checkpoint)
    dataset = hf.read_data(data, reading, kinds=[_KINDS.get(name, "numbers") for name in families])
    if vocabulary is not None:
        dataset = _with_vocabulary(dataset, vocabulary)
    _require_within_limits(dataset, candidates[-1])
    tell_what_was_read(dataset, dataset.num_observations)

    options: dict[str, Any] = dict(method=method, seed=seed, starts=starts, max_iterations=max_iterations)
    options |= dict(structure=structure)
    options |= dict(layers=layers, polish=polish, components=components, checkpoint=checkpoint)
    fitted, choice = _solve(dataset, candidates, criterion, options | _family_arguments(dataset, families))
    is_interrupted = any(each.status == "interrupted" for each in (choice.rows if choice else [fitted]))  # type: ignore[attr-defined]
    destination: AbstractContextManager[Path]
    if output is None:
        destination = new_file(Path(f"{stem}.safetensors"))
    elif is_interrupted and output.is_file():  # Half a fit must not replace a whole one.
        destination = new_file(output.with_name(f"{output.stem}-interrupted.safetensors"))
    else:
        destination = nullcontext(output)
    model = _with_labels(fitted.model, dataset)
    with destination as output:
        hf.save(output, model, reading=dataset.reading)
    note(f"wrote {output}: {counted(model.num_states, 'state')}, {fitted.family}, by {fitted.method}")
    if plot is not None:
        hf.plots.save_figure(hf.plots.plot_history(fitted.history), plot)

    if as_json:
        about = {"num_states": model.num_states, "num_sequences": len(dataset.lengths), "model": str(output)}
        rows: dict[str, Any] = {"candidates": choice.rows} if choice else {}
        rows |= {} if fitted.layered_gap is None else {"layered_gap": fitted.layered_gap}
        print_json({name: getattr(fitted, name) for name in _REPORTED.split()} | about | rows)
    else:
        _print_report(fitted, choice, model, dataset)
    if is_interrupted:
        raise Exit(130)
