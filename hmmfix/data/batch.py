"""Observations as a few padded arrays, and results given back in the shape of the input."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix.backend import on_cpu
from hmmfix.data.arrays import as_one_row, namespace, only_row, stack
from hmmfix.pytree import is_traced
from hmmfix.sizes import SHORT, round_up

# Padding this many numbers of belief costs less than compiling for one more length.
_CHEAP_PADDING = 1 << 24


class Group(NamedTuple):
    """Sequences padded to one length: `values[n, T, ...]`, and where each stood in the input."""

    values: Any
    lengths: Any
    numbers: Sequence[int] | np.ndarray


class Batch(NamedTuple):
    """Observations as groups, and what results must look like to match the input."""

    groups: list[Group]
    form: Literal["one", "array", "list"]
    wants_jax: bool

    @property
    def size(self) -> int:
        return sum(len(group.numbers) for group in self.groups)

    @property
    def longest(self) -> int:
        if self.form == "list":
            return max(int(group.lengths.max()) for group in self.groups)
        return self.groups[0].values.shape[1]

    def steps(self) -> np.ndarray:
        """Return concrete observations end to end, group by group."""
        return np.concatenate(
            [np.asarray(g.values)[np.arange(g.values.shape[1]) < g.lengths[:, None]] for g in self.groups]
        )

    def per_sequence(self, results: Sequence[Any]) -> Any:
        """Join one `[n, ...]` result for each group, in the order of the input."""
        if self.form != "list":
            return self.deliver(only_row(results[0]) if self.form == "one" else results[0])
        order = np.argsort(np.concatenate([group.numbers for group in self.groups]))
        return self.deliver(namespace(results).concatenate(results)[order])

    def per_step(self, results: Sequence[Any]) -> Any:
        """Join one `[n, T, ...]` result for each group; a list of sequences gets a list back."""
        if self.form != "list":
            return self.per_sequence(results)
        joined: list[Any] = [None] * self.size
        for group, result in zip(self.groups, results, strict=True):
            extra = result.shape[1] - group.values.shape[1]
            rows = result if is_traced(result) else np.asarray(result)
            numbers, stops = np.asarray(group.numbers).tolist(), np.maximum(group.lengths + extra, 0).tolist()
            for row, (index, stop) in enumerate(zip(numbers, stops, strict=True)):
                joined[index] = rows[row, :stop]
        return joined

    def align(self, name: str, values: Any, trailing: tuple[int, ...]) -> list[Any]:
        """Pad another per-step input, given in the form of the observations, to match each group."""
        if self.form != "list":
            stays = is_traced(values) or (isinstance(values, jax.Array) and not on_cpu())
            array = (
                (values if isinstance(values, jax.Array) else jnp.asarray(values))
                if stays
                else np.asarray(values)
            )
            expected = self.groups[0].values.shape[self.form == "one" : 2] + trailing
            if array.shape != expected:
                raise ValueError(f"{name} must have shape {expected} to match obs, not {array.shape}")
            return [as_one_row(array) if self.form == "one" else array]
        if len(values) != self.size:
            raise ValueError(f"obs has {self.size} sequences, but {name} has {len(values)}")
        aligned = []
        for group in self.groups:
            rows = [values[i] if is_traced(values[i]) else np.asarray(values[i]) for i in group.numbers]
            for row, index, length in zip(rows, group.numbers, group.lengths.tolist(), strict=True):
                if row.shape != (length, *trailing):
                    raise ValueError(
                        f"{name}[{index}] must have shape {(length, *trailing)}, not {row.shape}"
                    )
            aligned.append(stack(rows, group.values.shape[1]))
        return aligned

    def deliver(self, result: Any) -> Any:
        """Return a JAX array to a caller who passed one, and a NumPy array to any other."""
        if self.wants_jax:
            return result if isinstance(result, jax.Array) else jax.device_put(result)
        return (
            result if isinstance(result, np.ndarray | np.generic | jax.core.Tracer) else np.array(result)[()]
        )


def grouped(sequences: list[Any], lengths: np.ndarray, states: int) -> list[Group]:
    """Group by length, so that few shapes are compiled and little is padded."""
    order = np.argsort(-lengths, kind="stable")
    groups = []
    while len(order):
        longest = int(lengths[order[0]])
        is_cheap = len(order) * longest * max(states, 8) < _CHEAP_PADDING and len(order) * longest < 16 * int(
            lengths[order].sum()
        )
        # Short sequences stay apart from long ones, which may need wider arithmetic.
        too_short = max(round_up(longest, 4) // 2, SHORT if longest > SHORT else 0)
        count = len(order) if is_cheap else max(1, np.count_nonzero(lengths[order] > too_short))
        index, order = order[:count], order[count:]
        groups.append(Group(stack([sequences[i] for i in index.tolist()], longest), lengths[index], index))
    return groups
