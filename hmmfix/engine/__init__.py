"""Running a verb over a batch: the one place that decides between the host and a staged program."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hmmfix import backend, memory
from hmmfix.data import covariates as regressors
from hmmfix.data.arrays import AnyArray
from hmmfix.data.batch import Batch, Group
from hmmfix.data.layout import as_batch
from hmmfix.engine import autodiff, device, mesh, strategy
from hmmfix.engine.executor import TileFunction
from hmmfix.engine.host import Host
from hmmfix.engine.statistics import Statistics
from hmmfix.engine.tile import Result, Rows, Verb
from hmmfix.engine.verbs import Score
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_HOST = Host()
_solve_staged = jax.jit(autodiff.solve_staged, static_argnums=0)


class Answer(NamedTuple):
    """A verb's result for each group of a batch, to be read in the shape of the user's input."""

    batch: Batch
    results: list[Result]
    dtype: np.dtype
    ready: device.Ready | None = None

    @property
    def log_likelihood(self) -> PyTree:
        if self.ready and self.batch.wants_jax and self.batch.form != "list":
            return self.ready.of_first if self.batch.form == "one" else self.ready.of_rows
        return self._totals(*[result.log_likelihood for result in self.results])

    @property
    def by_step(self) -> PyTree:
        return jax.tree.map(lambda *parts: self.batch.per_step(parts), *[r.by_step for r in self.results])

    @property
    def by_row(self) -> PyTree:
        return jax.tree.map(self._totals, *[result.by_row for result in self.results])

    def _totals(self, *parts: AnyArray) -> PyTree:
        """Sums stay float64 for NumPy's users: float32 would round a genome's by many nats."""
        if self.batch.wants_jax:
            parts = tuple(part.astype(self.dtype) for part in parts)
        return self.batch.per_sequence(parts)


def check_model(model: HMM) -> None:
    """Refuse what is not one valid model."""
    if not isinstance(model, HMM):
        raise TypeError(f"the model must be an hmmfix.HMM, not {type(model).__name__}")
    if model.initial.ndim != 1:
        raise ValueError("this is a stack of models: map the call over it with jax.vmap")
    model.memo("checked", model.require_distributions)


def read(
    model: HMM, obs: Any, lengths: Any = None, covariates: Any = None, transition_covariates: Any = None
) -> Batch:
    """Read observations for a model, with their lags and covariates beside them."""
    check_model(model)
    batch = as_batch(obs, lengths, model.emission)
    if (moves := model.dynamics.num_moves) and moves < batch.longest - 1:
        raise ValueError(
            f"a sequence has {batch.longest} steps, which takes {batch.longest - 1} transition matrices, "
            f"but the model has {moves}"
        )
    return with_regressors(model, batch, covariates, transition_covariates)


def with_regressors(model: HMM, batch: Batch, covariates: Any, transition_covariates: Any) -> Batch:
    if model.emission.regressors.width or covariates is not None:
        are_discrete = [family.is_discrete for family in model.emission.by_column()]
        batch = regressors.of_emission(batch, model.emission.regressors, covariates, are_discrete)
    if model.dynamics.regressors.width or transition_covariates is not None:
        batch = regressors.of_transition(batch, model.dynamics.regressors, transition_covariates)
    return batch


def run(verb: Verb, model: HMM, batch: Batch, **inputs: Sequence[PyTree]) -> Answer:
    """Run a verb. `inputs` gives further fields of `Rows`, each with an entry for each group.

    On concrete values, a bad observation raises, and log-likelihoods and totals are NumPy float64.
    """
    if width := verb.output_width(model):
        steps = sum(group.values.shape[0] * group.values.shape[1] for group in batch.groups)
        advice = (
            "pass fewer sequences at a time, or use log_likelihood, predict_top or stream, which keep less"
        )
        is_on_device = not backend.on_cpu() and batch.wants_jax and not mesh.shared_axes()
        require = memory.require_on_device if is_on_device else memory.require
        require(steps * width * model.dtype.itemsize, f"{verb.name} ({steps:,} x {width:,})", advice)
    if other := model.dynamics.stand_in(model, batch, verb, inputs):
        found = run(verb, other.model, other.batch, **other.inputs).results
        return Answer(batch, list(map(other.lift, found, batch.groups, strict=True)), model.dtype)
    bare, results, ready = model.without_labels(), [], None
    for number, group in enumerate(batch.groups):
        rows = Rows(group.values, group.lengths, **{name: parts[number] for name, parts in inputs.items()})
        is_numpy = not inputs and type(group.values) is type(group.lengths) is np.ndarray
        if bare.memo("is traced", lambda: is_traced(bare)) or (not is_numpy and is_traced(rows)):
            result = _run_traced(verb, bare, rows)
        elif backend.on_cpu() and not mesh.shared_axes():
            result = strategy.solve(_HOST, verb, bare, rows if is_numpy else jax.tree.map(np.asarray, rows))
        else:
            result, ready = device.solve(verb, bare, rows, batch.wants_jax)
        if isinstance(result.invalid, np.ndarray) and np.count_nonzero(result.invalid):
            _raise_for_invalid(model, group, int(result.invalid.argmax()))
        results.append(result)
    return Answer(batch, results, model.dtype, ready)


def map_each(function: TileFunction, tasks: Sequence[tuple[PyTree, Rows]], size: int) -> list[Result]:
    """Run concrete rows, each set with parameters of its own, in tiles of `size` rows."""
    return (_HOST.map_each if backend.on_cpu() else device.map_each)(function, tasks, size)


def expected_statistics(verb: Verb, model: HMM, batch: Batch) -> tuple[PyTree, Statistics]:
    """The E-step of one model, with all safeguards. Return the total log-likelihood too."""
    results, by_state = run(verb, model, batch).results, model.dynamics.by_state
    of_groups = [(r.log_likelihood.sum(), Statistics(by_state(r.first.sum(0)), *r.totals)) for r in results]
    return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *of_groups)


def total_log_likelihood(model: HMM, batch: Batch) -> float:
    return float(sum(result.log_likelihood.sum() for result in run(Score(), model, batch).results))


def _run_traced(verb: Verb, model: HMM, rows: Rows) -> Result:
    if not verb.is_exact:
        return _solve_staged(verb, model, rows)
    values, rest = autodiff.split_wide(rows.values)
    return autodiff.solve_traced(verb, model, rows._replace(values=values), rest)


def _raise_for_invalid(model: HMM, group: Group, row: int) -> None:
    values = model.split(np.asarray(group.values)[row, : group.lengths[row]])[0]
    with backend.eagerly():
        position = int(model.emission.invalid(jnp.asarray(values)).argmax())
    shape = model.emission.event_shape
    value = np.ravel(values[position])[: math.prod(shape)].reshape(shape)
    raise ValueError(
        f"sequence {group.numbers[row]}, position {position}: the value is {value.tolist()}, "
        f"but it must be {model.emission.support}"
    )
