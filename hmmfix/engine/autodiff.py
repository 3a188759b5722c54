"""Exact verbs under `jit`, `vmap` and `grad`.

They use float64 within a scope, which JAX's transformations would leave, and they choose a strategy with
`lax.cond`, which `vmap` would turn into running them all. So both transformations get rules of their own.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, PyTree

from hmmfix import parameters, part
from hmmfix.data.arrays import AnyArray
from hmmfix.engine import float64, mesh, strategy
from hmmfix.engine.staged import Staged
from hmmfix.engine.statistics import Statistics
from hmmfix.engine.tile import Job, Recursion, Result, Rows, Verb
from hmmfix.engine.verbs import Gradient
from hmmfix.kernels.semirings import LogSum, MaxPlus, Scaled, Semiring
from hmmfix.model import HMM


def _is_real(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _in_float64(function: Callable[[HMM, PyTree], PyTree], by_rows: bool) -> Callable[[HMM, PyTree], PyTree]:
    """Run `function` with x64 on. Under `vmap`, rows join one batch where they can, or else take turns."""

    @custom_vmap
    def in_float64(model: HMM, rows: PyTree) -> PyTree:
        return float64.call(function, model, rows)

    @in_float64.def_vmap
    def batched(size: int, is_batched: PyTree, model: HMM, rows: PyTree) -> PyTree:
        def expand(leaf: Array, has_axis: bool) -> Array:
            return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

        if by_rows and not any(jax.tree.leaves(is_batched[0])):
            merged = jax.tree.map(lambda *leaf: lax.collapse(expand(*leaf), 0, 2), rows, is_batched[1])
            out = jax.tree.map(
                lambda a: a.reshape(size, len(a) // size, *a.shape[1:]), in_float64(model, merged)
            )
        else:
            out = lax.map(
                lambda one: in_float64(*one), jax.tree.map(expand, (model, rows), tuple(is_batched))
            )
        return out, jax.tree.map(lambda _: True, out)

    refusing = jax.custom_jvp(lambda model, rows: in_float64(model, rows))
    refusing.defjvp(_refuse_second_derivative)
    return refusing


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "hmmfix's exact verbs have no second derivative: take finite differences of the gradient, in float64"
    )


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
    return rows._replace(values=rows.values.astype(jnp.float64) + rest.astype(jnp.float64))


def spoil(tree: PyTree, is_bad: AnyArray) -> PyTree:
    """Make NaN, or -1 among integers, of the rows that `is_bad` marks on each array's leading axes."""

    def spoiled(array: Array) -> Array:
        marks = is_bad.reshape(is_bad.shape + (1,) * (array.ndim - is_bad.ndim))
        return jnp.where(marks, jnp.nan if _is_real(array) else -1, array)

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


@functools.partial(jax.jit, static_argnums=0)
def _forward(verb: Verb, model: HMM, rows: Rows, rest: AnyArray | None) -> Result:
    def run(model: HMM, inputs: PyTree) -> Result:
        return parameters.cast(solve_staged(verb, model, *inputs), model.dtype)

    return _in_float64(run, by_rows=not verb.has_totals)(model, (rows, rest))


def _by_counts(model: HMM, rows: Rows, weights: Array, by_obs: bool) -> tuple[HMM, PyTree]:
    """The likelihood's gradient by a log-parameter is an expected count, so no scan is differentiated."""
    solve = functools.partial(strategy.solve, Staged(), Gradient(by_obs))
    result = mesh.share(solve, model, rows._replace(by_row=weights))
    initial = model.dynamics.by_state(jnp.sum(result.first * weights.astype(jnp.float64)[:, None], 0))
    found = Statistics(initial, *result.totals)
    return jax.grad(found.surrogate)(part.at_precision(model, jnp.float64)), result.by_step


