"""Each wave probe against its defining sum."""

import numpy as np
import pytest

from hmmfix import probes

HIDDEN = np.random.default_rng(0).normal(0.5, 1, (3, 5, 2, 19)).astype("f4")
TOKENS = np.array([[0, 1, 2, 0, 1], [2, 2, 0, 1, 0], [1, 0, 0, 2, 2]])


def series():
    rows = np.zeros((30, 19))
    for snapshot, position, layer in np.ndindex(3, 5, 2):
        rows[(snapshot * 5 + position) * 2 + layer] = HIDDEN[snapshot, position, layer]
    return rows


def test_coherence_is_its_sum():
    a = series()
    expected = [[sum(a[i, j] * a[i, k] for i in range(30)) for k in range(19)] for j in range(19)]
    np.testing.assert_allclose(probes.coherence(HIDDEN), expected, atol=1e-12)
    np.testing.assert_allclose(probes.coherence(np.tile(HIDDEN, (200, 1, 1, 1))) / 200, expected, atol=1e-10)


@pytest.mark.parametrize(("max_delay", "delays"), [(None, 30), (0, 1), (7, 8), (100, 30)])
def test_autocorrelation_is_its_zero_padded_sum(max_delay, delays):
    a = series()
    expected = [[sum(a[i, j] * a[i + d, j] for i in range(30 - d)) for d in range(delays)] for j in range(19)]
    np.testing.assert_allclose(probes.autocorrelation(HIDDEN, max_delay), expected, atol=1e-12)


def test_amplitude_runs_through_layers_fastest():
    np.testing.assert_array_equal(probes.channel_amplitude(HIDDEN, 4), series()[:, 4])


def test_similarity_is_the_cosine_with_the_first_layer():
    layers = [[1, 0], [3, 3], [0, 2], [-5, 0], [0, 0]]
    np.testing.assert_allclose(probes.layer_similarity([layers]), [1, 0.5**0.5, 0, -1, 0], atol=1e-12)


def test_a_word_is_averaged_over_occurrences_that_lie_inside_one_sequence():
    found = probes.word_waveform(HIDDEN, TOKENS, [0, 1])
    occurrences = np.float64([HIDDEN[0, 0:2], HIDDEN[0, 3:5], HIDDEN[1, 2:4]])
    assert found.occurrences == 3
    np.testing.assert_allclose(found.mean, occurrences.mean(0))
    np.testing.assert_allclose(found.spread, occurrences.std(0))


def test_signatures_find_planted_channels_and_pass_over_one_that_is_always_loud():
    hidden = HIDDEN.copy()
    hidden[..., 0] = 100
    for token, channel in enumerate([7, 3, 11]):
        hidden[..., channel] -= 20 * (token == TOKENS)[..., None]
    found = probes.signature_channels(hidden, TOKENS, top=1)
    assert dict(zip(found.tokens, found.channels[:, 0], strict=True)) == {0: 7, 2: 11, 1: 3}


def test_the_map_keeps_two_families_of_curves_apart():
    pytest.importorskip("sklearn")
    family = np.arange(16) % 2
    curves = np.cos(np.outer(family + 1, np.arange(50))) + np.random.default_rng(0).normal(0, 0.05, (16, 50))
    points = probes.channel_map(curves)
    nearest = np.linalg.norm(points[:, None] - points, axis=-1).argsort(1)[:, 1]
    np.testing.assert_array_equal(family[nearest], family)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: probes.coherence(HIDDEN[0, 0]), "sequences, positions"),
        (lambda: probes.coherence(HIDDEN * np.nan), r"\[0, 0, 0, 0\] is nan"),
        (lambda: probes.channel_amplitude(HIDDEN, 19), "from 0 to 18"),
        (lambda: probes.word_waveform(HIDDEN, TOKENS, [1, 1]), "does not occur"),
        (lambda: probes.signature_channels(HIDDEN, TOKENS.T), "like the hidden states"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
