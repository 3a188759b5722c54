"""From the fastest way of running a verb to the safest: rows that fail a strategy's checks move on.

A strategy is a precision and a way of cutting. The fast precision goes first, then float64, then logarithms.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from hmmfix.backend import eagerly, on_cpu
from hmmfix.data.arrays import AnyArray
from hmmfix.engine import plan
from hmmfix.engine.blocks import solve_in_blocks
from hmmfix.engine.executor import Executor
from hmmfix.engine.tile import Job, Recursion, Result, Rows, Verb
from hmmfix.kernels.fused import MOST_STATES, on_tensor_cores
from hmmfix.kernels.semirings import LogSum, MaxPlus, Scaled, Semiring
from hmmfix.model import HMM
from hmmfix.pytree import is_traced
from hmmfix.sizes import SHORT
from hmmfix.transitions.mixing import Mixing

# Rounding errors pile up for as long as the chain remembers. Float32 keeps the accuracy promise if the
# sequence is `SHORT`, or if the chain forgets this share of its past at each step.
_FORGETS = 4e-3
# The tensor cores round down, and by more in some states than in others, so their errors pile up faster.
_SHORT_ON_TENSOR_CORES = 256
# A best path can lose a rounding error at every step, however quickly the chain forgets.
_SHORT_PATH = 2048
# On a GPU, a batch this wide gains too little from blocks to try them unless the chain forgets at this rate.
_WIDE, _FORGETS_IN_A_RUN_UP = 512, 0.05
_SETTLES_AT_ONCE = 0.2  # At this rate, a run-up nearly always finds a block's start.
_FILLS_A_GPU = 1 << 16  # Beliefs in a step.
# Up to this many states, the CPU finds transfer matrices in less time than a few passes take.
_FEW_TO_TRANSFER, _FEW_TO_TRANSFER_BACK = 4, 8
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Strategy(NamedTuple):
    semiring: Semiring
    blocks: plan.Blocks | None = None
    applies: ArrayLike = True  # Traced if the model is.


def _mixing(model: HMM) -> Mixing:
    if is_traced(model.dynamics):
        return model.dynamics.mixing()
    with eagerly():
        return model.memo("mixing", model.dynamics.mixing)


def is_dense(model: HMM, semiring: Scaled) -> AnyArray:
    """Tell whether every transition is large enough for this semiring to need no guard."""
    mixing, share = _mixing(model), np.float64(1)
    if model.num_states > MOST_STATES:
        # The least of d^2 entries is small in any model. But what underflow takes from a state is in
        # proportion to the sum of its column, and `dense` allows for a sum of 128.
        share = mixing.largest_inflow.clip(1, 128).astype(np.float64) / 128  # type: ignore[assignment]
    return mixing.least.astype(np.float64) >= share * semiring.dense  # type: ignore[return-value]


def forgets_quickly(model: HMM) -> bool:
    # A chain with zeros can forget quickly although no single step shows it.
    return model.memo("forgets quickly", lambda: bool(_mixing(model).forgets(_FORGETS, within=16)))


class _Task(NamedTuple):
    """What the choice depends on. It may look at the model's values only if `concrete`."""

    verb: Verb
    model: HMM
    sequences: int
    steps: int
    concrete: bool

    @property
    def is_short(self) -> bool:
        return self.steps <= SHORT and not self.verb.continues

    @property
    def is_too_short_to_drift(self) -> bool:
        """Whether the model's dtype keeps the promise even if the chain never forgets."""
        if not self.is_short or self.steps <= _SHORT_ON_TENSOR_CORES or on_cpu():
            return self.is_short
        model = self.model
        return not (model.dynamics.has_one_matrix and on_tensor_cores(Scaled(model.dtype), model.num_states))

    @property
    def may_forget(self) -> bool:
        """Whether errors may fade soon enough for float32 and short blocks to be worth a try."""
        if self.is_too_short_to_drift:
            return True
        return forgets_quickly(self.model) if self.concrete else _mixing(self.model).may_forget

    @property
    def transfers_first(self) -> bool:
        """Whether transfer matrices, which cost d sweeps, go before any passes from a guess."""
        if not plan.is_termwise(self.model):
            return self.model.num_states <= (2 if on_cpu() else 8)
        return self.model.num_states <= (_FEW_TO_TRANSFER_BACK if self.verb.looks_back else _FEW_TO_TRANSFER)

    def blocks(self, slow: bool) -> plan.Blocks | None:
        dynamics = self.model.dynamics
        if not dynamics.can_be_cut or self.verb.recursion is Recursion.UNCUT:
            return None
        d, by_kernel = dynamics.num_substates, plan.has_loops(self.model)
        # Blocks would take a best path to float64, which costs a wide model on a GPU more than they save.
        if self.verb.path == "best" and not (on_cpu() or by_kernel) and self.sequences * d >= _FILLS_A_GPU:
            return None
        if (
            slow
            or self.verb.path == "best"
            or not (by_kernel and on_tensor_cores(Scaled(self.model.dtype), d))
        ):
            return plan.blocks(self.sequences, self.steps, d, slow, by_kernel)
        if self.sequences >= _WIDE and self.is_short:
            if self.concrete and not _mixing(self.model).forgets(_FORGETS_IN_A_RUN_UP, within=8):
                return None
            # A trace would compile both ways, which pays only for the sweep of the most states.
            if not self.concrete and (self.verb.looks_back or d <= 64):
                return None
        return plan.tensor_blocks(self.sequences, self.steps, d)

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
    plain, mixing = Scaled(model.dtype), _mixing(model)
    if not mixing.may_be_dense:
        return None, True
    # With many states, some entry of each column is small, so one step shows too little.
    within = 2 if 64 < model.num_states < task.sequences * task.steps // 64 else 1
    is_mixed = task.is_too_short_to_drift or mixing.forgets(_FORGETS, within)
    return plain, is_dense(model, plain) & is_mixed


