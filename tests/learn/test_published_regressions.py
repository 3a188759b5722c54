"""Default fits reach the optima that Stata, depmixS4 and moveHMM publish."""

import json

import numpy as np
import pytest

import hmmfix as hf
from benchmarks import statistical
from tests import reference

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["regressors, 3 states", "switching variance"])
def test_statas_cases(name):
    pytest.importorskip("statsmodels")
    arguments, optimum = statistical.of_statsmodels()[name]
    assert hf.fit(**{"num_states": 2} | arguments).log_likelihood == pytest.approx(optimum, abs=0.002)


def test_varying_transitions_have_statsmodels_optimum_and_errors():
    regression = pytest.importorskip("statsmodels.tsa.regime_switching.markov_regression")
    y, x, z = statistical.simulated(500)
    tvtp = np.c_[np.ones(len(z)), z]
    theirs = regression.MarkovRegression(y, 2, exog=x, exog_tvtp=tvtp, switching_variance=True).fit()
    fit = hf.fit(y, 2, covariates=x, transition_covariates=z, stationary=True)
    assert fit.log_likelihood == pytest.approx(theirs.llf, abs=0.002)
    errors = [row.standard_error for row in fit.summary().rows if not row.name.startswith("deviations")]
    np.testing.assert_allclose(sorted(errors), sorted(theirs.bse), 0.03)


def test_two_responses_in_three_sequences():
    arguments, optimum = statistical.of_r_packages(reference.shared("data/speed.csv").parent)[
        "speed, two responses"
    ]
    fit = hf.fit(num_states=2, **arguments)
    assert (fit.log_likelihood, fit.num_parameters) == (pytest.approx(optimum, abs=0.002), 11)


def test_elk():
    cases = json.loads(reference.shared("cases/statistical.json").read_text())["cases"]
    case = next(case for case in cases if case["name"] == "elk")
    fit = hf.fit(num_states=2, **statistical.of_r_packages(reference.shared("data/elk.csv").parent)["elk"][0])
    assert fit.log_likelihood > case["log_likelihood_at_least"]
    leaving = fit.model.dynamics.coefficients[[0, 1], [1, 0]]
    np.testing.assert_allclose(leaving, case["leaving"], atol=case["tolerance"])
