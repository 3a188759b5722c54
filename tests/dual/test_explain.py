import jax
import numpy as np
import pytest

import hmmfix as hf
from tests import reference
from tests.dual import paper

STEPS = 2000
TOLERANCES = [(False, 5e-5), (True, 1e-10)]
MIRROR = np.array([[0.9, 0.1, 0, 0], [0.1, 0.9, 0, 0], [0, 0, 0.5, 0.5]])


def example(kind="dense", steps=12, d=3):
    rng = np.random.default_rng(5)
    parameters = reference.random_parameters(rng, kind, d, 4)
    return parameters, paper.draw(rng, *parameters, steps, 0.1)


def assert_explains(found, parameters, z, f, tolerance=2e-5):
    expected = paper.explanation(*parameters[:2], paper.log_events(parameters[2], z), f)
    for name, values in vars(expected).items():
        reference.assert_probabilities(getattr(found, name), values, tolerance)
    total = found.baseline + np.sum(np.asarray(found.contributions, np.float64))
    assert total == pytest.approx(found.probability, abs=tolerance)


@pytest.mark.parametrize(("x64", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("kind", reference.KINDS)
def test_each_term_matches_the_reference_and_they_sum_to_the_prediction(kind, x64, tolerance):
    parameters, z = example(kind, STEPS)
    with jax.enable_x64(x64):
        found = hf.explain(hf.HMM(*parameters), z, 1)
    assert_explains(found, parameters, z, parameters[2][:, 1], tolerance)
    assert not found.contributions[z < 0].any()


def test_the_sum_holds_although_rows_add_up_to_1_only_roughly():
    (mu, A, C), z = example("sticky", STEPS)
    slack = 1 + np.array([[1e-5], [0], [-1e-5]])
    with jax.enable_x64(True):
        found = hf.explain(hf.HMM(mu, A * slack, C * slack), z, state=1)
    assert_explains(found, (mu, A, C), z, np.eye(3)[1], 1e-10)


HARD = {
    "revival": (np.eye(3), MIRROR, [0] * 100 + [1] * 100),
    "revival past float64": (np.eye(3), MIRROR, [0] * 1000 + [1] * 1000),
    "rare symbols": (
        0.7 * np.eye(3) + 0.1,
        [[1, k * 1e-25, k * 1e-50, 0] for k in (1, 3, 9)],
        [0, 1, 2, 0] * 50,
    ),
    "an alternative that only a lost state has": (np.eye(3), [[1, 0, 0, 0], *MIRROR[1:]], [0] * 200),
}


@pytest.mark.parametrize("name", HARD)
def test_terms_that_plain_float32_would_lose(name):
    parameters, z = (np.array([0.5, 0.5, 0]), *map(np.array, HARD[name][:2])), np.array(HARD[name][2])
    found = hf.explain(hf.HMM(*parameters), z, state=0)
    assert abs(found.contributions).max() > 0.01
    assert_explains(found, parameters, z, np.eye(3)[0])


@pytest.mark.parametrize("kind", ["dense", "sticky"])
def test_long_rows_are_explained_from_their_recent_past_only_if_the_rest_has_faded(kind):
    parameters, z = example(kind, 2100)
    lengths, model = [2100, 300], hf.HMM(*parameters)
    found = hf.explain(model, np.stack([z, z]), 2, lengths)
    for row, n in enumerate(lengths):
        one = jax.tree.map(lambda values: values[row], found)  # noqa: B023
        assert_explains(
            one._replace(contributions=one.contributions[:n]), parameters, z[:n], parameters[2][:, 2]
        )
        assert not one.contributions[n:].any()
        logs = reference.symbol_logs(parameters[2], z[:n])
        expected = reference.forward_backward(*parameters[:2], logs).log_likelihood
        reference.assert_log_likelihood(one.log_likelihood, expected, n)
    z[2090] = 7
    with pytest.raises(ValueError, match="sequence 0, position 2090"):
        hf.explain(model, np.stack([z, z]), 2, lengths)


def test_ragged_rows_each_with_their_own_question():
    parameters, z = example(d=8)
    model, rows = hf.HMM(*parameters), [z, z[:0], z[:5]]
    functions = np.random.default_rng(0).normal(size=(3, 8))
    for question, expected in (
        ({"symbol": [3, 0, 1]}, parameters[2].T[[3, 0, 1]]),
        ({"state": [7, 0, 2]}, np.eye(8)[[7, 0, 2]]),
        ({"function": functions}, functions),
    ):
        found = hf.explain(model, rows, **question)
        for row, f in enumerate(expected):
            assert_explains(found._make(field[row] for field in found), parameters, rows[row], f)


def test_under_jit_and_vmap_bad_rows_are_nan_and_impossible_ones_zero():
    parameters = np.array([0.5, 0.5, 0]), np.eye(3), MIRROR
    obs, symbols = np.tile([0] * 100 + [1] * 100, (4, 1)), np.array([1, 1, 1, 4])
    obs[1, 50], obs[2, 50] = 2, 4
    found = jax.jit(jax.vmap(hf.explain, (None, 0, 0)))(hf.HMM(*parameters), obs, symbols)
    assert_explains(
        jax.tree.map(lambda values: np.asarray(values[0]), found), parameters, obs[0], MIRROR[:, 1]
    )
    assert found.log_likelihood[1] == -np.inf
    for values in found[:3]:
        assert not values[1].any() and np.isnan(values[2:]).all()


@pytest.mark.parametrize("state", [None, 1])
def test_each_row_of_the_map_explains_one_position(state):
    parameters, z = example()
    found = hf.explain_each(hf.HMM(*parameters), [z, z[:5]], state=state)
    assert [rows.shape for rows in found.contributions] == [(12, 12), (5, 5)]
    assert not np.triu(found.contributions[0]).any()
    reference.assert_probabilities(found.contributions[1], found.contributions[0][:5, :5])
    for t, own in enumerate(np.exp(reference.symbol_logs(parameters[2], z))):
        row = found._make(
            [found.probability[0][t], found.baseline[0][t], found.contributions[0][t, :t], None]
        )
        assert_explains(row, parameters, z[:t], own if state is None else np.eye(3)[state])


def test_a_map_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="contributions"):
        hf.explain_each(hf.processes.casino(), np.zeros(3_000_000, int))


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({}, "say what to explain"),
        ({"symbol": 1, "state": 0}, "one thing at a time"),
        ({"symbol": 6}, "symbol is 6, but it must be from 0 to 5"),
        ({"symbol": -1}, "symbol is -1"),
        ({"symbol": 1.5}, "symbol must be one integer or label"),
        ({"symbol": [1, 2]}, "one for each of the 1 sequences"),
        ({"symbol": "x"}, "'x' is not in the model's alphabet"),
        ({"state": 2}, "state is 2"),
        ({"function": [1, np.inf]}, r"function\[1\] is inf"),
    ],
)
def test_a_bad_question_is_named(question, message):
    with pytest.raises(ValueError, match=message):
        hf.explain(hf.processes.casino(), "166", **question)


