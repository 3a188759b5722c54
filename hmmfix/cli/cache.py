"""Keeping compiled programs between commands."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

_MOST_BYTES = 100_000_000


def _own_folder() -> Path:
    return platformdirs.user_cache_path("hmmfix") / "compiled"


def use_compilation_cache() -> None:
    """Point JAX, before it is imported, at the user's cache folder. JAX's own variables win."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = _own_folder()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))


def _is_private(folder: Path) -> bool:
    """Whoever can write in the cache can run code as this user."""
    found = folder.stat()
    return os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)


def mend(warning: str) -> bool:
    """Empty our own cache if this warning is about it: JAX never replaces a half-written entry."""
    folder = _own_folder()
    is_ours = os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(folder)
    if not is_ours or "persistent compilation cache" not in warning:
        return False
    with suppress(OSError):
        for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
            entry.unlink(missing_ok=True)
    return True
