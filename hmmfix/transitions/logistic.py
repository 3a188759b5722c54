"""Transitions whose log-odds are linear in covariates, and so differ from step to step and between rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from hmmfix import linear, newton, parameters
from hmmfix.data import covariates as reader
from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.kernels.backward import Posterior
from hmmfix.kernels.moves import Moves, StepNumber
from hmmfix.kernels.semirings import Scaled, Semiring, einsum
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Layout, Limits, Units
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors
from hmmfix.transitions.base import Transition

# Up to this many states, a sum over them is faster written out term by term.
_FEW_STATES = 6
_RUN_NUMBERS = 1 << 22


def _elsewhere(states: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the index that picks the `[d, d - 1]` entries off a matrix's diagonal."""
    others = np.arange(states - 1)[None]
    return np.arange(states)[:, None], others + (others >= np.arange(states)[:, None])


def _leaving(moves: Array) -> Array:
    """Undo `_with_staying`. Reshaping compiles and runs faster than a gather."""
    d, rest = len(moves), moves.shape[2:]
    return moves.reshape(d * d, *rest)[1:].reshape(d - 1, d + 1, *rest)[:, :-1].reshape(d, d - 1, *rest)


def _with_staying[A: AnyArray](leaving: A) -> A:
    """Turn `[d, d - 1, ...]` into `[d, d, ...]` with zeros on the diagonal, by reshaping alone."""
    xp, d, rest = namespace([leaving]), len(leaving), leaving.shape[2:]
    zeros = xp.zeros((d, 1, *rest), leaving.dtype)
    skewed = xp.concatenate([zeros[1:], leaving.reshape(d - 1, d, *rest)], 1).reshape(d * d - 1, *rest)
    return xp.concatenate([skewed, zeros[0]]).reshape(d, d, *rest)


def _stationary(probs: Float[Array, "n d d"]) -> tuple[Float[Array, "n d"], Float[Array, "n d d"]]:
    """Return each matrix's stationary law, and the W with which a change dA moves it by `law @ dA @ W`."""
    d = probs.shape[-1]
    if d == 2:  # The commonest case needs no factorisation, which is slow to compile.
        rates = jnp.stack([probs[:, 1, 0], probs[:, 0, 1]], 1) + jnp.finfo(probs.dtype).tiny ** 0.5
        time = 1 / rates.sum(1, keepdims=True)
        return rates * time, time[..., None] * np.array([[[1, -1], [0, 0]]])
    identity, is_last = jnp.eye(d, dtype=probs.dtype)[None], (jnp.arange(d) == d - 1)[None, None]
    # Rates of leaving keep their digits where 1 - A[i, i] would not.
    leaving = (probs + jnp.finfo(probs.dtype).tiny ** 0.5) * (1 - identity)
    inverse = jnp.linalg.inv(jnp.where(is_last, 1, leaving - identity * leaving.sum(2, keepdims=True)))
    return jnp.maximum(inverse[:, -1], 0), jnp.where(is_last.mT, 0, -inverse)


class _Sums(NamedTuple):
    """What an E-step finds. Derivatives are by the `F` coefficients of leaving each state."""

    counts: Float[Array, "d d"]
    gradient: Float[Array, "d F"]
    information: Float[Array, "d F F"]
    # A stationary start couples the states.
    start_information: Float[Array, "d*F d*F"] | None


class _LogisticMoves(Moves):
    """Each step's matrices are made when they are needed, as `[d, d, rows]`, and never kept."""

    def __init__(self, semiring: Semiring, transition: "LogisticTransition", covariates: Array) -> None:
        super().__init__(semiring)
        self.transition, self.coefficients = transition, _with_staying(transition._coefficients.widened())
        self.opening = covariates[0, :, : transition.regressors.width].T
        self.following = covariates[..., transition.regressors.width :].mT

    def probabilities(self, columns: Float[Array, "M n"]) -> Float[Array, "d d n"]:
        if len(self.coefficients) != 2:
            return jax.nn.softmax(linear.predictor(self.coefficients, columns), 1)
        # Two states need half the exponentials, which take most of a step.
        logits = linear.predictor(_leaving(self.coefficients)[:, 0], columns)
        lesser_odds = jnp.exp(jnp.where(logits > 0, -logits, logits))
        greater = 1 / (1 + lesser_odds)
        is_greater = (logits > 0)[:, None] != np.eye(2, dtype=bool)[..., None]
        return jnp.where(is_greater, greater[:, None], (lesser_odds * greater)[:, None])

    def _after(self, t: StepNumber) -> Float[Array, "d d rows"]:
        columns = lax.dynamic_index_in_dim(self.following, t, keepdims=False)
        if isinstance(self.semiring, Scaled):
            return self.probabilities(columns).astype(self.semiring.dtype)
        return self.semiring.from_log(jax.nn.log_softmax(linear.predictor(self.coefficients, columns), 1))

    def _mixed(self, matrices: Float[Array, "d d rows"], beliefs: Array) -> Array:
        semiring = self.semiring
        if semiring.rows_last and len(matrices) <= _FEW_STATES:
            terms = (semiring.times(matrix, beliefs[i][None]) for i, matrix in enumerate(matrices))
            return functools.reduce(semiring.plus, terms)
        return self._contract(matrices.T, beliefs)

    def after(self, t: StepNumber) -> Array:
        return self._after(t).transpose(2, 0, 1)

    def forward(self, t: StepNumber, beliefs: Array) -> Array:
        return self._mixed(self._after(t), beliefs)

    def backward(self, t: StepNumber, values: Array) -> Array:
        return self._mixed(self._after(t).swapaxes(0, 1), values)

    def first(self, initial: Array) -> Array:
        if not self.transition.sets_initial:
            return super().first(initial)
        law = _stationary(self.probabilities(self.opening).transpose(2, 0, 1))[0]
        return self.semiring.from_log(parameters.safe_log(law))


