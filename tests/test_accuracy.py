"""The accuracy promise in float32 with default settings, on models and data that break scaled filters."""

import json

import jax
import numpy as np
import pytest

import hmmfix as hf
from tests import reference as ref


def every_verb(model, obs, lengths=None):
    return (
        hf.filter(model, obs, lengths),
        hf.smooth(model, obs, lengths, counts=True),
        hf.viterbi(model, obs, lengths),
    )


traced_every_verb = jax.jit(every_verb)


def check(found, initial, transition, logs):
    filtered, smoothed, best = found
    expected = ref.forward_backward(initial, transition, logs)
    ref.assert_log_likelihood(filtered.log_likelihood, expected.log_likelihood, len(logs))
    ref.assert_log_likelihood(smoothed.log_likelihood, expected.log_likelihood, len(logs))
    ref.assert_log_likelihood(best.log_prob, expected.best, len(logs))
    ref.assert_probabilities(filtered.filtered, expected.filtered)
    ref.assert_probabilities(filtered.predicted, expected.filtered @ transition)
    ref.assert_probabilities(smoothed.smoothed, expected.smoothed)
    np.testing.assert_allclose(smoothed.transition_counts, expected.pairs.sum(0), rtol=2e-5, atol=1e-4)
    if expected.best == -np.inf:
        assert (best.path == -1).all()
    else:
        assert ref.path_score(initial, transition, logs, best.path) == pytest.approx(expected.best, abs=1e-4)


@pytest.mark.parametrize("verbs", [every_verb, traced_every_verb], ids=["host", "jit"])
@pytest.mark.parametrize(
    ("d", "steps", "seeds"),
    [(3, 250, 4), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(9, 250, 2), (3, 17_000, 1)])],
)
def test_random_models_match_the_reference(verbs, d, steps, seeds):
    for kind in ref.KINDS:
        for seed in range(seeds):
            rng = np.random.default_rng([seed, d])
            initial, transition, emission = ref.random_parameters(rng, kind, d, 4)
            # Long runs of one symbol leave states far behind, and later runs bring them back.
            obs = np.repeat(rng.integers(-1, 4, steps), rng.choice([1, 1, 1, 90], steps))[:steps]
            found = verbs(hf.HMM(initial, transition, emission), obs)
            check(found, initial, transition, ref.symbol_logs(emission, obs))


@pytest.mark.parametrize("verbs", [every_verb, traced_every_verb], ids=["host", "jit"])
@pytest.mark.parametrize("kind", ["dense", "left_to_right", "tiny"])
@pytest.mark.parametrize("outlier_at", [None, 0, 40])
def test_gaussian_outliers(verbs, kind, outlier_at):
    rng = np.random.default_rng(1)
    initial, transition, _ = ref.random_parameters(rng, kind, 3, 2)
    means, obs = np.array([0, 2**-10, -3]), rng.normal(size=100).astype(np.float32)
    if outlier_at is not None:
        obs[outlier_at] = 1000 if outlier_at else -1000
    found = verbs(hf.HMM(initial, transition, hf.Gaussian(means, np.ones(3))), obs)
    check(found, initial, transition, -((obs[:, None] - means) ** 2 + np.log(2 * np.pi)) / 2)


def test_data_far_from_zero():
    rng = np.random.default_rng(2)
    initial, transition, _ = ref.random_parameters(rng, "dense", 3, 2)
    means = 1e9 + np.array([0.25, 1.5, -1e9])
    obs = rng.choice(means, 100) + rng.normal(size=100)
    model = hf.HMM(initial, transition, hf.Gaussian(means, np.ones(3)))
    logs = -((obs[:, None] - means) ** 2 + np.log(2 * np.pi)) / 2
    np.testing.assert_array_equal(model.emission.means, means)
    check(every_verb(model, obs), initial, transition, logs)
    traced = jax.jit(lambda model: hf.log_likelihood(model, obs))(model)
    ref.assert_log_likelihood(traced, ref.forward_backward(initial, transition, logs).log_likelihood, 100)


EYE, MIXING = np.eye(2), [[0.9, 0.1], [0.2, 0.8]]
SMALL_CASES = {
    "one step": ([0.5, 0.5], MIXING, [[0.8, 0.2], [0.3, 0.7]], [0]),
    "all missing": ([0.5, 0.5], MIXING, [[0.8, 0.2], [0.3, 0.7]], [-1] * 5),
    "certain": ([1, 0], EYE, EYE, [0] * 4),
    "impossible": ([1, 0], EYE, EYE, [0, 1, 0]),
    "forced tiny transition": ([1, 0], [[1, 1e-50], [0, 1]], EYE, [0, 1]),
    "forced tiny start": ([1, 1e-50], MIXING, EYE, [1, 0]),
    "tiny symbol": ([0.5, 0.5], MIXING, [[1, 1e-50], [1, 9e-50]], [0, 1, 1]),
    "revival": ([0.5, 0.5], EYE, [[0.9, 0.1], [0.1, 0.9]], [0] * 100 + [1] * 100),
    "revival past float64": ([0.5, 0.5], EYE, [[0.9, 0.1], [0.1, 0.9]], [0] * 500 + [1] * 500),
    "backward overflow": ([1, 0], EYE, [[0.9, 0.1], [0.1, 0.9]], [1] * 200),
    "one state": ([1], [[1]], [[0.25, 0.75]], [0, 0, 1]),
}


