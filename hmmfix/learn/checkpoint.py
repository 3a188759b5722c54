"""A fit's state, and that state on disk, tied to the data and settings that made it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from hmmfix import engine, storage
from hmmfix.data.batch import Batch
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.problem import Problem

_KIND, _VERSION = "fit checkpoint", 2
_SETTINGS = ("method", "seed", "starts", "stationary", "layers", "polish", "max_iterations", "tolerance")
_SETS = ("candidates", "best_held_out", "layered")


class Record(NamedTuple):
    """The leading start's training loss, in nats an observation; on mini-batches or a subset, an estimate."""

    phase: str
    step: int
    loss: float
    validation_log_likelihood: float | None = None


class State(NamedTuple):
    """All that a fit needs in order to go on."""

    candidates: Candidates | None = None
    loop: int = 0
    step: int = 0
    history: tuple[Record, ...] = ()
    starts: int = 0
    agreed: int = 0
    layered: Candidates | None = None  # What the layers alone reached.
    best_held_out: Candidates | None = None  # The model with the best held-out log-likelihood so far,
    held_out: float = -np.inf  # that log-likelihood,
    setbacks: int = 0  # and for how many steps this loop has not bettered it.


def fingerprint(problem: Problem, validation: Batch | None) -> str:
    """Digest all that the result depends on. An optimiser is known by the steps that it takes."""
    settings, template = problem.settings, problem.template
    arrays = [problem.windows, problem.theta, problem.priors, problem.units, _behaviour(problem)]
    arrays += [group[:2] for group in validation.groups] if validation else []
    alphabets = [family.alphabet for family in template.emission.by_column()]
    facts = [
        [getattr(settings, name) for name in _SETTINGS],
        [template.emission.fit_name(), template.dynamics.fit_name(), settings.start is None],
        sorted(settings.frozen_names),
        [alphabet and (alphabet.labels, alphabet.unknown) for alphabet in alphabets],
        problem.space.parameters.shapes,
    ]
    if template.emission.regressors.width:  # Which coefficients are shared does not show in their shapes.
        facts.append([family.options().get("shared") for family in template.emission.by_column()])
        facts.append([template.emission.regressors])
    digest = hashlib.sha256(repr(facts).encode())
    for array in jax.tree.leaves(arrays):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _behaviour(problem: Problem) -> PyTree:
    if (optimizer := problem.settings.optimizer) is None:
        return None
    params = problem.space.parameters.unpack(np.ones(len(problem.theta), np.float32))
    state = optimizer.init(params)
    try:
        return optimizer.update(params, optimizer.update(params, state, params)[1], params)
    except TypeError:  # A line search takes no step without a loss.
        return state


def write(path: storage.PathLike, key: str, state: State) -> None:
    fields = state._asdict()
    sets = {name: candidates for name in _SETS if (candidates := fields.pop(name)) is not None}
    arrays = {
        f"{name}.{field}": array for name, each in sets.items() for field, array in each._asdict().items()
    }
    storage.write(path, _KIND, _VERSION, arrays, {"key": key, "state": fields})


def foreign(path: storage.PathLike) -> ValueError:
    return ValueError(
        f"{path} is the checkpoint of a fit to other data or with other settings: "
        "remove it, or name another file"
    )


def read(path: storage.PathLike, key: str, problem: Problem) -> tuple[State, np.ndarray | None]:
    """Return the state to go on from. For a file of version 1, return its candidates as starts instead."""
    if not Path(path).exists():
        return State(), None
    arrays, header = storage.read(path, _KIND, _VERSION)
    fields, is_version_1 = header["state"], "theta" in arrays
    if not (_fits_the_data(problem, arrays, fields) if is_version_1 else header["key"] == key):
        raise foreign(path)
    if is_version_1:
        return State(), np.vstack([arrays[name] for name in ("theta", "held_out_theta") if name in arrays])
    for name in _SETS:
        if f"{name}.theta" in arrays:
            fields[name] = Candidates(*(arrays[f"{name}.{field}"] for field in Candidates._fields))
    return State(**fields | {"history": tuple(Record(*record) for record in fields["history"])}), None


def _fits_the_data(problem: Problem, arrays: dict[str, np.ndarray], fields: dict[str, PyTree]) -> bool:
    """Version 1's digest was of that version's own arrays, so its best candidate is scored again instead."""
    if arrays["theta"].shape[1:] != problem.theta.shape:
        return False
    best = arrays["objective"].argmax()
    found = engine.total_log_likelihood(problem.in_users_dtype(arrays["theta"][best]), problem.data)
    # A score on a subset or on mini-batches was only an estimate.
    is_exact = arrays["messages"].shape[2] == problem.windows.count and fields["history"][-1][0] in (
        "search",
        "polish",
    )
    return abs(found - arrays["log_likelihood"][best]) < (0.002 if is_exact else 1) * problem.num_observations
