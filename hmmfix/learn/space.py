"""Models as flat vectors, and the small compiled programs that map vectors and statistics to each other.

Everything here is float64 and runs with x64 on. The host sees only NumPy arrays with a row for each start.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.emissions import Limits
from hmmfix.emissions.base import log_dirichlet, normalised_counts, ratio
from hmmfix.learn import families
from hmmfix.model import HMM, from_unconstrained, to_unconstrained


class Layout(NamedTuple):
    """Where the arrays of a pytree lie in a flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: Any) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unpack(self, vector: Any) -> Any:
        """Return the pytree; for a NumPy vector, as views into it."""
        leaves, stop = [], 0
        for shape in self.shapes:
            start, stop = stop, stop + math.prod(shape)
            leaves.append(vector[start:stop].reshape(shape))
        return self.structure.unflatten(leaves)


def pack(tree: Any, xp: Any = jnp) -> Any:
    return xp.concatenate([xp.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)])


class Counts(NamedTuple):
    """What an E-step finds. In place of its statistics, `emission` may hold the emission's gradient."""

    initial: Any
    transition: Any
    emission: Any

    @property
    def visits(self) -> Any:
        """The expected number of steps in each state."""
        return self.initial + self.transition.sum(0)


class Extra(NamedTuple):
    """The counts that priors and smoothing add, and the variance floor."""

    initial: Any = 0.0
    transition: Any = 0.0
    pseudo_count: Any = 0.0
    smoothing: Any = 0.0
    variance_floor: Any = 0.0


class Space(NamedTuple):
    """The models that a fit ranges over. It is hashable, and keys the compiled programs."""

    layout: Layout
    counts: Layout
    frozen: frozenset[str]
    stationary: bool

    @classmethod
    def of(cls, model: HMM, frozen: frozenset[str], stationary: bool, by_gradient: bool) -> "Space":
        """Describe the models shaped like `model`, with statistics for EM or for a gradient."""
        with jax.enable_x64(True):
            params, counts = _shapes.eval_shape(model, by_gradient)
        return cls(Layout.of(params), Layout.of(counts), frozen, stationary)

    def model(self, theta: Array) -> HMM:
        model = from_unconstrained(self.layout.unpack(theta))
        if not self.stationary:
            return model
        initial = stationary_law(model.transition)
        return model.evolve(initial=initial, _initial_tail=jnp.zeros_like(initial))

    def limits(self, extra: Extra) -> Limits:
        return Limits(extra.pseudo_count, extra.smoothing, extra.variance_floor, self.frozen)

    def log_prior(self, model: HMM, extra: Extra) -> Array:
        of_chain = log_dirichlet(extra.initial, model.log_initial)
        of_chain += log_dirichlet(extra.transition, model.log_transition)
        return of_chain + model.emission.log_prior(self.limits(extra))

    def collapses(self, model: HMM, counts: Counts) -> Any:
        is_given = self.frozen & {"emission", "covariances"}
        return 0 if is_given else families.collapses(model.emission, counts.visits)

    def mask(self, is_marked: Callable[[str], bool]) -> np.ndarray:
        """Mark coordinates by the path of their array, such as `.emission['log_scales']`."""
        tree = self.layout.unpack(np.zeros(self.layout.size))
        marked = jax.tree.map_with_path(lambda path, leaf: leaf + is_marked(jax.tree_util.keystr(path)), tree)
        return pack(marked, np) > 0


@functools.partial(jax.jit, static_argnums=1)
def _shapes(model: HMM, by_gradient: bool) -> tuple[Any, Counts]:
    emission = model.emission
    x = emission.blank(jnp.zeros((1, *emission.event_shape)), jnp.ones(1, bool))
    sums = emission if by_gradient else emission.statistics(x, model.initial[None])
    return to_unconstrained(model), Counts(model.initial, model.transition, sums)


def stationary_law(transition: Float[Array, "d d"]) -> Float[Array, " d"]:
    """Return the one stationary law of a chain, by a linear solve that is cheap to differentiate."""
    d = len(transition)
    law = jnp.maximum(jnp.linalg.solve((jnp.eye(d) - transition + 1).T, jnp.ones(d)), 0)
    return law / law.sum()


