"""Values that repeat exactly: a regime of their own gets a state, and a heap from rounding does not."""

import numpy as np
import pytest

import hmmfix as hf
from hmmfix.emissions.atoms import find_atoms
from tests import reference

RNG = np.random.default_rng(0)
TWO, THREE = np.cumsum(RNG.random(600) < 0.04) % 2, np.cumsum(RNG.random(600) < 0.04) % 3
NOISE = RNG.normal(size=600)


@pytest.mark.parametrize(
    ("column", "atoms"),
    [
        (np.where(TWO, 10 + NOISE, 0), [0]),
        (np.where(TWO, np.round(10 + NOISE), 0), [0]),
        (np.where(RNG.random(600) < 0.2, 0, abs(NOISE)), [0]),
        (np.choose(THREE, [NOISE - 8, 0.5, NOISE + 8]), [0.5]),
        (np.choose(THREE, [0, 5, NOISE + 20]), [0, 5]),
        (np.choose(THREE, [10.0, 20, 30]), [10, 20, 30]),
        (np.where(TWO, NOISE, 0), [0]),
        (np.where(RNG.random(600) < 0.2, 0.25, NOISE), []),
        (np.round(5 + 5 * TWO + 0.35 * NOISE), []),
        (np.round(np.cumsum(NOISE) / 4), []),
        (RNG.poisson(0.8, 600).astype(float), []),
        (np.r_[NOISE, 9, 9, 9], []),
    ],
)
def test_which_values_may_get_a_state(column, atoms):
    assert sorted(find_atoms(column, 2)) == atoms


@pytest.mark.parametrize(
    ("obs", "states"),
    [
        (np.where(TWO, 10 + NOISE, 0), TWO),
        (np.where(TWO, np.exp(NOISE), 0), TWO),
        pytest.param(np.choose(THREE, [1e6 + 0.5, 1e6 + 2, 1e6 + 9]), THREE, marks=pytest.mark.slow),
        pytest.param(np.choose(THREE, [NOISE - 8, 0.5, NOISE + 8]), THREE, marks=pytest.mark.slow),
    ],
)
def test_such_a_value_gets_its_state(obs, states):
    fit = hf.fit(obs, states.max() + 1)
    assert fit.status == "converged"
    np.testing.assert_array_equal(hf.viterbi(fit.model, obs).path, states)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "gaussian-full", "gaussian-tied"])
def test_a_constant_column_changes_nothing(family):
    x = 2.5 * THREE + NOISE
    alone, beside = hf.fit(x, 3, emission=family), hf.fit(np.c_[np.full(600, 0.5), x], 3, emission=family)
    assert (beside.status, beside.num_parameters) == (alone.status, alone.num_parameters)
    np.testing.assert_allclose(beside.model.transition, alone.model.transition, atol=1e-3)
    np.testing.assert_allclose(beside.model.emission.means[:, 1], alone.model.emission.means, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("states", [2, 3])
def test_the_geysers_mixture_has_no_spike_and_no_dead_component(states):
    table = np.genfromtxt(reference.shared("data/geyser.csv"), delimiter=",", names=True)
    obs = np.c_[table["waiting"], table["duration"]]
    fit = hf.fit(obs, states, emission="gaussian-mixture")
    assert fit.status == "converged"
    assert fit.model.emission.covariances.min() > 0.02**2
    assert (hf.smooth(fit.model, obs).smoothed.sum(0)[:, None] * fit.model.emission.weights).min() > 2
    assert fit.log_likelihood > hf.fit(obs, states).log_likelihood
