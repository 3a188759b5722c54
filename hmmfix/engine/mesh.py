"""Sharing a batch among the devices of the mesh that `jax.set_mesh` names, on one host or several."""

import math
from collections.abc import Callable

import jax
from jax import lax
from jax.sharding import AxisType, PartitionSpec
from jaxtyping import PyTree

from hmmfix.engine.staged import pad_rows
from hmmfix.engine.tile import Result, Rows
from hmmfix.model import HMM


def shared_axes() -> tuple[str, ...]:
    """Return the mesh's axes that are ours to use: not those that the user shards by hand."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return ()
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return tuple(name for name, kind in kinds if kind == AxisType.Auto and mesh.shape[name] > 1)


def share(solve: Callable[[HMM, Rows], Result], model: HMM, rows: Rows) -> Result:
    """Solve a share on each device. Per-step results stay sharded; all get the rest, with totals summed."""
    axes = shared_axes()
    if not axes:
        return solve(model, rows)

    def solve_shard(model: HMM, rows: Rows) -> tuple[PyTree, Result]:
        result = solve(model, rows)
        gathered = lax.all_gather(result._replace(by_step=None, totals=None), axes, tiled=True)
        return result.by_step, gathered._replace(totals=lax.psum(result.totals, axes))

    split, whole = PartitionSpec(axes), PartitionSpec()
    run = jax.shard_map(
        solve_shard, in_specs=(whole, split), out_specs=(split, whole), axis_names=set(axes), check_vma=False
    )
    devices = math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in axes)
    by_step, result = run(model, pad_rows(rows, devices))
    return result._replace(by_step=by_step).first_rows(len(rows.lengths))
