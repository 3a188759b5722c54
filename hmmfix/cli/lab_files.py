"""What the `gpt` and `probe` commands read and write."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .files import refuse_overwriting
from .output import note, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hmmfix.model import HMM
    from hmmfix.studies.subjects import Layered


def is_model_file(name: str) -> bool:
    """Tell a model's file from a text to train on, which may well open with a brace."""
    from hmmfix.storage import is_safetensors

    return is_safetensors(name) or name.lower().endswith(".json")


def is_process(name: str) -> bool:
    """Whether this names one of the built-in HMMs. A file of the same name wins."""
    from hmmfix.processes import NAMED

    return name in NAMED and not Path(name).is_file()


def load_hmm(name: str) -> HMM:
    """Return a named process, or the HMM in a file."""
    import hmmfix as hf
    from hmmfix.processes import NAMED

    if is_process(name):
        return NAMED[name]()
    if not Path(name).exists():
        raise FileNotFoundError(f"{name} is neither a file nor a named process ({', '.join(NAMED)})")
    return hf.load(name)


def load_layered(name: str, layers: int | None) -> Layered:
    """Return a transformer, or an HMM as the layers of its map N."""
    from hmmfix import gpt, studies
    from hmmfix.io.model_file import is_json

    hmm = None
    if is_process(name) or is_json(name):
        hmm = load_hmm(name)
    elif is_model_file(name):
        with suppress(ValueError):  # The transformer's reader says what is wrong with a file that is neither.
            hmm = load_hmm(name)
    if hmm is not None:
        return studies.FixedPointLayers(hmm, layers or studies.FixedPointLayers.layers)
    if layers is not None:
        raise ValueError("--layers is for an HMM: a transformer has the layers that it was trained with")
    return gpt.load(name)


def write_results(
    folder: Path, probe: str, numbers: Any, figures: Mapping[str, Figure], inputs: Iterable[Path | str | None]
) -> None:
    """Write a probe's JSON and figures into a folder."""
    from hmmfix.plots import save_figure
    from hmmfix.storage import atomic

    json_path, images = folder / f"{probe}.json", {folder / f"{name}.png": figures[name] for name in figures}
    refuse_overwriting([json_path, *images], inputs)
    folder.mkdir(parents=True, exist_ok=True)
    with atomic(json_path) as scratch:
        scratch.write_text(json.dumps(plain(numbers)))
    for path, figure in images.items():
        save_figure(figure, path)
    note(f"wrote {', '.join(path.name for path in [json_path, *images])} in {folder}")
