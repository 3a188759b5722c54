"""The protocol that every kind of transition follows."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from hmmfix.kernels import backward
from hmmfix.kernels.moves import MatrixMoves, Moves
from hmmfix.kernels.semirings import Semiring
from hmmfix.parameters import ratio
from hmmfix.part import Layout, Limits, Part
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced


class Transition(Part):
    """A kind of transition. A subclass needs only `num_states` and `matrix` for every verb and gradient.

    `maximise` gives it EM, and `from_moves` gives it starts. One with structure overrides `moves` and
    `statistics` too, so that no step forms the matrix.
    """

    is_constant: ClassVar[bool] = True
    takes_covariates: ClassVar[bool] = False
    # Whether the states can be renumbered, as sorting them and the search's split-and-merge moves do.
    is_exchangeable: ClassVar[bool] = False
    is_bare_array: ClassVar[bool] = False  # Whether users and the model file give it as `matrix` itself.

    @property
    def num_moves(self) -> int | None:
        """How many moves it knows, if it goes by the step's number. A sequence cannot be cut up then."""
        return None

    @property
    def has_one_matrix(self) -> bool:
        """Whether its `moves` are products by one matrix, which the GPU kernels can run."""
        return type(self).moves is Transition.moves

    def matrix(self) -> Probabilities:
        """Return the transitions as a `[d, d]` table."""
        raise NotImplementedError

    def moves(self, semiring: Semiring, covariates: Float[Array, "T rows 2*M"] | None) -> Moves:
        """Return the products for the recursions. `covariates[t]` holds step t's, then the next step's."""
        return MatrixMoves(semiring, semiring.numbers(self.matrix()))

    def lower_bound(self) -> Float[Array, "d d"] | np.ndarray:
        """Return what each transition is at least, at any step. It decides precision and blocks."""
        return self.matrix().values if is_traced(self) else self.matrix().on_host()

    def remaining(self, steps: int) -> Self:
        """Return the transition for what follows this many steps."""
        return self

    def statistics(
        self, moves: Moves, posterior: backward.Posterior, weights: Float[Array, " rows"]
    ) -> PyTree:
        """Return a pytree of sums over the moves in `posterior`: by default, their expected counts."""
        return backward.transition_counts(moves, posterior, weights)

    def empty_statistics(self) -> PyTree:
        """Return zeros in the shapes that `statistics` gives."""
        return jnp.zeros((self.num_states, self.num_states))

    def expected_log_likelihood(self, statistics: PyTree) -> Array:
        """Return a function of the parameters with the log-likelihood's gradient (Fisher's identity)."""
        return self.matrix().log_likelihood(statistics)

    def move_counts(self, statistics: PyTree) -> Float[Array, "d d"]:
        """Return the expected number of moves from each state to each."""
        return statistics

    def maximise(self, statistics: PyTree, limits: Limits) -> Self:
        """Return the transition that fits the statistics best. `limits.pseudo_count` is `[d, d]`."""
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

    def has_zeros(self) -> bool:
        """Tell whether some move is impossible, or as good as that, so that the chain may never forget."""
        return bool(self.lower_bound().min() < 1e-60)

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
        return self.evolve(_probs=self._probs.reestimated(statistics, self.entries(limits.pseudo_count)))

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
        return self._probs.log_likelihood(self.entries(limits.pseudo_count))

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
