"""From the fastest way of running a verb to the safest: rows that fail a strategy's checks move on.

A strategy is a precision and a way of cutting. The fast precision goes first, then float64, then logarithms.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hmmfix.backend import eagerly, on_cpu
from hmmfix.data.arrays import AnyArray
from hmmfix.engine import plan
from hmmfix.engine.blocks import solve_in_blocks
from hmmfix.engine.executor import Executor
from hmmfix.engine.tile import Job, Recursion, Result, Rows, Verb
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
    applies: ArrayLike = True  # Traced if the model is.


def _lower_bound(model: HMM) -> AnyArray:
    if is_traced(model.dynamics):
        return model.dynamics.lower_bound()
    with eagerly():
        return model.memo("lower bound", lambda: np.asarray(model.dynamics.lower_bound()))


def is_dense(model: HMM, semiring: Scaled) -> AnyArray:
    """Tell whether every transition is large enough for this semiring to need no guard."""
    return _lower_bound(model).min().astype(np.float64) >= semiring.dense


def _overlap(transition: AnyArray) -> AnyArray:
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


def _is_primitive(model: HMM) -> ArrayLike:
    """Tell whether the chain forgets at last: it is not periodic, and leaves no state for good."""
    reach = _lower_bound(model) > 0
    for _ in range(2 * model.num_states.bit_length()):
        reach = reach @ reach
    return reach.all()


class _Task(NamedTuple):
    """What the choice depends on. It may look at the model's values only if `concrete`."""

    verb: Verb
    model: HMM
    sequences: int
    steps: int
    concrete: bool

    @property
    def is_short(self) -> bool:
        return self.steps <= _SHORT and not self.verb.continues

    @property
    def may_forget(self) -> bool:
        """Whether errors may fade soon enough for float32 and short blocks to be worth a try."""
        return self.is_short or not self.concrete or forgets_quickly(self.model)

    def blocks(self, slow: bool) -> plan.Blocks | None:
        if self.model.dynamics.num_moves or self.verb.recursion is Recursion.UNCUT:
            return None
        return plan.blocks(self.sequences, self.steps, self.model.num_states, slow)

    def scaled(self, dtype: np.dtype) -> Scaled:
        return Scaled(dtype, guarded=not (self.concrete and is_dense(self.model, Scaled(dtype))))


def _fast_precision(task: _Task) -> tuple[Semiring | None, ArrayLike]:
    """Return the cheapest semiring that may keep the accuracy promise, and whether it applies."""
    model = task.model
    if task.verb.path == "best":
        if task.may_forget and task.blocks(slow=False):
            return MaxPlus(_DOUBLE), True
        is_short = task.concrete and task.steps <= _SHORT_PATH and model.dtype == _SINGLE
        return MaxPlus(_SINGLE) if is_short and not task.scaled(_SINGLE).guarded else None, True
    if task.concrete:
        return task.scaled(model.dtype) if task.may_forget else None, True
    # Each strategy of a traced model is compiled whether it is used or not, so there is no guarded one here.
    plain, least = Scaled(model.dtype), _lower_bound(model)
    is_mixed = task.is_short or _overlap(least) >= _FORGETS
    # With many states, some entry of each column is small, so one step shows too little.
    if not task.is_short and 64 < model.num_states < task.sequences * task.steps // 64:
        is_mixed |= _overlap(least @ least) >= 2 * _FORGETS
    return plain, is_dense(model, plain) & is_mixed


def _fast_cuttings(task: _Task, is_single: bool) -> Iterator[plan.Blocks | None]:
    """Yield short blocks, and no cutting unless the float64 sweep that comes later would do as well."""
    if blocks := task.may_forget and task.blocks(slow=False):
        yield blocks
    if (is_single and (task.is_short or not blocks)) if task.concrete else not blocks:
        yield None


def _safe_cuttings(task: _Task, is_guarded: bool) -> Iterator[tuple[plan.Blocks | None, ArrayLike]]:
    """Yield the ways to cut a chain that may forget slowly, each with whether it applies."""
    model, d = task.model, task.model.num_states
    if blocks := task.blocks(slow=True):
        is_repeatable = model.dynamics.is_constant and task.verb.path != "drawn"
        if is_repeatable and plan.transfers_pay(task.sequences, d) and (task.concrete or d <= 4):
            # Transfer matrices cost d sweeps, so a few passes from a guess go first if that may be cheaper.
            if d > (2 if on_cpu() else 8):
                may_settle = _is_primitive(model)
                if not task.concrete or may_settle:
                    yield blocks._replace(most_passes=d - 1), may_settle
            # The underflow guard passes a block only if flushed states fall further behind within it.
            if by_transfer := blocks if is_guarded else task.blocks(slow=False):
                yield by_transfer._replace(run_up=0), True
        else:
            yield blocks, True
    yield None, True


def strategies(verb: Verb, model: HMM, count: int, steps: int, concrete: bool) -> list[Strategy]:
    """Return the ways to try, in order. If `concrete`, the choice may look at the model's values."""
    if not verb.is_exact:
        return [Strategy(Scaled(model.dtype))]
    task, ways = _Task(verb, model, count, steps, concrete), []
    fast, applies = _fast_precision(task)
    if fast is not None:
        ways += [Strategy(fast, blocks, applies) for blocks in _fast_cuttings(task, fast.dtype == _SINGLE)]
    wide = MaxPlus(_DOUBLE) if verb.path == "best" else task.scaled(_DOUBLE)
    ways += [Strategy(wide, *cutting) for cutting in _safe_cuttings(task, wide.guarded)]
    if verb.path != "best":
        ways.append(Strategy(LogSum(_DOUBLE)))
    return [way._replace(semiring=plan.fuse(way.semiring, model)) for way in ways]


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
    (count, steps), concrete = rows.values.shape[:2], executor.xp is np
    if concrete and steps <= _SHORT:
        # Cached: for short sequences the strategies do not depend on the shape, and listing them would
        # dominate a small call.
        ways = model.memo(verb, lambda: strategies(verb, model, 1, _SHORT, True))
    else:
        ways = strategies(verb, model, count, steps, concrete)
    result: PyTree = None
    for strategy in ways:
        run = functools.partial(attempt, executor, verb, model, strategy)
        result = executor.retry(result, strategy.applies, run, rows)
        if concrete and is_settled(result):
            break
    return result
