"""Keeping compiled programs between commands."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

_MOST_BYTES = 100_000_000


def use_compilation_cache() -> None:
    """Point JAX, before it is imported, at the user's cache folder. JAX's own variables win."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = platformdirs.user_cache_path("hmmfix") / "compiled"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
            _empty_when_damaged(folder)


def _is_private(folder: Path) -> bool:
    """Whoever can write in the cache can run code as this user."""
    found = folder.stat()
    return os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)


def _empty_when_damaged(folder: Path) -> None:
    """JAX warns of a half-written entry and compiles afresh, but never replaces it."""
    show = warnings.showwarning

    def show_or_mend(message: Any, *place: Any) -> None:
        if "persistent compilation cache" not in str(message):
            return show(message, *place)
        with suppress(OSError):
            for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
                entry.unlink(missing_ok=True)

    warnings.showwarning = show_or_mend  # type: ignore[assignment]
