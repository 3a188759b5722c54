import numpy as np
from scipy.special import softmax
from scipy.stats import entropy

from hmmfix import probes


def test_lens_is_the_mean_divergence_from_the_last_layer():
    random = np.random.default_rng(0)
    hidden, readout = random.normal(size=(2, 50, 3, 4)), random.normal(size=(4, 6))
    p = softmax(hidden @ readout, axis=-1)
    found = probes.lens(hidden, lambda states: states @ readout)
    expected = [entropy(p[:, :, -1], p[:, :, layer], axis=-1).mean() for layer in range(3)]
    np.testing.assert_allclose(found.kl_by_layer, expected, atol=1e-12)
    np.testing.assert_allclose(found.next_token, p[-1, -1])


def test_tokens_that_are_ruled_out_give_zero_or_infinity_and_never_nan():
    logits = [[[0, -np.inf, -np.inf], [0, 0, 0], [0, 0, -np.inf]]]
    found = probes.lens(np.zeros((1, 3, 1)), lambda states: logits)
    np.testing.assert_allclose(found.kl_by_layer, [np.inf, np.log(1.5), 0])
    assert found.monotone
