import itertools

import jax
import numpy as np
import pytest

import hmmfix as hf
from tests import reference
from tests.dual import paper

STEPS = 12


def example(kind="dense", d=3, seed=0):
    rng = np.random.default_rng(seed)
    parameters = reference.random_parameters(rng, kind, d, 4)
    return (
        parameters,
        paper.draw(rng, *parameters, STEPS, 0.2),
        rng.dirichlet(np.ones(d), STEPS),
        rng.normal(size=d),
    )


@pytest.mark.parametrize("d", [3, 8])
@pytest.mark.parametrize("kind", ["dense", "sticky", "sparse", "periodic", "left_to_right"])
def test_both_calls_equal_the_literal_definition_for_any_guess(kind, d):
    parameters, z, rho, f = example(kind, d)
    with jax.enable_x64(True):
        model, pi = hf.HMM(*parameters), paper.predicted(*parameters, z)
        mapped, solved = hf.dual.apply_map(model, z, rho), hf.dual.solve_backward(model, z, rho, f)
        reference.assert_probabilities(hf.dual.apply_map(model, z, pi), pi, 1e-12)
    reference.assert_probabilities(mapped, paper.apply_map(*parameters, z, rho), 1e-12)
    for found, expected in zip(solved, paper.backward(*parameters, z, rho, f), strict=True):
        reference.assert_probabilities(found, expected, 1e-12)


def test_signed_guesses_and_steps_without_a_control_follow_the_definition():
    mu, A = np.array([1.0, 0, 0]), example()[0][1]
    C = np.array([[1, 0, 0, 0], [0.2, 0.5, 0.3, 0], [0.1, 0.4, 0.5, 0]])
    z, rho = np.array([0, 1, 0, 3, 2, 1]), np.array([mu, mu, mu, [-0.2, 0.7, 0.5], [1.5, -0.25, -0.25], mu])
    with jax.enable_x64(True):
        found = hf.dual.apply_map(hf.HMM(mu, A, C), z, rho)
    reference.assert_probabilities(found, paper.apply_map(mu, A, C, z, rho), 1e-12)


@pytest.mark.parametrize("rare", [1e-8, 1e-25, 1e-50])
def test_rare_and_nearly_certain_symbols_keep_their_controls_in_float32(rare):
    (mu, A, _), _, rho, f = example()
    C = np.array([[1 - k * rare, k * rare, 0, 0] for k in (1, 3, 9)])
    model, z = hf.HMM(mu, A, C), np.array([0, 1, 1, 0] * 3)
    expected = paper.controls(A, paper.log_events(C, z), np.log([mu, *rho]), f)
    assert abs(expected[-2:]).min() > 1e-3
    reference.assert_probabilities(hf.dual.solve_backward(model, z, rho, f).u, expected, 2e-6)
    pi = paper.predicted(mu, A, C, z)
    reference.assert_probabilities(hf.dual.apply_map(model, z, pi), pi, 2e-6)


def test_a_long_float32_sequence_does_not_drift():
    (mu, A, C), *_ = example()
    A = A * (1 + 1e-7)
    z = np.random.default_rng(0).integers(-1, 4, 4000)
    model, pi = hf.HMM(mu, A, C), paper.predicted(mu, A, C, z)
    reference.assert_probabilities(hf.dual.apply_map(model, z, pi), pi, 2e-6)
    y, u = hf.dual.solve_backward(model, z, pi, C[:, 0])
    assert mu @ y[0] - u.sum() == pytest.approx(pi[-1] @ C[:, 0], abs=2e-6)


