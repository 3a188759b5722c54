"""Results are those of the model that the user gave, not of its rounding to float32."""

import multiprocessing

import jax
import numpy as np
import pytest
from scipy import stats

import hmmfix as hf
from hmmfix.kernels import paths
from tests import reference as ref

SYMBOLS = [[0.3, 0.7], [0.6, 0.4]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_rounding_of_a_sticky_diagonal_is_not_evidence(dtype):
    model = hf.HMM([0.5, 0.5], np.array([[1 - 1e-7, 1e-7], [3e-7, 1 - 3e-7]], dtype), SYMBOLS)
    found = hf.filter(model, np.full(10**6, -1, np.int8)).predicted[-1, 1]
    assert found == pytest.approx(0.25 + 0.25 * np.exp(-0.4), abs=2e-6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_the_slack_in_a_rows_sum_is_not_evidence(transform):
    def last_belief(transition, emission):
        model = hf.HMM([0.5, 0.5], transition, emission)
        return hf.filter(model, np.zeros(1000, int)).filtered[-1]

    slack = np.array([[1 + 1.5e-5], [1 - 1.5e-5]])
    found = transform(last_belief)(slack * [[0.9999, 1e-4], [1e-4, 0.9999]], slack * [[0.25, 0.75]] * 1)
    ref.assert_probabilities(found, [0.5, 0.5])


def test_large_rates_and_nearly_singular_covariances_keep_their_digits():
    rates, count = np.array([1e9 + 7, 1e9 + 30_001]), 1e9 + 90_000
    found = hf.filter(hf.HMM([0.5, 0.5], np.eye(2), hf.Poisson(rates)), np.array([count])).filtered[0]
    odds = np.exp(count * np.log1p(np.diff(rates) / rates[0]) - np.diff(rates))[0]
    ref.assert_probabilities(found, np.array([1, odds]) / (1 + odds))
    covariance, x = np.array([[1, 0.999999], [0.999999, 1]]), np.array([[0.002, -0.002]])
    found = hf.log_likelihood(hf.HMM([1], [[1]], hf.Gaussian([[0, 0]], [covariance])), x)
    ref.assert_log_likelihood(found, stats.multivariate_normal.logpdf(x[0], cov=covariance), 1)


def test_totals_are_float64_for_numpy_input():
    coin, tosses = hf.HMM([1], [[1]], [[0.5, 0.5]]), np.zeros(3_000_001, np.int8)
    assert hf.log_likelihood(coin, tosses) - hf.log_likelihood(coin, tosses[1:]) == pytest.approx(-np.log(2))
    smoothed = hf.smooth(coin, [0, 1], counts=True)
    totals = (smoothed.log_likelihood, smoothed.transition_counts, hf.viterbi(coin, [0, 1]).log_prob)
    assert [total.dtype for total in totals] == [np.float64] * 3
    assert hf.log_likelihood(coin, jax.numpy.array([0, 1])).dtype == np.float32


def test_samples_far_from_zero_have_their_spread():
    drawn = hf.sample(0, hf.HMM([1], [[1]], hf.Gaussian([1e9 + 7], [1])), 2000).observations
    assert stats.kstest(drawn, stats.norm(1e9 + 7).cdf).pvalue > 0.01


def test_a_move_of_one_in_a_hundred_million_has_its_share_of_the_uniform_numbers(monkeypatch):
    """Sweeping the numbers near the boundary stands for the 1e8 draws that would show it."""
    model = hf.HMM([1, 0], [[1 - 1e-8, 1e-8], [0, 1]], SYMBOLS)
    near_one, walk = 1 - (np.arange(40) + 0.5) * 1e-9, paths.walk
    monkeypatch.setattr(paths, "walk", lambda a, b, u: walk(a, b, 0 * u + near_one.astype(u.dtype)))
    assert np.asarray(hf.sample(0, model, 2, 40).states)[:, 1].tolist() == [1] * 10 + [0] * 30


@pytest.mark.slow
def test_a_sample_is_the_same_under_jit_and_vmap():
    model, keys = (
        hf.HMM([0.5, 0.5], SYMBOLS, hf.Gaussian([0, 5], [1, 2])),
        jax.random.split(jax.random.key(0), 3),
    )
    mapped = jax.vmap(jax.jit(lambda key: hf.sample(key, model, 20)))(keys)
    for found, expected in zip(mapped, hf.sample(keys[2], model, 20), strict=True):
        np.testing.assert_allclose(found[2], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, n: hf.sample(0, model, n, n // 20),
        lambda model, n: hf.sample_paths(0, model, np.zeros(n, int)),
        lambda model, n: hf.forecast(model, [0], n),
        lambda model, n: hf.filter(model, jax.device_put(np.zeros(n, np.int32))).predicted,
    ],
    ids=["sample", "sample_paths", "forecast", "predicted"],
)
def test_nearby_lengths_share_a_program(call, compilations):
    model = hf.processes.casino()
    call(model, 100)
    compilations.clear()
    for length in range(101, 111):
        call(model, length)
    assert not compilations


def test_beliefs_that_another_result_depends_on_cannot_be_edited():
    for filtered in (
        hf.filter(hf.processes.casino(), "16").filtered,
        *hf.filter(hf.processes.casino(), ["16"]).filtered,
    ):
        with pytest.raises(ValueError, match="read-only"):
            filtered[:] = 0


def score_rolls():
    return hf.log_likelihood(hf.processes.casino(), np.zeros((4096, 300), int)).sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_what_to_do_instead_of_hanging():
    score_rolls()
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="spawn"):
        pool.apply_async(score_rolls).get(60)
