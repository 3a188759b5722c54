import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hmmfix as hf
from hmmfix.dual.loss import surprise
from tests import reference
from tests.dual import families, paper

compiled_surprise = jax.jit(surprise, static_argnums=3)


def literal_nats(case, layers):
    guess = np.full((len(case.x), 3), 1 / 3)
    for _ in range(layers):
        guess = paper.apply_map(case.mu, case.A, *families.as_symbols(case), guess).clip(0)
        guess /= guess.sum(1, keepdims=True)
    return -np.logaddexp.reduce(reference.log(np.vstack([case.mu, guess[:-1]])) + case.logs, 1).sum()


@pytest.mark.parametrize("name", families.NAMES)
def test_the_loss_follows_the_definition(name):
    with jax.enable_x64(True):
        case = families.example(name)
        found = float(hf.layered_loss(case.model, case.x, 2, **case.options)) * case.observed.sum()
    assert found == pytest.approx(literal_nats(case, 2), rel=1e-11)
    assert found != pytest.approx(literal_nats(case, 3), rel=1e-7)


@pytest.mark.parametrize(("name", "x64"), [("categorical", False), ("gaussian", False), ("gaussian", True)])
def test_windows_that_hand_their_state_on_add_up_to_the_uncut_sum(name, x64):
    case, lengths = families.example(name, "sticky"), np.array([12, 6, 0])
    values, total, carried = np.tile(case.x, (3, 1)), 0, np.full((3, 3, 3), np.nan, np.float32)
    with jax.enable_x64(x64):
        whole, end = compiled_surprise(case.model, values, lengths, 2)
        for start in (0, 4, 8):
            window = values[:, start : start + 4], np.clip(lengths - start, 0, 4)
            nats, carried = compiled_surprise(case.model, *window, 2, carried)
            total += np.asarray(nats)
        short = compiled_surprise(case.model, values[:, :6], np.full(3, 6), 2)[1]
    assert whole.dtype == end.dtype == np.float32
    np.testing.assert_allclose(total, whole, rtol=1e-6)
    np.testing.assert_allclose(carried, end, atol=1e-6)
    np.testing.assert_allclose(np.asarray(end)[1], np.asarray(short)[1], atol=1e-6)
    assert total[0] == pytest.approx(literal_nats(case, 2), rel=1e-4) and total[2] == 0


@jax.jit
@jax.value_and_grad
def total_nats(params, values, lengths):
    return surprise(hf.from_unconstrained(params), values, lengths, 4)[0].sum()


@pytest.mark.parametrize("name", ["gaussian", pytest.param("own", marks=pytest.mark.slow)])
def test_the_gradient_is_finite_on_outliers_gaps_padding_and_empty_rows(name):
    for kind in reference.KINDS:
        for outlier in (10, 20, 30, 1e4):
            case = families.example(name, kind, 100, outlier)
            values = np.tile(case.x, (4, 1))
            values[1, 50:], values[3] = np.inf, np.nan
            params = jax.jit(hf.to_unconstrained)(case.model)
            nats, gradient = total_nats(params, values, np.array([100, 50, 0, 100]))
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((nats, gradient))), (kind, outlier)


@pytest.mark.slow
def test_the_gradient_matches_finite_differences():
    with jax.enable_x64(True):
        case = families.example("gaussian")

        def loss(h):
            model = hf.HMM(case.mu, case.A, hf.Gaussian(families.MEANS + h * jnp.arange(3), np.ones(3)))
            return hf.layered_loss(model, case.x, 2)

        assert float(jax.grad(loss)(0.0)) == pytest.approx(float(loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


def test_a_bad_value_is_named_or_under_jit_gives_nan():
    model, obs = hf.processes.casino(), np.array([[0, 1, 2], [1, 5, 6]])
    with pytest.raises(ValueError, match="sequence 1, position 2"):
        hf.layered_loss(model, obs, 2)
    assert np.isnan(jax.jit(hf.layered_loss, static_argnums=2)(model, obs, 2))
    assert np.isnan(compiled_surprise(model, obs, np.array([3, 3]), 2)[0]).tolist() == [False, True]
