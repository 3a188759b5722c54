"""How `fit` reads its input, checked without fitting."""

import numpy as np
import pytest

from hmmfix.learn.problem import Problem
from hmmfix.learn.settings import Settings

RNG = np.random.default_rng(0)
CODES, REALS = RNG.integers(4, size=(6, 50)), RNG.normal(size=(50, 2))
TOKENS = RNG.permutation(3000)[np.minimum(RNG.zipf(1.3, 5000), 2999)]


def read(obs, lengths=None, **options):
    """Return the family's name, its event shape, and the lengths of the sequences."""
    problem = Problem(obs, lengths, Settings(2, **options))
    emission, batch = problem.template.emission, problem.batch
    found = np.atleast_1d(batch.per_sequence([group.lengths for group in batch.groups]))
    return emission.fit_name(), emission.event_shape, found.tolist()


@pytest.mark.parametrize(
    ("obs", "options", "expected"),
    [
        ("abracadabra", {}, ("categorical", (), [11])),
        (["ACGT" * 9, "GGA" * 7], {}, ("categorical", (), [36, 21])),
        (["ACGT", "GGA"], {"alphabet": "ACGT"}, ("categorical", (), [4, 3])),
        (["sun", "rain", None, "sun"], {}, ("categorical", (), [4])),
        ([["DET", "NOUN"], ["VERB"]], {}, ("categorical", (), [2, 1])),
        (CODES, {}, ("categorical", (), [50] * 6)),
        (CODES.reshape(-1, 1), {}, ("categorical", (), [300])),
        (CODES[:2] - [[0] * 40 + [99] * 10], {"lengths": [40, 9]}, ("categorical", (), [40, 9])),
        ([0, 1, None, 1], {}, ("categorical", (), [4])),
        (RNG.integers(30, size=2000), {"emission": "categorical"}, ("categorical", (), [2000])),
        (TOKENS, {"emission": "categorical"}, ("categorical", (), [5000])),
        (REALS, {}, ("gaussian", (2,), [50])),
        (REALS.tolist(), {}, ("gaussian", (2,), [50])),
        (REALS.T, {"lengths": [50, 20]}, ("gaussian", (), [50, 20])),
        ([REALS, REALS[:7]], {"emission": "gaussian-full"}, ("gaussian-full", (2,), [50, 7])),
        (CODES.T, {"emission": "poisson"}, ("poisson", (6,), [50])),
        (list(CODES), {"emission": "poisson"}, ("poisson", (), [50] * 6)),
        (abs(REALS), {"emission": "gamma"}, ("gamma x gamma", (2,), [50])),
        ({"a": REALS[:, 0], "b": np.ones(50)}, {}, ("gaussian x gaussian", (2,), [50])),
        ({"a": REALS[:3, 0], "b": ["x", "y", "x"]}, {}, ("gaussian x categorical", (2,), [3])),
        (CODES[:2].T, {"emission": ["poisson", "categorical"]}, ("poisson x categorical", (2,), [50])),
    ],
)
def test_input_is_read_as_meant(obs, options, expected):
    assert read(obs, **options) == expected


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        *((RNG.poisson(20, steps), "may be counts") for steps in (20, 20_000)),
        *((RNG.integers(30, size=steps), "may be counts") for steps in (20, 20_000)),
        (RNG.integers(-5, 5, 100), "may be counts"),
        (CODES[0].astype(float), "may be counts"),
        (np.eye(4, dtype=int)[CODES[0]], "one-hot"),
        (RNG.integers(2, size=(50, 5)), r"pass list\(obs\) if it is 50"),
        (["login", "view", "logout"], "texts or the labels"),
        (RNG.normal(size=(4, 300)), r"pass list\(obs\) if it is 4 sequences"),
    ],
)
def test_what_could_be_misread_is_refused(obs, message):
    with pytest.raises(ValueError, match=message):
        read(obs)


def test_the_alphabet_is_sorted_or_as_declared():
    def alphabet(obs, **options):
        return Problem(obs, None, Settings(2, **options)).template.alphabet

    assert alphabet("cab").labels == ("a", "b", "c")
    assert alphabet(CODES, alphabet="TGCAN").labels == tuple("TGCAN")
    assert alphabet("cab", unknown="?").encode("az").tolist() == [0, 3]
    with pytest.raises(ValueError, match="position 1: 'a' is not in"):
        read("cab", alphabet="bc")
