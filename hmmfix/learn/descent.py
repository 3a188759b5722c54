"""Fitting by gradients: optax on the exact likelihood or through the layers, and L-BFGS to finish."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

from hmmfix import parameters
from hmmfix.learn.layered import surprise
from hmmfix.learn.pool import Pool, Stage, weights
from hmmfix.learn.space import Extra, Layout, Space, in_lanes, pack
from hmmfix.learn.stochastic import Stochastic


@functools.cache
def default_optimizer(updates: int) -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(0.15, updates, alpha=0.01)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))


def _first_memory(static: tuple[Space, Any], theta: Any) -> Any:
    space, optimizer = static
    return pack((jnp.zeros(0), optimizer.init(space.layout.unpack(theta))))


def _descend(static: tuple[Space, Any], theta: Any, memory: Any, slope: Any, **more: Any) -> Any:
    """One step of the optimiser, which sees the parameters as `to_unconstrained` gives them."""
    space, optimizer = static
    params, slopes = space.layout.unpack(theta), space.layout.unpack(slope)
    like = jax.eval_shape(optimizer.init, params)
    state = jax.tree.map(lambda flat, leaf: flat.astype(leaf.dtype), Layout.of(like).unpack(memory), like)
    try:
        updates, state = optax.with_extra_args_support(optimizer).update(
            slopes, state, params, grad=slopes, **more
        )
    except TypeError as error:
        raise ValueError(
            f"this optimizer needs more than a gradient, as a line search does: {error}"
        ) from None
    return pack(updates), pack((jnp.zeros(0), state))


def _descend_layers(static: Any, theta: Any, memory: Any, z: Any, free: Any, extra: Extra, total: Any) -> Any:
    space, optimizer, layers, dtype = static
    seen = jnp.maximum((z >= 0).sum(), 1)

    def loss(theta: Any) -> Any:
        model = space.model(theta)
        nats = surprise(parameters.cast(model, dtype), z, layers)
        return nats / seen - space.log_prior(model, extra) / total, nats

    (value, nats), slope = jax.value_and_grad(loss, has_aux=True)(theta)
    slope = jnp.where(jnp.isfinite(slope).all() & free, slope, 0)
    moved = _descend(
        (space, optimizer), theta, memory, slope, value=value, value_fn=lambda p: loss(pack(p))[0]
    )
    return *moved, -nats


@dataclass(frozen=True)
class Descent(Stochastic):
    """An optax optimiser on the exact likelihood, whose gradient comes from the E-step."""

    @property
    def static(self) -> tuple[Space, Any]:
        return self.problem.space, self.problem.settings.optimizer or default_optimizer(len(self.batches))

    def learn(self, pool: Pool, index: np.ndarray, update: int) -> tuple[Pool, np.ndarray]:
        if not update:
            pool = pool._replace(memory=in_lanes(_first_memory, self.static, 1, (pool.theta,)))
        change, memory, log_likelihoods = self.descend(pool, index)
        theta = np.maximum(pool.theta + np.where(self.problem.free, change, 0), self.problem.lowest)
        return pool._replace(theta=theta, memory=memory), log_likelihoods

    def descend(self, pool: Pool, index: np.ndarray) -> Any:
        problem, expectation = self.problem, self.expectation
        if len(index) == len(expectation.windows.lengths):
            found = expectation.whole(pool.theta, pool.messages)
        else:
            found = expectation.some(pool.theta, pool.messages, index)
        step = self.update(pool.theta, found.counts * len(expectation.windows.lengths) / len(index))
        pool.collapses[:] = step.collapses
        slope = np.where(np.isfinite(step.onward) & problem.free, -step.onward / problem.num_observations, 0)
        rows = (pool.theta, pool.memory, slope)
        return *in_lanes(_descend, self.static, expectation.lanes, rows), found.log_likelihood


@dataclass(frozen=True)
class Unrolled(Descent):
    """An optax optimiser on the layered loss of windows, each of which starts from the initial law."""

    def descend(self, pool: Pool, index: np.ndarray) -> Any:
        problem, windows = self.problem, self.expectation.windows
        values = windows.values[index]
        is_seen = (np.arange(values.shape[1]) < windows.lengths[index, None]) & (values >= 0)
        z = np.where(is_seen, values, -1).astype(np.int32).T
        static = (*self.static, problem.settings.layers, problem.template.dtype)
        shared = (z, problem.free, problem.extra, problem.num_observations)
        return in_lanes(_descend_layers, static, 1, (pool.theta, pool.memory), *shared)


@dataclass(frozen=True)
class QuasiNewton(Stage):
    """L-BFGS on the exact likelihood of all the data, restarted until a whole run gains nothing."""

    passes: int
    patience = 2

    @property
    def steps(self) -> int:
        return max(self.passes // 100, 2)

    def advance(self, pool: Pool, step: int, rng: np.random.Generator) -> Pool | None:
        problem, free = self.problem, self.problem.free
        start = latest = best = pool.take([pool.best])
        if start.converged[0] or not free.any():
            return None if start.converged[0] else start._replace(converged=np.ones(1, bool))
        unit = 1 / np.sqrt(np.maximum(weights(start.theta[0, free]), 1e-4))

        def loss(shift: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal latest, best
            theta = start.theta.copy()
            theta[0, free] += unit * shift
            # A line search needs one value at one point, so the windows' messages get time to settle.
            for _ in range(1 + problem.windows.continues.any()):
                latest = self.moved(latest, theta)
            if not np.isfinite(latest.objective[0]):
                latest = best
                return 1 - start.objective[0] / problem.num_observations, np.zeros_like(shift)
            best = latest if latest.objective[0] > best.objective[0] else best
            slope = latest.onward[0, free] * unit
            return -latest.objective[0] / problem.num_observations, -slope / problem.num_observations

        bounds = scipy.optimize.Bounds(
            np.maximum(problem.lowest - start.theta[0], -10)[free] / unit, 10 / unit
        )
        options = {"maxfun": self.passes // self.steps, "ftol": 1e-14, "gtol": 1e-10}
        scipy.optimize.minimize(
            loss, np.zeros(len(unit)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        enough = problem.settings.tolerance * problem.num_observations
        return best._replace(converged=best.objective - start.objective <= enough)
