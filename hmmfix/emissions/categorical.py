"""Symbols from a finite alphabet."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.backend import on_cpu
from hmmfix.emissions.base import Emission, Limits, Scorer, log_dirichlet, normalised_counts, not_whole_below
from hmmfix.kernels.paths import cumulative, draw
from hmmfix.kernels.semirings import lookup, outer_sum

_FEW_SYMBOLS = 128


class Categorical(Emission):
    """`probs[i, v]` is the probability that state i emits symbol v. With an alphabet, it takes labels."""

    static = ("alphabet",)
    probs: Float[Array, "d V"]
    alphabet: Alphabet | None

    def __init__(self, probs: Any, alphabet: Alphabet | Iterable[str] | None = None) -> None:
        probs = parameters.as_real("emission", probs)
        if probs.ndim != 2:
            raise ValueError(f"emission must have shape [states, symbols], not {probs.shape}")
        self.probs, self._tail = parameters.store_probabilities("emission", probs)
        self.alphabet = alphabet if alphabet is None or isinstance(alphabet, Alphabet) else Alphabet(alphabet)
        if self.alphabet is not None and len(self.alphabet) != self.num_symbols:
            raise ValueError(
                f"the alphabet has {len(self.alphabet)} labels, but emission has {self.num_symbols} columns"
            )

    @property
    def num_states(self) -> int:
        return self.probs.shape[-2]

    @property
    def num_symbols(self) -> int:
        return self.probs.shape[-1]

    @property
    def stored(self) -> tuple[Array, Array]:
        """The probabilities and their tail, as `hmmfix.parameters` takes them."""
        return self.probs, self._tail

    @property
    def log_probs(self) -> Float[Array, "d V"]:
        return parameters.log_with_tail(*self.stored)

    def scorer(self) -> Scorer:
        table = jnp.pad(self.log_probs.T, ((1, 0), (0, 0)))
        return lambda x: lookup(table, x + 1)

    def statistics(self, x: Int[Array, " n"], weights: Float[Array, "n d"]) -> Float[Array, "d V"]:
        """Return how often each state is expected to have emitted each symbol."""
        if not on_cpu() and self.num_symbols <= _FEW_SYMBOLS:  # Its threads would queue to add to each sum.
            return outer_sum(weights, jax.nn.one_hot(x, self.num_symbols, dtype=weights.dtype))
        wide = weights.astype(parameters.widest_float())
        return jax.ops.segment_sum(wide, x + 1, self.num_symbols + 1, mode="promise_in_bounds")[1:].T

    def maximise(self, statistics: Float[Array, "d V"], limits: Limits) -> Self:
        probs, tail = normalised_counts(statistics, limits.pseudo_counts(self.num_symbols), self.stored)
        return self.evolve(probs=probs, _tail=tail)

    def log_prior(self, limits: Limits) -> Array:
        return log_dirichlet(limits.pseudo_counts(self.num_symbols), self.log_probs)

    def gradient(self, x: Array, weights: Float[Array, "n d"]) -> tuple[Self, None]:
        counts = self.statistics(x, weights)
        pull_back = jax.vjp(lambda emission: emission.log_probs, parameters.cast(self, counts.dtype))[1]
        return pull_back(counts)[0], None

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return draw(cumulative(self.probs), states, jax.random.uniform(key, states.shape, self.probs.dtype))

    def to_unconstrained(self) -> Array:
        return parameters.to_logits(*self.stored)

    def from_unconstrained(self, params: Array) -> Self:
        probs, tail = parameters.from_logits(params)
        return self.evolve(probs=probs, _tail=tail)

    @property
    def support(self) -> str:
        return f"a symbol from 0 to {self.num_symbols - 1}, or -1 for a missing one"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return not_whole_below(x, self.num_symbols)

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        return jnp.where(keep & ~jnp.isnan(x), x.astype(jnp.int32), MISSING)

    def observed(self, x: Array) -> Bool[Array, "..."]:
        return x != MISSING

    def encode(self, sequence: Any) -> np.ndarray:
        are_codes = not isinstance(sequence, str) and all(map(_is_code, sequence))
        if self.alphabet is not None and not are_codes:
            return self.alphabet.encode(sequence)
        if isinstance(sequence, str) or any(isinstance(label, str) for label in sequence):
            raise ValueError("this model has no alphabet: pass integer symbols, or give Categorical one")
        return super().encode(sequence)

    def without_labels(self) -> Self:
        return self.evolve(alphabet=None)


def _is_code(item: Any) -> bool:
    return item is None or (isinstance(item, Real) and not isinstance(item, bool))
