"""Running tiles inside one XLA program: under a user's `jit`, `vmap` or `grad`, and on accelerators."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hmmfix.backend import on_cpu
from hmmfix.engine import plan
from hmmfix.engine.executor import Again, Pass, TileFunction
from hmmfix.engine.tile import Job, Result, Rows
from hmmfix.kernels.fused import unset
from hmmfix.model import HMM
from hmmfix.sizes import round_up

_run_tile = jax.jit(lambda function, parameters, rows: function(parameters, rows), static_argnums=0)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def pad_rows(rows: Rows, multiple: int) -> Rows:
    """Add empty rows until their number is a multiple of this one."""
    count, steps = rows.values.shape[:2]
    return rows.padded(count + -count % multiple, steps)


def run_in_tiles(function: TileFunction, size: int, parameters: PyTree, rows: Rows) -> Result:
    if (count := len(rows.lengths)) <= size:
        return _run_tile(function, parameters, rows)

    def run(totals: PyTree, tile: Rows) -> tuple[PyTree, Result]:
        result = _run_tile(function, parameters, tile)
        return jax.tree.map(jnp.add, totals, result.totals), result._replace(totals=None)

    tiles = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), pad_rows(rows, size))
    shapes = _run_tile.eval_shape(function, parameters, jax.tree.map(lambda array: array[0], tiles))
    totals, results = lax.scan(run, _zeros(shapes.totals), tiles)
    joined = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], results)
    return joined._replace(totals=totals)


class Staged:
    """The executor with the methods of `Host`, in JAX's own control flow."""

    xp = jnp

    def map(self, job: Job, model: HMM, rows: Rows) -> Result:
        count, steps = rows.values.shape[:2]
        # A scan needs a step, and totals and loops go by equal runs of steps. The lengths hide what is added.
        unit = 32 if job.verb.has_totals and steps > 128 else 1
        unit = min(round_up(steps // 16), 1024) if job.semiring.looped else unit
        if extra := 1 if steps == 0 else -steps % unit:
            result = self.map(job, model, rows.padded(count, steps + extra))
            return result._replace(by_step=jax.tree.map(lambda array: array[:, :-extra], result.by_step))
        return run_in_tiles(job, plan.tile_rows(plan.work(job, model), count, steps, threads=1), model, rows)

    def map_each(
        self, function: TileFunction, tasks: Sequence[tuple[PyTree, Rows]], size: int
    ) -> list[Result]:
        return [run_in_tiles(function, size, parameters, rows) for parameters, rows in tasks]

    def call[T](self, function: Callable[..., T], *arguments: PyTree) -> T:
        return function(*arguments)

    def repeat[T](self, step: Pass[T], state: T, again: Again[T]) -> tuple[T, Result]:
        state = jax.tree.map(jnp.asarray, state)
        start = (jnp.bool_(True), state, unset(jax.eval_shape(step, state)[1]))

        def body(carry: PyTree) -> PyTree:
            stepped = step(carry[1])
            return again(*stepped), *stepped

        return lax.while_loop(lambda carry: carry[0], body, start)[1:]

    def retry(
        self, result: Result | None, applies: ArrayLike, run: Callable[[Rows], Result], rows: Rows
    ) -> Result:
        if result is None:
            if applies is True:
                return run(rows)
            if not on_cpu():  # To branch, an accelerator would have to ask the host.
                found = run(rows)
                return found._replace(log_likelihood=jnp.where(applies, found.log_likelihood, jnp.nan))
            blank = _zeros(jax.eval_shape(run, rows))
            unknown = jnp.full_like(blank.log_likelihood, jnp.nan)
            return lax.cond(applies, lambda: run(rows), lambda: blank._replace(log_likelihood=unknown))
        return lax.cond(
            applies & jnp.isnan(result.log_likelihood).any(), lambda _: run(rows), lambda r: r, result
        )