@pytest.mark.slow
def test_a_very_sticky_float32_chain_does_not_drift_from_predict():
    # Neither table's rows sum to 1 once rounded, and the symbols say almost nothing.
    steps, A = 1_000_000, np.array([[1 - 1e-7, 1e-7], [3e-7, 1 - 3e-7]])
    C = np.array([[0.3001, 0.6999], [0.3, 0.7]])
    model, z = hf.HMM([0.5, 0.5], A, C), (np.random.default_rng(0).random(steps) < 0.7).astype(int)
    nu = np.array([0.5, 0.5])
    matrices = C.T[z][:, :, None] * A
    while len(matrices) > 1:
        matrices = np.concatenate([matrices, np.eye(2)[None][: len(matrices) % 2]])
        matrices = matrices[::2] @ matrices[1::2]
        matrices /= matrices.sum((1, 2), keepdims=True)
    expected = (nu @ matrices[0] / (nu @ matrices[0]).sum())[0]
    found = hf.explain(model, z, state=0)
    assert found.probability == pytest.approx(expected, abs=2e-6)
    assert found.baseline + found.contributions.sum(dtype=float) == pytest.approx(expected, abs=2e-6)
    assert hf.explain(model, z, 0).probability == pytest.approx(hf.predict(model, z)[-1, 0], abs=2e-7)
