"""Telling whether the states found anything, by comparison with a single state."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix.emissions import Emission, GaussianMixture, Limits
from hmmfix.learn import families
from hmmfix.learn.problem import Problem

_AT_ONCE = 1 << 20


@jax.jit
def _one_pass(emission: Emission, values: Any, lengths: Any) -> Any:
    x = jax.lax.collapse(emission.clean(values, lengths)[0], 0, 2)
    return emission.scorer()(x).sum(), emission.statistics(x, jnp.ones((len(x), 1)))


@jax.jit
def _maximise(emission: Emission, statistics: Any) -> Emission:
    return emission.maximise(statistics, Limits(variance_floor=families.VARIANCE_FLOOR))


def is_no_better(problem: Problem, log_likelihood: float) -> bool:
    """Tell whether the gain over one state is within what the extra parameters win by chance."""
    emission, windows = problem.base.emission, problem.windows
    is_built_in = all(type(part).__module__.startswith("hmmfix.") for part in families.parts(emission))
    is_plain = problem.settings.labels is None and not problem.space.frozen and problem.base.num_states > 1
    if not (is_plain and is_built_in and emission.has_m_step):
        return False
    pieces = -(-windows.size // _AT_ONCE)
    chunks = list(
        zip(np.array_split(windows.values, pieces), np.array_split(windows.lengths, pieces), strict=True)
    )
    is_mixed = any(isinstance(part, GaussianMixture) for part in families.parts(emission))
    with jax.enable_x64(True):
        single = families.rebuild_emission(emission, families.Units.none(emission), [0])
        for _ in range(50 if is_mixed else 2):
            passes = (jax.device_get(_one_pass(single, *chunk)) for chunk in chunks)
            total, statistics = functools.reduce(functools.partial(jax.tree.map, np.add), passes)
            single = _maximise(single, statistics)
    extra = problem.num_parameters - families.free_parameters(single, frozenset())
    gain = log_likelihood - problem.unit_shift - float(total)
    return math.isfinite(total) and gain < extra * min(2, math.log(problem.num_observations) / 2)
