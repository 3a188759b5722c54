"""A family or a kind of transition is one class, and a user's own gets all that a built-in one has."""

import ast
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import hmmfix as hf
from hmmfix.kernels.moves import Moves
from hmmfix.part import Regressors
from tests import reference as ref

RNG = np.random.default_rng(0)
STATES = np.cumsum(RNG.random(400) < 0.05) % 2
INITIAL, STICKY = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
POINTS = RNG.logistic(np.array([500.0, 900.0])[STATES], np.array([30.0, 60.0])[STATES])


def type_tests(source):
    """Yield the names that `isinstance`, `issubclass`, `type(x) is` or `match` compare a type with."""
    for node in ast.walk(ast.parse(source)):
        compared = []
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
            compared = node.args[1:]
        elif isinstance(node, ast.Compare) and "type(" in ast.unparse(node):
            compared = [node]
        elif isinstance(node, ast.MatchClass):
            compared = [node.cls]
        for inner in (inner for each in compared for inner in ast.walk(each)):
            yield getattr(inner, "id", None) or getattr(inner, "attr", None)


@pytest.mark.parametrize(("base", "folder"), [(hf.Emission, "emissions"), (hf.Transition, "transitions")])
def test_nothing_outside_their_folder_tests_the_type_of_a_family_or_a_transition(base, folder):
    names = {cls.__name__ for cls in base.subclasses() if cls.__module__.startswith("hmmfix.")} - {
        base.__name__
    }
    assert names & set(type_tests("isinstance(x, hf.Gamma | int) or type(x) is Banded"))
    sources = [path for path in Path(hf.__file__).parent.rglob("*.py") if path.parent.name != folder]
    assert [
        (path.name, found) for path in sources if (found := names & set(type_tests(path.read_text())))
    ] == []


class Logistic(hf.Emission):
    def __init__(self, centres, log_scales):
        self.centres, self.log_scales = jnp.asarray(centres), jnp.asarray(log_scales)

    @property
    def num_states(self):
        return len(self.centres)

    def log_prob(self, x):
        return jax.scipy.stats.logistic.logpdf(x[:, None], self.centres, jnp.exp(self.log_scales))

    @classmethod
    def from_weights(cls, x, weights):
        centres = x @ weights / weights.sum(0)
        return cls(centres, np.log((weights * abs(x[:, None] - centres)).sum(0) / weights.sum(0)))


def best_by_scipy(model, free):
    """Return how many nats SciPy gains by moving these of the emission's four parameters."""
    given = np.r_[model.emission.centres, model.emission.log_scales].astype(float)

    def loss(moved):
        params = given.copy()
        params[free] = moved
        logs = stats.logistic.logpdf(POINTS[:, None], params[:2], np.exp(params[2:]))
        return -ref.forward_backward(model.initial, model.transition, logs).log_likelihood

    return loss(given[free]) - optimize.minimize(loss, given[free], options={"maxiter": 4}).fun


def test_a_users_family_gets_many_starts_and_is_saved(tmp_path):
    fit = hf.fit(POINTS, 2, emission=Logistic)
    assert (fit.status, fit.method, fit.family, fit.num_parameters) == ("converged", "em", "logistic", 7)
    assert fit.starts_agreed > 1
    np.testing.assert_allclose(fit.model.emission.centres, [500, 900], atol=20)
    assert best_by_scipy(fit.model, [0, 1, 2, 3]) < 1e-3
    for name in ("m.json", "m.safetensors"):
        hf.save(tmp_path / name, fit.model)
        assert hf.log_likelihood(hf.load(tmp_path / name), POINTS) == fit.log_likelihood


def test_a_class_that_is_not_imported_is_named_and_not_imported(tmp_path):
    hf.save(tmp_path / "m.json", hf.HMM(INITIAL, STICKY, Logistic([0.0, 1], [0.0, 0])))
    layout = json.loads((tmp_path / "m.json").read_text())
    layout["emission"] |= {"family": "Zen", "module": "this"}
    (tmp_path / "m.json").write_text(json.dumps(layout))
    with pytest.raises(ValueError, match="class Zen from this: import that class"):
        hf.load(tmp_path / "m.json")


