"""Cloned models against Kneser-Ney n-grams: `python benchmarks/cloned.py BOOK.txt 4096 8192 [--words]`.

Each model is fitted with default settings to the first nine tenths of the text, and scored on the last.
"""

import argparse
import itertools
import re
import resource
import time
from pathlib import Path

import numpy as np

import hmmfix as hf
from hmmfix.learn.cloned.kneser_ney import KneserNey, levels

WORD = r"\w+(?:'\w+)*|[^\w\s]"


def kneser_ney_losses(training: np.ndarray, held_out: np.ndarray, size: int, most: int) -> dict[int, float]:
    grams = list(itertools.islice(levels(training), most))
    models = (KneserNey(training, size, grams[:order]) for order in range(2, most + 1))
    return {model.order: -np.log(model.probabilities(held_out)).mean() for model in models}


def split(text: str, by_words: bool) -> tuple[hf.Alphabet, np.ndarray, np.ndarray]:
    """Words are in lower case, with punctuation apart; those seen under twice in training are one symbol."""
    tokens = re.findall(WORD, text.lower()) if by_words else list(text)
    cut = int(0.9 * len(tokens))
    labels, counts = np.unique(tokens[:cut], return_counts=True)
    alphabet = hf.Alphabet([*labels[counts > by_words].tolist(), "<unknown>"], unknown="<unknown>")
    return alphabet, *(alphabet.encode(part).astype(int) for part in (tokens[:cut], tokens[cut:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("states", type=int, nargs="+")
    parser.add_argument("--words", action="store_true")
    parser.add_argument("--save", type=Path, help="a folder for the models")
    given = parser.parse_args()
    alphabet, training, held_out = split(given.book.read_text(encoding="utf-8"), given.words)
    print(f"{len(training):,} symbols of {len(alphabet):,} kinds, and {len(held_out):,} held out")

    def show(name: str, loss: float, more: str = "") -> None:
        print(f"{name:24} {loss:.4f} nats, perplexity {np.exp(loss):.2f}{more}", flush=True)

    for states in given.states:
        start = time.perf_counter()
        model = hf.fit(training, states, structure="cloned", alphabet=alphabet).model
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        loss = -hf.log_likelihood(model, held_out) / len(held_out)
        show(f"cloned, {states:,} states", loss, f", {seconds:.0f} s, peak {peak:.1f} GB, {model.dynamics}")
        if not given.words:
            known, drawn = (
                "".join(alphabet.decode(np.asarray(x))) for x in (training, hf.sample(0, model, 20_000)[1])
            )
            share = hf.probes.spelling(drawn, hf.probes.vocabulary_of(known)).misspelled_share
            print(f"{'':24} {share:.1%} of the words in 20,000 drawn characters are misspelled", flush=True)
        if given.save:
            hf.save(given.save / f"{given.book.stem}-{states}.safetensors", model)
    for order, loss in kneser_ney_losses(training, held_out, len(alphabet), 4 if given.words else 8).items():
        show(f"Kneser-Ney, {order}-gram", loss)


if __name__ == "__main__":
    main()
