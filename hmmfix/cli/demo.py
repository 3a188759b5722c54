"""`hmmfix demo`: fit, score, predict and explain on English that ships with Python."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hmmfix.safe_text import visible

from .explain import explain_past, print_explanation
from .options import Json, Seed
from .output import counted, note, print_json, print_rows, progress_bar
from .show import print_states

if TYPE_CHECKING:
    import numpy as np

    from hmmfix.model import HMM

LETTERS = " abcdefghijklmnopqrstuvwxyz"
_PROMPTS = ("the value of th", "a new objec", "when it is calle", "the functio")
_STATES_LISTED = 8
_FOR_TWO_STATES = 10_000
_CLONED_STATES, _CHARACTERS_A_CLONE = 1024, 100


def english() -> tuple[str, str]:
    """Return the prose of Python's help topics as plain letters: a training text, and a tenth held out."""
    from pydoc_data.topics import topics

    # Topics quote one another, so a paragraph is kept once; indented ones are mostly code.
    paragraphs = (
        part for name in sorted(topics) for part in topics[name].split("\n\n") if part[:1].isalpha()
    )
    kept = dict.fromkeys(" ".join(re.findall("[a-z]+", part.lower())) for part in paragraphs)
    prose = [paragraph for paragraph in kept if len(paragraph) >= 80]
    return " ".join(part for index, part in enumerate(prose) if index % 10), " ".join(prose[::10])


def baseline_losses(training: np.ndarray, held_out: np.ndarray) -> dict[str, float]:
    """Return the held-out losses of counting letters and of counting pairs, with 0.1 added to each pair."""
    import numpy as np

    size = len(LETTERS)
    pairs = np.bincount(training[:-1] * size + training[1:], minlength=size**2).reshape(size, size) + 0.1
    unigram, bigram = pairs.sum(0) / pairs.sum(), pairs / pairs.sum(1, keepdims=True)
    first, later = unigram[held_out[:1]], bigram[held_out[:-1], held_out[1:]]
    by_pair = np.concatenate([first, later])
    return {"unigram": -np.log(unigram[held_out]).mean(), "bigram": -np.log(by_pair).mean()}


def _throughput(model: HMM, symbols: np.ndarray) -> float:
    """Return the symbols scored a second, by the best of three calls after the one that compiles."""
    import numpy as np

    import hmmfix as hf

    batch, seconds = np.resize(symbols, (1024, 1024)), []
    for _ in range(4):
        start = time.perf_counter()
        hf.log_likelihood(model, batch)
        seconds.append(time.perf_counter() - start)
    return batch.size / min(seconds[1:])


def _likeliest(model: HMM, prompt: str) -> dict[str, Any]:
    import hmmfix as hf

    law = hf.stream(model).update(prompt).next_symbol
    return {LETTERS[symbol]: law[symbol] for symbol in (-law).argsort()[:3]}


def demo(
    states: Annotated[int, Option(min=1, help="The number of hidden states.")] = 48,
    characters: Annotated[int | None, Option(min=100, help="Train on only this many characters.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Fit English that ships with Python, and show what the model learned."""
    import jax
    import numpy as np

    import hmmfix as hf

    alphabet = hf.Alphabet(LETTERS)
    training, held_out = map(alphabet.encode, english())
    training = training[:characters]
    note(f"Fitting {counted(states, 'state')} to {len(training):,} characters of Python's own help pages.")
    start = time.perf_counter()
    with progress_bar() as progress:
        # Mini-batches alone come close to the polished fit in a fraction of its time.
        options: dict[str, Any] = {"alphabet": alphabet, "seed": seed, "progress": progress}
        model = hf.fit(training, states, method="stepwise", starts=1, polish=False, **options).model
        seconds = time.perf_counter() - start
        smallest = hf.fit(training[:_FOR_TWO_STATES], 2, starts=8, **options).model
        start, clones = time.perf_counter(), min(_CLONED_STATES, len(training) // _CHARACTERS_A_CLONE)
        cloned = hf.fit(training, clones, structure="cloned", **options).model
        cloned_seconds = time.perf_counter() - start
    losses = baseline_losses(training, held_out)
    for name, fitted in (("hmm", model), ("cloned", cloned)):
        losses[name] = -hf.log_likelihood(fitted, held_out) / len(held_out)
    predictions = {prompt: _likeliest(cloned, prompt) for prompt in _PROMPTS}
    speed = _throughput(model, training)
    if as_json:
        speeds = {"fit_seconds": seconds, "cloned_fit_seconds": cloned_seconds, "symbols_per_second": speed}
        print_json({"held_out_loss": losses, "predictions": predictions, **speeds})
        return

    print(f"\nLoss on {len(held_out):,} held-out characters, in nats each (lower is better)")
    names = {"hmm": f"HMM, {counted(states, 'state')}", "cloned": f"cloned, {counted(clones, 'state')}"}
    print_rows((names.get(name, name), f"{loss:.3f}") for name, loss in losses.items())
    print("\nHow a model of only two states divides the letters, with no hint of what they are")
    print_states(smallest, ["letter"], top=7)
    print(f"\nWhat the busiest of the {states} learned (dwell is the mean length of a visit)")
    print_states(model, ["letter"], top=5, most=_STATES_LISTED)
    print("\nThe likeliest next letters, by the cloned model, in which each letter has many states")
    print_rows(
        [f"{prompt!r}", *(f"{visible(letter)} {p:.2f}" for letter, p in law.items())]
        for prompt, law in predictions.items()
    )
    print("\nWhat it writes")
    print(repr("".join(LETTERS[code] for code in np.asarray(hf.sample(seed, cloned, 76).observations))))
    print(f"\nSpeed on this {jax.default_backend().upper()}")
    print(f"The fit took {seconds:.1f} s and the cloned one {cloned_seconds:.1f} s, compiling included.")
    print(f"Scoring with {counted(states, 'state')} runs at {speed / 1e6:.1f} million symbols a second.")
    print(f"\nOne prediction of the {states} states, split exactly into what each past letter contributed")
    print_explanation(explain_past(model, _PROMPTS[0]), 4)
    print("\nNow your own data: hmmfix fit FILE --states 2:6")