@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_hard_cases(name):
    initial, transition, emission, obs = SMALL_CASES[name]
    found = every_verb(hf.HMM(initial, transition, emission), obs)
    check(found, initial, transition, ref.symbol_logs(emission, obs))


def test_shared_hard_cases():
    for case in json.loads(ref.shared("cases/hard.json").read_text())["cases"]:
        obs = np.concatenate([np.full(count, symbol) for symbol, count in case["runs"]])
        model, expected = hf.HMM(case["initial"], case["transition"], case["emission"]), case["expected"]
        filtered, smoothed, best = every_verb(model, obs)
        ref.assert_log_likelihood(hf.log_likelihood(model, obs), float(expected["log_likelihood"]), len(obs))
        if "last_filtered" in expected:
            ref.assert_probabilities(filtered.filtered[-1], expected["last_filtered"])
            ref.assert_probabilities(smoothed.smoothed[0], expected["first_smoothed"])
            ref.assert_log_likelihood(best.log_prob, expected["viterbi_log_prob"], len(obs))


def test_slow_drift_through_a_long_gap():
    """Each step moves the belief by less than float32's spacing."""
    rate, steps = 2.0**-26, 200_000
    model = hf.HMM([0.75, 0.25], [[1 - rate, rate], [rate, 1 - rate]], EYE)
    expected = np.array([0.75, 0.25]) @ np.linalg.matrix_power([[1, rate], [rate, 1]], steps - 1)
    ref.assert_probabilities(hf.filter(model, np.full(steps, -1)).filtered[-1], expected / expected.sum())


def test_float64_models_stay_float64():
    rng = np.random.default_rng(3)
    initial, transition, emission = ref.random_parameters(rng, "dense", 3, 4)
    obs = rng.integers(4, size=3000)
    with jax.enable_x64(True):
        found = hf.smooth(hf.HMM(initial, transition, emission), obs)
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
    assert found.smoothed.dtype == found.log_likelihood.dtype == np.float64
    ref.assert_probabilities(found.smoothed, expected.smoothed, atol=1e-10)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("d", [pytest.param(3, marks=pytest.mark.slow), 9])
@pytest.mark.slow
def test_a_batch_wide_enough_for_the_other_layout(d):
    for kind in ref.KINDS:
        rng = np.random.default_rng([1, d])
        initial, transition, emission = ref.random_parameters(rng, kind, d, 12 - d)
        obs, lengths = rng.integers(-1, 12 - d, (40, 60)), rng.integers(1, 61, 40)
        model = hf.HMM(initial, transition, emission)
        (filtered, smoothed, best), symbols = every_verb(model, obs, lengths), hf.predict(model, obs, lengths)
        for row, steps in enumerate(lengths[:5]):
            logs = ref.symbol_logs(emission, obs[row, :steps])
            expected = ref.forward_backward(initial, transition, logs)
            ref.assert_log_likelihood(best.log_prob[row], expected.best, steps)
            for found, wanted in [
                (filtered.filtered, expected.filtered),
                (smoothed.smoothed, expected.smoothed),
                (symbols, expected.filtered @ transition @ emission),
            ]:
                ref.assert_probabilities(found[row], np.pad(wanted, [(0, 60 - steps), (0, 0)]))


@pytest.mark.parametrize("steps", [2048, 6000])
def test_the_best_path_survives_a_near_tie_at_every_step(steps):
    rng = np.random.default_rng(2)
    for nudge in (1e-7, 1e-6, 1e-5):
        transition = 1 + nudge * rng.uniform(-1, 1, (3, 3))
        transition /= transition.sum(1, keepdims=True)
        emission = np.array([[1e-20 * (1 + nudge * k), 1] for k in range(3)])
        initial, obs = np.eye(3)[0], np.zeros(steps, int)
        logs, path = (
            ref.symbol_logs(emission, obs),
            hf.viterbi(hf.HMM(initial, transition, emission), obs).path,
        )
        best = ref.forward_backward(initial, transition, logs).best
        assert ref.path_score(initial, transition, logs, path) >= best - 0.01
