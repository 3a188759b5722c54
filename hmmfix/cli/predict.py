"""`hmmfix predict`: what comes next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hmmfix.io.reading import Reading
from hmmfix.safe_text import visible

from .files import continued_sequence, read_with_model
from .options import Json, Model, UnknownAsMissing, with_reading_flags
from .output import mean_and_spread, print_json, print_rows

if TYPE_CHECKING:
    from hmmfix.io.summary import Profile
    from hmmfix.model import HMM

_LISTED = 10


def _next_number(model: HMM, column: int, belief: Any) -> dict[str, Any]:
    """The family's law mixes the states, since angles do not average as other numbers do."""
    import numpy as np

    from hmmfix.pseudo_residuals import shares

    law = model.emission.laws(np.full((1, *model.emission.step_shape), np.nan))[column]
    mean, variance = law.mixed(shares(belief[None])).moments()
    return {"mean": mean.item(), "deviation": variance.item() ** 0.5}


def _next_symbol(profile: Profile, labels: Sequence[str], belief: Any, top: int | None) -> dict[str, Any]:
    law = belief @ profile.probabilities
    likeliest = (-law).argsort(kind="stable")[:top]
    return {"symbols": [labels[symbol] for symbol in likeliest], "probabilities": law[likeliest]}


def _print_value(name: str, found: dict[str, Any]) -> None:
    if "mean" in found:
        print(f"next {visible(name)}: {mean_and_spread(**found)} (mean ± sd)")
        return
    pairs = zip(found["symbols"], found["probabilities"], strict=True)
    print_rows([(f"next {visible(name)}", "probability"), *((visible(s), f"{p:.4f}") for s, p in pairs)])


@with_reading_flags
def predict(
    model: Model,
    reading: Reading,
    data: Annotated[
        list[str] | None, Argument(help="A file that holds the past, in place of --text.")
    ] = None,
    text: Annotated[
        str | None, Option(help="The past: letters, or labels or numbers with spaces between.")
    ] = None,
    sequence: Annotated[str | None, Option(help="Which of the file's sequences to continue.")] = None,
    top: Annotated[
        int | None, Option(min=1, help=f"How many symbols to list: {_LISTED}, or all in JSON.")
    ] = None,
    unknown_as_missing: UnknownAsMissing = False,
    as_json: Json = False,
) -> None:
    """Print the law of the next observation after a text, or after a file's sequence."""
    from hmmfix.io.model_file import load_with_reading
    from hmmfix.io.read.typed import read_typed
    from hmmfix.io.summary import profiles

    from .running import streamed

    if text is not None and not data:
        hmm, reading = load_with_reading(model)
        past = read_typed(hmm, reading, text, unknown_as_missing)
    elif data and text is None:
        hmm, dataset, matched = read_with_model(model, data, reading, unknown_as_missing)
        index, reading = continued_sequence(dataset, sequence), dataset.reading
        start, stop = dataset.bounds[index : index + 2].tolist()
        past = matched.values[start:stop]
    else:
        raise ValueError("give the past either as --text or as a data file")
    if hmm.emission.regressors.width or hmm.dynamics.regressors.width:
        raise ValueError("this model has covariates or lags: use `hmmfix forecast`, with the past as a file")
    if (moves := hmm.dynamics.num_moves) and len(past) > moves:
        raise ValueError(f"the model has no transition after step {moves}")
    state = streamed(hmm, past)
    if state.log_likelihood == -float("inf"):
        raise ValueError("the model gives this past probability 0, so nothing follows from it")

    top = top or (None if as_json else _LISTED)
    values = {
        each.name: _next_number(hmm, column, state.predicted)
        if each.labels is None
        else _next_symbol(each, each.labels, state.predicted, top)
        for column, each in enumerate(profiles(hmm, reading.columns))
    }
    if as_json:
        about = {"states": state.predicted, "log_likelihood": state.log_likelihood}
        print_json(about | (next(iter(values.values())) if len(values) == 1 else {"columns": values}))
        return
    for name, found in values.items():
        _print_value(name, found)
    likeliest = (-state.predicted).argsort(kind="stable")[:5]
    names = hmm.state_names or range(hmm.num_states)
    print(
        "\nnext state:", ", ".join(f"{visible(str(names[i]))} ({state.predicted[i]:.4f})" for i in likeliest)
    )
