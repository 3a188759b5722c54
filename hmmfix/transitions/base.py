"""The protocol that every kind of transition follows."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.data.batch import Batch, Group
from hmmfix.kernels import backward, paths
from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import Scaled, Semiring
from hmmfix.kernels.wide import matrix_moves
from hmmfix.parameters import ratio
from hmmfix.part import Layout, Limits, Part
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced
from hmmfix.transitions.mixing import MatrixMixing, Mixing

if TYPE_CHECKING:
    from hmmfix.engine.tile import Result, Verb
    from hmmfix.model import HMM

# Further fields of the engine's `Rows` by name, each with an entry for each group of a batch.
Inputs = Mapping[str, Sequence[PyTree]]


class StandIn(NamedTuple):
    """Another model and data that a verb runs on instead. `lift` turns a result into the user's group's."""

    model: "HMM"
    batch: Batch
    inputs: Inputs
    lift: Callable[["Result", Group], "Result"]


class Transition(Part):
    """A kind of transition. A subclass needs only `num_states` and `matrix` for every verb and gradient.

    `maximise` gives it EM, and `from_moves` gives it starts. One with structure overrides `moves` and
    `statistics` too, so that no step forms the matrix.
    """

    is_constant: ClassVar[bool] = True
    takes_covariates: ClassVar[bool] = False
    sets_initial: bool = False  # Whether `Moves.first` starts each row, in place of the model's initial law.
    # Whether the states can be renumbered, as sorting them and the search's split-and-merge moves do.
    is_exchangeable: ClassVar[bool] = False
    duration_name: ClassVar[str | None] = None  # What `fit` calls its law of durations, if not geometric.
    is_bare_array: ClassVar[bool] = False  # Whether users and the model file give it as `matrix` itself.

    @property
    def num_substates(self) -> int:
        """How many states the recursions run on. Each of the user's owns equally many, side by side."""
        return self.num_states

    @property
    def step_width(self) -> int | None:
        """The most numbers a row that a step sums at once, if its moves are constant and plain arithmetic.

        The CPU can then compile its steps as one loop.
        """
        return None

    @property
    def has_end(self) -> bool:
        """Whether sequences end by chance, so that the moves out of a state sum to less than 1."""
        return False

    @property
    def can_be_cut(self) -> bool:
        """Whether a piece of a sequence can run without knowing where in the whole it lies."""
        return not (self.num_moves or self.has_end)

    @property
    def num_moves(self) -> int | None:
        """How many moves it knows, if it goes by the step's number. A sequence cannot be cut up then."""
        return None

    @property
    def has_one_matrix(self) -> bool:
        """Whether its `moves` are products by one matrix."""
        return type(self).moves is Transition.moves

    @property
    def has_kernels(self) -> bool:
        """Whether the GPU kernels can run it: they multiply by one matrix, and count the moves."""
        return self.has_one_matrix and type(self).statistics is Transition.statistics

    def matrix(self) -> Probabilities:
        """Return the transitions as a `[d, d]` table."""
        raise NotImplementedError

    def moves(self, semiring: Semiring, covariates: Float[Array, "T rows 2*M"] | None) -> Moves:
        """Return the products for the recursions. `covariates[t]` holds step t's, then the next step's."""
        return matrix_moves(semiring, semiring.numbers(self.matrix().astype(semiring.dtype)))

    def lower_bound(self) -> Float[Array, "d d"] | np.ndarray:
        """Return what each transition is at least, at any step. It decides precision and blocks."""
        return self.matrix().values if is_traced(self) else self.matrix().on_host()

    def mixing(self) -> Mixing:
        """Return how the chain forgets. A kind with structure overrides this, and needs no `lower_bound`."""
        bound = self.lower_bound()
        return MatrixMixing(bound if is_traced(self) else np.asarray(bound))

    def stand_in(self, model: "HMM", batch: Batch, verb: "Verb", inputs: Inputs) -> StandIn | None:
        """Return a cheaper way to run this verb on this batch, if `model`, which holds `self`, has one."""
        return None

    def knowing_zeros(self, is_zero: PyTree) -> Self:
        """Take note of the unconstrained coordinates that stand for 0, which traced values cannot show."""
        return self

    def by_state[A: (Array, np.ndarray)](self, probabilities: A, axis: int = -1) -> A:
        """Sum the probabilities of sub-states, along a negative `axis`, to those of the user's states."""
        if self.num_substates == self.num_states:
            return probabilities
        shape, at = probabilities.shape, probabilities.ndim + axis
        each = self.num_substates // self.num_states
        return probabilities.reshape(*shape[:at], self.num_states, each, *shape[at + 1 :]).sum(axis)

    def entered[A: (Array, np.ndarray)](self, law: A, zero: float = 0.0) -> A:
        """Turn a law of the user's states into one of sub-states: a state is entered at its first."""
        if self.num_substates == self.num_states:
            return law
        xp, each = np if isinstance(law, np.ndarray) else jnp, self.num_substates // self.num_states
        return xp.where(np.arange(self.num_substates) % each == 0, law.repeat(each, -1), zero)

    def advanced(self, beliefs: Float[Array, "n substates"]) -> Float[Array, "n substates"]:
        """Return the beliefs one step later, for a transition that is constant."""
        return self.moves(Scaled(beliefs.dtype), None).forward(jnp.int32(0), beliefs).astype(beliefs.dtype)

    def walk(
        self, starts: Float[Array, "rows substates"], uniform: Float[Array, "T rows"]
    ) -> Int[Array, "T rows"]:
        """Sample the user's states, with -1 once a sequence has ended."""
        return paths.walk(starts, self.matrix().values, uniform)

    def dwell_times(self) -> Float[np.ndarray, " d"]:
        """Return the mean number of steps in a visit to each state; infinite where it is never left."""
        # One minus the diagonal would lose a sticky state's digits.
        leaving = (self.matrix().on_host() * (1 - np.eye(self.num_states))).sum(1)
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / leaving

    def dwell_deviations(self) -> Float[np.ndarray, " d"] | None:
        """Return the standard deviation of that number, unless it follows from the mean."""
        return None

    def long_run(self, initial: Float[np.ndarray, " d"]) -> Float[np.ndarray, " d"] | None:
        """Return the long-run shares of time, if there is a better way to them than by `matrix`."""
        return None

    def require_markov(self, call: str) -> None:
        """Refuse a chain that `matrix` does not describe in full, on behalf of `call`."""
        if self.has_end or self.num_substates > self.num_states:
            what = "end probabilities" if self.has_end else "explicit durations"
            raise ValueError(f"{call} needs a plain Markov chain, but this model has {what}")

    def remaining(self, steps: int) -> Self:
        """Return the transition for what follows this many steps."""
        return self

    def statistics(
        self, moves: Moves, posterior: backward.Posterior, weights: Float[Array, " rows"]
    ) -> PyTree:
        """Return a pytree of sums over the moves in `posterior`: by default, their expected counts."""
        return backward.transition_counts(moves, posterior, weights)

    def with_starts(self, statistics: PyTree, moves: Moves, first: Float[Array, "rows d"]) -> PyTree:
        """If it `sets_initial`, add to the statistics what each sequence's smoothed `first` state says."""
        raise NotImplementedError

    def empty_statistics(self) -> PyTree:
        """Return zeros in the shapes that `statistics` gives."""
        return jnp.zeros((self.num_states, self.num_states))

    def expected_log_likelihood(self, statistics: PyTree) -> Array:
        """Return a function of the parameters with the log-likelihood's gradient (Fisher's identity)."""
        return self.matrix().log_likelihood(statistics)

    def move_counts(self, statistics: PyTree) -> Float[Array, "d d"]:
        """Return the expected number of moves from each state to each."""
        return statistics

    def arrivals(self, statistics: PyTree) -> Float[Array, " d"]:
        """Return the expected number of moves into each state, from itself too."""
        return self.move_counts(statistics).sum(0)

    def counts_by_row(self, moves: Moves, posterior: backward.Posterior) -> Float[Array, "rows d d"]:
        """Return `move_counts` for each row apart."""
        return backward.transition_counts(moves, posterior, None)

    def sums_by_row(self, moves: Moves, posterior: backward.Posterior) -> Array:
        """Return `counts_by_row` in any smaller form that adds up, and that `counts_of` lays out."""
        return self.counts_by_row(moves, posterior)

    def counts_of(self, sums: Array) -> Float[Array, "rows d d"]:
        return sums

    def pairs(self, moves: Moves, posterior: backward.Posterior) -> Float[Array, "T rows d d"]:
        """Return the probability of each move after each step."""
        return backward.pair_posteriors(moves, posterior)

    def pseudo_counts(self, each: np.ndarray, sticky: float) -> np.ndarray:
        """Lay out a prior as `maximise` takes it, by default `[d, d]`. `each` is that, or one number."""
        return each + sticky * np.eye(self.num_states)

    def maximise(self, statistics: PyTree, limits: Limits) -> Self:
        """Return the transition that fits the statistics best, with `pseudo_counts` in `limits`."""
        raise ValueError(f"EM needs {type(self).__name__} to define `maximise`")

    def maximise_stationary(self, statistics: PyTree, first: Float[Array, " d"], limits: Limits) -> Self:
        """The M-step if the sequences' `first` states, as counts, are drawn from the stationary law."""
        raise ValueError(
            f'EM with a stationary start cannot fit {type(self).__name__}: use method="gradient"'
        )

    @property
    def can_maximise(self) -> bool:
        return type(self).maximise is not Transition.maximise

    @property
    def has_m_step(self) -> bool:
        """Whether `statistics` are sufficient, so that they can be averaged and EM never overshoots."""
        return self.can_maximise

    def stationary_law(self) -> Float[Array, " d"]:
        """Return the chain's one stationary law, by a linear solve that is cheap to differentiate."""
        matrix, d = self.matrix().values, self.num_states
        law = jnp.maximum(jnp.linalg.solve((jnp.eye(d) - matrix + 1).T, jnp.ones(d)), 0)
        return law / law.sum()

    def started_stationary(self) -> Self:
        """Return the transition for a stationary start, which only one with covariates need know of."""
        return self

    def has_zeros(self) -> bool:
        """Tell whether some move is impossible, or as good as that, so that the chain may never forget."""
        return bool(self.mixing().least < 1e-60)

    @classmethod
    def from_moves(cls, moves: Float[np.ndarray, "d d"], **options: Any) -> Self:
        """Return the transition of this kind that is nearest to a dense one, for `fit` to start from."""
        raise ValueError(f"{cls.__name__} defines no `from_moves`, so fit needs a `start`")

    def numbering(self, guess: np.ndarray, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Number the states to suit this structure, given a guess at the states of some steps.

        `values` holds a number for each of those steps, and `times` how far along its sequence it lies.
        """
        return np.arange(self.num_states)


class Tabular(Transition):
    """A transition whose parameters are one table of probabilities, with a row for each state."""

    _probs: Probabilities

    @property
    def num_states(self) -> int:
        return self._probs.values.shape[-2]

    def matrix(self) -> Probabilities:
        return self._probs

    def entries(self, dense: ArrayLike) -> ArrayLike:
        """Pick, from an array shaped like the matrix, the entries that the table holds."""
        return dense

    def empty_statistics(self) -> Array:
        return jnp.zeros(self._probs.values.shape)

    def expected_log_likelihood(self, statistics: Array) -> Array:
        return self._probs.log_likelihood(statistics)

    def maximise(self, statistics: Array, limits: Limits) -> Self:
        return self.evolve(_probs=self._probs.reestimated(statistics, limits.pseudo_count))

    def maximise_stationary(self, statistics: Array, first: Array, limits: Limits) -> Self:
        """Iterate the plain M-step, with counts added for the pull that the stationary law passes on."""

        def maximised(probs: Array) -> Any:
            current = self.evolve(_probs=Probabilities.plain(probs))
            law, matrix = current.stationary_law(), current.matrix().values
            worth = jnp.linalg.solve(jnp.eye(len(law)) - matrix + law[None], ratio(first, law, 0))
            # Any constant may be taken from a row's derivative; this one keeps the counts positive.
            pull = law[:, None] * matrix * (worth - worth.min())[None]
            return current.maximise(statistics + self.entries(pull), limits)

        damped = lax.fori_loop(0, 30, lambda _, p: (p + maximised(p)._probs.values) / 2, self._probs.linear())
        return maximised(damped)

    def log_prior(self, limits: Limits) -> Array:
        return self._probs.log_likelihood(limits.pseudo_count)

    def to_unconstrained(self) -> Array:
        return self._probs.logits()

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(_probs=Probabilities.from_logits(params))

    def roles(self) -> np.ndarray:
        return self._probs.roles()

    def to_layout(self) -> Layout:
        return self._probs.to_layout("probs") | self.options()

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        given = {key: value for key, value in layout.items() if key != "log_probs"}
        return super().from_layout(given).evolve(_probs=Probabilities.from_layout(layout, "probs"))