def _by_autodiff(
    verb: Verb, model: HMM, rows: Rows, cotangents: list[Array | None], by_obs: bool
) -> tuple[HMM, PyTree]:
    """Differentiate the scans themselves, in float64, and in logarithms unless the model is dense."""

    def gradient(semiring: Semiring) -> PyTree:
        def inner_product(model: HMM, values: PyTree) -> PyTree:
            given = rows._replace(values=values) if by_obs else rows
            result = Staged().map(Job(verb, semiring), model, given)
            pairs = zip(jax.tree.leaves(result), cotangents, strict=True)
            terms = [
                jnp.sum(jnp.where(jnp.isfinite(a), a, 0) * b.astype(a.dtype))
                for a, b in pairs
                if b is not None
            ]
            return sum(terms, jnp.float64(0)), jnp.isnan(result.log_likelihood).any()

        wide = part.at_precision(model, jnp.float64)
        return jax.grad(inner_product, (0, 1), has_aux=True)(wide, rows.values if by_obs else None)

    double = np.dtype(np.float64)
    if verb.path == "best":
        return gradient(MaxPlus(double))[0]
    found, doubted = gradient(Scaled(double))
    is_safe = strategy.is_dense(model, Scaled(double)) & ~doubted
    return lax.cond(is_safe, lambda: found, lambda: gradient(LogSum(double))[0])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    verb: Verb, by_obs: bool, model: HMM, rows: Rows, rest: AnyArray | None, cotangents: list[Array | None]
) -> PyTree:
    def run(model: HMM, inputs: PyTree) -> PyTree:
        given, rest, (by_likelihood, *others) = inputs
        rows = _joined(given, rest)
        is_likelihood = by_likelihood is not None and verb.path != "best" and all(c is None for c in others)
        # Expected counts say nothing of the derivative by a transition's covariates.
        if is_likelihood and not (by_obs and model.dynamics.regressors.width):
            by_model, by_values = _by_counts(model, rows, by_likelihood, by_obs)
        else:
            by_model, by_values = _by_autodiff(verb, model, rows, [by_likelihood, *others], by_obs)
        wrong = model.emission.clean(model.split(rows.values)[0], jnp.asarray(rows.lengths))[1]
        invalid = wrong.any(1) | rows.has_bad_length
        used = [(c != 0).any(tuple(range(1, c.ndim))) for c in (by_likelihood, *others) if c is not None]
        spoiled = (invalid & functools.reduce(jnp.logical_or, used)).any()

        def finish(gradient: Array, primal: Array) -> Array:
            return jnp.where(spoiled, jnp.nan, gradient).astype(primal.dtype)

        by_values = None if by_values is None else finish(by_values, given.values)
        return jax.tree.map(finish, by_model, model), by_values

    return _in_float64(run, by_rows=False)(model, (rows, rest, cotangents))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def solve_traced(verb: Verb, model: HMM, rows: Rows, rest: AnyArray | None) -> Result:
    """Run an exact verb on traced values, with results in the model's dtype."""
    return _forward(verb, model, rows, rest)


def _solve_and_remember(verb: Verb, model: PyTree, rows: PyTree, rest: AnyArray | None) -> PyTree:
    by_obs = rows.values.perturbed
    inputs = custom_vjp_primal_tree_values((model, rows, rest))
    # Residuals hold only arrays, so the flag travels in their structure.
    return _forward(verb, *inputs), (inputs, () if by_obs else None)


def _pull_back(verb: Verb, residuals: PyTree, cotangent: Result) -> PyTree:
    (model, rows, rest), flag = residuals
    # These rules would miss the derivative through a starting belief or a function to explain.
    if verb.needs_edges or verb.recursion is Recursion.UNCUT:
        raise NotImplementedError("forecast, stream, em_step and explain have no derivative")
    cotangents = [
        None if isinstance(c, SymbolicZero) or not _is_real(c) else c for c in jax.tree.leaves(cotangent)
    ]
    if all(c is None for c in cotangents):
        return None, None, None
    by_model, by_values = _backward(verb, flag is not None, model, rows, rest, cotangents)
    return by_model, Rows(by_values, None), None  # type: ignore[arg-type]


solve_traced.defvjp(_solve_and_remember, _pull_back, symbolic_zeros=True)
