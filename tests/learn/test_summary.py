"""Standard errors, against a plain likelihood's Hessian and against published figures."""

import copy
import json
import math
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hmmfix as hf
from tests import reference

MOVES = np.array([[0.95, 0.05], [0.1, 0.9]])


def states_of(steps, moves=MOVES, seed=0):
    rng, states = np.random.default_rng(seed), [0]
    for _ in range(steps - 1):
        states.append(rng.choice(len(moves), p=moves[states[-1]]))
    return np.array(states), rng


def forward(initial, moves, densities):
    total, belief = 0.0, np.asarray(initial, float)
    for density in densities:
        joint = belief * density
        total, belief = total + np.log(joint.sum()), joint / joint.sum() @ moves
    return total


def staying(a, b):
    return np.array([[a, 1 - a], [1 - b, b]])


def assert_errors_match(summary, names, log_likelihood, tolerance=0.003):
    """Invert second differences of a likelihood that is written in the natural units themselves."""
    point, errors = np.array([summary[name][1:3] for name in names]).T
    steps = np.diag(errors / 100)

    def curvature(a, b):
        return sum(i * j * log_likelihood(*(point + i * a + j * b)) for i in (1, -1) for j in (1, -1)) / 4

    hessian = np.zeros((len(names),) * 2)
    for i, j in zip(*np.triu_indices(len(names)), strict=True):
        hessian[i, j] = hessian[j, i] = curvature(steps[i], steps[j])
    np.testing.assert_allclose(errors, np.sqrt(np.linalg.inv(-hessian).diagonal()) * errors / 100, tolerance)


STAYS = ["transition[0, 0]", "transition[1, 1]"]


@pytest.fixture(scope="module")
def series():
    states, rng = states_of(600)  # More than one window.
    return 1e6 + 1000 * (2 * states + rng.normal(size=600) * (1 + states / 2))


@pytest.fixture(scope="module")
def fit(series):
    return hf.fit(series, 2)


def test_errors_are_those_of_the_plain_likelihood(fit, series):
    def log_likelihood(a, b, *rest):
        return forward([1, 0], staying(a, b), stats.norm.pdf(series[:, None], rest[:2], np.sqrt(rest[2:])))

    names = [*STAYS, "means[0]", "means[1]", "variances[0]", "variances[1]"]
    assert_errors_match(fit.summary(), names, log_likelihood)
    assert fit.summary()["means[1]"].estimate == pytest.approx(fit.model.emission.means[1], rel=1e-12)


def test_the_initial_law_of_one_sequence_is_on_its_boundary(fit):
    row = fit.summary()["initial[0]"]
    assert row.note == "on the boundary" and math.isnan(row.standard_error) and math.isnan(row.lower)


def test_intervals_follow_the_level_and_keep_their_bounds(fit):
    mean = fit.summary(0.9)["means[0]"]
    assert mean.upper - mean.estimate == pytest.approx(1.644854 * mean.standard_error, rel=1e-5)
    stay = fit.summary(1 - 1e-12)["transition[0, 0]"]
    assert stay.estimate + 7 * stay.standard_error > 1 > stay.upper > stay.estimate
    with pytest.raises(ValueError, match="level is 95"):
        fit.summary(95)


def test_a_summary_is_a_table_and_a_frame(fit):
    summary = fit.summary()
    assert "97.5%" in str(summary) and "<td" in summary._repr_html_()
    frame = summary.to_frame()
    assert frame.loc["means[1]", "standard_error"] == summary["means[1]"].standard_error
    np.testing.assert_allclose(np.sqrt(summary.covariance.diagonal()), frame.standard_error)


def test_a_pickled_fit_keeps_its_summary_but_not_its_data(series):
    fit = hf.fit(series, 2, progress=lambda *_: None)
    with pytest.raises(ValueError, match="before pickling"):
        pickle.loads(pickle.dumps(fit)).summary()
    expected = str(copy.deepcopy(fit).summary())
    assert str(pickle.loads(pickle.dumps(fit)).summary()) == expected


