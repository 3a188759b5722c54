"""The protocol that every emission family follows."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from hmmfix import backend, newton
from hmmfix.alphabet import Alphabet
from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.data.covariates import as_lags
from hmmfix.emissions.laws import FromCdf, Law
from hmmfix.kernels.forms import Form, Table
from hmmfix.part import Limits, Part

if TYPE_CHECKING:
    from hmmfix.emissions.categorical import Categorical

Scorer = Callable[[Array], Float[Array, "n d"]]
Weights = Float[Array, "n d"]


class Emission(Part):
    """A family of emissions. A subclass keeps its parameters as array attributes.

    Inference needs only `num_states` and `log_prob`, and `event_shape` if an observation is a vector.
    With `from_weights` too, `fit` needs no start. All else has a default.
    """

    static: ClassVar[tuple[str, ...]] = ("names",)
    names: tuple[str, ...] | None = None  # If set, a data frame's columns are picked by these names.
    alphabet: Alphabet | None = None
    is_discrete: ClassVar[bool] = False  # Whether observations are whole numbers, with -1 for a gap.
    takes_covariates: ClassVar[bool] = False
    needs_vectors: ClassVar[bool] = False  # Whether a 2-D array is always one sequence of vectors.
    takes_pseudo_counts: ClassVar[bool] = False
    # Whether `maximise` finds the best of the other parameters given those in `limits.frozen`.
    m_step_can_freeze: ClassVar[bool] = False
    # Whether the mean of `laws` is linear in the lags, so that forecast means need no simulation.
    is_linear_in_lags: ClassVar[bool] = False
    # The work of scoring a number and adding up its statistics, in units of a Gaussian's. It rations starts.
    relative_cost: ClassVar[int] = 1
    # A value in the support. With it, `fit` checks the data before `from_weights` sees any.
    example: ClassVar[float | None] = None

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    def log_prob(self, x: Array) -> Float[Array, "n d"]:
        """Return the log-density of `x[n, *event_shape]` in each state."""
        if type(self).scorer is Emission.scorer:
            raise NotImplementedError(f"{type(self).__name__} must define log_prob")
        return self.scorer()(self.blank(jnp.asarray(x), jnp.ones(len(x), bool)))

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray, **options: Any) -> Self:
        """Return a rough fit to observations with no gaps, given their `[n, d]` weights in each state."""
        raise ValueError(f"{cls.__name__} defines no `from_weights`, so fit needs a `start`")

    @classmethod
    def joint_columns(cls, available: int, options: Mapping[str, object]) -> int | None:
        """Return how many neighbouring columns make one observation, if `fit` must not take them apart."""
        return None

    @classmethod
    def options_from_data(cls, x: np.ndarray, options: Mapping[str, object]) -> dict[str, object]:
        """Complete the options of `from_weights` with those that all the data, `x[n, columns]`, settles."""
        return dict(options)

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        """Draw an observation for each state."""
        raise ValueError(f"{type(self).__name__} emissions cannot be sampled")

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Float[Array, "n K"]) -> Array:
        """Draw an observation for each state, given its lags and covariates."""
        return self.sample(key, states)

    def symbols_given(self, regressors: AnyArray) -> Float[AnyArray, "n d V"] | None:
        """Return the probability of each symbol at `regressors[n, K]`, for a regression of symbols."""
        return None

    def next_lags(self, x: AnyArray, regressors: AnyArray) -> AnyArray:
        """Return the lags of the step after `x[..., columns]`, whose own `regressors` begin with its lags."""
        latest = as_lags(x, self.regressors, [family.is_discrete for family in self.by_column()])
        width = self.regressors.lags * self.regressors.lagged_columns
        return namespace([x, regressors]).concatenate([latest, regressors], -1)[..., :width]

    def laws(self, steps: np.ndarray) -> list[Law]:
        """Return each column's law in each state, for residuals, forecasts and plots. Define this or `cdf`.

        `steps[n, *step_shape]` gives what the laws may depend on: covariates, or a number of trials. In a
        forecast, its observations are NaN.
        """
        if type(self).cdf is Emission.cdf:
            raise ValueError(f"{type(self).__name__} emissions define neither `cdf` nor `laws`")
        columns, rows = math.prod(self.event_shape), steps.reshape(len(steps), -1)
        moments = self.moments() or (np.full((1, columns), np.nan),) * 2

        def law(column: int) -> Law:
            def cdf(x: np.ndarray) -> np.ndarray:
                shape = np.broadcast_shapes(x.shape[:-1], (len(rows),))
                at = np.broadcast_to(rows, (*shape, rows.shape[1])).astype(float)
                at[..., column] = x[..., 0]
                with backend.eagerly():
                    found = np.asarray(self.cdf(jnp.asarray(at.reshape(-1, *self.step_shape))))
                return found.reshape(*shape, self.num_states, columns)[..., column]

            return FromCdf(cdf, (moments[0][:, column], moments[1][:, column]), self.is_discrete)

        return [law(column) for column in range(columns)]

    def cdf(self, x: ArrayLike) -> Float[np.ndarray, "n d *D"]:
        """Return P(column <= its value in `x[n, *step_shape]`) in each state."""
        steps = np.asarray(x, np.float64)
        columns = zip(self.laws(steps), steps.reshape(len(steps), -1).T, strict=False)
        found = [law.tails(column[:, None]).lower for law, column in columns]
        return np.stack(found, -1).reshape(len(steps), self.num_states, *self.event_shape)

    def moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the mean and variance of each column in each state, `[d, D]`, if they are known."""
        return None

    # Reading observations.

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of a step as the methods below take it: an observation, then any regressors."""
        width = self.regressors.width
        return (math.prod(self.event_shape) + width,) if width else self.event_shape

    @property
    def num_outcomes(self) -> float:
        """For a discrete family, the whole number that its values stay under."""
        return math.inf

    @property
    def support(self) -> str:
        """What an observation must be, for error messages."""
        if not self.event_shape:
            return "a finite number"
        return (
            "a vector of finite numbers, or all NaN; to take partly missing vectors, let log_prob leave out "
            "the NaN entries, or give each column a family of its own"
        )

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        """Mark the observations that are neither in the support nor missing."""
        is_wrong = self._any_entry(jnp.isinf(x))
        if not self.event_shape:
            return is_wrong
        # A `log_prob` that leaves out missing entries gives probability 1 when it sees none.
        leaves_out_gaps = (self.log_prob(jnp.full((1, *self.event_shape), jnp.nan)) == 0).all()
        return is_wrong | (self._partly_missing(x) & ~leaves_out_gaps)

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        """Convert valid observations to what `scorer` takes, making those not in `keep` missing."""
        real = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
        real = real.astype(jnp.promote_types(real.dtype, "float32"))
        return jnp.where(self._per_entry(keep), real, jnp.nan)

    def clean(self, x: AnyArray, lengths: Int[AnyArray, " n"], first: ArrayLike = 0) -> tuple[Array, Array]:
        """Blank the padding and the invalid values of `x[n, T, ...]`, from step `first`; mark the latter."""
        active = first + jnp.arange(x.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
        wrong = self.invalid(x := jnp.asarray(x)) & active
        return self.blank(x, jnp.asarray(active & ~wrong)), wrong

    def observed(self, x: Array) -> Bool[Array, "..."]:
        """Mark the results of `blank` that are not wholly missing."""
        return self._any_entry(~jnp.isnan(x))

    def encode(self, sequence: Any) -> np.ndarray:
        """Turn one sequence that holds labels or None into numbers."""
        try:
            return np.asarray(sequence, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{type(self).__name__} emissions take numbers: {error}") from error

    def by_column(self) -> list["Emission"]:
        """Return the family that each column of an observation belongs to."""
        return [self] * math.prod(self.event_shape)

    def labelled(self, names: tuple[str, ...] | None, alphabets: list[Alphabet | None]) -> Self:
        """Return the family with these names and alphabets for its columns."""
        return self.evolve(names=names if self.event_shape else None)

    def without_labels(self) -> Self:
        """Drop what only the host needs, so that models which differ in it share compiled code."""
        return self.evolve(names=None)

    # Inference. The built-in families refine these for speed.

    def scorer(self) -> Scorer:
        """Return `log_prob` with its set-up done once, giving 0 for a missing observation."""
        return self._scoring_gaps_as_zero(self.log_prob)

    def gradient(self, x: Array, weights: Weights) -> tuple[Self, Array | None]:
        """Differentiate `sum(weights * log_prob(x))` by the parameters and by `x`."""
        logs, pull_back = jax.vjp(lambda emission, x: emission.scorer()(x), self, x)
        return pull_back(weights.astype(logs.dtype))

    def as_categorical(self) -> "Categorical | None":
        """Return the family as a table of symbols if it is one, which kernels then look up in their loop."""
        return None

    def kernel_form(self) -> Form | None:
        """Return what a GPU kernel needs to score the family in its loop. Otherwise it is given scores."""
        return None if (symbols := self.as_categorical()) is None else Table(symbols.table)

    # EM. Without `statistics` and `maximise`, the M-step is a step of Newton's method.

    def statistics(self, x: Array, weights: Weights) -> PyTree:
        """Return a pytree of sums over `x`, as `scorer` takes it."""

        def expected(params: PyTree) -> Array:
            return jnp.sum(weights * jnp.where(weights > 0, self.from_unconstrained(params).scorer()(x), 0))

        return newton.expand(expected, self.to_unconstrained(), weights.sum())

    def expected_log_likelihood(self, statistics: PyTree) -> ArrayLike:
        """Return a function of the parameters with the log-likelihood's gradient (Fisher's identity).

        With it, standard errors reuse the E-step that the fit has compiled.
        """
        return statistics.gradient @ ravel_pytree(self.to_unconstrained())[0]

    @property
    def statistics_give_gradient(self) -> bool:
        """Whether `expected_log_likelihood` was written for these `statistics`."""
        owner = next(base for base in type(self).__mro__ if "statistics" in vars(base))
        return "expected_log_likelihood" in vars(owner)

    def maximise(self, statistics: PyTree, limits: Limits) -> Self:
        """Return the emission that fits the statistics best. A state with no weight stays as it is."""
        is_frozen = self.coordinates_of(limits.frozen) if limits.frozen else None
        return self.from_unconstrained(newton.step(self.to_unconstrained(), statistics, is_frozen))

    @property
    def has_m_step(self) -> bool:
        """Whether `statistics` are sufficient, so that they can be averaged and EM never overshoots."""
        return type(self).maximise is not Emission.maximise

    def can_maximise_given(self, frozen: Collection[str]) -> bool:
        """Tell whether EM stays right with these parameters frozen."""
        is_frozen = {name in frozen for name in self.parameter_names()}
        return len(is_frozen) < 2 or self.m_step_can_freeze or not self.has_m_step

    def centre(self) -> Array | None:
        """Return a point near the data, if statistics about zero would cancel far from it."""
        return None

    # The search for a good fit.

    @property
    def has_starts(self) -> bool:
        return inspect.getattr_static(self, "from_weights") is not vars(Emission)["from_weights"]

    def refitted(self, x: np.ndarray, weights: np.ndarray) -> Self:
        """Return the rough fit of `from_weights`, with this emission's options and labels."""
        return self.from_weights(x, weights, **self.options()).evolve(names=self.names)

    def for_clustering(self, steps: np.ndarray) -> np.ndarray:
        """Take out of `steps[n, columns]` what says nothing of the state."""
        return steps

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        """Map a column's values to a scale on which distances mean the same everywhere, for clustering."""
        return column

    def is_degenerate(
        self, visits: Float[Array, " d"], atoms: Float[Array, "K D"], limits: Limits
    ) -> ArrayLike:
        """Count the places where the likelihood has been won by collapsing rather than by fitting.

        `atoms` lists, padded with NaN, the repeated values of each column that a state may rightly sit on.
        """
        return 0

    def of_columns(self, params: PyTree, chosen: np.ndarray) -> PyTree:
        """Mark the unconstrained coordinates that describe only the chosen columns. Those lie on axis 1."""

        def marks(leaf: np.ndarray) -> np.ndarray:
            if self.event_shape and leaf.shape[1:2] == chosen.shape:
                return np.broadcast_to(chosen.reshape(-1, *[1] * (leaf.ndim - 2)), leaf.shape)
            return np.full(leaf.shape, chosen.all())

        return jax.tree.map(marks, params)

    def allowing_unseen(self, x: np.ndarray, visits: np.ndarray) -> Self:
        """Return the fitted emission with room made for outcomes that only new data will have."""
        return self

    def sort_keys(self, x: np.ndarray) -> list[np.ndarray]:
        """Return what to sort the states by: their mean observation, column by column. `x` is a sample."""
        if (moments := self.moments()) is not None:
            return list(moments[0].T)
        steps = self.blank(jnp.asarray(x), jnp.ones(len(x), bool))
        logs, backward = np.asarray(self.scorer()(steps)), np.arange(self.num_states)[::-1]
        # The default `permuted` takes the states to lie on each parameter's first axis, which may be wrong.
        if not np.allclose(self.permuted(backward).scorer()(steps), logs[:, backward], 1e-5, 1e-8):
            return []
        shares = np.asarray(jax.nn.softmax(logs)) + 1e-30
        return list(x.reshape(len(x), -1)[:, : math.prod(self.event_shape)].T @ shares / shares.sum(0))

    def _scoring_gaps_as_zero(self, log_prob: Scorer) -> Scorer:
        def score(x: Array) -> Array:
            observed = self.observed(x)
            # Gaps borrow a real observation, which keeps NaN out of the gradient whatever the support.
            stand_in = jnp.nan_to_num(x[jax.lax.argmax(observed, 0, jnp.int32)], nan=1.0)
            filled = jnp.where(self._per_entry(observed), x, stand_in[None])
            return jnp.where(observed[:, None], log_prob(filled), 0)

        return score

    def _any_entry(self, marks: Array) -> Array:
        return marks.any(tuple(range(-len(self.step_shape), 0))) if self.step_shape else marks

    def _per_entry(self, marks: Array) -> Array:
        return marks.reshape(marks.shape + (1,) * len(self.step_shape))

    def _partly_missing(self, x: Array) -> Array:
        return self._any_entry(jnp.isnan(x)) & self._any_entry(~jnp.isnan(x))
