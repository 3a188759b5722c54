"""The hidden Markov model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.alphabet import Alphabet
from hmmfix.emissions import Categorical, Emission
from hmmfix.pytree import Frozen, is_traced


class HMM(Frozen):
    """An immutable model: the law of the state behind the first observation, transitions, and emissions.

    `transition[i, j]` is the probability of moving from i to j. Given as `[steps, d, d]`, matrix t leads
    from the state behind `obs[t]` to the next. A bare `[d, V]` matrix as `emission` means `Categorical`.
    """

    initial: Float[Array, " d"]
    transition: Float[Array, "*steps d d"]
    emission: Emission

    def __init__(self, initial: Any, transition: Any, emission: Any) -> None:
        initial, transition = (
            parameters.as_real("initial", initial),
            parameters.as_real("transition", transition),
        )
        self.emission = emission if isinstance(emission, Emission) else Categorical(emission)
        if initial.ndim != 1:
            raise ValueError(f"initial must have shape [states], not {initial.shape}")
        d = len(initial)
        if transition.ndim > 3 or transition.shape[-2:] != (d, d):
            raise ValueError(
                f"initial has {d} states, so transition must have shape ({d}, {d}) or (steps, {d}, {d}), "
                f"not {transition.shape}"
            )
        if self.emission.num_states != d:
            raise ValueError(f"initial has {d} states, but emission has {self.emission.num_states}")
        self.initial, self._initial_tail = parameters.store_probabilities("initial", initial)
        self.transition, self._transition_tail = parameters.store_probabilities("transition", transition)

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
    def is_time_varying(self) -> bool:
        return self.transition.ndim > self.initial.ndim + 1

    @property
    def alphabet(self) -> Alphabet | None:
        """The labels of a categorical model's symbols, if it has any."""
        return self.emission.alphabet if isinstance(self.emission, Categorical) else None

    @property
    def stored_initial(self) -> tuple[Array, Array]:
        """The initial law and its tail, as `hmmfix.parameters` takes them."""
        return self.initial, self._initial_tail

    @property
    def stored_transition(self) -> tuple[Array, Array]:
        """The transitions and their tail, as `hmmfix.parameters` takes them."""
        return self.transition, self._transition_tail

    @property
    def log_initial(self) -> Float[Array, " d"]:
        """The logarithm of `initial`, right also for entries too small for float32."""
        return parameters.log_with_tail(*self.stored_initial)

    @property
    def log_transition(self) -> Float[Array, "*steps d d"]:
        """The logarithm of `transition`, right also for entries too small for float32."""
        return parameters.log_with_tail(*self.stored_transition)

    def without_labels(self) -> "HMM":
        """Return the model as kernels see it."""
        return self.memo("without labels", lambda: self.evolve(emission=self.emission.without_labels()))

    def require_distributions(self) -> None:
        """Refuse a model that an optimiser has moved directly, since that bypasses the constructor."""
        tables = {"initial": self.initial, "transition": self.transition}
        if isinstance(self.emission, Categorical):
            tables["emission"] = self.emission.probs
        for name, table in tables.items():
            if not is_traced(table):
                rows = np.asarray(table)
                # Loose enough to let finite differences through.
                if not (rows.min(initial=0) >= 0 and abs(rows.sum(-1) - 1).max(initial=0) < 0.01):
                    raise ValueError(
                        f"the model's {name} no longer holds probabilities that sum to 1: "
                        "optimise hf.to_unconstrained(model), not the model itself"
                    )

    def require_symbols(self, call: str) -> Categorical:
        """Return the categorical emission that `call` needs, or say that this model has none."""
        if not isinstance(self.emission, Categorical):
            family = type(self.emission).__name__
            hint = "; hf.forecast gives the law of the next state" * call.startswith("predict")
            raise ValueError(
                f"{call} needs probabilities of symbols (Categorical emissions), not {family}{hint}"
            )
        return self.emission

    def require_constant_transition(self, call: str) -> None:
        """Refuse transitions that vary by step, on behalf of `call`."""
        if self.is_time_varying:
            raise ValueError(f"{call} needs one transition matrix, but this model's vary by step")


class Unconstrained(Frozen):
    """A model's parameters as a pytree of real arrays that any optimiser may move."""

    static = ("family", "zeros")
    initial: Array
    transition: Array
    emission: Any
    family: Any
    # For each array, which entries stand for probability 0. Being static, no optimiser can touch them.
    zeros: tuple[bytes, ...] | None


def to_unconstrained(model: HMM) -> Unconstrained:
    """Return logits, log-scales and the like. Zero probabilities stay zero however these are moved.

    Call it outside `jit`: in a trace the zeros are not known, and stay as logits of -1e9.
    """
    params = Unconstrained.assemble(
        initial=parameters.to_logits(*model.stored_initial),
        transition=parameters.to_logits(*model.stored_transition),
        emission=model.emission.to_unconstrained(),
        family=jax.tree.structure(model.emission),
        zeros=None,
    )
    if is_traced(params):
        return params
    leaves, structure = jax.tree.flatten_with_path(params)
    zeros = [
        (np.asarray(leaf) == parameters.ZERO_LOGIT) & ("mean" not in jax.tree_util.keystr(path))
        for path, leaf in leaves
    ]
    if not any(map(np.any, zeros)):
        return params
    cleared = jax.tree.unflatten(
        structure, (jnp.where(zero, 0, leaf) for zero, (_, leaf) in zip(zeros, leaves, strict=True))
    )
    return cleared.evolve(zeros=tuple(zero.tobytes() for zero in zeros))


def from_unconstrained(params: Unconstrained) -> HMM:
    """Return the model that `to_unconstrained`'s parameters describe, differentiably."""
    if params.zeros is not None:
        leaves, structure = jax.tree.flatten(params)
        restored = (
            jnp.where(np.frombuffer(zero, bool).reshape(leaf.shape), parameters.ZERO_LOGIT, leaf)
            for zero, leaf in zip(params.zeros, leaves, strict=True)
        )
        params = jax.tree.unflatten(structure, restored)
    template = jax.tree.unflatten(params.family, [0] * params.family.num_leaves)
    initial, initial_tail = parameters.from_logits(jnp.asarray(params.initial))
    transition, transition_tail = parameters.from_logits(jnp.asarray(params.transition))
    return HMM.assemble(
        initial=initial,
        _initial_tail=initial_tail,
        transition=transition,
        _transition_tail=transition_tail,
        emission=template.from_unconstrained(params.emission),
    )
