"""Kinds of transition: how the state moves from one step to the next. Each file here is one kind."""

import importlib
import pkgutil
from typing import Any

from hmmfix import parameters
from hmmfix.transitions.base import Transition
from hmmfix.transitions.dense import Dense
from hmmfix.transitions.sparse import Sparse
from hmmfix.transitions.varying import Varying

__all__ = ["Dense", "Transition", "as_transition", "structures"]

# Importing a kind makes its names known to `fit` and to the model file.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def as_transition(given: Any, d: int) -> Transition:
    """Return the transition that `HMM` was given, for `d` states."""
    if isinstance(given, Transition):
        return given
    if hasattr(given, "tocoo"):  # Importing SciPy to ask it would take longer than a small call.
        return Sparse(given)
    array = parameters.as_real("transition", given)
    if array.ndim > 3 or array.shape[-2:] != (d, d):
        raise ValueError(
            f"initial has {d} states, so transition must have shape ({d}, {d}) or (steps, {d}, {d}), "
            f"not {array.shape}"
        )
    return Dense(array) if array.ndim == 2 else Varying(array)


def structures(with_covariates: bool) -> dict[str, type[Transition]]:
    """Return the kinds that `fit` can be asked for, by name."""
    kinds = [kind for kind in Transition.subclasses() if kind.takes_covariates == with_covariates]
    return {name: kind for kind in kinds for name in kind.fit_names}
