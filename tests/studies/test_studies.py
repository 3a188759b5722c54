"""The probes on models, against a Bayes filter written out here."""

import numpy as np
import pytest
from scipy.stats import entropy

import hmmfix as hf
from hmmfix import gpt, studies

MESS3 = hf.processes.mess3()
A, C = np.float64(MESS3.transition), np.float64(MESS3.emission.probs)
TOKENS = np.array([0, 1, 1])


def predicted_beliefs(tokens):
    beliefs = [np.full(3, 1 / 3)]
    for token in tokens:
        joint = beliefs[-1] * C[:, token]
        beliefs.append(joint / joint.sum() @ A)
    return np.array(beliefs[1:])


def test_exact_loss_scores_every_token_but_the_first():
    expected = -np.log(
        [p[token] for p, token in zip(predicted_beliefs(TOKENS[:-1]) @ C, TOKENS[1:], strict=True)]
    )
    assert studies.exact_loss(MESS3, TOKENS[None]) == pytest.approx(expected.mean(), abs=1e-6)


def test_layer_k_of_n_is_exact_on_the_first_k_steps():
    layers, exact = studies.FixedPointLayers(MESS3, layers=3), predicted_beliefs(TOKENS)
    hidden = layers.hidden_states("ABB")
    for k in (1, 2, 3):
        np.testing.assert_allclose(hidden[:k, k], exact[:k], atol=2e-5)
    np.testing.assert_allclose(hidden[:, 2], hf.dual.iterate(MESS3, TOKENS, 2).beliefs, atol=2e-5)
    (lens,) = studies.study_lens(layers, "ABB").values()
    assert lens.kl_by_layer[0] == pytest.approx(entropy(exact @ C, [[1 / 3] * 3], axis=1).mean(), abs=1e-5)


@pytest.mark.slow
def test_both_accounts_are_of_the_same_prediction():
    model = gpt.GPT.untrained(gpt.Architecture(layers=1, heads=2, width=4, context=4), 3)
    readings = studies.study_attention(model, MESS3, TOKENS)
    exact = predicted_beliefs(TOKENS)[-1] @ C
    assert readings.symbol == exact.argmax()
    assert 1 / 3 + readings.contributions.sum() == pytest.approx(exact.max(), abs=2e-5)
    np.testing.assert_allclose(readings.hmm_signals[-1], C[:, readings.symbol])
    sublayer = model.attention_sublayer(TOKENS, 0)
    expected = sublayer.output[-1] @ np.asarray(model.weights["output.weight"])[readings.symbol]
    assert np.sum(sublayer.input * readings.attention_signals) == pytest.approx(expected, rel=1e-4)


def test_an_impossible_text_is_refused():
    with pytest.raises(ValueError, match=r"at \[2\] has probability 0"):
        studies.study_lens(studies.FixedPointLayers(hf.processes.golden_mean()), "100")


def test_a_model_of_other_symbols_is_refused():
    model = gpt.GPT.untrained(gpt.PRESETS["tiny"].architecture, 3, gpt.Characters("xyz"))
    with pytest.raises(ValueError, match="3 tokens but the HMM has 6"):
        studies.study_beliefs(model, hf.processes.casino())
    with pytest.raises(ValueError, match="alphabet is 'xyz'"):
        studies.study_beliefs(model, MESS3)
