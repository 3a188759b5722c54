"""The hidden Markov model."""

import math
from collections.abc import Iterable
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hmmfix import backend, parameters, tables
from hmmfix.alphabet import Alphabet
from hmmfix.constraints import PROBABILITY
from hmmfix.description import MOST_STATES, tables_of
from hmmfix.emissions import Categorical, Emission, as_emission
from hmmfix.part import Estimate, Part, on_host
from hmmfix.probabilities import ZERO_LOGIT, Probabilities, Role
from hmmfix.pytree import Frozen, is_traced
from hmmfix.transitions import Transition, as_transition

_MOST_TO_PRINT = 1 << 21


def _size(tree: PyTree) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))


class HMM(Frozen):
    """An immutable model: the law of the state behind the first observation, transitions, and emissions.

    `transition[i, j]` is the probability of moving from i to j. Given as `[steps, d, d]`, matrix t leads
    from the state behind `obs[t]` to the next. It may also be a `Transition`, which `dynamics` holds in any
    case. A bare `[d, V]` matrix as `emission` means `Categorical`. `state_names` head the columns of frames
    and of the command line's tables.
    """

    static = ("state_names",)
    state_names: tuple[str, ...] | None = None
    initial_law: Probabilities
    dynamics: Transition
    emission: Emission

    def __init__(
        self, initial: Any, transition: Any, emission: Any, *, state_names: Iterable[str] | None = None
    ) -> None:
        initial = parameters.as_real("initial", initial)
        if initial.ndim != 1:
            raise ValueError(f"initial must have shape [states], not {initial.shape}")
        d = len(initial)
        self.dynamics, self.emission = as_transition(transition, d), as_emission(emission)
        for name, part in (("transition", self.dynamics), ("emission", self.emission)):
            if part.num_states != d:
                raise ValueError(f"initial has {d} states, but {name} has {part.num_states}")
        self.initial_law = Probabilities.of("initial", initial)
        self.state_names = _checked_names(state_names, d)

    def __repr__(self) -> str:
        return tables.as_text(self.page())

    def _repr_html_(self) -> str:
        return tables.as_html(self.page())

    def page(self) -> tables.Page:
        """Return a heading and a few short tables of the parameters, which is how a model prints."""
        has_numbers = all(isinstance(leaf, jax.Array | np.ndarray | Number) for leaf in jax.tree.leaves(self))
        if not has_numbers or is_traced(self) or np.ndim(self.initial) != 1:
            shapes = [str(getattr(leaf, "shape", leaf)) for leaf in jax.tree.leaves(self)]
            return [
                f"HMM({type(self.dynamics).__name__}, {type(self.emission).__name__}; {', '.join(shapes)})"
            ]
        d, kind = self.num_states, self.dynamics.saved_as or type(self.dynamics).__name__
        heading = (
            f"HMM: {tables.counted(d, 'state')}, {kind} transitions, {self.emission.fit_name()} emissions"
        )
        large = [name for name in ("dynamics", "emission") if _size(getattr(self, name)) > _MOST_TO_PRINT]
        with backend.eagerly():
            estimates = on_host(self.evolve(**dict.fromkeys(large, Part()))).estimates()
        states = (self.state_names or list(map(str, range(min(d, MOST_STATES)))))[:MOST_STATES]
        left_out = [f"model.{name} is too large to show" for name in large]
        return [heading, *tables_of(estimates, states, d), *left_out]

    @property
    def initial(self) -> Float[Array, " d"]:
        return self.initial_law.values

    @property
    def transition(self) -> Float[Array, "*steps d d"]:
        """The transitions as an array, whatever their kind."""
        return self.dynamics.matrix().values

    @property
    def log_initial(self) -> Float[Array, " d"]:
        """The logarithm of `initial`, right also for entries too small for float32."""
        return self.initial_law.logs()

    @property
    def log_transition(self) -> Float[Array, "*steps d d"]:
        """The logarithm of `transition`, right also for entries too small for float32."""
        return self.dynamics.matrix().logs()

    @property
    def num_states(self) -> int:
        return self.initial.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of results: float64 if any parameter is, and float32 otherwise."""

        def widest() -> np.dtype:
            is_double = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(self))
            return np.dtype(np.float64 if is_double else np.float32)

        return self.memo("dtype", widest)

    @property
    def alphabet(self) -> Alphabet | None:
        """The labels of a categorical model's symbols, if it has any."""
        return self.emission.alphabet

    @property
    def num_columns(self) -> int:
        """How many numbers a step of data holds, covariates included."""
        return math.prod(self.emission.step_shape) + 2 * self.dynamics.regressors.width

    def split(self, values: Any) -> tuple[Any, Any]:
        """Split steps of data, as `data.covariates` joins them, into the emission's and the transition's."""
        if not self.dynamics.regressors.width:
            return values, None
        shape = self.emission.step_shape
        stop = math.prod(shape)
        return values[..., :stop].reshape(values.shape[:-1] + shape), values[..., stop:]

    def estimates(self) -> dict[str, Estimate]:
        """Return the quantities that a summary lists, in natural units, by name."""
        initial = {"initial": Estimate(self.initial_law.linear(), PROBABILITY)}
        found = {} if getattr(self.dynamics, "sets_initial", False) else initial
        for name, estimate in self.dynamics.estimates().items():
            found["transition" if name in ("probs", "transition") else f"transition.{name}"] = estimate
        return found | self.emission.estimates()

    def permuted(self, order: np.ndarray) -> "HMM":
        """Return the model whose state i is state `order[i]` of this one."""
        return self.evolve(
            initial_law=self.initial_law.take(order),
            dynamics=self.dynamics.permuted(order),
            emission=self.emission.permuted(order),
            state_names=self.state_names and tuple(self.state_names[state] for state in order),
        )

    def named(self, state_names: Iterable[str] | None) -> "HMM":
        """Return the model with these names for its states."""
        return self.evolve(state_names=_checked_names(state_names, self.num_states))

    def without_labels(self) -> "HMM":
        """Return the model as kernels see it."""
        return self.memo(
            "without labels", lambda: self.evolve(emission=self.emission.without_labels(), state_names=None)
        )

    def require_distributions(self) -> None:
        """Refuse a model that an optimiser has moved directly, since that bypasses the constructor."""
        parts = {"initial": self.initial_law, "transition": self.dynamics, "emission": self.emission}
        for name, part in parts.items():
            for node in jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Probabilities)):
                if isinstance(node, Probabilities):
                    node.require_distributions(name)

    def require_symbols(self, call: str) -> Categorical:
        """Return the categorical emission that `call` needs, or say that this model has none."""
        if (symbols := self.emission.as_categorical()) is None:
            family = type(self.emission).__name__
            hint = "; hf.forecast gives the law of the next state" * call.startswith("predict")
            raise ValueError(
                f"{call} needs probabilities of symbols (Categorical emissions), not {family}{hint}"
            )
        return symbols

    def require_constant_transition(self, call: str) -> None:
        """Refuse transitions that vary by step, on behalf of `call`."""
        if not self.dynamics.is_constant:
            raise ValueError(f"{call} needs one transition matrix, but this model's vary by step")


