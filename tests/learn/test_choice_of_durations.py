"""A comparison of models with explicit durations may start from one state."""

import numpy as np
import pytest
from scipy import stats

import hmmfix as hf


@pytest.mark.slow
def test_one_state_is_the_baseline():
    rng = np.random.default_rng(0)
    x = rng.normal(3 * np.repeat(np.arange(20) % 2, rng.integers(12, 28, 20)))[:240]
    choice = hf.choose_states(x, [1, 2], durations="negative-binomial")
    plain = stats.norm.logpdf(x, x.mean(), x.std()).sum()
    assert choice.rows[0].log_likelihood == pytest.approx(plain, abs=1e-2)
    assert choice.best.model.dynamics.means == pytest.approx([20, 20], abs=5)
