import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hmmfix as hf
from hmmfix.kernels import dual
from tests import reference
from tests.dual import paper

LAYERS = 3


def example(kind, d=3, steps=12):
    rng = np.random.default_rng(4)
    parameters = reference.random_parameters(rng, kind, d, 4)
    return parameters, paper.draw(rng, *parameters, steps, 0.1)


def literal_layers(parameters, z, count, guess=None):
    """Return each layer's output before and after the projection."""
    d, raw, projected = len(parameters[0]), [], []
    guess = np.full((len(z), d), 1 / d) if guess is None else guess
    for _ in range(count):
        raw.append(paper.apply_map(*parameters, z, guess))
        guess = raw[-1].clip(0) / raw[-1].clip(0).sum(1, keepdims=True)
        projected.append(guess)
    return np.array(raw), np.array(projected)


@pytest.mark.parametrize(("d", "start"), [(3, "uniform"), (8, "token")])
def test_layers_and_their_diagnostics_follow_the_definition(d, start):
    (mu, A, C), z = parameters, _ = example("sticky", d)
    own = np.exp(reference.symbol_logs(C, z))
    guess = own / own.sum(1, keepdims=True) @ A if start == "token" else None
    raw, projected = literal_layers(parameters, z, LAYERS, guess)
    with jax.enable_x64(True):
        found = hf.dual.iterate(hf.HMM(mu, A, C), z, LAYERS, start=start, kl=True)
    errors, predictions = abs(projected - paper.predicted(*parameters, z)).sum(2).max(1), projected @ C
    kl = (predictions[-1] * np.log(predictions[-1] / predictions)).sum(2).mean(1)
    assert raw.min() < -0.01 and not found.converged
    reference.assert_probabilities(found.beliefs, projected[-1], 1e-12)
    reference.assert_probabilities(found.error_by_layer, errors, 1e-12)
    reference.assert_probabilities(found.removed_by_layer, (-raw).clip(0).sum(2).max(1), 1e-12)
    reference.assert_probabilities(found.kl_by_layer, kl, 1e-12)


@pytest.mark.parametrize("kind", reference.KINDS)
def test_the_error_is_the_true_one_and_each_layer_makes_another_step_exact(kind):
    parameters, z = example(kind, steps=200)
    found, pi = hf.dual.iterate(hf.HMM(*parameters), z, 30), paper.predicted(*parameters, z)
    errors = abs(found.beliefs - pi).sum(1)
    assert errors[:30].max() < 1e-5
    assert found.error_by_layer[-1] == pytest.approx(errors.max(), abs=5e-6)
    assert found.converged == (errors.max() < 1e-5)
    if kind in ("dense", "sticky"):
        assert found.converged == (kind == "dense")


def test_layers_that_have_stopped_moving_but_lost_a_state_have_not_converged():
    model = hf.HMM([0.5, 0.5], np.eye(2), [[0.9, 0.1], [0.1, 0.9]])
    found = hf.dual.iterate(model, [0] * 100 + [1] * 100, 220)
    assert found.error_by_layer[-1] == found.error_by_layer[-2] == pytest.approx(1, abs=1e-5)
    assert not found.converged


def test_no_layers_leave_the_guess_and_judge_it():
    parameters, z = example("dense")
    found = hf.dual.iterate(hf.HMM(*parameters), z, 0)
    assert found.error_by_layer.shape == (0,) and not found.converged
    reference.assert_probabilities(found.beliefs, np.full((12, 3), 1 / 3))
    assert hf.dual.iterate(hf.HMM(np.ones(3) / 3, np.ones((3, 3)) / 3, parameters[2]), z, 0).converged


@pytest.mark.slow
def test_each_row_is_judged_alone_eagerly_and_traced():
    (mu, A, C), z = example("dense")
    C = np.hstack([C, np.zeros((3, 1))])
    model, obs, lengths = hf.HMM(mu, A, C), np.tile(z, (5, 1)), np.array([12, LAYERS, 0, LAYERS, 12])
    obs[1, LAYERS:], obs[3, 1] = 99, 4
    expected = np.tile(literal_layers((mu, A, C), z, LAYERS)[1][-1], (5, 1, 1))
    expected[1, LAYERS:] = expected[2] = expected[3, 1:] = 0
    eager = hf.dual.iterate(model, obs, LAYERS, lengths)
    assert eager.converged.tolist() == [False, True, True, False, False]
    reference.assert_probabilities(eager.beliefs, expected)

    obs[4, 7] = 5
    traced = jax.jit(jax.vmap(lambda z, n: hf.dual.iterate(model, z, LAYERS, n)))(obs, lengths)
    assert traced.converged.tolist() == eager.converged.tolist()
    reference.assert_probabilities(traced.beliefs[:4], expected[:4])
    reference.assert_probabilities(traced.error_by_layer[:4], eager.error_by_layer[:4])
    assert np.isnan(traced.beliefs[4]).all() and np.isnan(traced.error_by_layer[4]).all()


def test_the_gradient_matches_finite_differences_and_at_two_layers_is_not_the_exact_one():
    (mu, A, C), z = example("dense")
    A = (A + 3 * np.eye(3)) / 4
    direction, weights = A[::-1] - A, np.random.default_rng(0).normal(size=(12, 3))

    def loss(h):
        return jnp.sum(hf.dual.iterate(hf.HMM(mu, A + h * direction, C), z, 2).beliefs * weights)

    def slope(beliefs):
        ahead, behind = (beliefs((mu, A + h * direction, C)) for h in (1e-6, -1e-6))
        return np.sum((ahead - behind) * weights) / 2e-6

    with jax.enable_x64(True):
        found = float(jax.jit(jax.grad(loss))(0.0))
    assert found == pytest.approx(slope(lambda moved: literal_layers(moved, z, 2)[1][-1]), rel=1e-7)
    assert found != pytest.approx(slope(lambda moved: paper.predicted(*moved, z)), rel=1e-2)


@jax.jit
@jax.value_and_grad
def layered_loss(logits, z):
    mu, A, C = map(jax.nn.softmax, logits)
    beliefs = dual.layers(dual.Tables.of(mu, A, C), z[:, None], 8)[:, 0]
    return -jnp.mean(jnp.log(jnp.sum(beliefs[:-1] * C.T[z[1:]], 1) + 1e-9))


@pytest.mark.parametrize("kind", reference.KINDS)
def test_the_training_kernel_gives_the_same_layers_and_a_finite_gradient(kind):
    parameters, z = example(kind, steps=200)
    z = np.where(z < 0, 0, z)
    logits = [np.maximum(reference.log(table), -1e9).astype(np.float32) for table in parameters]
    loss, gradient = layered_loss(logits, z)
    assert np.isfinite(loss) and all(np.isfinite(part).all() for part in gradient)
    if kind == "dense":
        beliefs = hf.dual.iterate(hf.HMM(*parameters), z, 8).beliefs
        assert loss == pytest.approx(-np.log((beliefs[:-1] * parameters[2].T[z[1:]]).sum(1)).mean(), abs=1e-5)


@pytest.mark.parametrize("options", [{"layers": -1}, {"layers": 2.0}, {"start": "pi"}, {"tolerance": np.nan}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} .*must be"):
        hf.dual.iterate(hf.processes.casino(), "126", **{"layers": 1} | options)
