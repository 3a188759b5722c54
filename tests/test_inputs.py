"""The shapes that observations come in, and the errors for bad models and values."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import hmmfix as hf
from hmmfix import engine
from tests import reference as ref

TABLES = ref.random_parameters(np.random.default_rng(0), "dense", 3, 4)
MODEL = hf.HMM(*TABLES[:2], hf.Categorical(TABLES[2], alphabet="ACGT"))
CODES = [2, 0, -1, 3, 1]


def expected(obs):
    return ref.forward_backward(*TABLES[:2], ref.symbol_logs(TABLES[2], obs))


@pytest.mark.parametrize(
    "obs",
    [
        CODES,
        np.array(CODES, np.int8),
        jnp.array(CODES),
        [2, 0, np.nan, 3, 1],
        ["G", "A", None, "T", "C"],
        ["G", "A", np.nan, "T", "C"],
        np.ma.masked_equal([2, 0, 9, 3, 1], 9),
        pd.Series([2, 0, None, 3, 1], dtype="Int64"),
        pd.Series(["G", "A", None, "T", "C"], dtype="category", index=[5, 4, 3, 2, 1]),
        pd.DataFrame({"base": ["G", "A", None, "T", "C"]}),
    ],
    ids=lambda obs: type(obs).__name__,
)
def test_each_spelling_of_one_sequence(obs):
    found = hf.filter(MODEL, obs)
    assert isinstance(found.filtered, jax.Array if isinstance(obs, jax.Array) else np.ndarray)
    assert np.shape(found.log_likelihood) == ()
    ref.assert_probabilities(found.filtered, expected(CODES).filtered)


def test_strings_and_words():
    both = [expected([2, 0, 3]).log_likelihood, expected([1]).log_likelihood, 0]
    ref.assert_log_likelihood(hf.log_likelihood(MODEL, "GAT"), both[0], 3)
    ref.assert_log_likelihood(hf.log_likelihood(MODEL, ["GAT", "C", ""]), both, 3)
    words = hf.HMM(
        *TABLES[:2], hf.Categorical(TABLES[2], hf.Alphabet(["an", "?", "the", "cat"], unknown="?"))
    )
    ref.assert_log_likelihood(hf.log_likelihood(words, ["the", "an", "cat"]), both[0], 3)
    ref.assert_log_likelihood(hf.log_likelihood(words, ["the an cat", "dog", ""]), both, 3)
    ref.assert_log_likelihood(hf.log_likelihood(words, [["the", "an", "cat"], ["dog"], []]), both, 3)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_padding_is_ignored_and_cleared(transform):
    def verbs(obs, lengths):
        return (
            hf.predict(MODEL, obs, lengths),
            hf.smooth(MODEL, obs, lengths),
            hf.viterbi(MODEL, obs, lengths),
        )

    obs, lengths = np.array([[*CODES, 77, -9], [99] * 7]), np.array([5, 0])
    predicted, smoothed, best = transform(verbs)(obs, lengths)
    ref.assert_probabilities(predicted[0, :5], expected(CODES).filtered @ TABLES[1] @ TABLES[2])
    ref.assert_probabilities(smoothed.smoothed[0, :5], expected(CODES).smoothed)
    ref.assert_log_likelihood(best.log_prob, [expected(CODES).best, 0], 5)
    padding = np.arange(7) >= lengths[:, None]
    assert not predicted[padding].any() and not smoothed.smoothed[padding].any()
    np.testing.assert_array_equal(best.path == -1, padding)


def test_ragged_results_come_back_in_order():
    rng = np.random.default_rng(1)
    lengths = [3, 5000, 0, 40, *rng.integers(1, 9, 60)]
    sequences = hf.split(rng.integers(4, size=(sum(lengths), 1)), lengths)
    found = hf.smooth(MODEL, sequences)
    assert [len(part) for part in found.smoothed] == lengths
    for index in (0, 1, 3, 63):
        ref.assert_probabilities(found.smoothed[index], expected(sequences[index][:, 0]).smoothed)
        ref.assert_log_likelihood(
            found.log_likelihood[index], expected(sequences[index][:, 0]).log_likelihood, 9
        )


@pytest.mark.slow
def test_many_lengths_compile_a_handful_of_programs_once(compilations):
    symbols = np.random.default_rng(2).integers(5, size=10_000, dtype=np.int8)
    sequences = [symbols[:length] for length in range(1, 10_001)]
    model = hf.HMM(*ref.random_parameters(np.random.default_rng(2), "dense", 2, 5))
    totals = hf.log_likelihood(model, sequences)
    assert 1 <= len(compilations) <= 6
    compilations.clear()
    hf.log_likelihood(hf.HMM(*ref.random_parameters(np.random.default_rng(3), "dense", 2, 5)), sequences)
    assert not compilations
    np.testing.assert_allclose(
        totals, hf.log_likelihood(model, symbols, per_step=True).cumsum(dtype=float), 1e-6
    )


def test_one_long_sequence_does_not_pad_the_rest():
    batch = engine.read(MODEL, [np.zeros(1_000_000, int)] + [np.zeros(10, int)] * 1000)
    assert sum(group.values.size for group in batch.groups) < 1_100_000


def test_the_likelihood_holds_no_array_of_beliefs():
    model = hf.HMM(*ref.random_parameters(np.random.default_rng(4), "dense", 64, 5))
    obs = np.zeros((64, 1024), np.int32)
    usage = jax.jit(hf.log_likelihood).lower(model, obs).compile().memory_analysis()
    assert usage.temp_size_in_bytes < obs.nbytes * 64 / 2


@pytest.mark.parametrize("obs", [[], "", np.zeros((0, 5), int), np.zeros((2, 0), int)], ids=str)
def test_empty_input(obs):
    found = hf.smooth(MODEL, obs)
    assert found.smoothed.size == 0
    assert not np.any(found.log_likelihood)


@pytest.mark.parametrize(
    ("obs", "lengths", "message"),
    [
        ([0, 4], None, "sequence 0, position 1: the value is 4, but it must be a symbol from 0 to 3"),
        ([[0], [1, 2, -2]], None, "sequence 1, position 2: the value is -2"),
        ([0, 2**32], None, "the value is 4294967296"),
        ([0, 1.5], None, "the value is 1.5"),
        (np.array([0, 255], np.uint8), None, "the value is 255"),
        (["AC", "GAN"], None, "sequence 1, position 2: 'N' is not in the model's alphabet"),
        (np.zeros((5, 1), int), None, r"pass obs\[:, 0\]"),
        (np.zeros((5, 1), int), [2, 3], "hf.split"),
        (np.zeros(5, int), [2, 3], "hf.split"),
        (np.zeros((2, 3), int), [3, 4], r"lengths\[1\] is 4"),
        (np.zeros((2, 3, 4), int), None, r"obs has shape \(2, 3, 4\)"),
    ],
)
def test_bad_observations_are_named(obs, lengths, message):
    with pytest.raises(ValueError, match=message):
        hf.filter(MODEL, obs, lengths)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transition": [[0.5, 0.5], [0.5, 0.4]]}, r"the sum of transition\[1\] is 0.9"),
        ({"initial": [1.5, -0.5]}, r"initial\[1\] is -0.5"),
        ({"emission": [[1, 0], [np.nan, 1]]}, r"emission\[1, 0\] is nan"),
        ({"transition": np.eye(3)}, r"transition must have shape \(2, 2\)"),
        ({"emission": np.eye(3)}, "emission has 3"),
        ({"transition": [[1], [0, 1]]}, "transition must be a rectangular array"),
    ],
)
def test_bad_models_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        hf.HMM(**{"initial": [1, 0], "transition": np.eye(2), "emission": np.eye(2)} | changes)


def test_a_model_is_immutable_and_pickles():
    transition = np.eye(2, dtype=np.float32)
    model = hf.HMM([1, 0], transition, np.eye(2))
    transition[0] = [0, 1]
    with pytest.raises(AttributeError, match="immutable"):
        model.transition = transition
    assert hf.log_likelihood(model, [0, 0]) == 0
    assert hf.log_likelihood(pickle.loads(pickle.dumps(model)), [0, 0]) == 0


def test_a_result_too_large_for_memory_is_refused():
    model = hf.HMM([1], [[1]], np.full((1, 50_000), 2e-5))
    with pytest.raises(MemoryError, match=r"next-symbol probabilities .* GB.*predict_top"):
        hf.predict(model, np.zeros((10_000, 10_000), np.int8))


def test_numbers_are_symbols_even_beside_a_gap_and_never_labels():
    digits = hf.HMM(*TABLES[:2], hf.Categorical(TABLES[2], alphabet="1234"))
    ref.assert_log_likelihood(
        hf.log_likelihood(digits, [2, 0, None, 3, 1]), expected(CODES).log_likelihood, 5
    )
    with pytest.raises(ValueError, match="make strings"):
        hf.fit([1, 2] * 30, 2, alphabet=[1, 2, 3])


@pytest.mark.parametrize("odd", ["page view", "password reset", ""])
def test_an_unknown_phrase_is_one_event(odd):
    events = hf.Alphabet(["login", "?", "view", "log out"], unknown="?")
    model, total = (
        hf.HMM(*TABLES[:2], hf.Categorical(TABLES[2], events)),
        expected([0, 1, -1, 3]).log_likelihood,
    )
    obs = ["login", odd, pd.NA, "log out"]
    ref.assert_log_likelihood(hf.log_likelihood(model, obs), total, 4)
    ref.assert_log_likelihood(hf.stream(model).update(obs[:3]).update("log out").log_likelihood, total, 4)
    ref.assert_log_likelihood(hf.log_likelihood(model, hf.split([*obs[:2], np.nan, obs[3]], [4])), [total], 4)


def test_a_fit_to_a_frame_remembers_its_columns(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal([0, 50], 1, (40, 2)), columns=["a", "b"])
    hf.save(tmp_path / "model.json", hf.fit(frame, 1).model)
    model, swapped = hf.load(tmp_path / "model.json"), frame[["b", "a"]]
    assert hf.log_likelihood(model, swapped) == hf.log_likelihood(model, frame.to_numpy())
    first = hf.stream(model).update(swapped.iloc[0]).log_likelihood
    assert first == pytest.approx(hf.log_likelihood(model, frame[:1]))
    masked = hf.stream(model).update(np.ma.masked_equal([0, 999], 999)).log_likelihood
    assert masked == pytest.approx(hf.log_likelihood(model, [[0, np.nan]]))


def test_one_long_label_does_not_make_labels_texts():
    assert len(hf.fit(["login", "view"] * 20 + ["GET /" + "x" * 70], 1).model.alphabet) == 3


def test_a_model_that_was_optimised_directly_is_refused():
    moved = jax.tree.map(lambda leaf: leaf * 1.5, hf.processes.casino())
    with pytest.raises(ValueError, match="to_unconstrained"):
        hf.log_likelihood(moved, [0, 1])


def test_a_frame_of_several_columns_is_not_read_as_a_batch_of_rows():
    frame = pd.DataFrame({"roll": [0, 1, 5], "table": [1, 1, 2]})
    with pytest.raises(ValueError, match="takes one column, but obs has 2"):
        hf.log_likelihood(hf.processes.casino(), frame)
    with pytest.raises(ValueError, match="column 'day'"):
        hf.fit(frame.assign(day=pd.date_range("2025-01-01", periods=3)), 2)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_column_of_labels_with_a_gap(dtype):
    model, column = hf.processes.casino(), pd.Series(["6", None, "1", "6"], dtype=dtype)
    assert hf.log_likelihood(model, column) == hf.log_likelihood(model, [5, -1, 0, 5])
    with pytest.raises(ValueError, match="position 2: '7'"):
        hf.log_likelihood(model, pd.Series(["6", "6", "7"], dtype=dtype))
