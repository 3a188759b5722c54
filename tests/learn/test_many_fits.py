"""What makes many small fits quick: shared programs, and no more starts than it takes to agree."""

import numpy as np
import pytest
from scipy.stats import norm

import hmmfix as hf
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


@pytest.mark.slow
def test_the_score_is_exact_where_a_chain_remembers_across_all_its_short_windows():
    sequences = recordings(4, 12, 512, gap=0.05, leaving=0)
    start = hf.HMM(
        [0.5, 0.5], [[0.9999, 1e-4], [1e-4, 0.9999]], hf.Gaussian([[0] * 4, [0.1] * 4], np.ones((2, 4)))
    )
    fit = hf.fit(sequences, 2, start=start, max_iterations=1)
    assert fit.log_likelihood == pytest.approx(exact_log_likelihood(fit.model, sequences), abs=0.002)
