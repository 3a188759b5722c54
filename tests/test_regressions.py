"""Fitted regressions, against statsmodels and against the slope of a float64 likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hmmfix as hf
from tests import reference as ref

RNG = np.random.default_rng(0)
T = 500
STATES = np.cumsum(RNG.random(T) < 0.04) % 2
X = pd.DataFrame(RNG.normal(size=(T, 3)) * [1, 1, 0.3], columns=["u", "v", "exposure"])
ETA = np.array([-0.5, 1.5])[STATES] + np.array([1, -0.6])[STATES] * X.u.to_numpy() + 0.4 * X.v.to_numpy()
INITIAL, STICKY = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]


def odds_of(eta):
    return special.softmax(np.stack([0 * eta, eta, -0.5 * eta], -1), -1)


# For each family: data, options, and the log-densities `[T, d]` of a fitted emission at its predictors.
FAMILIES = {
    "gaussian": (
        RNG.normal(ETA, 0.5 + 0.5 * STATES),
        {},
        lambda y, eta, spread: stats.norm.logpdf(y, eta, spread**0.5),
    ),
    "poisson": (
        RNG.poisson(np.exp(ETA + X.exposure)),
        {"offset": "exposure"},
        lambda y, eta, _: stats.poisson.logpmf(y, np.exp(eta)),
    ),
    "negative-binomial": (
        RNG.negative_binomial(3, 3 / (3 + np.exp(ETA + X.exposure))),
        {"offset": "exposure"},
        lambda y, eta, spread: stats.nbinom.logpmf(y, spread, spread / (spread + np.exp(eta))),
    ),
    "bernoulli": (
        RNG.binomial(1, special.expit(ETA)),
        {},
        lambda y, eta, _: stats.bernoulli.logpmf(y, special.expit(eta)),
    ),
    "binomial": (
        RNG.binomial(7, special.expit(ETA)),
        {"trials": 7},
        lambda y, eta, _: stats.binom.logpmf(y, 7, special.expit(eta)),
    ),
    "categorical": (
        RNG.multinomial(1, odds_of(ETA)).argmax(1),
        {},
        lambda y, eta, _: np.take_along_axis(
            special.log_softmax(np.pad(eta, ((0, 0), (0, 0), (1, 0))), -1), y[..., None], -1
        )[..., 0],
    ),
}


@pytest.mark.parametrize(
    "family",
    [name if name == "gaussian" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_a_fit_with_a_shared_slope_is_a_maximum_of_scipys_likelihood(family, tmp_path):
    y, options, density = FAMILIES[family]
    x = X if "offset" in options else X[["u", "v"]]
    fit = hf.fit(y, 2, emission=family, covariates=x, shared="v", starts=8, **options)
    emission, design = fit.model.emission, np.c_[np.ones(T), X.u, X.v]
    spread = getattr(emission, "sizes", getattr(emission, "covariances", np.ones(2)))

    def exact(coefficients, spread):
        eta = np.moveaxis(coefficients @ design.T + ("offset" in options) * X.exposure.to_numpy(), -1, 0)
        logs = density(y[:, None], eta, spread)
        return ref.forward_backward(fit.model.initial, fit.model.transition, logs).log_likelihood

    best, outputs = exact(emission.coefficients, spread), 1 + (family == "categorical")
    assert fit.status == "converged"
    assert fit.num_parameters == 3 + 5 * outputs + 2 * (family in ("gaussian", "negative-binomial"))
    assert fit.log_likelihood == pytest.approx(best, abs=1e-3)
    np.testing.assert_array_equal(emission.slopes[0, ..., 1], emission.slopes[1, ..., 1])
    for seed in range(3):
        rng = np.random.default_rng(seed)
        nudge, stretch = (
            2e-3 * rng.normal(size=emission.coefficients.shape),
            np.exp(2e-3 * rng.normal(size=2)),
        )
        nudge[1, ..., 2] = nudge[0, ..., 2]
        assert (
            max(exact(emission.coefficients + s * nudge, spread * stretch**s) for s in (1, -1)) < best + 1e-5
        )

    hf.save(tmp_path / "model.json", fit.model)
    loaded = hf.load(tmp_path / "model.json")
    assert loaded.emission.shared == ("v",)
    assert hf.log_likelihood(loaded, y, covariates=X.iloc[:, ::-1]) == pytest.approx(
        fit.log_likelihood, abs=1e-6
    )

    # Under the model that drew them, observations' pseudo-residuals are standard normal.
    drawn = np.asarray(hf.sample(0, loaded, T, covariates=X).observations)
    assert stats.kstest(hf.residuals(loaded, drawn, covariates=X), "norm").pvalue > 0.001


def test_units_and_origins_change_only_their_own_coefficients():
    y, options = FAMILIES["gaussian"][0], {"emission": "gaussian", "shared": "v", "starts": 8}
    plain = hf.fit(y, 2, covariates=X[["u", "v"]], **options)
    moved = hf.fit(y, 2, covariates=pd.DataFrame({"u": X.u + 1e6, "v": 1e-6 * X.v}), **options)
    assert moved.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-4)
    a, b = plain.model.emission, moved.model.emission
    np.testing.assert_allclose(b.slopes * [1, 1e-6], a.slopes, 1e-5)
    np.testing.assert_allclose(b.intercepts + 1e6 * b.slopes[:, 0], a.intercepts, atol=1e-5)


@pytest.mark.slow
def test_one_state_is_statsmodels_glm_with_a_factor():
    formula = pytest.importorskip("statsmodels.formula.api")
    families = pytest.importorskip("statsmodels.api").families
    site = pd.Categorical(RNG.choice(["low", "high", "mid"], T), ["low", "mid", "high", "unseen"])
    x, y = X[["u", "exposure"]].assign(site=site), FAMILIES["poisson"][0]
    model = hf.fit(y, 1, emission="poisson", covariates=x, offset="exposure").model
    table = x.assign(y=y, site=site.remove_unused_categories())
    theirs = formula.glm("y ~ site + u", table, family=families.Poisson(), offset=x.exposure).fit().params
    assert model.emission.terms == ("intercept", "u", "site=mid", "site=high")
    np.testing.assert_allclose(model.emission.coefficients[0], theirs.iloc[[0, 3, 1, 2]], atol=1e-5)
    with pytest.raises(ValueError, match="column 'site': 'moon' is none of the model's levels"):
        hf.log_likelihood(model, y, covariates=x.assign(site="moon"))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [(), ("lags",), ("intercept", "spread")])
def test_a_vector_autoregression_is_a_maximum(shared):
    matrix = np.array([[0.5, 0.2], [-0.3, 0.4]])
    noise = [[[1, 0.6], [0.6, 1]], [[0.3, -0.1], [-0.1, 0.2]]]
    true = hf.GaussianRegression([[0, 0], [2, -1]], [matrix, -matrix], noise, lags=1)
    y = np.asarray(hf.sample(0, hf.HMM(INITIAL, STICKY, true), T).observations) * [1, 100] + [5, 0]
    fit = hf.fit(y, 2, emission="gaussian-full", lags=1, shared=shared, starts=8)
    emission = fit.model.emission

    def exact(coefficients):
        means = coefficients @ np.c_[np.ones(T - 1), y[:-1]].T
        logs = [
            stats.multivariate_normal(cov=c).logpdf(y[1:] - m.T)
            for m, c in zip(means, emission.covariances, strict=True)
        ]
        logs = np.r_[np.zeros((1, 2)), np.transpose(logs)]
        return ref.forward_backward(fit.model.initial, fit.model.transition, logs).log_likelihood

    assert fit.num_parameters == {(): 21, ("lags",): 17, ("intercept", "spread"): 16}[shared]
    assert (fit.num_observations, fit.num_left_out) == (T - 1, 1)
    assert fit.log_likelihood == pytest.approx(best := exact(emission.coefficients), abs=1e-3)
    for place in np.ndindex(2, 3):
        nudge = np.zeros((2, 2, 3))
        nudge[slice(None) if place[1] in emission.shared_terms else 0, *place] = 1e-3
        nudge *= np.outer([1, 100], [1, 1, 0.01])
        assert max(exact(emission.coefficients + nudge), exact(emission.coefficients - nudge)) < best + 1e-5


@pytest.mark.slow
def test_regressions_in_a_product_with_gaps_and_a_plain_column():
    level, count = FAMILIES["gaussian"][0].copy(), FAMILIES["poisson"][0].copy()
    level[::7], count[::11], wait = np.nan, -1, RNG.gamma(2, 1 + STATES)
    y = pd.DataFrame({"level": level, "count": count, "wait": wait})
    asked = {"level": "gaussian", "count": "poisson", "wait": hf.Gamma}
    fit = hf.fit(y, 2, emission=asked, covariates=X[["u"]], starts=8)
    (a, b, c), design = fit.model.emission.parts, np.c_[np.ones(T), X.u]
    logs = np.nan_to_num(stats.norm.logpdf(level[:, None], design @ a.coefficients.T, a.covariances**0.5))
    logs += np.where(
        count[:, None] < 0, 0, stats.poisson.logpmf(count[:, None], np.exp(design @ b.coefficients.T))
    )
    logs += stats.gamma.logpdf(wait[:, None], c.shapes, scale=1 / np.asarray(c.rates))
    exact = ref.forward_backward(fit.model.initial, fit.model.transition, logs)
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-3)
    np.testing.assert_allclose(a.slopes[:, 0], [1, -0.6], atol=0.2)


@pytest.mark.slow
def test_emissions_are_fitted_under_known_varying_transitions():
    leaving = np.where(np.diff(STATES) != 0, 0.6, 0.02)[:, None, None]
    moves, y = np.where(np.eye(2, dtype=bool), 1 - leaving, leaving), RNG.normal(2.0 * STATES, 1)
    y = np.r_[y, y[::-1]]
    moves = np.concatenate([moves, [STICKY], moves[::-1]])
    start = hf.HMM(INITIAL, moves, hf.Gaussian([-1.0, 1], [4.0, 4]))
    fit = hf.fit(y, 2, start=start, frozen="transition")
    emission = fit.model.emission
    logs = stats.norm.logpdf(y[:, None], emission.means, np.sqrt(emission.covariances))
    weights = ref.forward_backward(fit.model.initial, moves, logs).smoothed
    assert (fit.status, fit.num_parameters) == ("converged", 5)
    np.testing.assert_allclose(emission.means, y @ weights / weights.sum(0), atol=1e-3)
    with pytest.raises(ValueError, match='pass frozen="transition"'):
        hf.fit(y, 2, start=start)


def test_validation_checkpoints_and_choice_take_covariates(tmp_path):
    y, x = FAMILIES["gaussian"][0], X[["u", "v"]]
    options = {"emission": "gaussian", "covariates": x, "shared": "v", "starts": 8}
    held_out = {"validation": y[::-1], "validation_covariates": x[::-1], "checkpoint": tmp_path / "kept"}
    fit = hf.fit(y, 2, **options, **held_out)
    scores = [record.validation_log_likelihood for record in fit.history]
    assert max(scores) == pytest.approx(hf.log_likelihood(fit.model, y[::-1], covariates=x[::-1]))
    assert hf.fit(y, 2, **options, **held_out).log_likelihood == fit.log_likelihood
    with pytest.raises(ValueError, match="other settings"):
        hf.fit(y, 2, **options | {"shared": "u"}, **held_out)
    assert hf.choose_states(y, [1, 2], **options).best.model.num_states == 2


@pytest.mark.slow
def test_a_state_that_separates_its_data_is_named():
    u = X.u.to_numpy()
    choice = np.where(STATES == 1, u > 0.2, np.random.default_rng(1).random(T) < 0.4).astype(int)
    y = pd.DataFrame({"level": np.random.default_rng(2).normal(6.0 * STATES), "choice": choice})
    with pytest.warns(UserWarning, match="^state 1 separates its observations by 'u'\\. "):
        fit = hf.fit(y, 2, emission={"level": "gaussian", "choice": "bernoulli"}, covariates=X[["u", "v"]])
    assert (fit.status, fit.converged) == ("separated", False)


@pytest.mark.slow
def test_a_covariate_that_foretells_every_move_is_named():
    rng, leaves = np.random.default_rng(3), np.r_[False, np.diff(STATES) < 0]
    z = {"alarm": np.where(leaves, 2 + rng.random(T), rng.normal(size=T).clip(-3, 1.5))}
    with pytest.warns(UserWarning, match="^state 1 separates its moves by 'alarm'\\. "):
        fit = hf.fit(rng.normal(9.0 * STATES), 2, transition_covariates=z)
    assert (fit.status, fit.converged) == ("separated", False)


def test_one_line_is_not_passed_off_as_two_regimes():
    y = np.random.default_rng(4).normal(X.u + X.v)
    fit = hf.fit(y, 2, emission="gaussian", covariates=X[["u", "v"]], shared="v", starts=8)
    assert fit.status == "no better than one state"


@pytest.mark.slow
def test_a_long_fit_tries_more_starts_only_if_too_few_of_the_first_agree(monkeypatch):
    rng = np.random.default_rng(5)
    x, states = rng.normal(size=9000), np.cumsum(rng.random(9000) < 0.02) % 2
    y = rng.normal(4 * states + x)
    first = hf.fit(y, 2, covariates=x)
    monkeypatch.setattr("hmmfix.learn.tuning.ENOUGH_AGREE", 9)
    both = hf.fit(y, 2, covariates=x)
    assert (first.starts, both.starts) == (8, 32)
    assert first.log_likelihood == pytest.approx(both.log_likelihood, abs=0.002)
