"""Symbols in clusters, where each state emits only those of its own: the emission of a cloned model."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hmmfix import memory, parameters
from hmmfix.alphabet import Alphabet
from hmmfix.clones import Groups
from hmmfix.constraints import PROBABILITY
from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.emissions.base import Scorer, Weights
from hmmfix.emissions.categorical import Categorical
from hmmfix.kernels.paths import cumulative, draw
from hmmfix.kernels.semirings import LogSum, Semiring, einsum
from hmmfix.part import Estimate, Layout, require_keys
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_TO_EXPAND = 1 << 20


class Clustered(Categorical):
    """The first `clones[0]` states emit only the symbols v with `clusters[v] == 0`, and so on.

    `shares[i, k]` is the probability that state i emits the k-th symbol of its cluster, and is 0 past the
    cluster's size. By default the symbols of a cluster are equally likely. `probs` expands it to `[d, V]`.
    """

    static = ("clones", "clusters")  # type: ignore[assignment]
    saved_as = "clustered"
    clones: Groups
    clusters: Groups

    def __init__(
        self, clones: Any, clusters: Any, shares: Any = None, alphabet: Alphabet | Iterable[str] | None = None
    ) -> None:
        self.clones, self.clusters = Groups.in_runs("clones", clones), Groups.of("clusters", clusters)
        if self.clones.count != self.clusters.count:
            raise ValueError(
                f"there are {self.clusters.count} clusters, but clones lists {self.clones.count}"
            )
        is_own = self.clusters.is_filled[self.clones.group]
        shares = parameters.as_real(
            "shares", is_own / is_own.sum(1, keepdims=True) if shares is None else shares
        )
        if shares.shape != is_own.shape:
            raise ValueError(
                f"shares must be {is_own.shape}, states by the largest cluster, not {shares.shape}"
            )
        parameters.reject("shares", shares, ~is_own & (shares != 0), "its cluster has no such symbol")
        super().__init__(shares, alphabet)

    def __repr__(self) -> str:
        return (
            f"Clustered({self.num_states} states, {self.num_symbols} symbols, {self.clones.count} clusters)"
        )

    @property
    def shares(self) -> Float[Array, "d W"]:
        return self._probs.values

    @property
    def num_states(self) -> int:
        return len(self.clones.group)

    @property
    def num_symbols(self) -> int:
        return len(self.clusters.group)

    @property
    def table(self) -> Probabilities:
        shape = f"{self.num_states:,} x {self.num_symbols:,}"
        memory.require(
            24 * self.num_states * self.num_symbols, f"the {shape} table of symbols", "use `shares`"
        )
        is_own = self.clones.group[:, None] == self.clusters.group
        return Probabilities(
            *(namespace([a]).where(is_own, a[:, self.clusters.slot], 0) for a in self._probs)
        )

    def as_categorical(self) -> Self:
        return self

    def on_live_clones(self) -> "Clustered":
        """Return the emission whose states are the slots of whichever group emits the symbol."""
        return _OfLiveClones.assemble(**vars(self))

    def _emitters(self, x: Int[Array, " n"]) -> tuple[Int[Array, "n c"], Array, Int[Array, "n 1"]]:
        """Return the states in the slots of each symbol's group, which slots are filled, and its column."""
        group, slot = (jnp.asarray(a)[x.clip(0)] for a in (self.clusters.group, self.clusters.slot))
        return (
            jnp.asarray(self.clones.members)[group],
            jnp.asarray(self.clones.is_filled)[group],
            slot[:, None],
        )

    def _of_slots(self, semiring: Semiring, x: Array) -> Float[Array, "n c"]:
        states, is_filled, column = self._emitters(x)
        return jnp.where(is_filled, semiring.numbers(self._probs.take((states, column))), semiring.zero)

    def _of_states(self, semiring: Semiring, x: Array) -> Float[Array, "n d"]:
        is_own = jnp.asarray(self.clusters.group)[x.clip(0)][:, None] == self.clones.group[None]
        return jnp.where(is_own, self._of_slots(semiring, x)[:, self.clones.slot], semiring.zero)

    def likelihoods(self, semiring: Semiring) -> Callable[[Array], Array]:
        return lambda x: semiring.arrange(
            jnp.where(x[:, None] < 0, semiring.one, self._of_states(semiring, x))
        )

    def scorer(self) -> Scorer:
        return self.likelihoods(LogSum(self.shares.dtype))

    def columns(self, symbols: AnyArray) -> AnyArray:
        xp = jnp if is_traced((symbols, self)) else np
        group, slot = (xp.asarray(a)[symbols] for a in (self.clusters.group, self.clusters.slot))
        return xp.where(group[:, None] == self.clones.group[None], xp.asarray(self.shares).T[slot], 0)

    def emitted(self, laws: AnyArray) -> AnyArray:
        on_host, clones = isinstance(laws, np.ndarray), self.clones
        shares = self._probs.on_host() if on_host else self._probs.linear()
        by_slot = namespace([laws]).where(clones.is_filled, laws[..., clones.members], 0)
        by_group = (np.einsum if on_host else einsum)("...gc,gcw->...gw", by_slot, shares[clones.members])
        return by_group[..., self.clusters.group, self.clusters.slot]

    def compact_others(self) -> Self:
        shares = self._probs.linear()
        # Only the likeliest symbol's complement would cancel, and only that one is read.
        others = jnp.where(shares > 0.5, 0, shares).sum(1, keepdims=True)
        return self.evolve(_probs=Probabilities.plain(jnp.broadcast_to(others, shares.shape)))

    def rows_on_host(self) -> "csr_array":
        from scipy.sparse import csr_array

        is_own, group = self.clusters.is_filled[self.clones.group], self.clones.group
        rows = (self._probs.on_host()[is_own], self.clusters.members[group][is_own])
        return csr_array((*rows, np.pad(self.clusters.sizes[group].cumsum(), (1, 0))))

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        slots = draw(
            cumulative(self.shares), states, jax.random.uniform(key, states.shape, self.shares.dtype)
        )
        return jnp.asarray(self.clusters.members)[jnp.asarray(self.clones.group)[states], slots]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        shares, symbols = self._probs.on_host(), self.clusters.members[self.clones.group].astype(float)
        mean, square = ((shares * symbols**power).sum(1, keepdims=True) for power in (1, 2))
        return mean, square - mean**2

    def estimates(self) -> dict[str, Estimate]:
        if self.num_states * self.num_symbols > _MOST_TO_EXPAND:
            return {"shares": Estimate(self._probs.linear(), PROBABILITY)}
        return Categorical.assemble(_probs=self.table, alphabet=self.alphabet).estimates()

    def _live(self, weights: Weights, states: Int[Array, "n c"]) -> Float[Array, "n c"]:
        return jnp.take_along_axis(weights, states, 1)

    def statistics(self, x: Int[Array, " n"], weights: Weights) -> Float[Array, "d W"]:
        states, is_filled, column = self._emitters(x)
        counts = jnp.where(is_filled & (x >= 0)[:, None], self._live(weights, states), 0)
        wide = parameters.widest_float()
        return jnp.zeros(self.shares.shape, wide).at[states, column].add(counts.astype(wide))

    def permuted(self, order: np.ndarray) -> Self:
        raise ValueError("the states of a cloned model lie group by group, so they cannot be reordered")

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray, **options: Any) -> Categorical:  # type: ignore[override]
        return Categorical.from_weights(x, weights, **options)

    def allowing_unseen(self, x: np.ndarray, visits: np.ndarray) -> Self:
        return self

    def to_layout(self) -> Layout:
        layout = {key.replace("probs", "shares"): value for key, value in super().to_layout().items()}
        return {"clones": self.clones.sizes, "clusters": self.clusters.group} | layout

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(
            layout, "clustered", ["clones", "clusters"], ["shares", "log_shares", "alphabet", "unknown"]
        )
        labels = layout.get("alphabet")
        alphabet = None if labels is None else Alphabet(labels, layout.get("unknown"))
        checked = cls(layout["clones"], layout["clusters"], layout.get("shares"), alphabet)
        return (
            checked.evolve(_probs=Probabilities.from_layout(layout, "shares"))
            if "shares" in layout
            else checked
        )


class _OfLiveClones(Clustered):
    @property
    def num_states(self) -> int:
        return self.clones.width

    def _of_states(self, semiring: Semiring, x: Array) -> Array:
        return self._of_slots(semiring, x)

    def _live(self, weights: Weights, states: Array) -> Array:
        return weights
