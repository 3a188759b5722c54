"""The wave paper's claims as measurements, each with a rule that decides it and a control."""

from typing import NamedTuple

import numpy as np
import scipy.stats

from hmmfix import gpt, probes, studies
from hmmfix.probes.waveforms import find_word
from hmmfix.probes.word_counts import Counts

WORD = "you "


class WaveMeasures(NamedTuple):
    cosine: float
    amplification: float
    space_spike: float
    space_correlation: float
    word_spread: float
    coherence: float
    coherence_cosine: float
    coherence_kurtosis: float
    periodicity: float
    median_periodicity: float
    first_component: float


LABELS = WaveMeasures(
    "A lone space: cosine of the last block's input with the first's",
    "A lone space: size of the last block's input over the first's",
    "The space's top signature channel: mean square on spaces over that elsewhere",
    "Correlation of the space's top two signature channels",
    f"`{WORD}`: spread over mean",
    "Coherence between channels, per term (root mean square)",
    "The same with each channel scaled to unit length",
    "Excess kurtosis of the coherence histogram",
    "Autocorrelation at one window's delay, layer means removed: top channel",
    "The same, median channel",
    "Share of the autocorrelation curves' variance along one direction",
)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def measure_waves(model: gpt.GPT, hidden: np.ndarray, waves: probes.Waves) -> WaveMeasures:
    """Reduce one model's wave probes to the numbers that the claims are about."""
    tokens, (space,), word = waves.tokens, model.encode(" "), model.encode(WORD)
    lone = studies.lone_waveforms(model, space)
    first, second = (
        hidden[..., channel] for channel in waves.signatures.channels[waves.signatures.tokens == space][0, :2]
    )
    lengths = np.sqrt(np.diag(waves.coherence))
    period = hidden.shape[1] * hidden.shape[2]
    centred = probes.autocorrelation(hidden - hidden.mean((0, 1)), period)
    periodicity = centred[:, -1] / centred[:, 0]
    variances = np.linalg.svdvals(waves.autocorrelation - waves.autocorrelation.mean(0)) ** 2
    return WaveMeasures(
        probes.layer_similarity(lone[None])[-1],
        _rms(lone[-1]) / _rms(lone[0]),
        (_rms(first[tokens == space]) / _rms(first[tokens != space])) ** 2,
        np.corrcoef(first.ravel(), second.ravel())[0, 1],
        probes.word_waveform(hidden, tokens, word).relative_spread
        if len(find_word(tokens, word)) > 1
        else np.nan,
        _rms(probes.cross_terms(waves.coherence)) / first.size,
        _rms(probes.cross_terms(waves.coherence / np.outer(lengths, lengths))),
        scipy.stats.kurtosis(probes.cross_terms(waves.coherence)),
        periodicity.max(),
        np.median(periodicity),
        variances[0] / variances.sum(),
    )


def _verdict(holds: bool, control_too: bool) -> str:
    return "not reproduced" if not holds else "explained by a control" if control_too else "reproduced"


def wave_claims(trained: WaveMeasures, untrained: WaveMeasures) -> list[tuple[str, str, str]]:
    """Return (claim, rule, verdict). The control is an untrained model that reads the same text."""
    rules = [
        (
            "Layers amplify and reshape the waveform",
            "size over 2, cosine under 0.9",
            lambda m: m.amplification > 2 and m.cosine < 0.9,
        ),
        ("The space has channels that spike", "mean square over 4 times", lambda m: m.space_spike > 4),
        (
            "Two of them swing in opposite directions",
            "correlation under -0.3",
            lambda m: m.space_correlation < -0.3,
        ),
        ("A word's waveform is stable", "spread under half the mean", lambda m: m.word_spread < 0.5),
        (
            "Strong coherence is sparse, on the histogram's wings",
            "excess kurtosis over 3",
            lambda m: m.coherence_kurtosis > 3,
        ),
        (
            "Position goes mainly into a few channels",
            "top channel over 3 times the median",
            lambda m: m.periodicity > 3 * m.median_periodicity,
        ),
        (
            "Channels form a continuous band in the t-SNE map",
            "one direction holds over 80%",
            lambda m: m.first_component > 0.8,
        ),
    ]
    rows = [
        (claim, f"{rule}; control: untrained", _verdict(test(trained), test(untrained)))
        for claim, rule, test in rules
    ]
    grew = _verdict(
        trained.coherence > untrained.coherence, trained.coherence_cosine <= untrained.coherence_cosine
    )
    return [
        *rows,
        ("Training builds coherence", "above the untrained model's; control: unit-length channels", grew),
    ]


def _poisson(counts: Counts) -> bool:
    return counts.fano.low <= 1 <= counts.fano.high


def _narrow(counts: Counts) -> bool:
    return counts.fano.high < 1


def _as_shuffled(counts: Counts) -> bool:
    """Whether the words' order is not needed: the Fano factor's interval meets that of random orders."""
    return counts.fano.low <= counts.shuffled_fano.high and counts.shuffled_fano.low <= counts.fano.high


def spelling_claims(by_step: dict[int, probes.Spelling], hmm: probes.Spelling) -> list[tuple[str, str, str]]:
    """Return (claim, rule, verdict), leaving out the claims about checkpoints that are absent."""
    last = max(by_step)
    well_trained = last if last > 1000 else None
    tests = {"Poisson": (_poisson, "holds 1"), "narrower than Poisson": (_narrow, "is below 1")}
    expected = [
        (well_trained, "misspelled", "Poisson"),
        (well_trained, "correct", "narrower than Poisson"),
        (1000, "misspelled", "narrower than Poisson"),
        (1000, "correct", "narrower than Poisson"),
        (100, "misspelled", "narrower than Poisson"),
        (100, "correct", "Poisson"),
    ]
    rows = []
    for step, kind, law in expected:
        if step in by_step:
            counts, (test, rule) = getattr(by_step[step], kind), tests[law]
            verdict = _verdict(test(counts), _as_shuffled(counts))
            rows.append(
                (
                    f"After {step:,} steps, {kind} words are {law}",
                    f"Fano interval {rule}; control: shuffled",
                    verdict,
                )
            )
    calm, calm_hmm = (result.misspelled.persistence.low <= 0 for result in (by_step[last], hmm))
    rule = "no positive correlation with the next window; control: an HMM's text"
    return [*rows, ("Coherence stops errors from cascading", rule, _verdict(calm, calm_hmm))]
