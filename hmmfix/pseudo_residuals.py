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
from hmmfix.threads import side_by_side

_NUMBERS_AT_ONCE = 1 << 16
# A tail this many deviations out is near to underflow, so it is found again in logarithms.
_FAR = 35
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
        scores = _of_steps(
            emission, steps_with_gaps(model, group), beliefs.reshape(-1, model.num_states), rng
        )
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


def shares(beliefs: np.ndarray) -> np.ndarray:
    """Return the beliefs given that the sequence goes on, which are NaN after an impossible step."""
    beliefs = np.asarray(beliefs, np.float64)
    with np.errstate(invalid="ignore"):
        return beliefs / np.einsum("...d->...", beliefs)[..., None]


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


def _of_steps(
    emission: Emission, steps: np.ndarray, beliefs: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "steps columns"]:
    """Score the steps in chunks that stay in cache, on every core."""
    observed = steps[:, : len(emission.by_column())]
    scores, size = np.full(observed.shape, np.nan), max(_NUMBERS_AT_ONCE // beliefs.shape[1], 1)
    seen = np.flatnonzero(~np.isnan(observed).all(1))
    uniforms = rng.random((len(seen), observed.shape[1]))

    def fill(start: int) -> None:
        at = seen[start : start + size]
        x, weights, drawn = steps.take(at, 0), shares(beliefs.take(at, 0)), uniforms[start : start + size]
        found = _scores(emission, x, weights, drawn, in_logs=False)
        if len(far := np.unique(np.nonzero(abs(found) > _FAR)[0])):
            found[far] = _scores(emission, x[far], weights[far], drawn[far], in_logs=True)
        scores[at] = found

    side_by_side(fill, range(0, len(seen), size))
    return scores


def _scores(
    emission: Emission, steps: np.ndarray, weights: np.ndarray, uniforms: np.ndarray, in_logs: bool
) -> np.ndarray:
    from scipy.special import ndtri, ndtri_exp

    laws, scores = emission.laws(steps.reshape(-1, *emission.step_shape)), []
    for law, x, uniform in zip(laws, steps.T, uniforms.T, strict=False):
        lower, upper = _tails(law.mixed(weights), np.nan_to_num(x), uniform, in_logs)
        # The smaller tail is the one that still has its digits.
        score = (ndtri_exp if in_logs else ndtri)(np.minimum(lower, upper))
        scores.append(np.where(np.isnan(x), np.nan, np.copysign(score, (lower >= upper) - 0.5)))
    return np.stack(scores, -1)


def _tails(law: Law, x: np.ndarray, share: np.ndarray, in_logs: bool) -> Tails:
    """Return the tails at a point that has this share of the probability of x below it."""
    tails = law.log_tails if in_logs else law.tails
    if not law.has_atoms:
        return tails(x)
    pairs = zip(tails(np.nextafter(x, -np.inf) - np.finfo(float).tiny), tails(x), strict=True)
    if not in_logs:
        return Tails(*((1 - share) * below + share * upto for below, upto in pairs))
    with np.errstate(divide="ignore", invalid="ignore"):
        return Tails(*(np.logaddexp(np.log1p(-share) + a, np.log(share) + b) for a, b in pairs))
