"""Keeping compiled programs between commands."""

import os
import warnings
from contextlib import suppress

import platformdirs

_MOST_BYTES = 100_000_000


def use_compilation_cache() -> None:
    """Point JAX, before it is imported, at the user's cache folder. JAX's own variables win."""
    folder = platformdirs.user_cache_path("hmmfix") / "compiled"
    with suppress(OSError):
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            # Whoever can write here can run code as this user.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # JAX then compiles afresh, which is all that a damaged or full cache calls for.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
