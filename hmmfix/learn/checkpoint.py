"""A fit's state on disk, tied to the data and settings that made it."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hmmfix import storage
from hmmfix.batch import Batch
from hmmfix.learn import families
from hmmfix.learn.pool import Pool
from hmmfix.learn.problem import Problem
from hmmfix.learn.result import Record

_KIND, _VERSION = "fit checkpoint", 1
_SETTINGS = ("method", "seed", "starts", "stationary", "layers", "polish", "max_iterations", "tolerance")


def fingerprint(problem: Problem, validation: Batch | None) -> str:
    """Digest all that the result depends on. An optimiser is known by the steps that it takes."""
    settings = problem.settings
    arrays = [problem.windows, problem.theta, problem.extra, problem.units, _behaviour(problem)]
    arrays += [group[:2] for group in validation.groups] if validation else []
    named = [getattr(settings, name) for name in _SETTINGS]
    labels = [getattr(part, "alphabet", None) for part in families.parts(problem.template.emission)]
    labels = [alphabet and (alphabet.labels, alphabet.unknown) for alphabet in labels]
    facts = [
        named,
        sorted(settings.frozen_parts),
        labels,
        problem.space.layout.shapes,
        settings.start is None,
    ]
    digest = hashlib.sha256(repr(facts).encode())
    for array in jax.tree.leaves(arrays):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _behaviour(problem: Problem) -> Any:
    if (optimizer := problem.settings.optimizer) is None:
        return None
    params = problem.space.layout.unpack(np.ones(problem.space.layout.size, np.float32))
    state = optimizer.init(params)
    try:
        return optimizer.update(params, optimizer.update(params, state, params)[1], params)
    except TypeError:  # A line search takes no step without a loss.
        return state


def write(path: storage.PathLike, key: str, state: dict[str, Any]) -> None:
    arrays = state.pop("pool")._asdict()
    if (theta := state.pop("held_out_theta")) is not None:
        arrays["held_out_theta"] = theta
    storage.write(path, _KIND, _VERSION, arrays, {"key": key, "state": state})


def read(path: storage.PathLike, key: str) -> dict[str, Any] | None:
    """Return the state that `write` was given, or None if there is no file yet."""
    if not Path(path).exists():
        return None
    arrays, header = storage.read(path, _KIND, _VERSION)
    if header["key"] != key:
        raise ValueError(
            f"{path} is the checkpoint of a fit to other data or with other settings: "
            "remove it, or name another file"
        )
    history = tuple(Record(*record) for record in header["state"]["history"])
    theta = arrays.pop("held_out_theta", None)
    return header["state"] | {"pool": Pool(**arrays), "held_out_theta": theta, "history": history}
