"""Running a verb over a batch: the one place that decides between the host and a staged program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix import backend, memory
from hmmfix.batch import Batch, Group, as_batch
from hmmfix.engine import autodiff, device, mesh, strategy
from hmmfix.engine.host import Host
from hmmfix.engine.tile import Result, Rows, Verb
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_HOST = Host()
_solve_staged = jax.jit(autodiff.solve_staged, static_argnums=0)


class Answer(NamedTuple):
    """A verb's result for each group of a batch, to be read in the shape of the user's input."""

    batch: Batch
    results: list[Result]
    dtype: np.dtype

    @property
    def log_likelihood(self) -> Any:
        return self.batch.per_sequence([r.log_likelihood.astype(self.dtype) for r in self.results])

    @property
    def by_step(self) -> Any:
        return jax.tree.map(lambda *parts: self.batch.per_step(parts), *[r.by_step for r in self.results])

    @property
    def by_row(self) -> Any:
        return jax.tree.map(lambda *parts: self.batch.per_sequence(parts), *[r.by_row for r in self.results])


def read(model: HMM, obs: Any, lengths: Any = None) -> Batch:
    """Read observations for a model."""
    if not isinstance(model, HMM):
        raise TypeError(f"the model must be an hmmfix.HMM, not {type(model).__name__}")
    if model.initial.ndim != 1:
        raise ValueError("this is a stack of models: map the call over it with jax.vmap")
    model.memo("checked", model.require_distributions)
    batch = as_batch(obs, lengths, model.emission)
    if model.is_time_varying and len(model.transition) < batch.longest - 1:
        raise ValueError(
            f"a sequence has {batch.longest} steps, which takes {batch.longest - 1} transition matrices, "
            f"but the model has {len(model.transition)}"
        )
    return batch


def run(verb: Verb, model: HMM, batch: Batch, **inputs: Sequence[Any]) -> Answer:
    """Run a verb. `inputs` gives further fields of `Rows`, each with an entry for each group.

    On concrete values, a bad observation raises, and log-likelihoods and totals are NumPy float64.
    """
    if width := verb.output_width(model):
        steps = sum(group.values.shape[0] * group.values.shape[1] for group in batch.groups)
        advice = (
            "pass fewer sequences at a time, or use log_likelihood, predict_top or stream, which keep less"
        )
        memory.require(steps * width * model.dtype.itemsize, f"{verb.name} ({steps:,} x {width:,})", advice)
    bare, results = model.without_labels(), []
    for number, group in enumerate(batch.groups):
        rows = Rows(group.values, group.lengths, **{name: parts[number] for name, parts in inputs.items()})
        is_numpy = not inputs and type(group.values) is type(group.lengths) is np.ndarray
        if bare.memo("is traced", lambda: is_traced(bare)) or (not is_numpy and is_traced(rows)):
            result = _run_traced(verb, bare, rows)
        elif backend.on_cpu() and not mesh.shared_axes():
            result = strategy.solve(_HOST, verb, bare, rows if is_numpy else jax.tree.map(np.asarray, rows))
        else:
            result = device.solve(verb, bare, rows)
        if isinstance(result.invalid, np.ndarray) and np.count_nonzero(result.invalid):
            _raise_for_invalid(model, group, int(result.invalid.argmax()))
        results.append(result)
    return Answer(batch, results, model.dtype)


def _run_traced(verb: Verb, model: HMM, rows: Rows) -> Result:
    if not verb.exact:
        return _solve_staged(verb, model, rows)
    values, rest = autodiff.split_wide(rows.values)
    return autodiff.solve_traced(verb, model, rows._replace(values=values), rest)


def _raise_for_invalid(model: HMM, group: Group, row: int) -> None:
    values = np.asarray(group.values)[row, : group.lengths[row]]
    with backend.eagerly():
        position = int(model.emission.invalid(jnp.asarray(values)).argmax())
    raise ValueError(
        f"sequence {group.numbers[row]}, position {position}: the value is {values[position].tolist()}, "
        f"but it must be {model.emission.support}"
    )
