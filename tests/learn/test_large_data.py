"""What a fit does about large data: it scores repeated rows once, and searches on a weighted subset."""

import numpy as np
import pytest

import hmmfix as hf
from hmmfix.learn.budget import Budget
from hmmfix.learn.problem import Problem
from hmmfix.learn.repeats import distinct_rows
from hmmfix.learn.search import _cheapest_merges, _likeliest_moves
from hmmfix.learn.settings import Settings
from tests import reference

MARKS = hf.HMM([0.9, 0.1], [[0.9995, 0.0005], [0.02, 0.98]], hf.Bernoulli([[0.001] * 3, [0.8, 0.5, 0.3]]))


def bins(count):
    x = np.array(hf.sample(0, MARKS, count).observations, float)
    x[::7, 1], x[100:110] = np.nan, np.nan
    return x


def test_distinct_rows_rebuild_the_data_or_are_not_used():
    x = bins(4096).reshape(8, 512, 3)
    rows, codes = distinct_rows(x)
    np.testing.assert_array_equal(rows[codes], x)
    assert codes.max() < 13
    assert distinct_rows(np.random.default_rng(0).normal(size=x.shape)) is None
    assert distinct_rows(np.where(x == 1, np.pi, x)) is None  # It hashes as a gap does.


@pytest.mark.slow
@pytest.mark.parametrize("steps", [20_000, 40_000], ids=["brief", "by compiled scans"])
def test_a_step_on_the_distinct_rows_is_a_step_of_em(steps):
    x = bins(steps)
    assert Problem(x, None, Settings(2, start=MARKS)).distinct_rows is not None
    fit = hf.fit(x, 2, start=MARKS)
    probs = np.asarray(fit.model.emission.probs, float)
    logs = np.nansum(x[:, None] * np.log(probs) + (1 - x[:, None]) * np.log1p(-probs), -1)
    exact = reference.forward_backward(fit.model.initial, fit.model.transition, logs)
    assert -fit.history[-1].loss * fit.num_observations == pytest.approx(exact.log_likelihood, abs=0.01)
    np.testing.assert_allclose(probs, exact.smoothed.T @ (x == 1) / (exact.smoothed.T @ (x == x)), atol=1e-4)


@pytest.mark.slow
def test_a_weighted_subset_sees_more_of_what_is_rare_and_gives_it_its_true_share():
    whole = Budget(Problem(x := bins(1 << 19), None, Settings(2, "bernoulli"))).whole.windows
    subset = whole.telling_subset(1 << 17)
    marks, share = np.nansum(subset.values, (1, 2)), np.nansum(x) / len(x)
    assert marks.sum() / subset.size > 1.5 * share
    assert subset.weights @ marks / subset.size == pytest.approx(share, rel=0.15)


@pytest.mark.slow
def test_the_status_says_when_no_two_starts_agree():
    x = np.random.default_rng(0).normal(np.arange(400) // 20 % 2 * 4)
    agreed, apart = hf.fit(x, 2), hf.fit(x, 7, emission="gaussian-tied", starts=2)
    assert agreed.status == "converged" and agreed.starts_agreed > 1
    assert (apart.status, apart.converged, apart.starts_agreed) == ("starts disagreed", True, 1)


def test_states_that_emit_alike_are_not_merged_if_they_lead_to_different_ones():
    # A cycle through 0, 1 or 4, 2 and 3. States 0 and 2 emit alike, and 1 and 4 nearly so.
    moves = np.array([[0, 0.5, 0, 0, 0.5], *np.eye(5)[[2, 3, 0, 2]]]) * 0.95 + 0.01
    model = hf.HMM(np.full(5, 0.2), moves, hf.Poisson([3, 20, 3, 60, 22]))
    counts = np.asarray(hf.sample(0, model, 500).observations)
    problem = Problem(counts, None, Settings(5, start=model))
    exact = Budget(problem).whole
    assert _cheapest_merges(exact, exact.begin(problem.theta[None]), np.random.default_rng(0))[0] == (1, 4)


def test_variants_split_every_state_before_any_twice():
    rng, visits = np.random.default_rng(0), np.array([1e6, 1e5, 1e4, 1e3, 100, 10, 1])
    moves = _likeliest_moves([(0, 1), (2, 5), (3, 5)], visits, rng)
    splittable = {split for _, _, split in moves}
    assert len(splittable) >= 6 and {split for _, _, split in moves[: len(splittable)]} == splittable
    assert len(set(moves)) == 18 and all(freed != split for _, freed, split in moves)
