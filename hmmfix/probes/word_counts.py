"""Spelling statistics: correct and misspelled words counted in windows, against a Poisson law."""

import re
from collections.abc import Mapping, Set
from typing import NamedTuple

import numpy as np
import scipy.stats

_WORD = re.compile(r"[^\W\d_]+")  # A run of letters: spaces, digits and punctuation all end a word.
_RESAMPLES = 1000
_SHUFFLES = 200
_FEWEST_WINDOWS = 10


class Estimate(NamedTuple):
    """A value and its 95% interval. They are NaN where there is nothing to count."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "undefined" if np.isnan(self.value) else f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


class Counts(NamedTuple):
    """How many words of one kind start in each window."""

    by_window: np.ndarray
    frequency: np.ndarray  # the share of windows with 0, 1, 2, ... words
    poisson: np.ndarray  # the same shares under a Poisson law of the same mean
    fano: Estimate  # variance over mean: 1 for a Poisson law
    shuffled_fano: Estimate  # its mean and central 95% over random orders of the same words
    persistence: Estimate  # the correlation of a window's count with the next one's


class Spelling(NamedTuple):
    window: int
    misspelled_share: float
    correct: Counts
    misspelled: Counts

    @property
    def ratio(self) -> np.ndarray:
        """Misspelled over correct words in each window; NaN where none is correct."""
        return _divide(self.misspelled.by_window, self.correct.by_window)


def vocabulary_of(text: str) -> set[str]:
    """Return the distinct words of a text. Case counts."""
    return set(_WORD.findall(text))


def _divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom > 0)


def _fano(counts: np.ndarray) -> float:
    return float(_divide(counts.var(ddof=1), counts.mean()))


def _correlation(pairs: np.ndarray) -> float:
    first, second = (pairs - pairs.mean(0)).T
    return float(_divide(first @ second, np.sqrt((first @ first) * (second @ second))))


def _estimate(value: float, draws: list[float]) -> Estimate:
    defined = [draw for draw in draws if not np.isnan(draw)] or [np.nan]
    return Estimate(value, *np.quantile(defined, [0.025, 0.975]).tolist())


def _resample(random: np.random.Generator, rows: np.ndarray) -> np.ndarray:
    """Draw a circular block bootstrap: neighbouring windows are not independent, so runs stay together."""
    run = round(len(rows) ** (1 / 3))
    starts = random.integers(len(rows), size=(len(rows) // run + 1, 1))
    return rows[(starts + np.arange(run)).ravel()[: len(rows)] % len(rows)]


def _counts(
    starts: np.ndarray, chosen: np.ndarray, length: int, window: int, random: np.random.Generator
) -> Counts:
    def per_window(positions: np.ndarray) -> np.ndarray:
        return np.bincount(positions // window, minlength=length // window)[: length // window]

    counts = per_window(starts[chosen])
    pairs = np.stack([counts[:-1], counts[1:]], axis=1)
    room = np.diff(starts, append=length)  # A word moves together with the gap that follows it.
    shuffled = []
    for _ in range(_SHUFFLES):
        order = random.permutation(len(starts))
        moved = starts[0] + np.cumsum(room[order]) - room[order]
        shuffled.append(_fano(per_window(moved[chosen[order]])))
    frequency = np.bincount(counts, minlength=counts.max() + 3) / len(counts)
    return Counts(
        counts,
        frequency,
        scipy.stats.poisson.pmf(np.arange(len(frequency)), counts.mean()),
        _estimate(_fano(counts), [_fano(_resample(random, counts)) for _ in range(_RESAMPLES)]),
        _estimate(float(np.mean(shuffled)), shuffled),
        _estimate(_correlation(pairs), [_correlation(_resample(random, pairs)) for _ in range(_RESAMPLES)]),
    )


def _default_window(text: str, vocabulary: Set[str], shortest: int) -> int:
    misspelled = sum(word not in vocabulary for word in _WORD.findall(text))
    return max(1, min(round(len(text) / max(1, misspelled)), shortest // _FEWEST_WINDOWS))


def spelling(text: str, vocabulary: Set[str], window: int | None = None, seed: int = 0) -> Spelling:
    """Count the words that are and are not in `vocabulary`, by the window that holds their first letter.

    The default window is the mean distance between misspelled words, but at most a tenth of the text.
    """
    if isinstance(vocabulary, str) or not vocabulary:
        raise ValueError("the vocabulary must be a set of at least one word, such as vocabulary_of(text)")
    words = list(_WORD.finditer(text))
    if not words:
        raise ValueError("the text has no words")
    starts = np.array([word.start() for word in words])
    correct = np.array([word.group() in vocabulary for word in words])
    if window is None:
        window = _default_window(text, vocabulary, len(text))
    if window < 1 or len(text) // window < _FEWEST_WINDOWS:
        raise ValueError(f"{len(text)} characters do not make {_FEWEST_WINDOWS} windows of {window}")
    random = np.random.default_rng(seed)
    kinds = (_counts(starts, chosen, len(text), window, random) for chosen in (correct, ~correct))
    return Spelling(window, float(np.mean(~correct)), *kinds)


def compare_spelling(
    texts: Mapping[str, str], vocabulary: Set[str], window: int | None = None, seed: int = 0
) -> dict[str, Spelling]:
    """Judge named texts with one window: by default the first text's, or less if a control is short."""
    if window is None and texts:
        window = _default_window(next(iter(texts.values())), vocabulary, min(map(len, texts.values())))
    results = {}
    for name, text in texts.items():
        try:
            results[name] = spelling(text, vocabulary, window, seed)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return results
