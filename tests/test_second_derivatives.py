"""Forward mode and second derivatives, against those of a plain float64 scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import hmmfix as hf

EVERYWHERE, BANDED = np.ones((3, 3)), np.eye(3) + np.eye(3, k=1)
STEPS = 60


def pieces(theta, allowed):
    odds = jnp.exp(theta[0] * (jnp.eye(3) - 1) + theta[1] * jnp.arange(3)) * allowed
    initial = allowed[0] / allowed[0].sum()
    return (
        initial,
        odds / odds.sum(1, keepdims=True),
        theta[2] * jnp.arange(3),
        jnp.exp(theta[3]) * jnp.ones(3),
    )


def ours(theta, y, allowed=EVERYWHERE):
    initial, moves, means, variances = pieces(theta, allowed)
    return hf.log_likelihood(hf.HMM(initial, moves, hf.Gaussian(means, variances)), y)


def plain(theta, y, allowed=EVERYWHERE):
    initial, moves, means, variances = pieces(theta, allowed)

    def step(belief, density):
        joint = belief * density
        return joint / joint.sum() @ moves, jnp.log(joint.sum())

    return jax.lax.scan(step, initial, norm.pdf(y[:, None], means, jnp.sqrt(variances)))[1].sum()


def expected(transform, *arguments):
    with jax.enable_x64(True):
        return np.asarray(transform(plain)(*(np.float64(each) for each in arguments)))


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, 2e-4, 2e-4)


@pytest.fixture(scope="module")
def y():
    rng = np.random.default_rng(0)
    return (np.repeat([0, 1, 2], STEPS // 3) * 2 + rng.normal(size=(2, STEPS))).astype(np.float32)


THETA = np.float32([2, 0.3, 1.8, 0.1])


def test_hessians_of_dense_sticky_and_banded_chains(y):
    hessian = jax.jit(jax.hessian(ours))
    for stickiness, allowed in ((2, EVERYWHERE), (25, EVERYWHERE), (2, BANDED)):
        arguments = (np.float32([stickiness, *THETA[1:]]), y[0], np.float32(allowed))
        assert_close(hessian(*arguments), expected(jax.hessian, *arguments))


def test_forward_mode_without_jit(y):
    direction = np.float32([1, -2, 0.5, 3])
    value, tangent = jax.jvp(lambda theta: ours(theta, y[0]), [THETA], [direction])
    assert_close(value, expected(lambda same: same, THETA, y[0]))
    assert_close(tangent, expected(jax.grad, THETA, y[0]) @ direction)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jacrev(jax.jacfwd(f)),
        lambda f: jax.jacfwd(jax.grad(f), 1),
    ],
    ids=["forward twice", "reverse twice", "reverse over forward", "by the observations"],
)
def test_every_order_of_the_modes(transform, y):
    arguments = (THETA, y[0], np.float32(BANDED))
    assert_close(jax.jit(transform(ours))(*arguments), expected(transform, *arguments))


@pytest.mark.slow
def test_vmap_inside_and_outside_a_hessian(y):
    thetas = np.stack([THETA, THETA / 2])

    def outside(f):
        return jax.vmap(jax.hessian(f))

    def inside(f):
        return jax.hessian(lambda theta, y: jax.vmap(f, (None, 0))(theta, y) @ jnp.array([1.0, 3.0]))

    assert_close(jax.jit(outside(ours))(thetas, y), expected(outside, thetas, y))
    assert_close(jax.jit(inside(ours))(THETA, y), expected(inside, THETA, y))


@pytest.mark.slow
def test_only_the_tangent_of_an_invalid_sequence_is_nan():
    params, obs = hf.to_unconstrained(hf.processes.casino()), jnp.array([[0, 5, 5], [0, 9, 1]])

    @jax.jit
    def tangent(obs):
        return jax.jvp(lambda p: hf.log_likelihood(hf.from_unconstrained(p), obs), [params], [params])[1]

    assert np.isnan(tangent(obs)).tolist() == [False, True]
