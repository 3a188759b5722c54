import itertools

import jax
import numpy as np
import pytest

import hmmfix as hf
from hmmfix.dual import tree
from tests import reference
from tests.dual import paper

STEPS = 3
CASES = ("dense", "sparse", "noiseless", "binary")


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64(True):
        yield


def example(case):
    rng = np.random.default_rng(1)
    mu, A, C = reference.random_parameters(
        rng, case if case == "sparse" else "dense", 3, 3 - (case == "binary")
    )
    return rng, (mu, A, np.eye(3)[[0, 1, 1]] if case == "noiseless" else C)


def encoding(symbols):
    return np.vstack([-np.ones(symbols - 1), np.eye(symbols - 1)])


def all_paths(symbols, steps=STEPS):
    return itertools.product(range(symbols), repeat=steps)


def random_process(rng, symbols, width):
    return [rng.normal(size=(symbols,) * t + (width,)) for t in range(STEPS)]


def random_guesses(rng, symbols):
    return [rng.dirichlet(np.ones(3), (symbols,) * t) for t in range(1, STEPS + 1)]


def estimate(constant, controls, z, symbols):
    return constant - sum(controls[t][z[:t]] @ encoding(symbols)[z[t]] for t in range(len(z)))


def joint_with_last_state(mu, A, C, z):
    paths, weights = reference.enumerate_paths(mu, A, reference.symbol_logs(C, [*z, -1]))
    return np.bincount(paths[:, -1], weights, len(mu))


def moments(C):
    c = C[:, 1:] - C[:, :1]
    ones = np.eye(c.shape[1]) + 1
    return c, np.array(
        [np.diag(row) + first * ones - np.outer(row, row) for row, first in zip(c, C[:, 0], strict=True)]
    )


def test_any_predictor_has_exactly_one_representation():
    rng = np.random.default_rng(0)
    controls = random_process(rng, 4, 3)
    predictor = np.reshape([estimate(0.3, controls, z, 4) for z in all_paths(4)], (4,) * STEPS)
    found = tree.represent(predictor)
    assert found.constant == pytest.approx(0.3)
    for a, b in zip(found.controls, controls, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-13)
    arbitrary = rng.random((4,) * STEPS)
    np.testing.assert_allclose(tree.estimates(*tree.represent(arbitrary))[-1], arbitrary, atol=1e-13)


@pytest.mark.parametrize("case", CASES)
def test_the_solution_obeys_the_equation_and_its_cost_is_the_mean_squared_error(case):
    rng, (mu, A, C) = example(case)
    model, symbols, c = hf.HMM(mu, A, C), C.shape[1], moments(C)[0]
    controls, terminal = random_process(rng, symbols, symbols - 1), rng.normal(size=(symbols,) * STEPS + (3,))
    found, error = tree.solve(model, controls, terminal), 0
    for z in all_paths(symbols):
        for t in range(STEPS):
            u, v = controls[t][z[:t]], found.v[t][z[:t]]
            right = A @ found.y[t + 1][z[: t + 1]] + (c * (u + v)).sum(1) - v @ encoding(symbols)[z[t]]
            np.testing.assert_allclose(found.y[t][z[:t]], right, rtol=0, atol=1e-13)
        joint = joint_with_last_state(mu, A, C, z)
        assert tree.probabilities(model, STEPS)[z] == pytest.approx(joint.sum(), abs=1e-15)
        error += joint @ (terminal[z] - estimate(mu @ found.y[0], controls, z, symbols)) ** 2
    assert tree.cost(model, controls, terminal) == pytest.approx(error, rel=1e-13)


@pytest.mark.parametrize("case", CASES)
def test_the_optimal_control_reproduces_the_filter_and_has_the_least_cost(case):
    rng, (mu, A, C) = example(case)
    model, symbols = hf.HMM(mu, A, C), C.shape[1]
    terminal = rng.normal(size=(symbols,) * STEPS + (3,))
    best = tree.optimal_control(model, STEPS, terminal)
    for t in range(STEPS + 1):
        for z in all_paths(symbols, t):
            if (joint := joint_with_last_state(mu, A, C, z)).sum() > 0:
                assert best.estimates[t][z] == pytest.approx(joint @ best.y[t][z] / joint.sum(), abs=1e-13)
    nearby = [u + 1e-3 * rng.normal(size=u.shape) for u in best.controls]
    assert tree.cost(model, best.controls, terminal) < tree.cost(model, nearby, terminal)


def test_the_control_is_the_papers_formula_with_a_plus_sign():
    rng, (mu, A, C) = example("dense")
    guesses, (c, R) = random_guesses(rng, 3), moments(C)
    found = tree.feedback(hf.HMM(mu, A, C), guesses, rng.normal(size=3))
    for t in range(STEPS - 1):
        for z in all_paths(3, t):
            rho, y, v = [mu, *guesses][t][z], found.y[t][z], found.v[t][z]
            inverse = np.linalg.pinv(np.einsum("x,xij->ij", rho, R))
            first, second = (rho * y) @ (c - rho @ c), np.einsum("x,xij,xj->i", rho, R, v)
            np.testing.assert_allclose(found.controls[t][z], -inverse @ (first + second), rtol=0, atol=1e-13)
            assert abs(found.controls[t][z] + inverse @ (first - second)).max() > 1e-6


def test_noiseless_symbols_need_a_control_although_the_pseudo_inverse_would_give_none():
    _, (mu, A, C) = example("noiseless")
    assert not moments(C)[1].any()
    assert abs(tree.optimal_control(hf.HMM(mu, A, C), 1, [1, 0, 0]).controls[0]).max() > 0.01


def test_with_two_symbols_the_tree_and_the_pathwise_equation_predict_alike():
    rng, (mu, A, C) = example("binary")
    model, f, paths = hf.HMM(mu, A, C), rng.normal(size=3), np.array(list(all_paths(2)))
    pi = np.array([paper.predicted(mu, A, C, z) for z in paths])
    y, u = hf.dual.solve_backward(model, paths, pi, f)
    on_tree = tree.optimal_control(model, STEPS, f).estimates[-1].ravel()
    np.testing.assert_allclose(on_tree, y[:, 0] @ mu - u.sum(1), rtol=0, atol=1e-13)


@pytest.mark.parametrize("case", CASES)
def test_the_general_map_makes_one_more_level_exact_each_time(case):
    rng, (mu, A, C) = example(case)
    model, guesses = hf.HMM(mu, A, C), random_guesses(rng, C.shape[1])
    pi = tree.beliefs(model, STEPS)
    for exact in range(1, STEPS + 1):
        guesses = tree.apply_map(model, guesses)
        errors = [abs(rho - true)[true.any(-1)].max() for rho, true in zip(guesses, pi, strict=True)]
        assert max(errors[:exact]) < 1e-12
        assert exact > 1 or errors[-1] > 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tree.optimal_control(model, 10**9, [0, 1]), "past the limit"),
        (lambda model: tree.beliefs(model, 9), "past the limit"),
        (lambda model: tree.beliefs(model, -1), "steps is -1, but it must be a whole number"),
        (lambda model: tree.solve(model, [np.zeros(6)], [0, 1]), r"controls\[0\] must have shape \(5,\)"),
        (lambda model: tree.cost(model, [np.zeros(5)], [0, np.nan]), r"terminal\[1\] is nan"),
        (lambda model: tree.represent(np.zeros((2, 3))), "a value for each path"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(hf.processes.casino())
