"""Running the engine over a whole file in batches, so that memory does not grow with its size."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from hmmfix import engine, memory
from hmmfix.data.batch import Batch
from hmmfix.engine import verbs
from hmmfix.io.dataset import Dataset
from hmmfix.io.matching import Matched
from hmmfix.model import HMM
from hmmfix.streaming import Stream, stream

from .output import progress_bar

STEPS_AT_ONCE = 1 << 23
SEQUENCES_AT_ONCE = 1 << 16


def _batches(data: Dataset, action: str) -> Iterator[list[slice]]:
    """Yield consecutive sequences: many short ones together, and a long one alone."""
    bounds, first = data.bounds, 0
    with progress_bar() as progress:
        while first < len(data.lengths):
            fitting = int(np.searchsorted(bounds, bounds[first] + STEPS_AT_ONCE, "right")) - 1
            last = min(max(fitting, first + 1), first + SEQUENCES_AT_ONCE)
            progress(action, int(bounds[first]), data.num_steps)
            yield [slice(start, stop) for start, stop in pairwise(bounds[first : last + 1].tolist())]
            first = last


def _read(model: HMM, matched: Matched, sequences: list[slice]) -> Batch:
    covariates = {name: [values[each] for each in sequences] for name, values in matched.covariates.items()}
    return engine.read(model, [matched.values[each] for each in sequences], **covariates)


def streamed(model: HMM, sequence: np.ndarray, **covariates: np.ndarray) -> Stream:
    state = stream(model)
    for start in range(0, len(sequence), STEPS_AT_ONCE):
        steps = slice(start, start + STEPS_AT_ONCE)
        state = state.update(sequence[steps], **{name: each[steps] for name, each in covariates.items()})
    return state


def log_likelihoods(model: HMM, data: Dataset, matched: Matched) -> np.ndarray:
    """Return each sequence's log-likelihood in float64."""
    found = []
    for batch in _batches(data, "scoring"):
        if (steps := batch[0]).stop - steps.start > STEPS_AT_ONCE:
            found.append(
                [streamed(model, matched.values[steps], **matched.covariates_of(steps)).log_likelihood]
            )
        else:
            answer = engine.run(verbs.Score(), model, _read(model, matched, batch))
            found.append(answer.batch.per_sequence([result.log_likelihood for result in answer.results]))
    return np.concatenate(found)


def by_step(
    verb: Any, model: HMM, data: Dataset, matched: Matched, keep: Callable[[Any], Any] = lambda x: x
) -> tuple[np.ndarray, np.ndarray]:
    """Return a verb's result for every step, end to end, and its float64 total for each sequence."""
    memory.require(4 * data.num_steps * verb.output_width(model), verb.name, "split the file")
    steps, totals, done = None, [], 0
    for batch in _batches(data, "decoding"):
        answer = engine.run(verb, model, _read(model, matched, batch))
        totals.append(answer.batch.per_sequence([result.log_likelihood for result in answer.results]))
        parts = answer.batch.per_step([keep(result.by_step) for result in answer.results])
        if len(data.lengths) == 1:
            return parts[0], totals[0]
        if steps is None:
            steps = np.empty((data.num_steps, *parts[0].shape[1:]), parts[0].dtype)
        size = sum(map(len, parts))
        np.concatenate(parts, out=steps[done : done + size])
        done += size
    assert steps is not None
    return steps, np.concatenate(totals)
