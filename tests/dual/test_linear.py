import itertools

import jax
import numpy as np
import pytest

import hmmfix as hf
from tests import reference
from tests.dual import paper

PATHS = np.array(list(itertools.product(range(3), repeat=5)))


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64(True):
        yield


def regress(mu, A, C, columns):
    """Regress the last symbol on some earlier ones, over all paths. Return the weights and the fit."""
    logs = [reference.forward_backward(mu, A, reference.symbol_logs(C, z)).log_likelihood for z in PATHS]
    weights, indicators = np.exp(logs), np.eye(3)[PATHS]
    design, root = indicators[:, columns].reshape(len(PATHS), -1), np.sqrt(weights)[:, None]
    return weights, design @ np.linalg.lstsq(root * design, root * indicators[:, -1], rcond=1e-12)[0]


@pytest.mark.parametrize("kind", ["dense", "sticky", "sparse", "periodic", "noiseless"])
def test_the_linear_predictor_is_the_least_squares_fit_over_all_paths(kind):
    mu, A, C = reference.random_parameters(
        np.random.default_rng(2), kind.replace("noiseless", "periodic"), 3, 3
    )
    C = np.eye(3) if kind == "noiseless" else C
    model, (weights, fitted) = hf.HMM(mu, A, C), regress(mu, A, C, [0, 1, 2, 3])
    found, possible = hf.dual.wiener(model, 4), weights > 0
    from_weights = found.constant + found.weights[np.arange(4), PATHS[:, :4]].sum(1)
    from_recursion = hf.dual.predict_linear(model, PATHS[:, :4])[:, -1]
    for predictions in (from_weights, from_recursion):
        np.testing.assert_allclose(predictions[possible], fitted[possible], rtol=0, atol=1e-9)
    errors = weights @ (np.eye(3)[PATHS[:, -1]] - fitted) ** 2
    np.testing.assert_allclose(found.mean_squared_error, errors, rtol=0, atol=1e-12)


def test_a_gap_is_left_out_of_the_regression_and_padding_is_ignored():
    mu, A, C = reference.random_parameters(np.random.default_rng(3), "dense", 3, 3)
    obs = np.where(np.arange(5) == 1, -1, PATHS)
    obs[:, 4] = 99
    found = hf.dual.predict_linear(hf.HMM(mu, A, C), obs, np.full(len(obs), 4))
    np.testing.assert_allclose(found[:, 3], regress(mu, A, C, [0, 2, 3])[1], rtol=0, atol=1e-10)
    assert not found[:, 4].any()


def test_long_weights_solve_the_normal_equations_and_lose_to_the_filter():
    mu, A, C = (
        np.array([0.5, 0.5]),
        np.array([[0.95, 0.05], [0.05, 0.95]]),
        np.array([[0.9, 0.1], [0.1, 0.9]]),
    )
    model, steps = hf.HMM(mu, A, C), 500
    lags = abs(np.arange(steps + 1)[:, None] - np.arange(steps + 1))
    covariance = np.where(lags == 0, 0.25, 0.16 * 0.9**lags)
    weights = hf.dual.wiener(model, steps).weights[:, :, 1]
    expected = np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])
    np.testing.assert_allclose(weights[:, 1] - weights[:, 0], expected, rtol=0, atol=1e-12)

    z = paper.draw(np.random.default_rng(0), mu, A, C, 5000)
    exact, linear = paper.predicted(mu, A, C, z) @ C, hf.dual.predict_linear(model, z)
    assert np.mean((exact[:-1, 1] - z[1:]) ** 2) < np.mean((linear[:-1, 1] - z[1:]) ** 2)


def test_refusals():
    with pytest.raises(ValueError, match="position 1: the value is 7"):
        hf.dual.predict_linear(hf.processes.mess3(), [0, 7])
    with pytest.raises(ValueError, match="at most 1,024 symbols"):
        hf.dual.wiener(hf.HMM([1], [[1]], np.full((1, 2048), 1 / 2048)), 3)
    with pytest.raises(ValueError, match="runs in NumPy"):
        jax.jit(lambda obs: hf.dual.predict_linear(hf.processes.mess3(), obs))(np.array([0, 1]))
