"""`fit --durations`, and the commands on the model that it saves."""

import numpy as np
import pytest

import hmmfix as hf


@pytest.mark.slow
def test_durations_are_fitted_saved_and_shown(hmmfix):
    rng = np.random.default_rng(0)
    lengths = rng.normal([12, 6], [2, 1], (60, 2)).round().astype(int)
    np.savetxt("x.csv", rng.normal(6 * np.tile([0, 1], 60).repeat(lengths.ravel())))
    hmmfix("fit x.csv --states 2 --durations negative-binomial -o m.json")
    law = hf.load("m.json").dynamics
    np.testing.assert_allclose([law.means, law.deviations], [lengths.mean(0), lengths.std(0)], rtol=0.05)
    assert f"{law.deviations[0]:.1f}" in hmmfix("show m.json").out
