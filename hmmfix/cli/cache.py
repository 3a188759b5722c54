"""Keeping compiled programs between commands."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

_MOST_BYTES = 100_000_000
_FOLDER = "JAX_COMPILATION_CACHE_DIR"


def use_compilation_cache() -> None:
    """Point JAX, before it is imported, at a private folder of bounded size, or else at none."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    moved = os.environ.pop(_FOLDER, None)
    if moved is not None and (not moved or "://" in moved):
        return  # Turned off, or in a bucket whose size and writers cannot be checked.
    parent = Path(moved).expanduser() if moved else platformdirs.user_cache_path("hmmfix")
    # A moved cache may hold the entries of other programs, which ours must not evict.
    folder = parent / ("hmmfix" if moved else "compiled")
    with suppress(OSError):
        for each in (parent, folder) if moved else (folder,):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(each):
                return
        os.environ[_FOLDER] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))


def _is_private(folder: Path) -> bool:
    """Whoever can write in the cache can run code as this user."""
    found = folder.stat()
    return os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)


def mend(warning: str) -> bool:
    """Empty our own cache if this warning is about it: JAX never replaces a half-written entry."""
    folder = Path(os.environ.get(_FOLDER, ""))
    if "hmmfix" not in folder.parts or "persistent compilation cache" not in warning:
        return False
    with suppress(OSError):
        for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
            entry.unlink(missing_ok=True)
    return True
