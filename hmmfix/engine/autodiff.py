"""Exact verbs under `jit`, `vmap`, and derivatives of any order.

They use float64 within a scope, which JAX's transformations would leave, and they choose a strategy with
`lax.cond`, which `vmap` would turn into running them all. So both transformations get rules of their own.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from hmmfix import backend, parameters, part
from hmmfix.data.arrays import AnyArray
from hmmfix.engine import derivatives, mesh, strategy
from hmmfix.engine.derivatives import Function, PullBack, Tangents, is_real
from hmmfix.engine.host import Host
from hmmfix.engine.staged import Staged
from hmmfix.engine.statistics import Statistics
from hmmfix.engine.tile import Job, Recursion, Result, Rows, Verb
from hmmfix.engine.verbs import Gradient
from hmmfix.kernels.semirings import LogSum, MaxPlus, Scaled, Semiring
from hmmfix.model import HMM

# A model, then rows and the digits that `split_wide` has taken from their values.
_Inputs = tuple[HMM, tuple[Rows, AnyArray | None]]
_DOUBLE = np.dtype(np.float64)


def split_wide(values: AnyArray) -> tuple[AnyArray, AnyArray | None]:
    """Carry float64 observations through a float32 trace as the sum of two floats."""
    if not isinstance(values, np.ndarray) or values.dtype == jax.dtypes.canonicalize_dtype(values.dtype):
        return values, None
    if values.dtype.kind in "iu" and abs(values).max(initial=0) < 2**31:
        return values.astype(np.int32), None
    with np.errstate(over="ignore", invalid="ignore"):
        high = values.astype(np.float32)
        return high, np.where(np.isfinite(high), values - high, 0).astype(np.float32)


def _joined(rows: Rows, rest: AnyArray | None) -> Rows:
    if rest is None:
        return rows
    return rows._replace(values=rows.values.astype(_DOUBLE) + rest.astype(_DOUBLE))


def spoil(tree: PyTree, is_bad: AnyArray) -> PyTree:
    """Make NaN, or -1 among integers, of the rows that `is_bad` marks on each array's leading axes."""

    def spoiled(array: Array) -> Array:
        marks = is_bad.reshape(is_bad.shape + (1,) * (array.ndim - is_bad.ndim))
        return jnp.where(marks, jnp.nan if is_real(array) else -1, array)

    return jax.tree.map(spoiled, tree)


def _mark_invalid(result: Result, rows: Rows) -> Result:
    invalid = result.invalid | rows.has_bad_length
    marked = spoil(result._replace(totals=None, invalid=None), invalid)
    return marked._replace(totals=spoil(result.totals, invalid.any()), invalid=invalid)


def solve_staged(verb: Verb, model: HMM, rows: Rows, rest: AnyArray | None = None) -> Result:
    """Run a verb as one program, with x64 already on."""

    def solve(model: HMM, rows: Rows) -> Result:
        return _mark_invalid(strategy.solve(Staged(), verb, model, rows), rows)

    return mesh.share(solve, model, _joined(rows, rest))


def _solve_on_host(verb: Verb, model: HMM, rows: Rows, rest: AnyArray | None) -> Result:
    """Run a verb on every core, compiling only the strategies that these values need."""
    return strategy.solve(Host(), verb, model, _joined(*jax.tree.map(np.asarray, (rows, rest))))


@functools.partial(jax.jit, static_argnums=2)
def _delivered(result: Result, rows: Rows, dtype: np.dtype) -> Result:
    return parameters.cast(_mark_invalid(result, rows), dtype)


def _invalid(model: HMM, rows: Rows) -> Array:
    wrong = model.emission.clean(model.split(rows.values)[0], jnp.asarray(rows.lengths))[1]
    return wrong.any(1) | rows.has_bad_length


