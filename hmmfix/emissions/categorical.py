"""Symbols from a finite alphabet."""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.alphabet import MISSING, Alphabet
from hmmfix.constraints import PROBABILITY
from hmmfix.data.arrays import AnyArray
from hmmfix.emissions.base import Emission, Scorer, Weights
from hmmfix.emissions.columns import not_whole_below
from hmmfix.emissions.laws import Law, Table
from hmmfix.kernels import forms
from hmmfix.kernels.paths import cumulative, draw
from hmmfix.kernels.semirings import Semiring, einsum, lookup
from hmmfix.kernels.sweep import symbol_rows
from hmmfix.kernels.symbols import sum_by_symbol
from hmmfix.part import Estimate, Layout, Limits, require_keys
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Categorical(Emission):
    """`probs[i, v]` is the probability that state i emits symbol v. With an alphabet, it takes labels."""

    static = ("alphabet",)
    saved_as = "categorical"
    fit_names = {"categorical": {}}
    is_discrete = True
    takes_pseudo_counts = True
    example = 0.0

    def __init__(self, probs: Any, alphabet: Alphabet | Iterable[str] | None = None) -> None:
        probs = parameters.as_real("emission", probs)
        if probs.ndim != 2:
            raise ValueError(f"emission must have shape [states, symbols], not {probs.shape}")
        self._probs = Probabilities.of("emission", probs)
        self.alphabet = alphabet if alphabet is None or isinstance(alphabet, Alphabet) else Alphabet(alphabet)
        if self.alphabet is not None and len(self.alphabet) != self.num_symbols:
            raise ValueError(
                f"the alphabet has {len(self.alphabet)} labels, but emission has {self.num_symbols} columns"
            )

    def __repr__(self) -> str:
        return f"Categorical(probs={self.probs!r}{f', alphabet={self.alphabet!r}' if self.alphabet else ''})"

    @property
    def table(self) -> Probabilities:
        return self._probs

    @property
    def probs(self) -> Float[Array, "d V"]:
        return self.table.values

    @property
    def log_probs(self) -> Float[Array, "d V"]:
        return self.table.logs()

    @property
    def num_states(self) -> int:
        return self.probs.shape[-2]

    @property
    def num_symbols(self) -> int:
        return self.probs.shape[-1]

    def as_categorical(self) -> Self | None:
        return self if type(self).scorer is Categorical.scorer else None

    def likelihoods(self, semiring: Semiring) -> Callable[[Int[Array, " rows"]], Array]:
        """Return the look-up of each state's probability of a symbol, which is 1 for a gap."""
        table = symbol_rows(semiring, forms.Table(self.table))
        return lambda x: semiring.rows(table, x + 1)

    def columns(self, symbols: Int[AnyArray, " n"]) -> Float[AnyArray, "n d"]:
        """Return each state's probability of each of these symbols."""
        return (jnp if is_traced((symbols, self)) else np).asarray(self.probs).T[symbols]

    def emitted(self, laws: Float[AnyArray, "... d"]) -> Float[AnyArray, "... V"]:
        """Return the law of the symbol, given that of the state."""
        if isinstance(laws, np.ndarray):
            return laws @ self._probs.on_host()
        return einsum("...i,iv->...v", laws, self._probs.linear())

    def compact_others(self) -> Self | None:
        """If `table` is not stored, return the emission that gives the probability of any other symbol."""
        return None

    def rows_on_host(self) -> "np.ndarray | csr_array":
        """Return `table` in float64, as a sparse array if it is not stored."""
        return self._probs.on_host()

    def scorer(self) -> Scorer:
        table = jnp.pad(self.log_probs.T, ((1, 0), (0, 0)))
        return lambda x: lookup(table, x + 1)

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        return draw(cumulative(self.probs), states, jax.random.uniform(key, states.shape, self.probs.dtype))

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [Table(self.table.on_host())]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        probs, symbols = self._probs.on_host(), np.arange(self.num_symbols)[:, None]
        return probs @ symbols, probs @ symbols**2 - (probs @ symbols) ** 2

    def estimates(self) -> dict[str, Estimate]:
        labels = self.alphabet.labels if self.alphabet else tuple(map(str, range(self.num_symbols)))
        return {"probs": Estimate(self._probs.linear(), PROBABILITY, (labels,))}

    def statistics(self, x: Int[Array, " n"], weights: Weights) -> Float[Array, "d V"]:
        """Return how often each state is expected to have emitted each symbol."""
        return sum_by_symbol(x, weights, self.num_symbols)

    def expected_log_likelihood(self, statistics: Float[Array, "d V"]) -> Array:
        return self._probs.log_likelihood(statistics)

    def maximise(self, statistics: Float[Array, "d V"], limits: Limits) -> Self:
        return self.evolve(_probs=self._probs.reestimated(statistics, limits.pseudo_counts(self.num_symbols)))

    def log_prior(self, limits: Limits) -> Array:
        return self._probs.log_likelihood(limits.pseudo_counts(self.num_symbols))

    def gradient(self, x: Array, weights: Weights) -> tuple[Self, None]:
        counts = self.statistics(x, weights)
        pull_back = jax.vjp(lambda emission: emission._probs.logs(), parameters.cast(self, counts.dtype))[1]
        return pull_back(counts)[0], None

    @classmethod
    def from_weights(  # type: ignore[override]
        cls, x: np.ndarray, weights: np.ndarray, alphabet: Alphabet | None = None, symbols: int | None = None
    ) -> Self:
        size = symbols or (len(alphabet) if alphabet else int(x.max()) + 1)
        counts = np.stack([np.bincount(x.astype(int), of_state, size) for of_state in weights.T])
        # EM never revives a symbol that a state starts without, so each also gets a tenth of the overall law.
        overall = (counts.sum(0) + 1) / (counts.sum() + size)
        smoothed = counts + (0.1 * counts.sum(1, keepdims=True) + 1) * overall
        return cls(smoothed / smoothed.sum(1, keepdims=True), alphabet)

    def options(self) -> dict[str, Any]:
        return {"alphabet": self.alphabet, "symbols": self.num_symbols}

    def allowing_unseen(self, x: np.ndarray, visits: np.ndarray) -> Self:
        """Give the unknown label each state's share of the labels seen once, as Good and Turing would."""
        if self.alphabet is None or self.alphabet.unknown is None:
            return self
        seen, probs = np.bincount(x[x >= 0].astype(int), minlength=self.num_symbols), self._probs.on_host()
        unknown = self.alphabet.labels.index(self.alphabet.unknown)
        joint = (visits[:, None] + 1e-9) * probs
        counts = seen * joint / np.maximum(joint.sum(0), 1e-300)
        # One more sighting, shared out by size, leaves the label no evidence if no label was rare.
        novel = counts[:, seen == 1].sum(1) / (counts.sum(1) + 1) + 1 / (seen.sum() + 1)
        probs[:, unknown] += novel * (probs[:, unknown] > 0)
        return self.evolve(_probs=Probabilities._make((probs / probs.sum(1, keepdims=True), 0 * probs)))

    def to_unconstrained(self) -> Array:
        return self._probs.logits()

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(_probs=Probabilities.from_logits(params))

    def roles(self) -> np.ndarray:
        return self._probs.roles()

    def to_layout(self) -> Layout:
        labels = self.alphabet and {"alphabet": list(self.alphabet.labels), "unknown": self.alphabet.unknown}
        return self._probs.to_layout("probs") | (labels or {})

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "categorical", ["probs"], ["log_probs", "alphabet", "unknown"])
        labels = layout.get("alphabet")
        checked = cls(layout["probs"], None if labels is None else Alphabet(labels, layout.get("unknown")))
        return checked.evolve(_probs=Probabilities.from_layout(layout, "probs"))

    @property
    def num_outcomes(self) -> int:
        return self.num_symbols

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

    def labelled(self, names: tuple[str, ...] | None, alphabets: list[Alphabet | None]) -> Self:
        return self.evolve(alphabet=alphabets[0])

    def without_labels(self) -> Self:
        return self.evolve(alphabet=None)


def _is_code(item: object) -> bool:
    return item is None or (isinstance(item, Real) and not isinstance(item, bool))
