"""The defaults on data with many local optima, and fitting through the layers."""

import re

import jax
import numpy as np
import optax
import pytest

import hmmfix as hf
from tests import reference


def draw(model, seed, length, batch=None):
    return np.asarray(hf.sample(jax.random.key(seed), model, length, batch).observations)


def excess_loss(model, truth, obs):
    return np.sum(hf.log_likelihood(truth, obs) - hf.log_likelihood(model, obs)) / obs.size


@pytest.mark.slow
def test_phage_lambda_is_segmented():
    genome = "".join(reference.shared("data/lambda_virus.fa").read_text().splitlines()[1:])
    assert hf.fit(genome, 2).log_likelihood >= -66681


@pytest.mark.slow
def test_vowels_share_a_state():
    text = reference.shared("data/pride_and_prejudice.txt").read_text("utf-8-sig")
    model = hf.fit(re.sub("[^a-z]+", " ", text.lower())[:50_000], 2, starts=8).model
    likelier = dict(zip(model.alphabet.labels, np.argmax(model.emission.probs, 0).tolist(), strict=True))
    assert len({likelier[vowel] for vowel in "aeiou"}) == 1
    assert all(likelier[consonant] != likelier["a"] for consonant in "tnsrhld")


@pytest.mark.slow
def test_many_states_learn_a_text_by_mini_batches_and_score_unseen_symbols():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), 4)) + " " for _ in range(6)]
    text = "".join(rng.choice(words, 14_000))
    fit = hf.fit(text, 32, alphabet="abcdefgh z")
    assert fit.method == "stepwise"
    assert -fit.log_likelihood / len(text) < np.log(6) / 5 + 0.1
    assert np.isfinite(hf.log_likelihood(fit.model, "zzz abc"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "emission", [hf.processes.casino().emission, hf.Gaussian([0, 1.5], [1, 3])], ids=type
)
def test_layers_alone_learn_the_model_and_an_idle_optimiser_does_not(emission):
    truth = hf.HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], emission)
    train, held_out = list(draw(truth, 0, 256, 128)), draw(truth, 1, 256, 128)
    rough = (
        hf.Gaussian([-1, 1], [1, 1])
        if emission.alphabet is None
        else [[0.18] * 5 + [0.1], [0.16] * 5 + [0.2]]
    )
    options = {"method": "unrolled", "start": hf.HMM([0.5, 0.5], [[0.6, 0.4], [0.4, 0.6]], rough)}
    fit = hf.fit(train, 2, polish=False, **options)
    assert {record.phase for record in fit.history} == {"start", "unrolled"} and fit.layered_gap == 0
    assert excess_loss(fit.model, truth, held_out) < 0.002
    idle = hf.fit(train, 2, optimizer=optax.sgd(0.0), max_iterations=60, **options)
    assert excess_loss(idle.layered_model, truth, held_out) > 0.02
    assert idle.layered_gap > 0.02 * held_out.size


@pytest.mark.slow
def test_an_exact_phase_removes_the_bias_of_layers_on_a_sticky_chain():
    emission = np.random.default_rng(0).dirichlet(np.ones(8), 6)
    truth = hf.HMM(np.full(6, 1 / 6), 0.94 * np.eye(6) + 0.01, emission)
    train, held_out = draw(truth, 0, 256, 128), draw(truth, 1, 256, 128)
    fit = hf.fit(train, 6, method="unrolled", layers=2)
    assert [record.phase for record in fit.history][-1] == "exact"
    assert fit.layered_gap == pytest.approx(
        fit.log_likelihood - hf.log_likelihood(fit.layered_model, train).sum()
    )
    assert 0.005 < excess_loss(fit.layered_model, truth, held_out) < 0.15
    assert excess_loss(fit.model, truth, held_out) < 0.005


@pytest.mark.slow
def test_windows_carry_the_layers_so_that_cutting_adds_no_bias():
    model = hf.HMM([0.99, 0.01], [[0.999, 0.001], [0.002, 0.998]], [[0.55, 0.45], [0.45, 0.55]])
    obs = np.random.default_rng(0).integers(2, size=3000)
    fit = hf.fit(
        obs, 2, method="unrolled", start=model, optimizer=optax.sgd(0.0), max_iterations=8, polish=False
    )
    losses = [record.loss for record in fit.history if record.phase == "unrolled"]
    assert losses[-1] == pytest.approx(float(hf.layered_loss(model, obs, 8)), abs=1e-6)
    assert abs(losses[0] - losses[-1]) > 2e-5


@pytest.mark.slow
def test_the_layered_loss_and_its_gradient():
    with jax.enable_x64(True):
        model, obs = hf.processes.casino(), [np.array([5, 5, -1, 5, 0, 5, 5, 2]), np.array([1, 5, 5])]
        logs = [reference.symbol_logs(model.emission.probs, row) for row in obs]
        exact = sum(
            reference.forward_backward(model.initial, model.transition, row).log_likelihood for row in logs
        )
        assert hf.layered_loss(model, obs, 8) == pytest.approx(-exact / 10, abs=1e-12)

        loss = jax.jit(lambda params: hf.layered_loss(hf.from_unconstrained(params), obs, 2))
        params, rng = hf.to_unconstrained(model), np.random.default_rng(0)
        assert abs(loss(params) + exact / 10) > 1e-5
        way = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
        ahead, behind = (loss(jax.tree.map(lambda a, b, h=h: a + h * b, params, way)) for h in (1e-5, -1e-5))
        assert float(optax.tree.vdot(jax.grad(loss)(params), way)) == pytest.approx(
            float(ahead - behind) / 2e-5, rel=1e-6
        )
        with pytest.raises(ValueError, match="sequence 1, position 2"):
            hf.layered_loss(model, [obs[0], np.array([1, 5, 6])], 8)
