"""Worked examples from the literature that take only a few numbers, to the digits that were printed."""

import jax
import numpy as np
import pytest

import hmmfix as hf


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def assert_rounds_to(found, printed, digits):
    np.testing.assert_allclose(found, printed, rtol=0, atol=0.505 * 10.0**-digits)


def test_the_umbrellas_of_russell_and_norvig():
    weather = hf.HMM([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]], hf.Categorical([[0.9, 0.1], [0.2, 0.8]], "U-"))
    assert_rounds_to(hf.filter(weather, "UU-UU").filtered[0, 0], 0.8182, 4)
    assert_rounds_to(hf.smooth(weather, "UU-UU").smoothed[:, 0], [0.8673, 0.8204, 0.3075, 0.8204, 0.8673], 4)
    assert hf.viterbi(weather, "UU-UU").path.tolist() == [0, 0, 1, 0, 0]


def test_the_fever_of_wikipedias_viterbi_algorithm():
    symptoms = hf.Categorical([[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]], ["normal", "cold", "dizzy"])
    best = hf.viterbi(hf.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], symptoms), "normal cold dizzy")
    assert best.path.tolist() == [0, 0, 1]
    assert_rounds_to(np.exp(best.log_prob), 0.01512, 5)


def test_the_ice_creams_of_eisner_2002():
    """The states are cold, hot and stop, and the diary ends in a full stop."""
    eaten = hf.Categorical([[0.7, 0.2, 0.1, 0], [0.1, 0.2, 0.7, 0], [0, 0, 0, 1]], "123.")
    model = hf.HMM([0.5, 0.5, 0], [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0, 0, 1]], eaten)
    diary = "233232322313311121113121112332322."
    found = hf.smooth(model, diary)
    assert np.exp(found.log_likelihood) == pytest.approx(9.12e-19, abs=1e-21)
    assert_rounds_to(found.smoothed[:2, 1], [0.871, 0.977], 3)
    assert_rounds_to(hf.smooth(model, "1" + diary[1:]).smoothed[:2, 1], [0.491, 0.918], 3)
    stepped = hf.em_step(model, diary).model
    assert_rounds_to(stepped.emission.probs[:2, :3], [[0.6765, 0.2188, 0.1047], [0.0584, 0.4251, 0.5165]], 4)
    # No move leaves the stop state, so EM has nothing to put in its row.
    np.testing.assert_array_equal(stepped.transition[2], [0, 0, 1])


def test_the_long_run_of_zucchini_and_macdonalds_earthquakes():
    moves = [[0.9546243, 0.0244426, 0.0209331], [0.0497668, 0.8993673, 0.0508659], [0, 0.196642, 0.803358]]
    model = hf.HMM([1, 0, 0], moves, hf.Poisson([13.146, 19.721, 29.714]))
    assert_rounds_to(hf.stationary(model), [0.4436, 0.4045, 0.1519], 4)