@dataclass(frozen=True)
class _Solve(Function):
    """A verb, with results in the model's dtype. Its derivatives are those of one plain scan in float64."""

    verb: Verb

    @property
    def by_rows(self) -> bool:
        return not self.verb.has_totals

    def compute(self, inputs: _Inputs) -> Result:
        model, given = inputs
        return parameters.cast(solve_staged(self.verb, model, *given), model.dtype)

    def compute_on_host(self, inputs: _Inputs) -> Result:
        model, (rows, rest) = inputs
        with backend.eagerly():
            return _delivered(_solve_on_host(self.verb, model, rows, rest), rows, model.dtype)

    def plainly(self, way: Semiring, inputs: _Inputs) -> Result:  # type: ignore[override]
        model, rows = inputs[0], _joined(*inputs[1])
        result = Staged().map(Job(self.verb, way), part.at_precision(model, jnp.float64), rows)
        doubted = result._replace(invalid=result.invalid | jnp.isnan(result.log_likelihood))
        return _delivered(doubted, rows, model.dtype)

    def choose[T](self, run: Callable[[Semiring], T], inputs: _Inputs) -> T:  # type: ignore[override]
        """Use logarithms unless the model is dense and no row is in doubt."""
        # A scan would miss the derivative through a starting belief or a function to explain.
        if self.verb.needs_edges or self.verb.recursion is Recursion.UNCUT:
            raise NotImplementedError("forecast, stream, em_step and explain have no derivative")
        if self.verb.path == "best":
            return run(MaxPlus(_DOUBLE))
        found = run(Scaled(_DOUBLE))
        is_doubted = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(found)]).any()
        is_safe = strategy.is_dense(inputs[0], Scaled(_DOUBLE)) & ~is_doubted
        return lax.cond(is_safe, lambda: found, lambda: run(LogSum(_DOUBLE)))

    def pulled_back(self, moved: tuple[bool, ...]) -> Function:
        verb = self.verb
        can_count = verb.path != "best" and not verb.needs_edges and verb.recursion is not Recursion.UNCUT
        return _ByCounts(self, moved) if can_count else PullBack(self, moved)


@dataclass(frozen=True)
class _ByCounts(PullBack):
    """The likelihood's gradient by a log-parameter is an expected count, so no scan is differentiated."""

    def _verb(self, primals: _Inputs, cotangents: Tangents) -> Gradient | None:
        """Return the verb that finds the counts, if they give this gradient."""
        by_obs = jax.tree.unflatten(jax.tree.structure(primals), self.moved)[1][0].values
        is_likelihood = cotangents[0] is not None and all(each is None for each in cotangents[1:])
        # Expected counts say nothing of the derivative by a transition's covariates.
        return (
            Gradient(by_obs)
            if is_likelihood and not (by_obs and primals[0].dynamics.regressors.width)
            else None
        )

    def compute(self, inputs: tuple[_Inputs, Tangents]) -> list[Array]:
        if (verb := self._verb(*inputs)) is None:
            return super().compute(inputs)
        (model, given), weights = inputs[0], inputs[1][0]
        solve = functools.partial(strategy.solve, Staged(), verb)
        return self._from_counts(
            mesh.share(solve, model, _joined(*given)._replace(by_row=weights)), inputs[0], weights
        )

    def compute_on_host(self, inputs: tuple[_Inputs, Tangents]) -> list[Array]:
        if (verb := self._verb(*inputs)) is None:
            return super().compute_on_host(inputs)
        (model, (rows, rest)), weights = inputs[0], inputs[1][0]
        with backend.eagerly():
            result = _solve_on_host(verb, model, rows._replace(by_row=weights), rest)
            return self._from_counts(result, inputs[0], weights)

    @functools.partial(jax.jit, static_argnums=0)
    def _from_counts(self, result: Result, primals: _Inputs, weights: Array) -> list[Array]:
        model, (given, rest) = primals
        initial = model.dynamics.by_state(jnp.sum(result.first * weights.astype(jnp.float64)[:, None], 0))
        by_model = jax.grad(Statistics(initial, *result.totals).surrogate)(
            part.at_precision(model, jnp.float64)
        )
        by_rows, by_rest = jax.tree.map(jnp.zeros_like, (given, rest))
        found = (
            by_model,
            by_rows if result.by_step is None else by_rows._replace(values=result.by_step),
            by_rest,
        )
        is_spoiled = (_invalid(model, _joined(given, rest)) & (weights != 0)).any()
        return [
            jnp.where(is_spoiled, jnp.nan, gradient).astype(primal.dtype)
            for gradient, primal, moves in zip(
                *map(jax.tree.leaves, (found, primals)), self.moved, strict=True
            )
            if moves
        ]


def solve_traced(verb: Verb, model: HMM, rows: Rows, rest: AnyArray | None) -> Result:
    """Run an exact verb on traced values, with results in the model's dtype."""
    return derivatives.call(_Solve(verb), (model, (rows, rest)))
