import numpy as np
import pytest

from hmmfix import probes


def test_words_count_in_the_window_of_their_first_letter():
    text = "to be, zz " + "or    xnot" + "t to      " + " " * 70 + "be"
    found = probes.spelling(text, probes.vocabulary_of("to be, or not"), window=10)
    assert found.correct.by_window.tolist() == [2, 1, 1] + [0] * 7
    assert found.misspelled.by_window.tolist() == [1, 1] + [0] * 8
    assert found.misspelled_share == 2 / 7
    np.testing.assert_array_equal(found.ratio[:4], [0.5, 1, 0, np.nan])
    assert found.misspelled.fano.value == pytest.approx((2 * 0.8**2 + 8 * 0.2**2) / 9 / 0.2)
    np.testing.assert_allclose(found.misspelled.frequency[:3], [0.8, 0.2, 0])
    np.testing.assert_allclose(found.misspelled.poisson[:3], np.exp(-0.2) * np.array([1, 0.2, 0.02]))


def test_independent_errors_among_equal_words_are_binomial_not_poisson():
    text = "".join(np.random.default_rng(0).choice(["bad ", "the "], 3000, p=[0.3, 0.7]))
    found = probes.spelling(text, {"the"}, window=20)
    for counts, share in ((found.misspelled, 0.3), (found.correct, 0.7)):
        assert counts.fano.low < 1 - share < counts.fano.high < 1
        assert counts.shuffled_fano.value == pytest.approx(1 - share, abs=0.02)
        assert counts.persistence.low < 0 < counts.persistence.high


def test_bursts_of_errors_stand_out_from_the_shuffled_words():
    found = probes.spelling(("bad " * 20 + "the " * 80) * 10, {"the"}).misspelled
    assert found.fano.low > found.shuffled_fano.high
    assert found.persistence.low > 0.4


def test_controls_share_the_first_texts_window_and_may_have_no_errors():
    found = probes.compare_spelling({"sample": "a a a b " * 20, "clean": "a " * 80}, {"a"})
    assert found["sample"].window == found["clean"].window == 8
    assert np.isnan(found["clean"].misspelled.fano).all()


@pytest.mark.parametrize(
    ("text", "vocabulary", "message"),
    [("1 2 3", {"a"}, "sample: the text has no words"), ("a b", {"a"}, "10 windows"), ("a", "a", "a set")],
)
def test_bad_input_is_named(text, vocabulary, message):
    with pytest.raises(ValueError, match=message):
        probes.compare_spelling({"sample": text}, vocabulary)


def test_the_default_window_fits_a_short_control():
    found = probes.compare_spelling({"long": "to be " * 500, "short": "to be " * 20}, {"to", "be"})
    assert [result.window for result in found.values()] == [12, 12]
