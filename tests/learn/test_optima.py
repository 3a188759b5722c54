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
def test_layers_alone_learn_the_casino():
    casino = hf.processes.casino()
    fit = hf.fit(draw(casino, 0, 256, 128), 2, method="unrolled", polish=False, starts=2)
    assert {record.phase for record in fit.history} == {"start", "unrolled"}
    assert excess_loss(fit.model, casino, draw(casino, 1, 256, 128)) < 0.005


@pytest.mark.slow
def test_an_exact_phase_removes_the_bias_of_layers_on_a_sticky_chain():
    emission = np.random.default_rng(0).dirichlet(np.ones(8), 6)
    truth = hf.HMM(np.full(6, 1 / 6), 0.94 * np.eye(6) + 0.01, emission)
    options = {"layers": 2, "optimizer": optax.adamw(0.05), "starts": 1}
    fit = hf.fit(draw(truth, 0, 256, 128), 6, method="unrolled", **options)
    layered = [record.loss for record in fit.history if record.phase == "unrolled"]
    assert fit.history[-1].phase == "exact"
    assert fit.history[-1].loss < layered[-1] - 0.01
    assert excess_loss(fit.model, truth, draw(truth, 1, 256, 128)) < 0.005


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
