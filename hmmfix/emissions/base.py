"""The protocol that every emission family follows."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.alphabet import MISSING
from hmmfix.kernels.semirings import outer_sum
from hmmfix.pytree import Frozen

Scorer = Callable[[Array], Float[Array, "n d"]]
_MANY_COLUMNS = 64


class Limits(NamedTuple):
    """What keeps an M-step from degenerate answers. The defaults give pure maximum likelihood."""

    pseudo_count: Any = 0.0  # Added to the count of each outcome that is not a structural zero,
    smoothing: Any = 0.0  # as is an equal share of this.
    variance_floor: Any = 0.0
    frozen: frozenset[str] = frozenset()

    def pseudo_counts(self, outcomes: int) -> Any:
        return self.pseudo_count + self.smoothing / outcomes


class Emission(Frozen):
    """A family of emissions. A subclass keeps its parameters as array attributes, and needs only
    `num_states` and `log_prob` for inference; `event_shape` too if an observation is a vector.
    """

    static: ClassVar[tuple[str, ...]] = ("names",)
    names: tuple[str, ...] | None = None  # If set, a data frame's columns are picked by these names.

    @property
    def num_states(self) -> int:
        raise NotImplementedError

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        """Return the log-density of `x[n, *event_shape]` in each state."""
        if type(self).scorer is Emission.scorer:
            raise NotImplementedError(f"{type(self).__name__} must define log_prob")
        return self.scorer()(self.blank(jnp.asarray(x), jnp.ones(len(x), bool)))

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        """Draw an observation for each state."""
        raise ValueError(f"{type(self).__name__} emissions cannot be sampled")

    def to_unconstrained(self) -> Any:
        """Return a pytree of parameters that an optimiser may move freely."""
        return jax.tree.leaves(self)

    def from_unconstrained(self, params: Any) -> Self:
        """Invert `to_unconstrained`. Only the static attributes of `self` may be read."""
        return jax.tree.unflatten(jax.tree.structure(self), params)

    # EM needs the next two. A family without them is fitted by gradient.

    def statistics(self, x: Array, weights: Float[Array, "n d"]) -> Any:
        """Return a pytree of sums over `x`, as `scorer` takes it, each with the states on its first axis."""
        raise ValueError(f"EM needs {type(self).__name__} to define `statistics` and `maximise`")

    def maximise(self, statistics: Any, limits: Limits) -> Self:
        """Return the emission that fits the statistics best. A state with no weight stays as it is."""
        raise ValueError(f"EM needs {type(self).__name__} to define `statistics` and `maximise`")

    @property
    def has_m_step(self) -> bool:
        return type(self).maximise is not Emission.maximise

    def log_prior(self, limits: Limits) -> Any:
        """Return what `maximise` maximises beside the expected log-likelihood."""
        return 0.0

    # The rest has defaults, which the built-in families refine for speed or for partly missing vectors.

    def scorer(self) -> Scorer:
        """Return `log_prob` with its set-up done once, giving 0 for a missing observation."""

        def score(x: Array) -> Array:
            observed = self.observed(x)
            # Gaps borrow a real observation, which keeps NaN out of the gradient whatever the support.
            stand_in = jnp.nan_to_num(x[jax.lax.argmax(observed, 0, jnp.int32)], nan=1.0)
            filled = jnp.where(self._per_entry(observed), x, stand_in[None])
            return jnp.where(observed[:, None], self.log_prob(filled), 0)

        return score

    def gradient(self, x: Array, weights: Float[Array, "n d"]) -> tuple[Self, Array | None]:
        """Differentiate `sum(weights * log_prob(x))` by the parameters and by `x`."""
        logs, pull_back = jax.vjp(lambda emission, x: emission.scorer()(x), self, x)
        return pull_back(weights.astype(logs.dtype))

    @property
    def support(self) -> str:
        """What an observation must be, for error messages."""
        return "a finite number" if not self.event_shape else "a vector of finite numbers, or all NaN"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        """Mark the observations that are neither in the support nor missing."""
        return self._any_entry(jnp.isinf(x)) | self._partly_missing(x)

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        """Convert valid observations to what `scorer` takes, making those not in `keep` missing."""
        real = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
        return jnp.where(
            self._per_entry(keep), real.astype(jnp.promote_types(real.dtype, "float32")), jnp.nan
        )

    def clean(self, x: Array, lengths: Int[Array, " n"], first: Any = 0) -> tuple[Array, Bool[Array, "n T"]]:
        """Blank the padding and the invalid values of `x[n, T, ...]`, from step `first`; mark the latter."""
        active = first + jnp.arange(x.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
        wrong = self.invalid(x) & active
        return self.blank(x, active & ~wrong), wrong

    def observed(self, x: Array) -> Bool[Array, "..."]:
        """Mark the results of `blank` that are not wholly missing."""
        return self._any_entry(~jnp.isnan(x))

    def encode(self, sequence: Any) -> np.ndarray:
        """Turn one sequence that holds labels or None into numbers."""
        try:
            return np.asarray(sequence, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{type(self).__name__} emissions take numbers: {error}") from error

    def without_labels(self) -> Self:
        """Drop what only the host needs, so that models which differ in it share compiled code."""
        return self.evolve(names=None)

    def _any_entry(self, marks: Array) -> Array:
        return marks.any(tuple(range(-len(self.event_shape), 0))) if self.event_shape else marks

    def _per_entry(self, marks: Array) -> Array:
        return marks.reshape(marks.shape + (1,) * len(self.event_shape))

    def _partly_missing(self, x: Array) -> Array:
        return self._any_entry(jnp.isnan(x)) & self._any_entry(~jnp.isnan(x))


def normalised_counts(counts: Array, extra: Any, stored: tuple[Array, Array]) -> tuple[Array, Array]:
    """The M-step of stored distributions. Zeros stay zeros, and a row with no counts stays as it is."""
    previous = parameters.with_tail(*stored)
    is_used = counts.sum(-1, keepdims=True) > 0
    counts = jnp.where(previous > 0, counts + extra, 0)
    probabilities = jnp.where(is_used, ratio(counts, counts.sum(-1, keepdims=True), 0), previous)
    is_tiny = (probabilities > 0) & (probabilities < parameters.TAIL_BELOW)
    return probabilities, jnp.log(jnp.where(is_tiny, probabilities, 1))


def log_dirichlet(extra: Any, logs: Array) -> Array:
    """Return the log-prior that adding `extra` to counts stands for, up to a constant."""
    return jnp.sum(extra * jnp.where(jnp.isfinite(logs), logs, 0))


def ratio(total: Array, weight: Array, otherwise: Any) -> Array:
    """Return a weighted mean, or `otherwise` where there is no weight."""
    return jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1), otherwise)


def sum_over_columns(term: Callable[..., Array], x: Array, *tables: Array) -> Float[Array, "n d"]:
    """Add up `term(x, *tables)` over the columns of `x[n, D]` and of tables `[d, D]`, which it broadcasts."""
    x, rows = x.reshape(len(x), -1), [table.reshape(len(table), -1) for table in tables]
    if not 1 < x.shape[1] < min(len(x), _MANY_COLUMNS):
        return term(x[:, None], *(row[None] for row in rows)).sum(-1)
    # A few columns would leave the vector registers half empty, so the paths go there instead.
    return term(jax.lax.optimization_barrier(x.T)[:, None], *(row.T[..., None] for row in rows)).sum(0).T


def column_sums(weights: Float[Array, "n d"], *columns: Array) -> tuple[Float[Array, "d D"], ...]:
    """Return the weighted sums of each array of columns, in the widest floats, with NaN counted as 0."""
    wide = parameters.widest_float()
    joined = jnp.concatenate([part.reshape(len(part), -1).astype(wide) for part in columns], 1)
    sums = outer_sum(weights.astype(wide), jnp.where(jnp.isnan(joined), 0, joined))
    return tuple(jnp.split(sums, len(columns), 1))


def not_whole_below(x: Array, stop: float) -> Array:
    """Mark the entries that are neither missing nor one of 0, 1, ..., `stop - 1`."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return (x < MISSING) | (x >= stop) | (x > jnp.floor(x))
    if x.dtype == bool:
        x = x.astype(jnp.int8)
    too_large = x >= int(stop) if stop <= jnp.iinfo(x.dtype).max else jnp.zeros(x.shape, bool)
    return too_large | (x < MISSING) if jnp.issubdtype(x.dtype, jnp.signedinteger) else too_large


class Counted(Emission):
    """What families of whole numbers share: -1 is missing too, and vector entries are independent."""

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        real = super().blank(x, keep)
        return jnp.where(real == MISSING, jnp.nan, real)