def test_wide_batches_ragged_lists_and_traces_agree_with_the_definition():
    parameters, z, rho, f = example(d=8)
    model, lengths = hf.HMM(*parameters), np.arange(64) % (STEPS + 1)
    padding = np.arange(STEPS) >= lengths[:, None]
    obs, guesses = np.where(padding, 99, z), np.where(padding[..., None], np.nan, rho)
    expected = np.where(padding[..., None], 0, paper.apply_map(*parameters, z, rho))
    reference.assert_probabilities(hf.dual.apply_map(model, obs, guesses, lengths), expected)
    mapped = jax.jit(jax.vmap(hf.dual.apply_map, (None, 0, 0, 0)))(model, obs, guesses, lengths)
    reference.assert_probabilities(mapped, expected)

    padded = hf.dual.solve_backward(model, obs, guesses, f, lengths)
    ragged = hf.dual.solve_backward(model, [z[:n] for n in lengths], [rho[:n] for n in lengths], f)
    for row, n in enumerate(lengths[: STEPS + 1]):
        y, u = paper.backward(*parameters, z[:n], rho, f)
        reference.assert_probabilities(padded.y[row], np.pad(y, ((0, STEPS - n), (0, 0))))
        reference.assert_probabilities(padded.u[row], np.pad(u, (0, STEPS - n)))
        reference.assert_probabilities(ragged.y[row], y)


def test_gradients_by_the_guess_and_the_terminal_match_the_definition():
    parameters, z, rho, f = example()
    direction = np.roll(rho, 1, 0) - rho
    with jax.enable_x64(True):
        model = hf.HMM(*parameters)

        def total(rho, f):
            return hf.dual.apply_map(model, z, rho)[-1] @ f + hf.dual.solve_backward(model, z, rho, f).u.sum()

        by_rho, by_f = map(np.asarray, jax.jit(jax.grad(total, (0, 1)))(rho, f))

    def literal(h):
        return parameters[0] @ paper.backward(*parameters, z, rho + h * direction, f + h * f[::-1])[0][0]

    slope = (literal(1e-6) - literal(-1e-6)) / 2e-6
    assert (by_rho * direction).sum() + by_f @ f[::-1] == pytest.approx(slope, abs=1e-8)


def test_bad_input_is_named_or_under_a_trace_gives_nan():
    parameters, z, rho, f = example()
    model, spoiled = hf.HMM(*parameters), np.where(np.arange(STEPS)[:, None] == 5, np.inf, rho)
    for step, value in itertools.product(range(STEPS), (np.inf, np.nan)):
        guess, message = rho.copy(), f"sequence 0, position {step}: beliefs holds {value}"
        guess[step, 1] = value
        with pytest.raises(ValueError, match=message):
            hf.dual.apply_map(model, z, guess)
        with pytest.raises(ValueError, match=message):
            hf.dual.solve_backward(model, z, guess, f)
    with pytest.raises(ValueError, match=r"beliefs must have shape \(12, 3\)"):
        hf.dual.apply_map(model, z, rho[1:])
    with pytest.raises(ValueError, match=r"terminal must have shape \(3,\)"):
        hf.dual.solve_backward(model, z, rho, f[1:])
    with pytest.raises(ValueError, match=r"terminal\[0\] is nan"):
        hf.dual.solve_backward(model, z, rho, f * np.nan)
    found = jax.jit(hf.dual.apply_map)(model, np.stack([z, z, z + 4]), np.stack([rho, spoiled, rho]))
    assert np.isfinite(found[0]).all() and np.isnan(found[1:]).all()


def test_a_wide_ragged_batch_ignores_what_its_padding_holds():
    parameters, z, rho, f = example(d=8)
    lengths = np.arange(40) % (STEPS + 1)
    guesses = np.where((np.arange(STEPS) < lengths[:, None])[..., None], rho, np.nan)
    arguments = (hf.HMM(*parameters), np.tile(z, (40, 1)), guesses)
    mapped, solved = hf.dual.apply_map(*arguments, lengths), hf.dual.solve_backward(*arguments, f, lengths)
    for row in (1, 7, STEPS):
        y, u = paper.backward(*parameters, z[:row], rho[:row], f)
        expected = (paper.apply_map(*parameters, z[:row], rho[:row]), y, u)
        for found, wanted in zip((mapped, *solved), expected, strict=True):
            reference.assert_probabilities(found[row, : len(wanted)], wanted)
            assert not found[row, len(wanted) :].any()
