"""Pseudo-residuals: how surprising each observation was, on the scale of a standard normal."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from hmmfix import engine
from hmmfix.alphabet import MISSING
from hmmfix.data.batch import Batch, Group
from hmmfix.emissions import Emission
from hmmfix.emissions.laws import Law, Tails
from hmmfix.engine import verbs
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.pytree import is_traced

_NUMBERS_AT_ONCE = 1 << 17
# Data that was simulated from the same seed must not share its random numbers with the residuals.
_OWN_STREAM = 0x7265736964


def residuals(
    model: HMM,
    obs: Any,
    lengths: Any = None,
    *,
    covariates: Any = None,
    transition_covariates: Any = None,
    seed: int = 0,
) -> Any:
    """Return one-step-ahead normal pseudo-residuals, shaped like `obs`, with NaN for gaps and padding.

    Each is the normal quantile of P(X <= x given the earlier steps), so under the true model those of a
    column are independent and standard normal. Where x has positive probability, as a count does, a point
    within that probability is drawn, from `seed` (Dunn and Smyth's randomised quantile residuals).
    """
    batch = read_on_host("residuals", model, obs, lengths, covariates, transition_covariates)
    rng, emission = np.random.default_rng([require_whole("seed", seed), _OWN_STREAM]), model.emission
    found = []
    for group, beliefs in zip(batch.groups, _beliefs_before(model, batch), strict=True):
        steps, columns = steps_with_gaps(model, group), len(emission.by_column())
        scores = np.full((len(steps), columns), np.nan)
        seen = np.flatnonzero(~np.isnan(steps[:, :columns]).all(1))
        for at in in_chunks(seen, model.num_states):
            scores[at] = _scores(emission, steps[at], beliefs.reshape(len(steps), -1)[at], rng)
        found.append(scores.reshape(*group.values.shape[:2], *emission.event_shape))
    return batch.per_step(found)


def read_on_host(call: str, model: HMM, *given: Any) -> Batch:
    batch = engine.read(model, *given)._replace(wants_jax=False)
    if is_traced((model, [(group.values, group.lengths) for group in batch.groups])):
        raise ValueError(f"{call} works in NumPy and SciPy, so it cannot run under jit, vmap or grad")
    return batch


def steps_with_gaps(model: HMM, group: Group) -> Float[np.ndarray, "n*T columns"]:
    """Return the emission's part of every step, with NaN for gaps and padding."""
    steps = np.array(model.split(np.asarray(group.values))[0], np.float64)
    steps[np.arange(steps.shape[1]) >= np.asarray(group.lengths)[:, None]] = np.nan
    steps = steps.reshape(-1, int(np.prod(model.emission.step_shape)))
    for column, family in zip(steps.T, model.emission.by_column(), strict=False):
        column[(column == MISSING) & family.is_discrete] = np.nan
    return steps


def in_chunks(places: np.ndarray, width: int) -> Iterator[np.ndarray]:
    size = max(_NUMBERS_AT_ONCE // width, 1)
    return (places[start : start + size] for start in range(0, len(places), size))


def log_shares(beliefs: np.ndarray) -> np.ndarray:
    """Return log-beliefs given that the sequence goes on, which are NaN after an impossible step."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(beliefs / beliefs.sum(-1, np.float64, keepdims=True))


def _beliefs_before(model: HMM, batch: Batch) -> Iterator[Float[np.ndarray, "n T d"]]:
    """Yield, for each group, the law of the state behind each step given the steps before it."""
    results = engine.run(verbs.Filter(with_predicted=True), model, batch).results
    for group, result in zip(batch.groups, results, strict=True):
        beliefs = np.roll(np.asarray(result.by_step[1]), 1, 1)
        if model.dynamics.sets_initial and beliefs.size:  # It is what a missing first step is filtered to.
            blank = np.array(group.values[:, :1], float)
            blank[..., : len(model.emission.by_column())] = np.nan
            first = batch._replace(
                groups=[group._replace(values=blank, lengths=np.minimum(group.lengths, 1))]
            )
            beliefs[:, :1] = engine.run(verbs.Filter(), model, first).results[0].by_step
        else:
            beliefs[:, :1] = model.initial_law.on_host()
        yield beliefs


def _scores(
    emission: Emission, steps: np.ndarray, beliefs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    from scipy.special import ndtri_exp

    laws, logs, scores = emission.laws(steps.reshape(-1, *emission.step_shape)), log_shares(beliefs), []
    for law, x in zip(laws, steps.T, strict=False):
        lower, upper = _tails(law.mixed(logs), np.nan_to_num(x), rng)
        # The smaller tail is the one that still has its digits.
        score = np.where(lower < upper, 1, -1) * ndtri_exp(np.minimum(lower, upper))
        scores.append(np.where(np.isnan(x), np.nan, score))
    return np.stack(scores, -1)


def _tails(law: Law, x: np.ndarray, rng: np.random.Generator) -> Tails:
    upto = law.log_tails(x)
    if not law.has_atoms:
        return upto
    below, share = law.log_tails(np.nextafter(x, -np.inf) - np.finfo(float).tiny), rng.random(len(x))
    with np.errstate(divide="ignore", invalid="ignore"):
        pairs = zip(below, upto, strict=True)
        return Tails(*(np.logaddexp(np.log1p(-share) + a, np.log(share) + b) for a, b in pairs))
