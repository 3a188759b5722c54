import numpy as np
import pytest

from hmmfix import gpt, probes
from hmmfix.gpt.transformer import weight_shapes


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_signals_reproduce_what_attention_adds_to_the_residual_stream(norm):
    shape, random = (
        gpt.Architecture(layers=2, heads=3, width=12, context=7, norm=norm),
        np.random.default_rng(0),
    )
    weights = {
        name: random.normal(0, 0.5, size).astype("f4") for name, size in weight_shapes(shape, 4).items()
    }
    weights["1.contract.weight"][:] = weights["1.contract.bias"][:] = 0  # Block 1 is then attention alone.
    model, tokens, test = gpt.GPT(shape, weights), [0, 3, 1, 1, 2, 0], random.normal(size=12)
    sublayer = model.attention_sublayer(tokens, 1)
    if norm == "pre":
        hidden = model.hidden_states(tokens)
        np.testing.assert_allclose(sublayer.output, hidden[:, 2] - hidden[:, 1], atol=1e-5)
    for t in range(len(tokens)):
        y = probes.attention_signals(sublayer.attention[:, t], sublayer.value, sublayer.mix, test)
        assert not y[t + 1 :].any()
        expected = (sublayer.output[t] - sublayer.bias) @ test
        assert np.sum(sublayer.input * y) == pytest.approx(expected, abs=1e-5)
