"""One step of Baum-Welch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix import engine, parameters
from hmmfix.engine import verbs
from hmmfix.learn import families
from hmmfix.learn.expectation import exact_counts
from hmmfix.learn.families import Units
from hmmfix.learn.space import Counts, Extra, Space, maximise
from hmmfix.learn.windows import Windows
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_UNCONSTRAINED = Space(None, None, frozenset(), False)  # type: ignore[arg-type]


class Stepped(NamedTuple):
    """The next model, and the total log-likelihood of the one that was given."""

    model: HMM
    log_likelihood: Any


@jax.jit
def _maximise(model: HMM, counts: Counts) -> HMM:
    return maximise(_UNCONSTRAINED, parameters.cast(model, counts.initial.dtype), counts, Extra())


def em_step(model: HMM, obs: Any, lengths: Any = None) -> Stepped:
    """Take one step of pure maximum-likelihood EM: no prior, floor or extrapolation. Zeros stay zeros.

    It also works under `jit` and `vmap`. There, Gaussian data should lie within some tens of standard
    deviations of zero, because it is not centred first.
    """
    batch = engine.read(model, obs, lengths)
    model.require_constant_transition("em_step")
    if is_traced((model, [group[:2] for group in batch.groups])):
        log_likelihoods, counts = exact_counts(verbs.Expect(), model, batch)
        return Stepped(parameters.cast(_maximise(model, counts), model.dtype), jnp.sum(log_likelihoods))

    units = Units.none(model.emission)
    if families.gaussians(model.emission):
        units = Units.of(Windows.cut(batch, 256).steps(), model.emission)
        units = units._replace(scale=np.ones_like(units.scale))
    batch = batch._replace(
        groups=[g._replace(values=units.standardise(np.asarray(g.values))) for g in batch.groups]
    )
    with jax.enable_x64(model.dtype == np.float64):
        centred = families.rebuild(model, units.inverse)
    log_likelihoods, counts = exact_counts(verbs.Expect(), centred, batch)
    with jax.enable_x64(True):
        improved = _maximise(centred, counts)
    with jax.enable_x64(model.dtype == np.float64):
        return Stepped(families.rebuild(improved, units), float(np.sum(log_likelihoods)))
