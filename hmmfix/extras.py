"""Optional packages, with the mend named when one is absent."""

import importlib
from types import ModuleType


def import_extra(name: str, extra: str = "lab") -> ModuleType:
    """Import a module that an extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this needs {name}: run `pip install '.[{extra}]'` in hmmfix's folder") from error