class LogisticTransition(Transition):
    """The log-odds of moving from i to j, against staying, are `intercepts[i, j] + slopes[i, j] @ z`.

    `intercepts` is `[d, d]` and `slopes` is `[d, d, M]`, both 0 on the diagonal. Row t of the transition
    covariates is the z of the move into step t, and `covariates` may name its columns. If `stationary`, each
    sequence starts from the stationary law of its row 0, and the model's `initial` is not used.
    """

    static = ("sets_initial",)
    saved_as = "logistic"
    fit_names = {"dense": {}}
    is_constant = False
    takes_covariates = True
    is_exchangeable = True
    _coefficients: Reals  # [d, d - 1, 1 + M]

    def __init__(
        self,
        intercepts: Any,
        slopes: Any,
        *,
        covariates: Sequence[str] | Regressors | None = None,
        stationary: bool = False,
    ) -> None:
        given = linear.joined(
            parameters.as_real("intercepts", intercepts), parameters.as_real("slopes", slopes)
        )
        d, count = len(given), given.shape[-1] - 1
        if given.shape[:-1] != (d, d):
            raise ValueError(f"intercepts must have shape [states, states], not {given.shape[:-1]}")
        is_wrong = np.eye(d, dtype=bool)[..., None] & (given != 0)
        parameters.reject(
            "the coefficient ", given, is_wrong, "the odds are against staying, so it must be 0"
        )
        declared = count if covariates is None else covariates
        self.regressors = declared if isinstance(declared, Regressors) else Regressors.of(declared)
        if self.regressors.width != count:
            raise ValueError(f"there are {count} slopes, but the covariates are {list(self.terms[1:])}")
        self._coefficients, self.sets_initial = Reals.of(given[_elsewhere(d)]), bool(stationary)

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={np.asarray(value).tolist()}" for key, value in self.to_layout().items())
        return f"LogisticTransition({shown}, covariates={list(self.terms[1:])})"

    @property
    def num_states(self) -> int:
        return len(self._coefficients.high)

    @property
    def terms(self) -> tuple[str, ...]:
        return ("intercept", *self.regressors.labels("z"))

    @property
    def coefficients(self) -> Float[AnyArray, "d d 1+M"]:
        """The intercept and then the slopes, on a last axis that `terms` names."""
        return _with_staying(linear.exact(self._coefficients))

    @property
    def intercepts(self) -> AnyArray:
        return self.coefficients[..., 0]

    @property
    def slopes(self) -> AnyArray:
        return self.coefficients[..., 1:]

    def matrix(self) -> Probabilities:
        raise ValueError(
            "this model has no one transition matrix, since its transitions depend on covariates: "
            "model.dynamics.at(z) gives the matrix at covariates z"
        )

    def at(self, covariates: Any) -> Float[AnyArray, "... d d"]:
        """Return the matrix at covariates `[..., M]`, or at each row of a data frame."""
        z, count = (
            reader.as_numbers("transition_covariates", covariates, self.regressors),
            self.regressors.width,
        )
        z = z[..., None] if count == 1 and z.ndim < 2 else z
        if z.shape[-1:] != (count,):
            raise ValueError(
                f"the transitions take {count} covariates on a last axis, not the shape {z.shape}"
            )
        xp = jnp if is_traced((self, z)) else np
        logits = xp.einsum(
            "...m,ijm->...ij", xp.concatenate([xp.ones_like(z[..., :1]), z], -1), self.coefficients
        )
        odds = xp.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def moves(self, semiring: Semiring, covariates: Array | None) -> Moves:
        assert covariates is not None
        return _LogisticMoves(semiring, self, covariates)

    def lower_bound(self) -> np.ndarray:
        return np.zeros((self.num_states,) * 2)

    def has_zeros(self) -> bool:
        return False

    def _at_zero(self) -> Float[Array, "d d"]:
        """The logits where the covariates are 0. A fit has centred them, so that is their median."""
        return _with_staying(self._coefficients.widened()[..., 0])

    def stationary_law(self) -> Array:
        return _stationary(jax.nn.softmax(self._at_zero())[None])[0][0]

    def started_stationary(self) -> Self:
        return self.evolve(sets_initial=True)

    def empty_statistics(self) -> _Sums:
        d, size = self.num_states, (self.num_states - 1) * len(self.terms)
        of_start = jnp.zeros((d * size, d * size)) if self.sets_initial else None
        return _Sums(jnp.zeros((d, d)), jnp.zeros((d, size)), jnp.zeros((d, size, size)), of_start)

    def _sums(self, pairs: Float[Array, "d d n"], probs: Float[Array, "d d n"], columns: Array) -> _Sums:
        """Return the sums of a multinomial logistic regression for each state, given the moves out of it."""
        empty, terms = self.empty_statistics(), linear.with_ones(columns)
        totals, leaving = pairs.sum(1, keepdims=True), _leaving(probs)
        gradient = einsum("ijn,pn->ijp", _leaving(pairs) - totals * leaving, terms)
        identity = np.eye(self.num_states - 1)[None, :, :, None]
        covariance = (totals * leaving)[:, :, None] * (identity - leaving[:, None])
        information = einsum("ijkn,pqn->ijpkq", covariance, terms[:, None] * terms[None])
        return empty._replace(
            counts=pairs.sum(2),
            gradient=gradient.reshape(empty.gradient.shape),
            information=information.reshape(empty.information.shape),
        )

    def statistics(self, moves: _LogisticMoves, posterior: Posterior, weights: Array) -> _Sums:  # type: ignore[override]
        # An accelerator hands over all steps at once, and their matrices must not all be held.
        steps, each = len(posterior.steps), len(weights) * self.num_states**3
        length = next(n for n in range(min(max(_RUN_NUMBERS // each, 1), steps), 0, -1) if steps % n == 0)
        if length == steps:
            return self._of_run(moves, posterior, weights)

        def add(totals: _Sums, run: Posterior) -> tuple[_Sums, None]:
            return jax.tree.map(jnp.add, totals, self._of_run(moves, run, weights)), None

        runs = jax.tree.map(lambda array: array.reshape(-1, length, *array.shape[1:]), posterior)
        return lax.scan(add, self.empty_statistics(), runs)[0]

    def _of_run(self, moves: _LogisticMoves, posterior: Posterior, weights: Array) -> _Sums:
        semiring = moves.semiring

        def steps_last(beliefs: Array) -> Array:
            return lax.collapse(semiring.arrange(beliefs).transpose(2, 0, 1), 1)

        run = lax.dynamic_slice_in_dim(moves.following, posterior.steps[0], len(posterior.steps))
        columns = lax.collapse(run.swapaxes(0, 1), 1).astype(moves.coefficients.dtype)
        probs = moves.probabilities(columns)
        ends = semiring.times(steps_last(posterior.filtered)[:, None], steps_last(posterior.ratio)[None])
        if isinstance(semiring, Scaled):
            pairs = ends * probs
        else:
            pairs = jnp.exp(ends + jax.nn.log_softmax(linear.predictor(moves.coefficients, columns), 1))
        return self._sums(pairs * jnp.tile(weights, len(run))[None, None], probs, columns)

    def with_starts(self, statistics: _Sums, moves: _LogisticMoves, first: Float[Array, "rows d"]) -> _Sums:  # type: ignore[override]
        d, probs = self.num_states, moves.probabilities(moves.opening).transpose(2, 0, 1)
        law, worth = _stationary(probs)
        centred = worth[:, None] - einsum("nij,njk->nik", probs, worth)[:, :, None]
        by_logit = _leaving(jnp.moveaxis((law[:, :, None] * probs)[..., None] * centred, 0, 2))
        terms = linear.with_ones(moves.opening.astype(probs.dtype))
        slopes = einsum("ijnk,pn->nkijp", by_logit, terms).reshape(len(law), d, -1)
        gradient = einsum("nk,nkf->f", parameters.ratio(first, law, 0), slopes)
        weighted = parameters.ratio(first.sum(1, keepdims=True), law, 0)[..., None] * slopes
        return statistics._replace(
            gradient=statistics.gradient + gradient.reshape(statistics.gradient.shape),
            start_information=einsum("nkf,nkg->fg", weighted, slopes),
        )

    def expected_log_likelihood(self, statistics: _Sums) -> Array:
        return jnp.vdot(statistics.gradient, self._coefficients.high)

    def move_counts(self, statistics: _Sums) -> Array:
        return statistics.counts

    def log_prior(self, limits: Limits) -> Array:
        return jnp.sum(limits.pseudo_count * jax.nn.log_softmax(self._at_zero()))

    def maximise(self, statistics: _Sums, limits: Limits) -> Self:
        """Take a step of Newton's method. A prior's counts are moves made where the covariates are 0."""
        d, coefficients = self.num_states, self._coefficients.widened()
        if d == 1:
            return self
        pseudo_counts, origin = (
            jnp.broadcast_to(limits.pseudo_count, (d, d)),
            jnp.zeros((self.regressors.width, 1)),
        )
        prior = self._sums(pseudo_counts[..., None], jax.nn.softmax(self._at_zero())[..., None], origin)
        counts, gradient, information, of_start = jax.tree.map(jnp.add, statistics, prior)
        if of_start is None:
            expansion = newton.Expansion(gradient, information, counts.sum(1))
            moved = jax.vmap(newton.step)(coefficients, expansion)
        else:
            expansion = newton.Expansion(gradient.ravel(), block_diag(*information) + of_start, counts.sum())
            moved = newton.step(coefficients, expansion)
        return self.evolve(_coefficients=Reals.plain(moved))

    def maximise_stationary(self, statistics: _Sums, first: Array, limits: Limits) -> Self:
        return self.maximise(statistics, limits)

    @property
    def has_m_step(self) -> bool:
        return False

    @classmethod
    def from_moves(cls, moves: np.ndarray, regressors: Regressors, stationary: bool = False) -> Self:  # type: ignore[override]
        logs = np.log(np.maximum(moves, 1e-12))
        slopes = np.zeros((*moves.shape, regressors.width))
        return cls(logs - np.diagonal(logs)[:, None], slopes, covariates=regressors, stationary=stationary)

    def options(self) -> dict[str, Any]:
        return {"regressors": self.regressors, "stationary": self.sets_initial}

    def estimates(self) -> dict[str, Estimate]:
        origins, targets = np.broadcast_arrays(*_elsewhere(self.num_states))
        labels = (tuple(f"{i}->{j}" for i, j in zip(origins.flat, targets.flat, strict=True)),)
        coefficients = self._coefficients.widened().reshape(origins.size, len(self.terms))
        return {
            f"slope.{term}" if index else term: Estimate(coefficients[:, index], labels=labels)
            for index, term in enumerate(self.terms)
        }

    def to_unconstrained(self) -> Array:
        return self._coefficients.high + self._coefficients.low

    def from_unconstrained(self, params: Array) -> Self:
        return self.evolve(_coefficients=Reals.plain(params))

    def permuted(self, order: np.ndarray) -> Self:
        moved = self.coefficients[np.ix_(order, order)][_elsewhere(len(order))]
        return self.evolve(_coefficients=linear.wrapped(moved))

    def units_of(self, values: np.ndarray) -> Units:
        return Units.of(values)

    def rescaled(self, units: Units) -> Self:
        return self.evolve(
            _coefficients=linear.wrapped(linear.rescaled(linear.exact(self._coefficients), units))
        )

    def require_identifiable(self, values: np.ndarray) -> None:
        linear.require_independent("the transition covariates", self.terms[1:], values)

    def separated(self, statistics: _Sums, values: np.ndarray) -> list[tuple[int | None, tuple[str, ...]]]:
        d, size, design = self.num_states, len(self.terms), np.column_stack([np.ones(len(values)), values])
        information, found = np.asarray(statistics.information).reshape(d, d - 1, size, d - 1, size), []
        for state, counts in enumerate(np.asarray(statistics.counts)):
            # A move that is never made has probability 0 whatever the covariates, which is no separation.
            made = np.flatnonzero(np.delete(counts, state) >= 0.5)[int(counts[state] < 0.5) :]
            flat = linear.runaway(information[state][made][:, :, made], design)
            coefficients = np.asarray(linear.exact(self._coefficients))[state, made]
            if flat is not None and (terms := linear.named_by_size(self.terms, flat, coefficients)):
                found.append((state, terms))
        return list(found)

    def to_layout(self) -> Layout:
        return {"intercepts": self.intercepts, "slopes": self.slopes, "stationary": self.sets_initial}

    @classmethod
    def from_saved(cls, layout: Layout, regressors: Regressors) -> Self:
        return cls.from_layout(layout | {"covariates": regressors})
