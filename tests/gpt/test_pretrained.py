import json

import numpy as np
import pytest
import safetensors.numpy

from hmmfix import gpt
from hmmfix.gpt.pretrained import is_hub_name
from hmmfix.gpt.tokenizers import BytePairs

# From AutoModelForCausalLM and AutoTokenizer of transformers 5.27.1 on PyTorch 2.13.0, in float32.
TEXT = "A transformer is an algorithm to predict the next"
TOKENS = [32, 47385, 318, 281, 11862, 284, 4331, 262, 1306]
POSITIONS, COLUMNS = [0, 4, 8], [0, 262, 11241, 50256]
LOGITS = [
    [-31.1439, -28.8644, -38.2046, -31.0009],
    [-70.1476, -67.0206, -70.9889, -70.6283],
    [-73.2646, -68.9222, -69.3570, -72.8562],
]
CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 4, "n_positions": 4, "vocab_size": 3}


@pytest.mark.slow
def test_distilgpt2_matches_the_transformers_library():
    pytest.importorskip("tokenizers")
    try:
        model = gpt.load("distilbert/distilgpt2")
    except (OSError, ImportError) as error:
        pytest.skip(f"the model cannot be had: {error}")
    assert model.encode(TEXT).tolist() == TOKENS
    assert model.decode(TOKENS) == TEXT
    np.testing.assert_allclose(model.logits(TEXT)[POSITIONS][:, COLUMNS], LOGITS, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "model_type is 'bert'"),
        ({"activation_function": "swish"}, "activation_function is 'swish'"),
        ({}, "lacks 'wpe.weight'"),
    ],
)
def test_a_folder_that_is_not_gpt2_is_refused(tmp_path, change, message):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        gpt.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    safetensors.numpy.save_file({"wte.weight": np.zeros((3, 4), "f4")}, tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        gpt.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=message):
        gpt.load(tmp_path)


def test_an_inner_width_and_another_name_for_gelu(tmp_path):
    rng = np.random.default_rng(0)
    matrices = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 6), "mlp.c_proj": (6, 4)}
    sizes = {f"h.0.{name}": size for name, size in matrices.items()}
    sizes |= {"wte": (3, 4), "wpe": (4, 4), "ln_f": (4,), "h.0.ln_1": (4,), "h.0.ln_2": (4,)}
    weights = {name: rng.normal(size=size).astype("f4") for name, size in sizes.items()}
    stored = {f"{name}.weight": weight for name, weight in weights.items()}
    stored |= {f"{name}.bias": np.zeros(size[-1], "f4") for name, size in sizes.items()}
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    changes = {"n_inner": 6, "activation_function": "gelu_pytorch_tanh"}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    (tmp_path / "tokenizer.json").write_text("{}")

    def norm(x, name):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights[name]

    x = weights["wte"][2].astype(float) + weights["wpe"][0]
    # A lone token attends to itself alone.
    x += norm(x, "h.0.ln_1") @ weights["h.0.attn.c_attn"][:, 8:] @ weights["h.0.attn.c_proj"]
    inner = norm(x, "h.0.ln_2") @ weights["h.0.mlp.c_fc"]
    gelu = inner / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (inner + 0.044715 * inner**3)))
    x += gelu @ weights["h.0.mlp.c_proj"]
    np.testing.assert_allclose(gpt.load(tmp_path).logits([2])[0], weights["wte"] @ norm(x, "ln_f"), atol=1e-5)


def test_a_tokenizers_saved_length_limit_does_not_cut_the_text():
    pytest.importorskip("tokenizers")
    definition = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []},
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    }
    assert BytePairs(json.dumps(definition)).encode("abba") == [0, 1, 1, 0]


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert is_hub_name("openai-community/gpt2")
    assert not any(map(is_hub_name, ["model", "runs/model", "./a/b", "/a/b", "gone/model.safetensors"]))
