"""Reading what the dual calls share: observations, functions of the state, and the model as tables."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from hmmfix import engine, parameters
from hmmfix.data.arrays import AnyArray
from hmmfix.data.batch import Batch, Group
from hmmfix.engine.tile import Result, Rows, Tile, Verb
from hmmfix.kernels.dual import NEARLY_CERTAIN, Tables, log_shares
from hmmfix.kernels.semirings import Scaled
from hmmfix.model import HMM
from hmmfix.probabilities import Probabilities
from hmmfix.pytree import is_traced


def read(call: str, model: HMM, obs: Any, lengths: Any, covariates: Any = None) -> Batch:
    """Read observations for a dual call, which needs one transition matrix."""
    engine.check_model(model)
    model.require_constant_transition(call)
    model.dynamics.require_markov(call)
    return engine.read(model, obs, lengths, covariates)


def read_function(name: str, values: Any, model: HMM, batch: Batch) -> AnyArray:
    """Read a function of the state, `[d]` or one for each sequence, as `[B, d]`."""
    values, shape = parameters.as_real(name, values), (batch.size, model.num_states)
    if values.shape not in (shape[1:], shape):
        raise ValueError(f"{name} must have shape {shape[1:]} or {shape}, not {values.shape}")
    return (jnp if is_traced(values) else np).broadcast_to(values, shape).astype(model.dtype)


def by_group(values: AnyArray, batch: Batch) -> list[AnyArray]:
    """Share out an array with a row for each sequence."""
    return [values[np.asarray(group.numbers, int)] for group in batch.groups]


def run_rows(
    verb: Verb, model: HMM, rows: Rows, group: Group | None = None, wants_jax: bool = False
) -> Result:
    """Run a verb on rows. An error names a sequence as `group` numbers it."""
    values, lengths, *_ = rows
    fields = {
        name: [field] for name, field in zip(rows._fields[2:], rows[2:], strict=True) if field is not None
    }
    batch = Batch(
        [Group(values, lengths, group.numbers if group else range(len(lengths)))], "array", wants_jax
    )
    return engine.run(verb, model, batch, **fields).results[0]


def tables(tile: Tile) -> tuple[Tables, Array, Array | float]:
    """Return a tile as the dual kernels take it, the tables and `z`; and each step's log(likelihood / e)."""
    model, obs = tile.model, tile.obs
    initial, transition = model.initial_law.linear(), model.dynamics.matrix().linear()
    if (symbols := model.emission.as_categorical()) is not None:
        return Tables.of(initial, transition, _with_rare_symbols_lifted(symbols.table)), obs, 0.0
    logs = model.emission.scorer()(lax.collapse(obs, 0, 2)).reshape(*obs.shape[:2], model.num_states)
    log_e, log_total = log_shares(logs.astype(jnp.promote_types(logs.dtype, initial.dtype)))
    log_e = jnp.where(model.emission.observed(obs)[..., None], log_e, 0)
    return Tables(initial, transition), log_e.astype(initial.dtype), log_total.astype(initial.dtype)


def tables_to_explain(tile: Tile) -> tuple[Tables, Array]:
    """Return `tables` and `z`. If the symbols are stored compactly, no table is expanded."""
    model, plain = tile.model, Scaled(tile.semiring.dtype, tile.semiring.rows_last)
    if (symbols := model.emission.as_categorical()) is None or (others := symbols.compact_others()) is None:
        return tables(tile)[:2]
    of_symbol, of_others = symbols.likelihoods(plain), others.likelihoods(plain)

    def look_up(z: Array) -> tuple[Array, Array]:
        e = of_symbol(z)
        return e, jnp.where(plain.spread(z >= 0) & (e > NEARLY_CERTAIN), of_others(z), 1 - e)

    initial, moves = model.initial_law.linear(), model.dynamics.moves(plain, None)
    return Tables(initial, initial[:0], moves=moves, look_up=look_up), tile.obs


def _with_rare_symbols_lifted(table: Probabilities) -> Array:
    """Scale up the column of a symbol that is too rare for the dtype, which leaves its posterior as it is."""
    probs, logs = table.linear(), table.logs()
    floor, peak = float(np.finfo(probs.dtype).tiny) ** 0.8, logs.max(0, keepdims=True)
    too_rare = (peak < np.log(floor).item()) & (peak > -jnp.inf)
    lifted = floor * jnp.exp(jnp.where(too_rare, logs - jnp.where(too_rare, peak, 0), 0))
    return jnp.where(too_rare, lifted, probs)


def on_host(call: str, model: HMM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return mu, A and C in NumPy float64, with rows that sum to 1 in that precision."""
    engine.check_model(model)
    symbols = model.require_symbols(call)
    model.require_constant_transition(call)
    model.dynamics.require_markov(call)
    if is_traced(model):
        raise ValueError(f"{call} runs in NumPy, so it cannot be used under jit, vmap or grad")
    return model.initial_law.on_host(), model.dynamics.matrix().on_host(), symbols.table.on_host()
