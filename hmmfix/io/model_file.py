"""Saving and loading a model, as safetensors or as JSON."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hmmfix import storage
from hmmfix.io import model_layout
from hmmfix.io.reading import Reading
from hmmfix.model import HMM
from hmmfix.storage import PathLike

KIND = "model"
VERSION = 2


def save(path: PathLike, model: HMM, *, reading: Reading | None = None) -> None:
    """Write a model whole or not at all: as JSON if the name ends in .json, and else as safetensors.

    `reading`, a dataset's attribute of that name, lets the command line read like files with no flags.
    """
    if not isinstance(model, HMM):
        raise TypeError(
            f"save takes a path and then an hmmfix.HMM, such as fit.model, not {type(model).__name__}"
        )
    layout = model_layout.describe(model) | {"dtype": model.dtype.name}
    with jax.enable_x64(True):
        _build(layout)  # A file that would not load must not replace one that does.
    layout["reading"] = reading.given() if reading else {}
    if Path(path).suffix.lower() == ".json":
        text = json.dumps({"version": VERSION, **layout}, indent=1, default=np.ndarray.tolist)
        with storage.atomic(path) as scratch:
            scratch.write_text(text + "\n", "ascii")
    else:
        arrays: dict[str, np.ndarray] = {}
        header = _take_arrays(layout, "", arrays)
        storage.write(path, KIND, VERSION, arrays, header)


def load(path: PathLike) -> HMM:
    """Read a model that `save` wrote, or one written by hand as JSON. No code in a file is ever run."""
    return load_with_reading(path)[0]


def load_with_reading(path: PathLike) -> tuple[HMM, Reading]:
    """Return a model, and how its training data was read."""
    if is_json(path):
        arrays, layout = None, _read_json(path)
    else:
        arrays, layout = storage.read(path, KIND, VERSION)
    try:
        layout = dict(layout if arrays is None else _put_arrays(layout, arrays))
        reading = Reading.of(layout.pop("reading", {}))
        return _build(layout), reading
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is not a valid model: {error}") from error


def is_json(path: PathLike) -> bool:
    """Tell a model in JSON by its name or its opening brace."""
    if not Path(path).is_file() or storage.is_safetensors(path):
        return False
    with open(path, "rb") as file:
        return (
            Path(path).suffix.lower() == ".json" or file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{"
        )


def _read_json(path: PathLike) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError(f"the key {max(keys, key=keys.count)!r} comes twice")
        return dict(pairs)

    try:
        layout = json.loads(Path(path).read_bytes(), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(layout, dict):
        raise ValueError(
            f"{path} is not a model: it must be a JSON object with initial, transition and emission"
        )
    storage.require_version(path, layout.pop("version", VERSION), VERSION)
    layout.pop("comment", None)
    return layout


def _build(layout: dict[str, Any]) -> HMM:
    dtype = layout.get("dtype", "float64")
    if dtype not in ("float32", "float64"):
        raise ValueError(f"dtype is {dtype!r}, but must be float32 or float64")
    with jax.enable_x64(False) if dtype == "float32" else nullcontext():
        return model_layout.build({key: value for key, value in layout.items() if key != "dtype"})


def _take_arrays(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Move each array into `arrays`, under its path, and leave a reference in its place."""
    if isinstance(value, np.ndarray):
        arrays[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {key: _take_arrays(item, f"{name}.{key}".lstrip("."), arrays) for key, item in value.items()}
    if isinstance(value, list):
        return [_take_arrays(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
    return value


def _put_arrays(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"tensor"}:
            return arrays[value["tensor"]]
        return {key: _put_arrays(item, arrays) for key, item in value.items()}
    return [_put_arrays(item, arrays) for item in value] if isinstance(value, list) else value
