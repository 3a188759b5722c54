"""Atomic files, and versioned safetensors for models and checkpoints."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

PathLike = str | os.PathLike[str]


def _is_device(path: PathLike) -> bool:
    """A pipe or a device must be written to, not replaced."""
    return Path(path).exists() and not Path(path).is_file()


def require_writable(path: PathLike) -> None:
    """Raise the error that writing `path` would end in, so that it can come before long work."""
    folder = Path(path).resolve().parent
    if Path(path).is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if Path(path).exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    if not _is_device(path) and not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
    if not _is_device(path) and not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is read-only")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block ends without an error."""
    require_writable(path)
    if _is_device(path):
        yield Path(path)
        return
    target = Path(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name[-50:]}")
    try:
        scratch.touch(mode=target.stat().st_mode & 0o777 if target.exists() else 0o666)
        # The umask has trimmed that mode. Some file systems have no modes to set.
        with suppress(OSError):
            shutil.copymode(target, scratch)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def free_names(path: Path) -> Iterator[Path]:
    """Yield those of name.ext, name-2.ext, name-3.ext and so on that no file has."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return (name for name in chain([path], numbered) if not os.path.lexists(name))


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield the first of `free_names`, created empty so that no other process can take it too."""
    for name in free_names(path):
        with suppress(FileExistsError):
            name.touch(exist_ok=False)
            break
    try:
        yield name
    except BaseException:
        name.unlink(missing_ok=True)
        raise


def write(path: PathLike, kind: str, version: int, arrays: Mapping[str, Any], header: Any) -> None:
    """Write named arrays and a JSON header as a file of the given kind and format version."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    about = json.dumps({"kind": kind, "version": version, "header": header})
    metadata = {"hmmfix": about, "crc32": _checksum(about, tensors)}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, metadata))


def _checksum(about: str, tensors: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(about.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def is_safetensors(path: PathLike) -> bool:
    """Tell a safetensors file, which opens with the length of a JSON header, from any other."""
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def require_version(path: PathLike, found: Any, version: int) -> None:
    """Refuse a file whose format is newer than `version`."""
    if not isinstance(found, int) or found < 1:
        raise ValueError(
            f"{path} gives its format version as {found!r}, but it must be a whole number from 1"
        )
    if found > version:
        raise ValueError(
            f"{path} has format version {found}, newer than this hmmfix reads ({version}): upgrade"
        )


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
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not an hmmfix {kind} file ({error})") from error
    if found_kind != kind:
        raise ValueError(f"{path} holds a {found_kind}, not a {kind}")
    require_version(path, found_version, version)
    if "crc32" in metadata and metadata["crc32"] != _checksum(metadata["hmmfix"], arrays):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return arrays, header
