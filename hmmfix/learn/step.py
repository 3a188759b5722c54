"""One step of Baum-Welch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hmmfix import backend, engine, parameters
from hmmfix.emissions import Emission, Gaussian
from hmmfix.engine import verbs
from hmmfix.engine.tile import Tile
from hmmfix.learn import families
from hmmfix.learn.expectation import exact_counts
from hmmfix.learn.space import Counts, Extra, Space, maximise
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

_UNCONSTRAINED = Space(None, None, frozenset(), False)  # type: ignore[arg-type]


class Stepped(NamedTuple):
    """The next model, and the total log-likelihood of the one that was given."""

    model: HMM
    log_likelihood: Any


def _map_gaussians(change: Callable[..., Gaussian], *trees: Any) -> Any:
    def is_gaussian(node: Any) -> bool:
        return isinstance(node, Gaussian)

    return jax.tree.map(lambda *n: change(*n) if is_gaussian(n[0]) else n[0], *trees, is_leaf=is_gaussian)


def _centred(tree: Any) -> Any:
    """Move each Gaussian to its origin, so that moments do not cancel on data far from zero."""
    return _map_gaussians(
        lambda part: part.shifted(-part.origin), parameters.cast(tree, parameters.widest_float())
    )


def _origins(emission: Emission) -> Array:
    found = [
        [gaussian.origin for gaussian in families.gaussians(part)] or [jnp.zeros(part.event_shape)]
        for part in families.parts(emission)
    ]
    return jnp.concatenate([origin.ravel() for (origin,) in found]).reshape(emission.event_shape)


@dataclass(frozen=True)
class _ExpectCentred(verbs.Expect):
    def of_emission(self, tile: Tile, obs: Array, weights: Array) -> tuple[Any, None]:
        emission = tile.model.emission
        if families.gaussians(emission):
            emission, obs = _centred(emission), obs.astype(jnp.float64) - _origins(emission)[None]
        return emission.statistics(obs, weights), None


@jax.jit
def _maximise(model: HMM, counts: Counts) -> HMM:
    improved = parameters.cast(maximise(_UNCONSTRAINED, _centred(model), counts, Extra()), model.dtype)
    return _map_gaussians(lambda part, earlier: part.shifted(earlier.origin), improved, model)


def em_step(model: HMM, obs: Any, lengths: Any = None) -> Stepped:
    """Take one step of pure maximum-likelihood EM: no prior, floor or extrapolation. Zeros stay zeros.

    It also works under `jit` and `vmap`.
    """
    batch = engine.read(model, obs, lengths)
    model.require_constant_transition("em_step")
    log_likelihoods, counts = exact_counts(_ExpectCentred(), model, batch)
    if is_traced(counts):
        return Stepped(_maximise(model, counts), jnp.sum(log_likelihoods))
    with backend.eagerly():
        improved = _maximise(model, counts)
    for part in families.gaussians(improved.emission):
        part.check_covariances(np.asarray(part.covariances))
    return Stepped(improved, float(np.sum(log_likelihoods)))