def _stationary_counts(counts: Counts, transition: Array, extra: Extra) -> Array:
    """Add to the transition counts the pull of the first observations, which a stationary law passes on."""

    def pulled(transition: Array) -> Array:
        law = stationary_law(transition)
        wanted = ratio(counts.initial + extra.initial, law, 0)
        worth = jnp.linalg.solve(jnp.eye(len(law)) - transition + law[None], wanted)
        # Any constant may be taken from a row's derivative; this one keeps the counts positive.
        return counts.transition + law[:, None] * transition * (worth - worth.min())[None]

    def improve(_: int, transition: Array) -> Array:
        stored = (transition, jnp.zeros_like(transition))
        return (transition + normalised_counts(pulled(transition), extra.transition, stored)[0]) / 2

    return pulled(lax.fori_loop(0, 30, improve, transition))


def maximise(space: Space, model: HMM, counts: Counts, extra: Extra) -> HMM:
    """The M-step."""
    changed: dict[str, Any] = {}
    if "initial" not in space.frozen:
        found = normalised_counts(counts.initial, extra.initial, model.stored_initial)
        changed["initial"], changed["_initial_tail"] = found
    if "transition" not in space.frozen:
        moves = _stationary_counts(counts, model.transition, extra) if space.stationary else counts.transition
        found = normalised_counts(moves, extra.transition, model.stored_transition)
        changed["transition"], changed["_transition_tail"] = found
    if "emission" not in space.frozen:
        changed["emission"] = model.emission.maximise(counts.emission, space.limits(extra))
    return model.evolve(**changed)


class Step(NamedTuple):
    """What follows from the counts at `theta`: the next vector of EM, or else the gradient."""

    onward: Any
    log_prior: Any
    collapses: Any


def em_update(space: Space, theta: Array, counts: Array, extra: Extra) -> Step:
    model = space.model(theta)
    found = space.counts.unpack(counts)
    improved = maximise(space, model, found, extra)
    onward = pack(to_unconstrained(improved))
    return Step(onward, space.log_prior(model, extra), space.collapses(improved, found))


def gradient(space: Space, theta: Array, counts: Array, extra: Extra) -> Step:
    """The derivative by a log-probability is its expected count, so the chain rule is all that is left."""
    found = space.counts.unpack(counts)

    def surrogate(theta: Array) -> tuple[Array, Any]:
        model = space.model(theta)
        prior = space.log_prior(model, extra)
        total = log_dirichlet(found.initial, model.log_initial)
        total += log_dirichlet(found.transition, model.log_transition)
        total += sum(jax.tree.leaves(jax.tree.map(jnp.vdot, found.emission, model.emission)))
        return total + prior, (prior, space.collapses(model, found))

    slope, rest = jax.grad(surrogate, has_aux=True)(theta)
    return Step(slope, *rest)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mapped(function: Any, static: Any, rows: Any, shared: Any) -> Any:
    return jax.vmap(lambda row: function(static, *row, *shared))(rows)


def in_lanes(function: Any, static: Any, lanes: int, rows: tuple[Any, ...], *shared: Any) -> Any:
    """Run `function(static, *row, *shared)` for each row, `lanes` at a time, in one compiled shape."""
    count, found = len(jax.tree.leaves(rows)[0]), []
    with jax.enable_x64(True):
        for start in range(0, count, lanes):
            index = np.minimum(np.arange(start, start + lanes), count - 1)
            found.append(_mapped(function, static, jax.tree.map(lambda a, i=index: a[i], rows), shared))
    if len(found) == 1:
        return jax.tree.map(lambda part: np.asarray(part)[:count], found[0])
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *found)


@jax.jit
def _encode(model: HMM) -> Array:
    return pack(to_unconstrained(parameters.cast(model, jnp.float64)))


_decode = jax.jit(Space.model, static_argnums=0)


def encode(model: HMM) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_encode(model))


def decode(space: Space, theta: np.ndarray) -> HMM:
    with jax.enable_x64(True):
        return _decode(space, theta)
