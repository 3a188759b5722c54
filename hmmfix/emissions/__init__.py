"""Emission families: what each state says about an observation. Most files here are one family."""

import importlib
import pkgutil
from typing import Any

from hmmfix.emissions.base import Emission
from hmmfix.emissions.categorical import Categorical
from hmmfix.emissions.product import Product

__all__ = ["Categorical", "Emission", "Product", "as_emission"]

# Importing a family makes its names known to `fit` and to the model file.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def as_emission(given: Any) -> Emission:
    """Return the emission that `HMM` was given. A bare matrix is categorical."""
    return given if isinstance(given, Emission) else Categorical(given)
