"""The transformer's file. A checkpoint is the same file with the state of its training added."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hmmfix import storage
from hmmfix.storage import PathLike

from .config import Architecture, Recipe
from .model import GPT
from .pretrained import is_hub_name, load_gpt2
from .step import optimiser
from .tokenizers import TOKENIZERS

_KIND, _VERSION = "transformer", 1
_OPTIMISER = "optimiser."


@dataclass(frozen=True, eq=False)
class Training:
    """A model and all that is needed to go on training it."""

    model: GPT
    recipe: Recipe
    seed: int
    data_fingerprint: str
    optimiser_state: optax.OptState
    history: list[dict[str, float]]  # A step, a training_loss and a validation_loss at each validation.

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def validation_loss(self) -> float:
        return self.history[-1]["validation_loss"]


def save(path: PathLike, saved: GPT | Training) -> None:
    """Write a model, or a checkpoint that training can resume from."""
    model = saved.model if isinstance(saved, Training) else saved
    arrays = dict(model.weights)
    header: dict[str, Any] = {
        "architecture": asdict(model.architecture),
        "tokenizer": [type(model.tokenizer).__name__, asdict(model.tokenizer)],
    }
    if isinstance(saved, Training):
        arrays |= {f"{_OPTIMISER}{i}": leaf for i, leaf in enumerate(jax.tree.leaves(saved.optimiser_state))}
        header["training"] = {
            "recipe": asdict(saved.recipe),
            "seed": saved.seed,
            "data_fingerprint": saved.data_fingerprint,
            "history": saved.history,
        }
    storage.write(path, _KIND, _VERSION, arrays, header)


def _model(path: PathLike, arrays: dict[str, np.ndarray], header: Any) -> GPT:
    weights = {name: jnp.asarray(array) for name, array in arrays.items() if not name.startswith(_OPTIMISER)}
    try:
        kind, settings = header["tokenizer"]
        return GPT(Architecture(**header["architecture"]), weights, TOKENIZERS[kind](**settings))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged transformer file ({error})") from error


def load(path: PathLike) -> GPT:
    """Read a model file or a checkpoint; or GPT-2, from a folder or by its Hugging Face `owner/name`."""
    if Path(path).is_dir() or is_hub_name(path):
        return load_gpt2(path)
    return _model(path, *storage.read(path, _KIND, _VERSION))


def load_training(path: PathLike) -> Training:
    """Read a checkpoint."""
    arrays, header = storage.read(path, _KIND, _VERSION)
    model = _model(path, arrays, header)
    try:
        about = header["training"]
        recipe = Recipe(**about["recipe"] | {"architecture": model.architecture})
        blanks, layout = jax.tree.flatten(jax.eval_shape(optimiser(recipe).init, model.weights))
        leaves = [jnp.asarray(arrays[f"{_OPTIMISER}{i}"]) for i in range(len(blanks))]
        state = jax.tree.unflatten(layout, leaves)
        return Training(model, recipe, about["seed"], about["data_fingerprint"], state, about["history"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} holds a model but no training state to resume from") from error