@pytest.mark.parametrize("method", ["em", pytest.param("gradient", marks=pytest.mark.slow)])
def test_any_named_parameter_can_be_frozen(method):
    start = hf.HMM(INITIAL, STICKY, Logistic([450.0, 1000], [1.0, 7]))
    fit = hf.fit(POINTS, 2, start=start, frozen=["centres", "initial"], method=method)
    np.testing.assert_array_equal(fit.model.emission.centres, [450, 1000])
    assert fit.num_parameters == 4
    assert best_by_scipy(fit.model, [2, 3]) < 1e-3


class Waits(hf.Emission):
    num_states = 2

    def __init__(self, initial_log_rates):
        self.initial_log_rates = jnp.asarray(initial_log_rates)

    def log_prob(self, x):
        return self.initial_log_rates[None] - x[:, None] * jnp.exp(self.initial_log_rates)[None]


@pytest.mark.slow
def test_freezing_goes_by_identity_not_by_a_piece_of_a_name():
    waits = np.random.default_rng(2).exponential(np.array([20, 1])[STATES])
    model = hf.fit(waits, 2, start=hf.HMM(INITIAL, STICKY, Waits([-0.5, 0.5])), frozen="initial").model
    weights = hf.smooth(model, waits).smoothed
    np.testing.assert_allclose(
        np.exp(model.emission.initial_log_rates), weights.sum(0) / (waits @ weights), 1e-3
    )
    with pytest.raises(ValueError, match="defines no `from_weights`"):
        hf.fit(waits, 2, emission=Waits)


class Pair(Logistic):
    event_shape = (2,)

    def log_prob(self, x):
        is_seen = ~jnp.isnan(x)[:, None]
        filled = jnp.where(is_seen, x[:, None], 0)
        logs = jax.scipy.stats.logistic.logpdf(filled, self.centres[None], jnp.exp(self.log_scales)[None])
        return jnp.where(is_seen, logs, 0).sum(-1)

    @classmethod
    def from_weights(cls, x, weights):
        return cls(weights.T @ x / weights.sum(0)[:, None], np.tile(np.log(x.std(0)), (weights.shape[1], 1)))


@pytest.mark.slow
def test_partly_missing_vectors_fit_alike_by_column_and_by_a_density_that_leaves_them_out():
    x = np.c_[POINTS, np.random.default_rng(1).logistic(STATES)]
    x[::3, 0], x[::5, 1] = np.nan, np.nan
    by_column, whole = (hf.fit(x, 2, emission=family, starts=4) for family in (Logistic, Pair))
    assert by_column.log_likelihood == pytest.approx(whole.log_likelihood, abs=1e-2)
    parts = by_column.model.emission.parts
    logs = [
        stats.logistic.logpdf(c[:, None], p.centres, np.exp(p.log_scales))
        for c, p in zip(x.T, parts, strict=True)
    ]
    exact = ref.forward_backward(by_column.model.initial, by_column.model.transition, np.nansum(logs, 0))
    ref.assert_log_likelihood(by_column.log_likelihood, exact.log_likelihood, 400)


def test_a_density_that_cannot_leave_out_an_entry_refuses_a_partly_missing_vector():
    class Bits(Waits):
        event_shape = (2,)

        def log_prob(self, x):
            return jnp.where(x == 1, -1.0, -0.5).sum(1, keepdims=True) + self.initial_log_rates[None]

    with pytest.raises(ValueError, match=r"position 1: .* let log_prob leave out"):
        hf.log_likelihood(hf.HMM(INITIAL, STICKY, Bits([0.0, 0])), np.array([[0, 1], [1, np.nan]]))


@pytest.mark.slow
def test_a_family_that_uses_a_bessel_function_has_a_gradient_under_jit():
    class Angles(Waits):
        def log_prob(self, x):
            return jax.scipy.stats.vonmises.logpdf(x[:, None], self.initial_log_rates[None])

    x, kappas = np.array([0.5, 1, 2]), np.array([0.1, 1])

    def exact(kappas):
        return ref.forward_backward(INITIAL, STICKY, stats.vonmises.logpdf(x[:, None], kappas)).log_likelihood

    found = jax.jit(jax.grad(lambda k: hf.log_likelihood(hf.HMM(INITIAL, STICKY, Angles(k)), x)))(kappas)
    np.testing.assert_allclose(found, optimize.approx_fprime(kappas, exact), rtol=1e-4)


