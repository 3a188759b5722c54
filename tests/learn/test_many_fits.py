"""What makes many small fits quick: shared programs, shared cores, and no more starts than it takes."""

import signal
import threading

import jax
import numpy as np
import pytest
from scipy.stats import norm

import hmmfix as hf
from hmmfix.learn import side_by_side
from tests import reference


def recordings(seed, count, longest, gap=4.0, leaving=0.1):
    rng = np.random.default_rng(seed)
    paths = (np.cumsum(rng.random(n) < leaving) + n for n in rng.integers(longest // 2, longest, count))
    return [rng.normal(gap * (path % 3)[:, None], 1, (len(path), 4)) for path in paths]


def exact_log_likelihood(model, sequences):
    means, deviations = model.emission.means, np.sqrt(np.asarray(model.emission.covariances, float))
    logs = (norm.logpdf(x[:, None], means, deviations).sum(-1) for x in sequences)
    return sum(reference.forward_backward(model.initial, model.transition, x).log_likelihood for x in logs)


def test_data_of_other_shapes_compiles_nothing_more(compilations):
    hf.fit(recordings(0, 40, 60), 3)
    compilations.clear()
    for sequences in (recordings(1, 25, 130), recordings(2, 11, 300)):
        fit = hf.fit(sequences, 3)
        assert fit.log_likelihood == pytest.approx(exact_log_likelihood(fit.model, sequences), abs=0.002)
    assert not compilations


def test_starts_are_added_only_while_they_disagree():
    sequences = recordings(3, 40, 100)
    plain, noise = hf.fit(sequences, 3), hf.fit(recordings(3, 40, 100, gap=0), 3, max_iterations=12)
    assert (plain.starts, noise.starts) == (8, 32)
    assert plain.log_likelihood == pytest.approx(hf.fit(sequences, 3, starts=32).log_likelihood, abs=0.01)


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(side_by_side, "thread_count", lambda: 2)


def test_the_fits_of_a_choice_run_at_once_and_end_as_they_do_alone(two_cores, monkeypatch):
    sequences, both, solve = recordings(5, 40, 60), threading.Barrier(2, timeout=60), side_by_side.solve
    monkeypatch.setattr(side_by_side, "solve", lambda *given: (both.wait(), solve(*given))[1])
    reports = []
    with jax.enable_x64(True):
        choice = hf.choose_states(sequences, [2, 3], progress=lambda *report: reports.append(report))
        for fit in choice.fits:
            alone = hf.fit(sequences, fit.model.num_states)
            assert (fit.history, fit.model.dtype) == (alone.history, np.float64)
            np.testing.assert_array_equal(fit.model.transition, alone.model.transition)
    assert max(done / total for _, done, total in reports) == 1


def test_ctrl_c_ends_a_choice_at_the_candidate_in_hand(two_cores, monkeypatch, request):
    # A job that a shell has put in the background starts with Ctrl-C ignored.
    solve, handler = side_by_side.solve, signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def pressing_ctrl_c(problem, stop):
        if problem.num_states == 2:  # The fit of three states is in hand by then.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert stop.wait(60)
        return solve(problem, stop)

    monkeypatch.setattr(side_by_side, "solve", pressing_ctrl_c)
    choice = hf.choose_states(recordings(5, 40, 60), [3, 2])
    assert [(row.num_states, row.status) for row in choice.rows] == [(3, "interrupted")]


@pytest.mark.slow
def test_the_score_is_exact_where_a_chain_remembers_across_all_its_short_windows():
    sequences = recordings(4, 12, 512, gap=0.05, leaving=0)
    start = hf.HMM(
        [0.5, 0.5], [[0.9999, 1e-4], [1e-4, 0.9999]], hf.Gaussian([[0] * 4, [0.1] * 4], np.ones((2, 4)))
    )
    fit = hf.fit(sequences, 2, start=start, max_iterations=1)
    assert fit.log_likelihood == pytest.approx(exact_log_likelihood(fit.model, sequences), abs=0.002)
