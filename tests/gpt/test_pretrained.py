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
    with pytest.raises(ValueError, match=message):
        gpt.load(tmp_path)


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