@pytest.mark.slow
def test_frozen_parts_are_fixed_and_a_stationary_start_counts(fit, series):
    summary = hf.fit(series, 2, start=fit.model, frozen=["emission"], stationary=True).summary()
    assert summary["means[0]"].note == "fixed" and summary["initial[0]"].standard_error > 0
    emission = fit.model.emission
    densities = stats.norm.pdf(series[:, None], emission.means, np.sqrt(np.float64(emission.covariances)))

    def log_likelihood(a, b):
        return forward(np.array([1 - b, 1 - a]) / (2 - a - b), staying(a, b), densities)

    assert_errors_match(summary, STAYS, log_likelihood)


@pytest.mark.slow
def test_known_transitions_for_each_step_are_not_listed(fit, series):
    start = hf.HMM([1, 0], np.tile(MOVES, (len(series), 1, 1)), fit.model.emission)
    summary = hf.fit(series, 2, start=start, frozen="transition").summary()
    assert len(summary.rows) < 10
    assert summary["means[0]"].standard_error == pytest.approx(
        fit.summary()["means[0]"].standard_error, rel=0.1
    )


@pytest.mark.slow
def test_a_negative_binomial_at_its_poisson_limit_is_on_the_boundary():
    states, rng = states_of(500)
    summary = hf.fit(rng.poisson(2 + 6 * states), 2, emission="negative-binomial", starts=2).summary()
    assert summary["sizes[0]"].note == summary["sizes[1]"].note == "on the boundary" and not summary.flat


class Logistic(hf.Emission):
    """A user's family, which knows nothing of units."""

    def __init__(self, centres, scale):
        self.centres, self.scale = jnp.asarray(centres), jnp.asarray(scale)

    @property
    def num_states(self):
        return len(self.centres)

    def log_prob(self, x):
        z = (x[:, None] - self.centres) / self.scale
        return -2 * jnp.logaddexp(z / 2, -z / 2) - jnp.log(self.scale)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-5, 1e4])
def test_a_users_family_in_any_units(unit):
    states, rng = states_of(300)
    y = unit * (4 * states + rng.logistic(size=300))
    summary = hf.fit(y, 2, start=hf.HMM([0.5, 0.5], MOVES, Logistic([0.0, 4 * unit], unit))).summary()

    def log_likelihood(a, b, *rest):
        return forward([1, 0], staying(a, b), stats.logistic.pdf(y[:, None], rest[:2], rest[2]))

    assert_errors_match(summary, [*STAYS, "centres[0]", "centres[1]", "scale"], log_likelihood)


class Waits(hf.Emission):
    """A user's family whose coordinates keep its parameters in range."""

    def __init__(self, rates):
        self.rates = {"short": jnp.asarray(rates[0]), "long": jnp.asarray(rates[1])}

    num_states = 2

    def log_prob(self, x):
        rates = jnp.array([self.rates["short"], self.rates["long"]])
        return jnp.log(rates) - rates * x[:, None]

    def to_unconstrained(self):
        return jnp.log(jnp.array([self.rates["short"], self.rates["long"]]))

    def from_unconstrained(self, params):
        return Waits(jnp.exp(params))


@pytest.mark.slow
def test_intervals_keep_to_the_range_of_a_users_coordinates():
    y = np.random.default_rng(0).exponential(np.repeat([0.1, 10], 6))
    row = hf.fit(y, 2, start=hf.HMM([0.5, 0.5], MOVES, Waits([5.0, 0.2]))).summary(0.999)["rates.long"]
    assert row.estimate - 3.29 * row.standard_error < 0 < row.lower


@pytest.mark.slow
def test_a_covariate_that_is_constant_within_a_state_makes_the_fit_flat():
    states, rng = states_of(300)
    x = rng.normal(size=300) * states + 2
    with pytest.warns(UserWarning, match=r"flat along intercept\[0\], slope.x\[0\]"):
        fit = hf.fit(states + x + rng.normal(size=300), 2, covariates={"x": x}, labels=states)
    assert fit.status == "flat" and not fit.converged and fit.message in str(fit)
    assert fit.summary()["slope.x[0]"].note == "not identified"
    assert fit.summary()["slope.x[1]"].standard_error == pytest.approx(states.sum() ** -0.5, rel=0.3)


