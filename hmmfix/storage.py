"""Atomic files, and versioned safetensors for models and checkpoints."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block ends without an error."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)  # A pipe or a device must be written to, not replaced.
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        scratch.touch(mode=target.stat().st_mode & 0o777 if target.exists() else 0o666)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write(path: PathLike, kind: str, version: int, arrays: Mapping[str, Any], header: Any) -> None:
    """Write named arrays and a JSON header as a file of the given kind and format version."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"hmmfix": json.dumps({"kind": kind, "version": version, "header": header})}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, metadata))


def read(path: PathLike, kind: str, version: int) -> tuple[dict[str, np.ndarray], Any]:
    """Return the arrays and header of a file of this kind, refusing damaged, foreign and newer ones."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"no such file: {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if "hmmfix" not in metadata:
                raise ValueError(f"{path} is a safetensors file that hmmfix did not write")
            about = json.loads(metadata["hmmfix"])
            found_kind, found_version, header = about["kind"], int(about["version"]), about["header"]
            arrays = file.get_tensors()
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not an hmmfix {kind} file ({error})") from error
    if found_kind != kind:
        raise ValueError(f"{path} holds a {found_kind}, not a {kind}")
    if found_version > version:
        raise ValueError(
            f"{path} has format version {found_version}, newer than this hmmfix reads ({version}): upgrade"
        )
    return arrays, header
