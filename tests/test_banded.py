"""Banded transitions against their dense expansion."""

import jax
import numpy as np
import pytest

import hmmfix as hf
from tests import reference as ref
from tests.test_accuracy import check, every_verb

BAND = np.array([[0, 0.9, 0.1], [0.05, 0.9, 0.05], [0.1, 0.8, 0.1], [0.2, 0.8, 0]])
DENSE = np.diag(BAND[1:, 0], -1) + np.diag(BAND[:, 1]) + np.diag(BAND[:-1, 2], 1)
INITIAL, EMISSION = np.eye(4)[0], np.random.default_rng(0).dirichlet(np.ones(3), 4)
MODEL = hf.HMM(INITIAL, hf.Banded(BAND, (-1, 0, 1)), EMISSION)
OBS = np.random.default_rng(1).integers(-1, 3, 200)


@pytest.mark.parametrize("verbs", [every_verb, pytest.param(jax.jit(every_verb), marks=pytest.mark.slow)])
def test_every_verb_gives_the_dense_answer(verbs):
    np.testing.assert_allclose(MODEL.transition, DENSE, rtol=1e-7)
    check(verbs(MODEL, OBS), INITIAL, DENSE, ref.symbol_logs(EMISSION, OBS))


def test_em_counts_the_moves_in_the_band():
    counts = ref.forward_backward(INITIAL, DENSE, ref.symbol_logs(EMISSION, OBS)).pairs.sum(0)
    ref.assert_probabilities(hf.em_step(MODEL, OBS).model.transition, counts / counts.sum(1, keepdims=True))


@pytest.mark.slow
def test_the_gradient_is_the_dense_one_within_the_band():
    gradient = jax.grad(lambda params: hf.log_likelihood(hf.from_unconstrained(params), OBS))
    banded, dense = (
        gradient(hf.to_unconstrained(m)).transition for m in (MODEL, hf.HMM(INITIAL, DENSE, EMISSION))
    )
    np.testing.assert_allclose(banded[BAND > 0], dense[DENSE > 0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structure", "means"), [("banded", [0, 4, 8, 12]), ("left-to-right", [4, 12, 0, 8])]
)
def test_a_fit_finds_the_order_of_the_states_and_is_saved(structure, means, tmp_path):
    onward = hf.Banded([[0.95, 0.05]] * 3 + [[1, 0]], (0, 1))
    truth = hf.HMM(
        INITIAL, MODEL.dynamics if structure == "banded" else onward, hf.Gaussian(means, np.ones(4))
    )
    obs = list(hf.sample(0, truth, 120, 20).observations)
    fit = hf.fit(obs, 4, structure=structure)
    np.testing.assert_allclose(fit.model.emission.means, means, atol=0.3)
    np.testing.assert_allclose(fit.model.transition, truth.transition, atol=0.08)
    assert fit.num_parameters == 3 + 8 + (6 if structure == "banded" else 3)
    hf.save(tmp_path / "m.json", fit.model)
    assert hf.log_likelihood(hf.load(tmp_path / "m.json"), obs).sum() == pytest.approx(
        fit.log_likelihood, 1e-12
    )


@pytest.mark.parametrize(
    ("band", "offsets", "message"),
    [([[0.5, 0.5], [0.5, 0.5]], (0, 1), r"transition\[1, 1\] is 0.5.*leave"), (BAND, (0, 0, 1), "different")],
)
def test_a_bad_band_is_named(band, offsets, message):
    with pytest.raises(ValueError, match=message):
        hf.Banded(band, offsets)


def left_to_right(d, steps, rng):
    onward = np.diag(np.full(d - 1, min(2 * d / steps, 0.5)), 1)
    return np.eye(d)[0], onward + np.diag(1 - onward.sum(1)), rng.dirichlet(np.ones(3), d)


@pytest.mark.parametrize(
    ("d", "steps"),
    [(5, 5000), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(70, 600), (20, 3000)])],
)
@pytest.mark.parametrize("is_hostile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_zeros_in_a_dense_array_are_found_and_change_no_answer(d, steps, is_hostile, monkeypatch):
    rng = np.random.default_rng(d)
    initial, transition, emission = left_to_right(d, steps, rng)
    model = hf.HMM(initial, transition, emission)
    obs = np.array(hf.sample(0, model, steps).observations)
    if is_hostile:  # Long runs of one symbol leave states beyond float64's range, and bring them back.
        obs = np.repeat(np.tile([2, 0, -1, 1], 2), steps // 8)
    monkeypatch.setattr("hmmfix.kernels.moves.MatrixMoves.__init__", None)
    check(every_verb(model, obs), initial, transition, ref.symbol_logs(emission, obs))


@pytest.mark.slow
def test_em_and_the_gradient_of_a_dense_array_with_zeros_keep_its_shape():
    initial, transition, emission = left_to_right(30, 200, np.random.default_rng(0))
    model = hf.HMM(initial, transition, emission)
    obs, lengths = np.array(hf.sample(0, model, 200, 5).observations), np.array([200, 0, 1, 77, 130])
    logs = (
        ref.symbol_logs(emission, row[:length]) for row, length in zip(obs, lengths, strict=True) if length
    )
    counts = sum(ref.forward_backward(initial, transition, each).pairs.sum(0) for each in logs)
    ref.assert_probabilities(
        hf.em_step(model, obs, lengths).model.transition, counts / counts.sum(1)[:, None]
    )
    gradient = jax.grad(lambda params: hf.log_likelihood(hf.from_unconstrained(params), obs, lengths).sum())
    expected = counts - transition * counts.sum(1)[:, None]
    np.testing.assert_allclose(jax.jit(gradient)(hf.to_unconstrained(model)).transition, expected, atol=1e-4)


@pytest.mark.slow
def test_paths_are_drawn_from_the_posterior():
    obs, expected = OBS[:20], ref.forward_backward(INITIAL, DENSE, ref.symbol_logs(EMISSION, OBS[:20]))
    paths = np.hstack([hf.sample_paths(seed, MODEL, obs, draws=16) for seed in range(400)])
    ref.assert_probabilities((paths[..., None] == np.arange(4)).mean(1), expected.smoothed, 0.025)
