"""GPT-2's published weights, from the Hugging Face hub or a folder, without PyTorch."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from hmmfix.extras import import_extra
from hmmfix.storage import PathLike

from .config import Architecture
from .model import GPT
from .tokenizers import BytePairs
from .transformer import weight_shapes

_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# Settings that would change the arithmetic, each with the one value that this transformer has.
_REQUIRED = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
# This transformer's GELU is the approximation by tanh, which has several names. Their "gelu" is exact.
_ACTIVATIONS: dict[str, Literal["gelu", "relu"]] = {
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "relu": "relu",
}
_THEIR_WORDS = {
    "token": "wte",
    "position": "wpe",
    "output": "lm_head",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    "qkv": "attn.c_attn",
    "mix": "attn.c_proj",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
    "gain": "weight",
}


def is_hub_name(name: PathLike) -> bool:
    """Tell `owner/name` from the path of a file, so that a mistyped path does not go to the network."""
    path = Path(name)
    looks_right = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and path.suffix != ".safetensors"
    return bool(looks_right) and not path.parent.exists()


def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub")
    try:
        paths = [Path(hub.hf_hub_download(name, file)) for file in _FILES]
    except Exception as error:  # Its network errors share no narrower base across versions.
        reason = (str(error) or type(error).__name__).splitlines()[0]
        raise OSError(
            f"{name} is not a file or folder, and Hugging Face did not supply it: {reason}"
        ) from error
    return paths[0].parent


def _architecture(config: dict[str, Any]) -> Architecture:
    if config["model_type"] != "gpt2":
        raise ValueError(f"its model_type is {config['model_type']!r}")
    for setting, value in _REQUIRED.items():
        if config.get(setting, value) != value:
            raise ValueError(f"its {setting} is {config[setting]!r}, and only {value!r} is supported")
    if (activation := config.get("activation_function", "gelu_new")) not in _ACTIVATIONS:
        raise ValueError(f"its activation_function is {activation!r}, not one of {', '.join(_ACTIVATIONS)}")
    sizes = (config[name] for name in ("n_layer", "n_head", "n_embd", "n_positions"))
    layers, heads, width, context = sizes
    tied = config.get("tie_word_embeddings", True)
    return Architecture(
        layers,
        heads,
        width,
        context,
        tied=tied,
        activation=_ACTIVATIONS[activation],
        inner=config.get("n_inner"),
    )


def _their_name(name: str) -> str:
    return ".".join(
        f"h.{word}" if word.isdigit() else _THEIR_WORDS.get(word, word) for word in name.split(".")
    )


def load_gpt2(name: PathLike) -> GPT:
    """Return a model of the GPT-2 family, from a folder or by a name such as `openai-community/gpt2`."""
    folder = Path(name) if Path(name).is_dir() else _download(str(name))
    for needed in _FILES:
        if not (folder / needed).is_file():
            raise FileNotFoundError(f"{name} has no {needed}, which a GPT-2 model needs")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        shape = _architecture(config)
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        theirs = {key.removeprefix("transformer."): array for key, array in stored.items()}
        names = weight_shapes(shape, config["vocab_size"])
        weights = {ours: jnp.asarray(np.asarray(theirs[_their_name(ours)], np.float32)) for ours in names}
        return GPT(shape, weights, BytePairs((folder / "tokenizer.json").read_text(encoding="utf-8")))
    except KeyError as error:
        raise ValueError(f"cannot read {name} as GPT-2: it lacks {error}") from error
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {name} as GPT-2: {error}") from error
