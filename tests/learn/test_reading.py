"""How `fit` reads its input, checked without fitting."""

import numpy as np
import pytest
from hmmfix.batch import as_batch

from hmmfix.learn import naming
from hmmfix.learn.settings import Settings

RNG = np.random.default_rng(0)
CODES, REALS = RNG.integers(4, size=(6, 50)), RNG.normal(size=(50, 2))
TOKENS = RNG.permutation(3000)[np.minimum(RNG.zipf(1.3, 5000), 2999)]


def read(obs, lengths=None, **options):
    """Return the family's name, its event shape, and the lengths of the sequences."""
    obs, emission = naming.template(obs, lengths, Settings(2, **options))
    batch = as_batch(obs, lengths, emission)
    found = np.atleast_1d(batch.per_sequence([group.lengths for group in batch.groups]))
    return naming.name_of(emission), emission.event_shape, found.tolist()


@pytest.mark.parametrize(
    ("obs", "options", "expected"),
    [
        ("abracadabra", {}, ("categorical", (), [11])),
        (["ACGT", "GGA"], {}, ("categorical", (), [4, 3])),
        (["sun", "rain", None, "sun"], {}, ("categorical", (), [4])),
        ([["DET", "NOUN"], ["VERB"]], {}, ("categorical", (), [2, 1])),
        (CODES, {}, ("categorical", (), [50] * 6)),
        (CODES.reshape(-1, 1), {}, ("categorical", (), [300])),
        (CODES[:2] - [[0] * 40 + [99] * 10], {"lengths": [40, 9]}, ("categorical", (), [40, 9])),
        (np.array([0, 1, np.nan, 1]), {}, ("categorical", (), [4])),
        (RNG.integers(30, size=2000), {}, ("categorical", (), [2000])),
        (TOKENS, {}, ("categorical", (), [5000])),
        (REALS, {}, ("gaussian", (2,), [50])),
        (REALS.tolist(), {}, ("gaussian", (2,), [50])),
        (REALS.T, {"lengths": [50, 20]}, ("gaussian", (), [50, 20])),
        ([REALS, REALS[:7]], {"emission": "gaussian-full"}, ("gaussian-full", (2,), [50, 7])),
        (CODES.T, {"emission": "poisson"}, ("poisson", (6,), [50])),
        (CODES, {"emission": "poisson"}, ("poisson", (), [50] * 6)),
        ({"a": REALS[:3, 0], "b": ["x", "y", "x"]}, {}, ("gaussian x categorical", (2,), [3])),
        (CODES[:2].T, {"emission": ["poisson", "categorical"]}, ("poisson x categorical", (2,), [50])),
    ],
)
def test_input_is_read_as_meant(obs, options, expected):
    assert read(obs, **options) == expected


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (RNG.poisson(20, 100), "look like counts"),
        (RNG.poisson(RNG.choice([2, 9], 20000)), "look like counts"),
        (RNG.poisson(RNG.choice([3000, 3500], 500)), "look like counts"),
        (RNG.integers(-5, 5, 100), "look like counts"),
        (RNG.normal(size=(4, 300)), r"pass list\(obs\) if it is 4 sequences"),
    ],
)
def test_what_could_be_misread_is_refused(obs, message):
    with pytest.raises(ValueError, match=message):
        read(obs)


def test_the_alphabet_is_sorted_or_as_declared():
    def alphabet(obs, **options):
        return naming.template(obs, None, Settings(2, **options))[1].alphabet

    assert alphabet("cab").labels == ("a", "b", "c")
    assert alphabet(CODES, alphabet="TGCAN").labels == tuple("TGCAN")
    assert alphabet("cab", unknown="?").encode("az").tolist() == [0, 3]
    with pytest.raises(ValueError, match="position 1: 'a' is not in"):
        read("cab", alphabet="bc")
