"""`hmmfix demo`: fit, score, predict and explain on English that ships with Python."""

from __future__ import annotations

import re
import time
from concurrent.futures import ThreadPoolExecutor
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
_CLONED_UPDATES = 24  # A full fit takes seven times as many, and gains 0.06 nats a character.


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
    clones = min(_CLONED_STATES, len(training) // _CHARACTERS_A_CLONE)
    # Each question to a model is mostly compiling, which goes on aside while the next model is fitted.
    with progress_bar() as progress, ThreadPoolExecutor(1) as aside:

        def fitted(symbols: np.ndarray, size: int, **options: Any) -> tuple[HMM, float]:
            start = time.perf_counter()
            fit = hf.fit(symbols, size, alphabet=alphabet, seed=seed, progress=progress, **options)
            if fit.status == "interrupted":
                raise KeyboardInterrupt
            return fit.model, time.perf_counter() - start

        cloned, cloned_seconds = fitted(training, clones, structure="cloned", max_iterations=_CLONED_UPDATES)
        of_cloned = aside.submit(hf.log_likelihood, cloned, held_out)
        predicted = aside.submit(lambda: {prompt: _likeliest(cloned, prompt) for prompt in _PROMPTS})
        written = aside.submit(hf.sample, seed, cloned, 76)
        # Mini-batches alone come close to the polished fit in a fraction of its time.
        model, seconds = fitted(training, states, method="stepwise", starts=1, polish=False)
        of_model = aside.submit(hf.log_likelihood, model, held_out)
        explained = aside.submit(explain_past, model, _PROMPTS[0])
        smallest = fitted(training[:_FOR_TWO_STATES], 2, starts=8)[0]
    losses, predictions = baseline_losses(training, held_out), predicted.result()
    for name, total in (("hmm", of_model), ("cloned", of_cloned)):
        losses[name] = -total.result() / len(held_out)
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
    print(repr("".join(LETTERS[code] for code in np.asarray(written.result().observations))))
    print(f"\nSpeed on this {jax.default_backend().upper()}")
    print(f"The fit took {seconds:.1f} s and the cloned one {cloned_seconds:.1f} s, compiling included.")
    print(f"Scoring with {counted(states, 'state')} runs at {speed / 1e6:.1f} million symbols a second.")
    print(f"\nOne prediction of the {states} states, split exactly into what each past letter contributed")
    print_explanation(explained.result(), 4)
    print("\nNow your own data: hmmfix fit FILE --states 2:6")
