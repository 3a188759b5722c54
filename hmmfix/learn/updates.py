"""What follows from an E-step's statistics: the M-step or the gradient. `em_step` takes both steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from hmmfix import backend, engine, parameters, part
from hmmfix.emissions import Emission
from hmmfix.engine import verbs
from hmmfix.engine.statistics import Statistics
from hmmfix.engine.tile import Tile
from hmmfix.learn.coordinates import Frozen, Space, pack
from hmmfix.learn.problem import Priors
from hmmfix.model import HMM, to_unconstrained
from hmmfix.part import Units
from hmmfix.pytree import is_traced


def maximise(model: HMM, found: Statistics, priors: Priors, frozen: Frozen, stationary: bool = False) -> HMM:
    """The M-step."""
    dynamics, limits = model.dynamics, priors.of_transition(frozen)
    if stationary:
        dynamics = dynamics.maximise_stationary(found.transition, found.initial + priors.initial, limits)
    else:
        dynamics = dynamics.maximise(found.transition, limits)
    improved = model.evolve(
        initial_law=model.initial_law.reestimated(found.initial, priors.initial),
        dynamics=dynamics,
        emission=model.emission.maximise(found.emission, priors.of_emission(frozen)),
    )
    return frozen.restored(improved, model)


class Update(NamedTuple):
    onward: Any  # The next vector of EM, or else the gradient.
    log_prior: Any
    collapses: Any


def _collapses(space: Space, model: HMM, found: Statistics, priors: Priors) -> ArrayLike:
    visits = found.initial + model.dynamics.arrivals(found.transition)
    return model.emission.is_degenerate(visits, priors.atoms, priors.of_emission(space.frozen)) + 0


def m_step(space: Space, theta: Array, statistics: Array, priors: Priors) -> Update:
    model, found = space.model(theta), space.statistics.unpack(statistics)
    improved = maximise(model, found, priors, space.frozen, space.stationary)
    onward = pack(to_unconstrained(improved))
    return Update(onward, priors.log_density(model, space.frozen), _collapses(space, improved, found, priors))


def gradient(space: Space, theta: Array, statistics: Array, priors: Priors) -> Update:
    found = space.statistics.unpack(statistics)

    def surrogate(theta: Array) -> tuple[Array, tuple[Array, ArrayLike]]:
        model = space.model(theta)
        log_prior = priors.log_density(model, space.frozen)
        # Beside EM, only standard errors ask for the gradient.
        collapses = _collapses(space, model, found, priors) if space.by_gradient else 0
        return found.surrogate(model, space.by_gradient) + log_prior, (log_prior, collapses)

    slope, rest = jax.grad(surrogate, has_aux=True)(theta)
    return Update(slope, *rest)


def gradient_of_prior(space: Space, theta: Array, priors: Priors) -> Array:
    return jax.grad(lambda theta: priors.log_density(space.model(theta), space.frozen))(theta)


class Stepped(NamedTuple):
    """The next model, and the total log-likelihood of the one that was given."""

    model: HMM
    log_likelihood: float | Array


def _shifted(emission: Emission, centre: Array | None, sign: int) -> Emission:
    """Sums of squares about zero would cancel on data far from it, so `em_step` takes them about a centre."""
    return emission if centre is None else emission.rescaled(Units(sign * centre, jnp.ones_like(centre)))


@dataclass(frozen=True)
class _ExpectCentred(verbs.Expect):
    def of_emission(self, tile: Tile, obs: Array, weights: Array) -> tuple[PyTree, None]:
        emission = tile.model.emission
        if (centre := emission.centre()) is not None:
            emission, centre = parameters.cast((emission, centre), jnp.float64)
            emission, obs = _shifted(emission, centre, -1), obs.astype(jnp.float64) - centre[None]
        return emission.statistics(obs, weights), None


@jax.jit
def _maximise_centred(model: HMM, found: Statistics) -> HMM:
    wide = part.at_precision(model, parameters.widest_float())
    centred = wide.evolve(emission=_shifted(wide.emission, wide.emission.centre(), -1))
    improved = part.at_precision(maximise(centred, found, Priors(), Frozen()), model.dtype)
    return improved.evolve(emission=_shifted(improved.emission, model.emission.centre(), 1))


def em_step(
    model: HMM, obs: Any, lengths: Any = None, *, covariates: Any = None, transition_covariates: Any = None
) -> Stepped:
    """Take one step of pure maximum-likelihood EM: no prior, floor or extrapolation. Zeros stay zeros.

    It also works under `jit` and `vmap`.
    """
    batch = engine.read(model, obs, lengths, covariates, transition_covariates)
    if model.dynamics.num_moves:
        model.require_constant_transition("em_step")
    if not (model.emission.has_m_step and model.dynamics.has_m_step):
        lacking = model.dynamics if model.emission.has_m_step else model.emission
        raise ValueError(
            f"one step of EM needs {type(lacking).__name__} to have a closed-form M-step: use hf.fit"
        )
    total, found = engine.expected_statistics(_ExpectCentred(), model, batch)
    if is_traced(found):
        return Stepped(_maximise_centred(model, found), total)
    with backend.eagerly():
        improved = _maximise_centred(model, found)
    improved.emission.check()
    return Stepped(improved, float(total))