def _checked_names(given: Iterable[str] | None, states: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(given)
    if not (all(isinstance(name, str) for name in names) and len(set(names)) == len(names) == states):
        raise ValueError(f"state_names must be {states} different strings, one for each state")
    return names


class Unconstrained(Frozen):
    """A model's parameters as a pytree of real arrays that any optimiser may move."""

    static = ("structure", "zeros")
    initial: Array
    transition: PyTree
    emission: PyTree
    structure: jax.tree_util.PyTreeDef
    # For each array, which entries stand for probability 0. Being static, no optimiser can touch them.
    zeros: tuple[bytes, ...] | None

    @classmethod
    def of(cls, model: HMM, initial: PyTree, transition: PyTree, emission: PyTree) -> "Unconstrained":
        """Gather what each part of `model` gave for its own coordinates."""
        structure = jax.tree.structure(model)
        return cls.assemble(
            initial=initial, transition=transition, emission=emission, structure=structure, zeros=None
        )


def roles(model: HMM) -> Unconstrained:
    """Return the `Role` of each unconstrained coordinate of a concrete model."""
    return Unconstrained.of(model, model.initial_law.roles(), model.dynamics.roles(), model.emission.roles())


def to_unconstrained(model: HMM) -> Unconstrained:
    """Return logits, log-scales and the like. Zero probabilities stay zero however these are moved.

    Call it outside `jit`: in a trace the zeros are not known, and stay as logits of -1e9.
    """
    transition, emission = model.dynamics.to_unconstrained(), model.emission.to_unconstrained()
    params = Unconstrained.of(model, model.initial_law.logits(), transition, emission)
    if is_traced(params):
        return params
    zeros = jax.tree.map(lambda role: role == Role.ZERO, roles(model))
    if not any(map(np.any, jax.tree.leaves(zeros))):
        return params
    cleared = jax.tree.map(lambda zero, leaf: jnp.where(zero, 0, leaf), zeros, params)
    return cleared.evolve(zeros=tuple(zero.tobytes() for zero in jax.tree.leaves(zeros)))


def from_unconstrained(params: Unconstrained) -> HMM:
    """Return the model that `to_unconstrained`'s parameters describe, differentiably."""
    zeros = None
    if params.zeros is not None:
        leaves, structure = jax.tree.flatten(params)
        pairs = zip(params.zeros, leaves, strict=True)
        zeros = jax.tree.unflatten(
            structure, [np.frombuffer(z, bool).reshape(leaf.shape) for z, leaf in pairs]
        )
        params = jax.tree.map(lambda zero, leaf: jnp.where(zero, ZERO_LOGIT, leaf), zeros, params)
    template = jax.tree.unflatten(params.structure, [0] * params.structure.num_leaves)
    dynamics = template.dynamics.from_unconstrained(params.transition)
    return template.evolve(
        initial_law=Probabilities.from_logits(jnp.asarray(params.initial)),
        dynamics=dynamics.knowing_zeros(zeros.transition) if zeros else dynamics,
        emission=template.emission.from_unconstrained(params.emission),
    )