class Slopes(hf.Conditional):
    def __init__(self, slopes):
        self.slopes = jnp.asarray(slopes)

    @property
    def num_states(self):
        return len(self.slopes)

    def log_prob(self, x, covariates):
        return jax.scipy.stats.norm.logpdf(x[:, None], covariates @ self.slopes.T)

    @classmethod
    def from_weights(cls, x, weights, covariates):
        return cls(
            np.stack([np.linalg.lstsq(covariates * w[:, None] ** 0.5, x * w**0.5)[0] for w in weights.T])
        )


def test_lags_and_covariates_reach_a_conditional_family_through_blocks():
    rng, slopes = np.random.default_rng(3), np.array([[0.5, -0.2, 1], [0, 0.3, -1]])
    y, z = rng.normal(size=(2, 5000))
    y[700], z[1023] = np.nan, np.nan
    design = np.c_[np.r_[np.nan, y[:-1]], np.r_[np.nan, np.nan, y[:-2]], z]
    exact = ref.forward_backward(
        INITIAL, STICKY, np.nan_to_num(stats.norm.logpdf(y[:, None], design @ slopes.T))
    )
    model = hf.HMM(INITIAL, STICKY, Slopes(slopes).given(["z"], lags=2))
    found = hf.smooth(model, y, covariates={"other": -z, "z": z})
    ref.assert_log_likelihood(found.log_likelihood, exact.log_likelihood, len(y))
    ref.assert_probabilities(found.smoothed, exact.smoothed)
    with pytest.raises(ValueError, match="takes 1 covariates, but none"):
        hf.smooth(model, y)
    with pytest.raises(ValueError, match=r"covariates must have shape \(5000, 1\)"):
        hf.smooth(model, y, covariates=z[1:])


@pytest.mark.slow
def test_a_conditional_family_is_fitted():
    z = np.random.default_rng(4).normal(size=400)
    fit = hf.fit(
        np.array([-3, 4])[STATES] * z + RNG.normal(size=400), 2, emission=Slopes, covariates=z, lags=1
    )
    assert fit.num_observations == 399
    np.testing.assert_allclose(
        sorted(fit.model.emission.slopes.tolist(), key=lambda s: s[1]), [[0, -3], [0, 4]], atol=0.25
    )


class Switching(hf.Transition):
    """Two states, which are left with a probability that is the covariate."""

    num_states, is_constant, regressors = 2, False, Regressors(1)

    def lower_bound(self):
        return np.zeros((2, 2))

    def moves(self, semiring, covariates):
        class ByCovariate(Moves):
            def after(self, t):
                leaving = covariates[t, :, 1, None, None]
                return semiring.from_log(
                    jnp.log(jnp.where(jnp.eye(2, dtype=bool)[None], 1 - leaving, leaving))
                )

        return ByCovariate(semiring)


@pytest.mark.slow
def test_each_sequence_moves_by_its_own_transition_covariates():
    rng, emission = np.random.default_rng(5), np.array([[0.8, 0.2], [0.3, 0.7]])
    obs, z = [rng.integers(2, size=n) for n in (30, 12)], [rng.uniform(0.05, 0.6, n) for n in (30, 12)]
    model = hf.HMM([0.9, 0.1], Switching(), emission)
    found, best = (verb(model, obs, transition_covariates=z) for verb in (hf.smooth, hf.viterbi))
    for row in range(2):
        matrices = np.where(np.eye(2, dtype=bool), 1 - z[row][1:, None, None], z[row][1:, None, None])
        exact = ref.forward_backward([0.9, 0.1], matrices, ref.symbol_logs(emission, obs[row]))
        ref.assert_probabilities(found.smoothed[row], exact.smoothed)
        ref.assert_log_likelihood(best.log_prob[row], exact.best, 30)
    z[1][4] = np.nan
    with pytest.raises(ValueError, match="sequence 1, position 4: transition_covariates"):
        hf.smooth(model, obs, transition_covariates=z)