def _fast_cuttings(task: _Task, is_single: bool) -> Iterator[plan.Blocks | None]:
    """Yield short blocks, and no cutting unless the float64 sweep that comes later would do as well."""
    if blocks := task.may_forget and task.blocks(slow=False):
        # A GPU asks the host after each pass whether to go on, so there one pass gets a program of its own.
        if task.concrete and not on_cpu() and _mixing(task.model).forgets(_SETTLES_AT_ONCE, within=4):
            yield blocks._replace(most_passes=1)
        yield blocks
    if task.concrete:
        is_uncut = is_single and (task.is_short or not blocks)
    else:  # Float64 would leave the tensor cores, so there it is worth compiling both.
        is_uncut = not blocks or (is_single and task.is_short and plan.has_loops(task.model))
    if is_uncut:
        yield None


def _safe_cuttings(task: _Task, is_guarded: bool) -> Iterator[tuple[plan.Blocks | None, ArrayLike]]:
    """Yield the ways to cut a chain that may forget slowly, each with whether it applies."""
    model, d = task.model, task.model.dynamics.num_substates
    if blocks := task.blocks(slow=True):
        is_repeatable = model.dynamics.is_constant and task.verb.path != "drawn" and d == model.num_states
        is_repeatable &= not plan.has_compiled_loops(model)  # One of those is faster than d wide sweeps.
        if is_repeatable and plan.transfers_pay(task.sequences, d) and (task.concrete or d <= 4):
            if not task.transfers_first:
                may_settle = _mixing(model).is_primitive()
                if may_settle is not False and (not task.concrete or may_settle):
                    yield blocks._replace(most_passes=d - 1), may_settle
            # The underflow guard passes a block only if flushed states fall further behind within it.
            if by_transfer := blocks if is_guarded else task.blocks(slow=False):
                yield by_transfer._replace(run_up=0), True
        elif _mixing(model).may_forget:
            yield blocks, True
    yield None, True


def _single_between_transfers(task: _Task) -> Iterator[Strategy]:
    """Between exact boundaries each block is a short sequence, so float32 will do for a slow chain too."""
    model, blocks = task.model, task.blocks(slow=False)
    is_plain = not (task.verb.path or task.verb.continues) and model.dtype == _SINGLE
    is_cheap = plan.is_termwise(model) and plan.transfers_pay(task.sequences, model.num_states)
    if blocks and is_plain and is_cheap and task.transfers_first and is_dense(model, Scaled(_SINGLE)):
        yield Strategy(Scaled(_SINGLE), plan.Blocks(min(blocks.length, SHORT // 2), run_up=0, most_passes=1))


def strategies(verb: Verb, model: HMM, count: int, steps: int, concrete: bool) -> list[Strategy]:
    """Return the ways to try, in order. If `concrete`, the choice may look at the model's values."""
    if not verb.is_exact:
        return [Strategy(plan.fuse(Scaled(model.dtype), model))]
    task, ways = _Task(verb, model, count, steps, concrete), []
    fast, applies = _fast_precision(task)
    if fast is not None:
        ways += [Strategy(fast, blocks, applies) for blocks in _fast_cuttings(task, fast.dtype == _SINGLE)]
    elif concrete:
        ways += _single_between_transfers(task)
    wide = MaxPlus(_DOUBLE) if verb.path == "best" else task.scaled(_DOUBLE)
    # A chain that goes one way leaves states behind for good, and only logarithms can carry those on.
    if _mixing(model).may_forget or not verb.continues:
        ways += [Strategy(wide, *cutting) for cutting in _safe_cuttings(task, wide.guarded)]
    if verb.path != "best":
        ways.append(Strategy(LogSum(_DOUBLE)))
    return [way._replace(semiring=plan.compile_whole(way.semiring, verb, model)) for way in ways]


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
    if concrete and steps <= SHORT:
        # Cached: for short sequences the strategies do not depend on the shape, and listing them would
        # dominate a small call.
        ways = model.memo(verb, lambda: strategies(verb, model, 1, SHORT, True))
    else:
        ways = strategies(verb, model, count, steps, concrete)
    return _in_turn(executor, verb, model, ways, rows)


def _in_turn(executor: Executor, verb: Verb, model: HMM, ways: list[Strategy], rows: Rows) -> Result:
    """Nest the later ways within one retry, so that a staged program asks only once if the first will do."""
    result = executor.retry(
        None, ways[0].applies, functools.partial(attempt, executor, verb, model, ways[0]), rows
    )
    if len(ways) == 1 or (executor.xp is np and is_settled(result)):
        return result
    return executor.retry(result, True, functools.partial(_in_turn, executor, verb, model, ways[1:]), rows)
