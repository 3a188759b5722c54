"""How models print."""

import jax
import numpy as np
import pytest

import hmmfix as hf

MOVES = [[0.9999999, 1e-7], [0.2, 0.8]]


def words(thing):
    return " ".join(str(thing).split())


def test_a_model_shows_its_parameters_by_state():
    emission = hf.Gaussian([[1e6 + 1, 0], [1e6 + 4, 3]], [4.0, 9.0], tied=True)
    shown = words(hf.HMM([0.5, 0.5], MOVES, emission, state_names=["calm", "wild"]))
    assert "state calm wild initial 0.5 0.5 means[0] 1000001 1000004" in shown
    assert "from calm 0.9999999 1e-07 from wild 0.2 0.8" in shown
    assert "value variances[0] 4 variances[1] 9" in shown  # Shared, though there are as many as states.


def test_users_text_is_inert():
    emission = hf.Categorical([[0.5, 0.5], [0.1, 0.9]], alphabet=["<script>", "\x1b[2J"])
    model = hf.HMM([1, 0], MOVES, emission, state_names=["<b>", "a\nb"])
    html = model._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<b>" not in html
    assert "\x1b" not in html + str(model) and "a\nb" not in str(model)


@pytest.mark.parametrize("states", [40, 1100])
def test_a_large_model_is_short(states):
    rng = np.random.default_rng(0)
    laws = [rng.dirichlet(np.ones(size), states) for size in (states, 50)]
    lines = str(hf.HMM(laws[0][0], *laws)).splitlines()
    assert len(lines) < 25 and max(map(len, lines)) < 140
    assert f"{laws[1][0].argmax()} {laws[1][0].max():.3f}" in "".join(lines)


def test_a_model_prints_inside_a_trace_and_as_a_stack():
    model, shown = hf.processes.casino(), []
    jax.eval_shape(lambda traced: shown.extend([repr(traced), repr(model)]), model)
    assert "(2, 6)" in shown[0] and shown[1] == repr(model)
    assert "(3, 2, 6)" in repr(jax.tree.map(lambda leaf: np.stack([leaf] * 3), model))
    assert "(2, 6)" in repr(jax.eval_shape(lambda: model))


def test_coefficients_are_named():
    moves = hf.LogisticTransition([[0, -2], [-1, 0]], [[[0], [0.5]], [[0.25], [0]]], covariates=["rain"])
    emission = hf.GaussianRegression([0, 1], [[0.3], [0.7]], [1.0, 2.0], lags=1)
    shown = words(hf.HMM([0.5, 0.5], moves, emission))
    assert "slope.lag1 0.3 0.7" in shown and "transition.slope.rain[1->0] 0.25" in shown
