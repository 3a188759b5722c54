"""The forward pass against a NumPy one written with loops, and generation against whole passes."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import softmax

from hmmfix import gpt
from hmmfix.gpt.dropout import dropout
from hmmfix.gpt.transformer import weight_shapes

SHAPE = gpt.Architecture(layers=2, heads=2, width=8, context=6)
OTHER = replace(SHAPE, positions="sinusoidal", norm="post", tied=True, activation="gelu")
TOKENS = [3, 0, 4, 4, 1]


def rough_model(shape):
    """Every weight is of order 1, so a misplaced bias or gain shows."""
    random = np.random.default_rng(0)
    sizes = weight_shapes(shape, 5)
    return gpt.GPT(shape, {name: random.normal(0, 0.6, size).astype("f4") for name, size in sizes.items()})


def by_loops(model, tokens):
    shape, w = model.architecture, {name: np.float64(value) for name, value in model.weights.items()}
    d, size = shape.width, shape.width // shape.heads

    def norm(name, x, when):
        if shape.norm != when:
            return x
        standard = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None]
        return standard * w[f"{name}.gain"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["token.weight"][tokens]
    for t in range(len(tokens)):
        angles = [(t + 1) / 10000 ** (2 * i / d) for i in range(1, d // 2 + 1)]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        x[t] += w["position.weight"][t] if shape.positions == "learned" else waves
    hidden, attention = [x], np.zeros((shape.layers, shape.heads, len(tokens), len(tokens)))
    for layer in range(shape.layers):
        q, k, v = np.split(linear(f"{layer}.qkv", norm(f"{layer}.attention_norm", x, "pre")), 3, axis=1)
        heads = np.zeros_like(x)
        for h, t in np.ndindex(shape.heads, len(tokens)):
            part = slice(h * size, (h + 1) * size)
            attention[layer, h, t, : t + 1] = softmax(k[: t + 1, part] @ q[t, part] / np.sqrt(size))
            heads[t, part] = attention[layer, h, t] @ v[:, part]
        x = norm(f"{layer}.attention_norm", x + linear(f"{layer}.mix", heads), "post")
        u = linear(f"{layer}.expand", norm(f"{layer}.mlp_norm", x, "pre"))
        gelu = u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))) / 2
        u = gelu if shape.activation == "gelu" else np.maximum(u, 0)
        x = norm(f"{layer}.mlp_norm", x + linear(f"{layer}.contract", u), "post")
        hidden.append(x)
    logits = norm("final_norm", x, "pre") @ w["token.weight" if shape.tied else "output.weight"].T
    return logits, np.stack(hidden, axis=1), attention


@pytest.mark.parametrize("shape", [SHAPE, OTHER])
def test_forward_pass_matches_loops(shape):
    model = rough_model(shape)
    found = model.logits(TOKENS), model.hidden_states(TOKENS), model.attention(TOKENS)
    for ours, expected in zip(found, by_loops(model, TOKENS), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


def test_the_waves_preset_has_the_papers_size():
    sizes = weight_shapes(gpt.PRESETS["waves"].architecture, 65).values()
    assert round(sum(map(np.prod, sizes)) / 1e6, 1) == 3.6


@pytest.mark.parametrize("shape", [SHAPE, OTHER])
def test_generation_matches_whole_passes_inside_and_past_the_context(shape):
    model, random, tokens = rough_model(shape), np.random.default_rng(7), [1]
    for _ in range(40):
        logits = by_loops(model, tokens[-shape.context :])[0][-1]
        tokens.append(int(np.argmax(logits / 0.8 + random.gumbel(size=5))))
    assert len(set(tokens)) > 2
    assert gpt.generate(model, 40, [1], temperature=0.8, seed=7).tolist() == tokens[1:]


def test_top_one_and_zero_temperature_take_the_likeliest():
    model = rough_model(SHAPE)
    likeliest = by_loops(model, TOKENS)[0][-1].argmax()
    for seed in range(10):
        assert gpt.generate(model, 1, TOKENS, temperature=0, seed=seed) == likeliest
        assert gpt.generate(model, 1, TOKENS, temperature=50, top_k=1, seed=seed) == likeliest


def test_dropout_keeps_the_mean_and_its_masks_are_uncorrelated():
    draw = jax.jit(lambda seed: dropout(jax.random.key(seed), 0.2, np.ones(2**18, "f4")))
    first, second = np.asarray(draw(0)), np.asarray(draw(1))
    error = 4 / np.sqrt(first.size)
    assert set(first) == {0, 1.25}
    assert abs(first.mean() - 1) < 0.5 * error
    for other in [second, *(np.roll(first, lag) for lag in (1, 2, 128, 192, 2**16))]:
        assert abs(np.corrcoef(first, other)[0, 1]) < error


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([0, 5]), r"token 5 at \[1\]"),
        (lambda model: model.logits([0] * 7), "context of 6"),
        (lambda model: model.logits(""), "no tokens"),
        (lambda model: model.logits([0.5]), "integers"),
        (lambda model: model.logits("0 x"), "'x' at position 1"),
        (lambda model: replace(model, tokenizer=gpt.Characters("abcde")).logits("abz"), "'z' at position 2"),
        (lambda model: replace(model, architecture=OTHER), "weight final_norm.bias"),
        (lambda model: gpt.generate(model, 3, temperature=-1), "temperature"),
        (lambda model: gpt.generate(model, 3, [[0], [1]]), "one sequence"),
        (lambda model: replace(SHAPE, heads=3), "3 heads"),
        (lambda model: replace(SHAPE, norm="both"), "pre or post"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(rough_model(SHAPE))
