"""From the fastest way of running a verb to the safest: rows that a strategy cannot vouch for move on."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hmmfix.backend import eagerly, on_cpu
from hmmfix.engine import plan
from hmmfix.engine.blocks import solve_in_blocks
from hmmfix.engine.executor import Executor
from hmmfix.engine.tile import Job, Result, Rows, Verb
from hmmfix.kernels.semirings import LogSum, MaxPlus, Scaled, Semiring
from hmmfix.model import HMM
from hmmfix.pytree import is_traced

# Rounding errors pile up for as long as the chain remembers. Float32 keeps the accuracy promise if the
# sequence is this short, or if the chain forgets this share of its past at each step.
_SHORT = 1024
_FORGETS = 4e-3
# A best path can lose a rounding error at every step, however quickly the chain forgets.
_SHORT_PATH = 2048
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Strategy(NamedTuple):
    semiring: Semiring
    blocks: plan.Blocks | None = None
    applies: Any = True


def _lower_bound(model: HMM) -> Any:
    if is_traced(model.dynamics):
        return model.dynamics.lower_bound()
    with eagerly():
        return model.memo("lower bound", lambda: np.asarray(model.dynamics.lower_bound()))


def is_dense(model: HMM, semiring: Scaled) -> Any:
    """Tell whether every transition is large enough for this semiring to need no guard."""
    return _lower_bound(model).min().astype(np.float64) >= semiring.dense


def _overlap(transition: Any) -> Any:
    """Doeblin's coefficient: the share of the past that one step is sure to erase."""
    return transition.min(0).sum()


def forgets_quickly(model: HMM) -> bool:
    def measure() -> bool:
        power = _lower_bound(model)
        # A sparse chain can forget quickly although no single step shows it.
        for steps in (1, 2, 4, 8, 16):
            if _overlap(power) >= steps * _FORGETS:
                return True
            power = power @ power
        return False

    return model.memo("forgets quickly", measure)


def _is_primitive(model: HMM) -> Any:
    """Tell whether the chain forgets at last: it is not periodic, and leaves no state for good."""
    reach = _lower_bound(model) > 0
    for _ in range(2 * model.num_states.bit_length()):
        reach = reach @ reach
    return reach.all()


def strategies(verb: Verb, model: HMM, paths: int, steps: int, concrete: bool) -> Iterator[Strategy]:
    """Yield the ways to try, in order. If `concrete`, the choice may look at the model's values."""
    if not verb.exact:
        yield Strategy(Scaled(model.dtype))
        return
    for strategy in _exact_strategies(verb, model, paths, steps, concrete):
        yield strategy._replace(semiring=plan.fuse(strategy.semiring, model))


def _exact_strategies(verb: Verb, model: HMM, paths: int, steps: int, concrete: bool) -> Iterator[Strategy]:
    d, can_cut = model.num_states, not (model.dynamics.num_moves or verb.in_one_piece)
    short_blocks, long_blocks = (
        plan.blocks(paths, steps, d, slow) if can_cut else None for slow in (False, True)
    )

    def scaled(dtype: np.dtype) -> Scaled:
        return Scaled(dtype, guarded=not (concrete and is_dense(model, Scaled(dtype))))

    is_short = steps <= _SHORT and not verb.continues
    is_quick = is_short or not concrete or forgets_quickly(model)
    wide = MaxPlus(_DOUBLE) if verb.maximises else scaled(_DOUBLE)
    if verb.maximises:
        if is_quick and short_blocks:
            yield Strategy(wide, short_blocks)
        elif concrete and steps <= _SHORT_PATH and model.dtype == _SINGLE and not scaled(_SINGLE).guarded:
            yield Strategy(MaxPlus(_SINGLE))
    elif concrete:
        if is_quick and (model.dtype == _SINGLE or short_blocks):
            yield Strategy(scaled(model.dtype), short_blocks)
        if is_short and short_blocks and model.dtype == _SINGLE:
            yield Strategy(scaled(_SINGLE))
    else:
        # Each strategy of a traced model is compiled whether it is used or not, so there are fewer.
        plain = Scaled(model.dtype)
        least = _lower_bound(model)
        is_mixed = is_short or _overlap(least) >= _FORGETS
        # With many states, some entry of each column is small, so one step shows too little.
        if not is_short and 64 < d < paths * steps // 64:
            is_mixed |= _overlap(least @ least) >= 2 * _FORGETS
        yield Strategy(plain, short_blocks, is_dense(model, plain) & is_mixed)
    # The guard vouches for a block only if the states that it may have dropped fall further behind in it.
    exact_blocks = long_blocks if wide.guarded or not long_blocks else short_blocks
    is_repeatable = model.dynamics.is_constant and not verb.is_random
    can_transfer = long_blocks and is_repeatable and plan.transfers_pay(paths, d) and (concrete or d <= 4)
    # Transfer matrices cost d sweeps, so a few passes from a guess go first if that may be cheaper.
    if long_blocks and not can_transfer:
        yield Strategy(wide, long_blocks)
    elif long_blocks and d > (2 if on_cpu() else 8):
        may_settle = _is_primitive(model)
        if not concrete or may_settle:
            yield Strategy(wide, long_blocks._replace(most_passes=d - 1), may_settle)
    if exact_blocks and can_transfer:
        yield Strategy(wide, exact_blocks._replace(run_up=0))
    yield Strategy(wide)
    if not verb.maximises:
        yield Strategy(LogSum(_DOUBLE))


def attempt(executor: Executor, verb: Verb, model: HMM, strategy: Strategy, rows: Rows) -> Result:
    job = Job(verb, strategy.semiring)
    if strategy.blocks:
        return solve_in_blocks(executor, job, model, rows, strategy.blocks)
    return executor.map(job, model, rows)


def is_settled(result: Result) -> bool:
    """Tell whether every row of a concrete result has its answer."""
    return result.log_likelihood is None or not np.count_nonzero(np.isnan(result.log_likelihood))


def solve(executor: Executor, verb: Verb, model: HMM, rows: Rows) -> Result:
    """Run a verb so that every row's answer keeps the accuracy promise. Exact verbs need x64 to be on."""
    (paths, steps), concrete = rows.values.shape[:2], executor.xp is np
    if concrete and steps <= _SHORT:
        # Cached: for short sequences the strategies do not depend on the shape, and listing them would
        # dominate a small call.
        ways = model.memo(verb, lambda: list(strategies(verb, model, 1, _SHORT, True)))
    else:
        ways = list(strategies(verb, model, paths, steps, concrete))
    result: Any = None
    for strategy in ways:
        run = functools.partial(attempt, executor, verb, model, strategy)
        result = executor.retry(result, strategy.applies, run, rows)
        if concrete and is_settled(result):
            break
    return result