@pytest.mark.slow
def test_intervals_cover_the_truth():
    """Of 300 intervals, 285 are expected to, give or take 4. benchmarks/coverage.py does more."""
    truth, hits = dict(zip([*STAYS, "rates[0]", "rates[1]"], [0.95, 0.9, 2, 6], strict=True)), 0
    for seed in range(75):
        states, rng = states_of(500, seed=seed)
        summary = hf.fit(rng.poisson(2 + 4 * states), 2, emission="poisson", starts=2).summary()
        hits += sum(summary[name].lower <= value <= summary[name].upper for name, value in truth.items())
    assert 0.92 <= hits / 300 <= 0.98


@pytest.mark.slow
def test_a_chain_that_never_forgets_across_windows():
    y = np.random.default_rng(0).poisson(np.repeat([3.0, 4.0], 700))
    summary = hf.fit(y, 2, emission="poisson", structure="left-to-right").summary()
    stay = next(row.name for row in summary.rows if row.name.startswith("transition[0"))

    def log_likelihood(a, *rates):
        return forward([1, 0], staying(a, 1), stats.poisson.pmf(y[:, None], rates))

    assert_errors_match(summary, [stay, "rates[0]", "rates[1]"], log_likelihood, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"emission": "gaussian-full"},
        {"emission": "gaussian-tied", "lags": 1},
        {"emission": ["poisson", "bernoulli", "categorical"]},
    ],
)
def test_ems_statistics_give_the_errors_that_the_gradient_does(options):
    states, rng = states_of(400)
    if isinstance(options["emission"], list):
        draws = (
            rng.poisson(2 + 4 * states),
            rng.random(400) < 0.2 + states / 2,
            rng.binomial(2, 0.3 + states / 3),
        )
        y = np.column_stack(draws)
    else:
        y = 3 * states[:, None] + rng.normal(size=(400, 2)) @ [[1, 0.5], [0, 1]]
        y[::9, : 1 + ("lags" in options)] = np.nan
    fit = hf.fit(y, 2, **options)
    again = hf.fit(y, 2, start=fit.model, method="gradient")
    found, expected = (each.summary().to_frame().standard_error for each in (fit, again))
    assert found.notna().sum() >= fit.num_parameters
    np.testing.assert_allclose(found, expected, 0.005)


def test_too_many_parameters_are_refused(monkeypatch, series):
    monkeypatch.setattr("hmmfix.learn.uncertainty.standard_errors.MOST_PARAMETERS", 6)
    with pytest.raises(ValueError, match="7 parameters, but a summary takes at most 6"):
        hf.fit(series, 2).summary()


def published(name):
    cases = json.loads(reference.shared("cases/statistical.json").read_text())["cases"]
    case = next(case for case in cases if case["name"].startswith(name))
    return case, pd.read_csv(reference.shared(f"data/{case['file']}"))


def assert_as_published(summary, names, pairs):
    estimates, errors = np.reshape(pairs, (-1, 2)).T
    np.testing.assert_allclose([summary[name].estimate for name in names], estimates, atol=0.003)
    np.testing.assert_allclose([summary[name].standard_error for name in names], errors, 0.03)


@pytest.mark.slow
def test_federal_funds():
    case, data = published("federal funds")
    summary = hf.fit(data.fedfunds.to_numpy(), 2, emission="gaussian-tied", lags=1, stationary=True).summary()
    order = np.argsort([summary[f"intercept[{i}]"].estimate for i in (0, 1)])
    for name, key in (
        ("intercept[{0}]", "intercepts"),
        ("slope.lag1[{0}]", "lag"),
        ("transition[{0}, {0}]", "stay"),
    ):
        assert_as_published(summary, [name.format(state) for state in order], case[key])
    assert_as_published(summary, ["variances"], case["variance"])


@pytest.mark.slow
def test_speed():
    case, data = published("speed, covariate")
    pay = ((data.Pacc - data.Pacc.mean()) / data.Pacc.std()).shift(fill_value=0).to_frame()
    summary = hf.fit(data.rt.to_numpy(), 2, transition_covariates=pay).summary()
    for name in ("means", "deviations"):
        assert_as_published(summary, [f"{name}[0]", f"{name}[1]"], case[name])
    names = [
        f"transition.{term}[{move}]" for move in ("0->1", "1->0") for term in ("intercept", "slope.Pacc")
    ]
    assert_as_published(summary, names, case["leaving"])
