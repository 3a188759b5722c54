"""`hmmfix fit`: from a file to a model."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from hmmfix.io.reading import Reading

from . import fit_input
from .files import check_outputs, tell_what_was_read
from .options import Data, Json, Plot, Seed, listed, with_reading_flags
from .output import counted, note, print_json, print_rows, progress_bar
from .score import likelihood_rows
from .show import print_states

if TYPE_CHECKING:
    from hmmfix.io.dataset import Dataset
    from hmmfix.learn.choice import Choice
    from hmmfix.learn.result import Fit
    from hmmfix.learn.settings import Prior
    from hmmfix.learn.uncertainty.summary import Summary

_MOST_STATES_LISTED = 12
_MOST_CANDIDATES = 100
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


def _prior(given: list[str]) -> Prior | None:
    from hmmfix.learn.settings import Prior

    try:
        pairs = (each.partition("=") for each in given)
        return Prior(**{name.strip(): float(count) for name, _, count in pairs}) if given else None
    except TypeError, ValueError:
        raise ValueError(
            "--prior takes NAME=COUNT, as in --prior sticky=10, for initial, transition, emission or sticky"
        ) from None


def _solve(candidates: list[int], criterion: str, options: dict[str, Any]) -> tuple[Fit, Choice | None]:
    import hmmfix as hf

    with progress_bar() as progress:
        options = {name: value for name, value in options.items() if value is not None} | {
            "progress": progress
        }
        if len(candidates) == 1:
            return hf.fit(num_states=candidates[0], **options), None
        choice = hf.choose_states(candidates=candidates, criterion=criterion, **options)
        return choice.best, choice


def _print_report(fitted: Fit, choice: Choice | None, data: Dataset, estimates: Summary | None) -> None:
    model = fitted.model
    if choice is not None:
        print(choice, end="\n\n")
    status = f"{fitted.status}; {fitted.starts_agreed} of {counted(fitted.starts, 'start')} reached this fit"
    likelihood = likelihood_rows(fitted.log_likelihood, fitted.num_observations)
    layers = [] if fitted.layered_gap is None else [("layers alone", f"{fitted.layered_gap:.2f} nats lower")]
    print_rows([*likelihood, *layers, ("BIC", f"{fitted.bic:.2f}"), ("status", status)])
    print()
    if model.emission.regressors.width or model.dynamics.regressors.width:
        print(model if estimates is None else estimates)  # No one law or dwell time describes a state.
        return
    print_states(model, [column.name for column in data.columns], most=_MOST_STATES_LISTED)
    if (others := model.num_states - _MOST_STATES_LISTED) > 0:
        print(f"and {others} more, which `hmmfix show` lists")
    if estimates is not None:
        print(f"\n{estimates}")


@with_reading_flags
def fit(
    data: Data,
    reading: Reading,
    states: Annotated[
        str | None, Option(help="The number of states; or 2:6 or 2,4,8 to compare several.")
    ] = None,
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
    durations: Annotated[
        str | None,
        Option(help="The law of how long a state lasts: negative-binomial or free. By default, geometric."),
    ] = None,
    covariate: Annotated[
        list[str] | None, Option(help="A column that the emissions depend on; repeatable.")
    ] = None,
    lags: Annotated[int | None, Option(min=0, help="How many past observations they depend on.")] = None,
    offset: Annotated[str | None, Option(help="A column whose slope is fixed at 1.")] = None,
    shared: Annotated[
        list[str] | None,
        Option(help="What the states share: a covariate, covariates, intercept, lag1, lags or spread."),
    ] = None,
    transition_covariate: Annotated[
        list[str] | None, Option(help="A column that drives the move into its row; repeatable.")
    ] = None,
    labels: Annotated[str | None, Option(help="The column of known states, empty where unknown.")] = None,
    start: Annotated[Path | None, Option(help="A model file to begin from, as the only start.")] = None,
    frozen: Annotated[
        list[str] | None,
        Option(help="What to keep of --start: initial, transition, emission or a parameter."),
    ] = None,
    stationary: Annotated[
        bool, Option("--stationary", help="Tie the initial law to the chain's stationary law.")
    ] = False,
    prior: Annotated[
        list[str] | None, Option(help="Counts to add, as sticky=10; also initial, transition and emission.")
    ] = None,
    summary: Annotated[
        bool, Option("--summary", help="Also print estimates with standard errors and 95% intervals.")
    ] = False,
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
    trials: Annotated[
        int | None, Option(min=1, help="A binomial's trials; or give columns of successes and failures.")
    ] = None,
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

    if states is None and not (start or labels):
        raise ValueError("say how many states to fit, as in --states 2")
    candidates, families = _candidates(states or "1"), [name.lower() for name in listed(emission)]
    options: dict[str, Any] = dict(method=method, seed=seed, starts=starts, max_iterations=max_iterations)
    options |= dict(layers=layers, polish=polish, components=components, trials=trials, checkpoint=checkpoint)
    options |= dict(structure=structure, lags=lags, shared=listed(shared), frozen=listed(frozen))
    options |= dict(durations=durations, stationary=stationary, prior=_prior(listed(prior)))
    # Without -o, the model's name is chosen as it is saved, so only its folder can be checked now.
    stem = Path(data[0]).name.partition(".")[0].lstrip("-") or "model"
    check_outputs([*data, start], output or next(free_names(Path(f"{stem}.safetensors"))), plot, checkpoint)
    if start is None:
        covariates = listed(covariate), offset, listed(transition_covariate)
        given = fit_input.read_afresh(data, reading, families or ["auto"], vocabulary, *covariates, labels)
    elif emission or vocabulary or covariate or offset or transition_covariate:
        raise ValueError("--start settles the families, symbols and covariates, so leave out their flags")
    else:
        given = fit_input.read_for_start(start, data, reading, labels)
    dataset, candidates = given.data, candidates if states else [given.num_states or 1]
    fit_input.require_few_states(dataset, candidates[-1])
    tell_what_was_read(dataset, dataset.num_observations)

    fitted, choice = _solve(candidates, criterion, options | given.arguments)
    is_interrupted = any(each.status == "interrupted" for each in (choice.rows if choice else [fitted]))  # type: ignore[attr-defined]
    destination: AbstractContextManager[Path]
    if output is None:
        destination = new_file(Path(f"{stem}.safetensors"))
    elif is_interrupted and output.is_file():  # Half a fit must not replace a whole one.
        destination = new_file(output.with_name(f"{output.stem}-interrupted.safetensors"))
    else:
        destination = nullcontext(output)
    model = fitted.model
    with destination as output:
        hf.save(output, model, reading=dataset.reading)
    note(f"wrote {output}: {counted(model.num_states, 'state')}, {fitted.family}, by {fitted.method}")
    if plot is not None:
        hf.plots.save_figure(hf.plots.plot_history(fitted.history), plot)

    estimates = fitted.summary() if summary and not is_interrupted else None
    if as_json:
        about = {"num_states": model.num_states, "num_sequences": len(dataset.lengths), "model": str(output)}
        rows: dict[str, Any] = {"candidates": choice.rows} if choice else {}
        rows |= {} if fitted.layered_gap is None else {"layered_gap": fitted.layered_gap}
        rows |= {} if estimates is None else {"summary": estimates.rows}
        print_json({name: getattr(fitted, name) for name in _REPORTED.split()} | about | rows)
    else:
        _print_report(fitted, choice, dataset, estimates)
    if is_interrupted:
        raise Exit(130)
