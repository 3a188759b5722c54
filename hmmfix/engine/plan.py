"""Choosing the sizes of tiles and blocks. The constants come from the benchmark's grid."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from hmmfix import memory
from hmmfix.backend import on_cpu
from hmmfix.data.arrays import AnyArray
from hmmfix.engine.tile import Job, Verb
from hmmfix.kernels import fused, loops
from hmmfix.kernels.semirings import MANY_PATHS, LogSum, Scaled, Semiring
from hmmfix.model import HMM
from hmmfix.sizes import padded_length, round_up
from hmmfix.threads import thread_count

THREADS = thread_count()
# A tile's arrays stay in cache, or at least under the size at which the allocator asks for fresh pages.
_TILE_BYTES, _REUSED_BYTES = 4 << 20, 24 << 20
_TIME_TILE_BYTES = 3 << 20
_LARGEST_TILE_BYTES = 256 << 20
# A tile takes this share of an accelerator's memory, or of this much if it does not tell.
_SHARE_OF_DEVICE, _DEVICE_BYTES = 4, 16 << 30
_WORTH_A_THREAD = 1 << 19
_MOST_TO_TRANSFER = 24
# Past this many states, a matrix product beats a compiled scan's sums of terms.
_MOST_TERMS = 30
# A compiled scan wants this many rows to fill its vector loops, and a step's beliefs in the nearest cache.
_FEWEST_ROWS, _STEP_BYTES = 64, 16 << 10
_SKIPPED_PADDING = 1440  # It has many divisors, for runs of steps of the best length.


def fuse[A: Semiring](semiring: A, model: HMM) -> A:
    """Return the semiring with GPU kernels, if this model can have them."""
    return replace(semiring, fused=True) if fused.is_available() and model.dynamics.has_kernels else semiring


def has_loops(model: HMM) -> bool:
    """Tell whether this model's recurrences run whole as GPU kernels."""
    return fused.has_loops(fuse(Scaled(model.dtype), model), model.num_states)


def has_compiled_loops(model: HMM) -> bool:
    """Tell whether the CPU can run this model's recurrences as compiled loops."""
    return on_cpu() and loops.suits(1, model.dynamics.step_width)


def _termwise_rows(states: int, dtype: np.dtype) -> int:
    """Return the most rows for a compiled scan: just short of a power of two, which needs no stagger."""
    return max(round_up(_STEP_BYTES // (states * np.dtype(dtype).itemsize) + 1) * 7 // 16, _FEWEST_ROWS)


def is_termwise(model: HMM) -> bool:
    """Tell whether the CPU can compile this model's scans whole, with the scoring inside them."""
    return model.dynamics.has_one_matrix and 1 < model.num_states <= _MOST_TERMS and on_cpu()


def compile_whole[A: Semiring](semiring: A, verb: Verb, model: HMM) -> A:
    """Return the semiring with its recurrences as GPU kernels or compiled loops, where those can run."""
    if verb.is_by_moves and has_compiled_loops(model):
        return replace(semiring, looped=True)
    # Those scans leave zeros in the steps that they skip, which are no logarithms of empty beliefs.
    if verb.is_by_moves and not isinstance(semiring, LogSum) and on_cpu() and model.dynamics.has_one_matrix:
        return replace(semiring, termwise=is_termwise(model), lean=model.num_states > _MOST_TERMS)
    return fuse(semiring, model)


def efficient_rows(states: int) -> int:
    """Return how many rows make one step of a scan worth its overhead."""
    if not on_cpu():
        return max(2**20 // states, 1024) * (2 if states > fused.MOST_STATES else 1)
    return min(max(round_up(8192 // states), 128), 1024)


class Work(NamedTuple):
    """What one step of one row costs."""

    states: int
    stored_bytes: int
    most_rows: int | None = None  # In a tile, if its steps are to be a compiled loop.
    termwise_rows: int | None = None  # The same, if the whole scan is.


def _has_form(model: HMM) -> bool:
    return jax.eval_shape(lambda emission: emission.kernel_form(), model.emission) is not None


def work(job: Job, model: HMM) -> Work:
    def measure() -> Work:
        stored, columns, d = job.verb.stored_width(model), model.num_columns, model.num_states
        width = stored + columns
        if fused.has_loops(job.semiring, d):
            # What a scan would work on a step at a time is held for all steps at once.
            width += d * (stored > 0) + (0 if _has_form(model) else (2 + columns) * d)
        most_rows = (
            loops.most_rows(model.dynamics.step_width, job.semiring.dtype) if job.semiring.looped else None
        )
        carried = d * job.verb.sweeps(model)
        termwise_rows = _termwise_rows(carried, job.semiring.dtype) if job.semiring.termwise else None
        return Work(
            model.dynamics.num_substates,
            width * np.dtype(job.semiring.dtype).itemsize,
            most_rows,
            termwise_rows,
        )

    return model.memo(job, measure)


def tile_rows(work: Work, rows: int, steps: int, threads: int) -> int:
    """Return how many rows go in each tile, so that tiles are efficient and share out evenly."""
    states, each = work.states, steps * work.stored_bytes
    if on_cpu():
        fewest = max(min(efficient_rows(states) // 8, _REUSED_BYTES // each), MANY_PATHS)
        fewest = min(fewest, _LARGEST_TILE_BYTES // each)
        most = min(efficient_rows(states), max(_TILE_BYTES // each, fewest, 1))
        if work.termwise_rows:
            fewest = min(_FEWEST_ROWS, _LARGEST_TILE_BYTES // each)
            most = min(work.termwise_rows, max(_TILE_BYTES // 2 // each, fewest, 1))
        if work.most_rows:
            return min(work.most_rows, round_up(most + 1) // 2, max(-(-rows // threads), 1))
    else:
        most = max((memory.device_bytes() or _DEVICE_BYTES) // _SHARE_OF_DEVICE // each, 1)
    tiles = -(-rows // most)
    is_wide = rows >= threads * min(max(2048 // states, 4), 16)
    if rows * steps * states * max(states // 16, 1) >= _WORTH_A_THREAD and is_wide:
        tiles = -(-tiles // threads) * threads
    even = max(1, -(-rows // max(tiles, 1)))
    # Just short of this width, a tile would get the slower layout.
    is_short = 0.75 * MANY_PATHS < even < MANY_PATHS and (states < Semiring.many_states or not on_cpu())
    return MANY_PATHS if tiles > 1 and is_short else even


def _stagger(size: int) -> int:
    """Avoid a power-of-two stride, which causes cache conflict misses when a tile is transposed."""
    return size + 16 if size % 128 == 0 else size


@functools.lru_cache(maxsize=4096)
def _host_tile(work: Work, rows: int, steps: int) -> tuple[int, int]:
    steps = padded_length(steps, rows, work.states)
    if work.most_rows and work.states >= 32 * work.stored_bytes:
        # A loop stops with its longest row, so one program can score short sequences of any length.
        steps = max(steps, _SKIPPED_PADDING)
    rows = tile_rows(work, rows, steps, THREADS)
    is_large = rows * steps * work.states >= 1 << 18
    rows = round_up(rows, 4 if is_large else 1)
    return _stagger(rows) if work.states < Semiring.many_states else rows, steps


def host_tile(work: Work, rows: int, steps: int, takes_beliefs: bool) -> tuple[int, int]:
    """Return one of the few shapes of tile that the host compiles, if such tiles fit in memory."""
    each, padded = _host_tile(work, rows, steps)
    needed = 2 * min(-(-rows // each), THREADS) * each * padded * work.stored_bytes
    memory.require(needed, f"sweeping {steps:,} steps in one piece", "cut them into shorter sequences")
    is_transposed = takes_beliefs and each >= MANY_PATHS and work.states < Semiring.many_states
    return each, _stagger(padded) if is_transposed else padded


def time_tile(work: Work, lengths: AnyArray, steps: int) -> tuple[int, int] | None:
    """Return a wide, short tile for a verb that may stop and go on, unless one tile holds it all."""
    rows = len(lengths)
    if rows * steps * work.stored_bytes <= _TIME_TILE_BYTES:
        return None
    if work.termwise_rows and MANY_PATHS * steps * work.stored_bytes <= _REUSED_BYTES:
        return None
    # A tile stops with its longest row, so ragged rows take more tiles, to share the work out evenly.
    shares = THREADS * (2 if lengths.sum() < 0.75 * rows * steps and rows >= 256 * THREADS else 1)
    each = round_up(tile_rows(work._replace(stored_bytes=1), rows, 1024, shares), 4)
    run = max(round_up(_TIME_TILE_BYTES // (each * work.stored_bytes) + 1) // 2, 32)
    return (_stagger(each) if work.states < Semiring.many_states else each, run) if run < steps else None


class Blocks(NamedTuple):
    """The length of a block, and of the run-up that guesses its start; with none, transfer matrices do."""

    length: int
    run_up: int
    most_passes: int = 32


def blocks(rows: int, steps: int, states: int, slow: bool, by_kernel: bool = False) -> Blocks | None:
    """Return the blocks that widen a narrow batch or shorten a long one, or None if it needs neither."""
    wanted = efficient_rows(states) * (THREADS if on_cpu() else 1)
    # Each step of a scan costs an accelerator several launches, so there shorter blocks pay.
    is_scan = not (on_cpu() or by_kernel)
    shortest, longest = (2048, 16384) if slow else (64 if is_scan else 128 if by_kernel else 256, 1024)
    # The CPU's compiled scans are efficient on fewer rows, and longer blocks need fewer run-ups.
    pieces = wanted // 2 if on_cpu() and states <= _MOST_TERMS and not slow else wanted
    length = min(max(round_up(rows * steps // pieces), shortest), longest)
    is_wide = rows >= wanted // (2 if is_scan else 8) and steps <= 16 * longest
    if is_wide or steps < (4 if is_scan else 8 if on_cpu() else 16) * length:
        return None
    return Blocks(length, max(length // (4 if slow else 8), min(length // 4, 64)))


def tensor_blocks(rows: int, steps: int, states: int) -> Blocks | None:
    """As `blocks`, for the kernels on the tensor cores. Those want far more rows than most batches have."""
    wanted = 32768 if states <= 64 else 8192
    length = min(max(round_up(rows * steps // wanted), 128), 1024)
    if steps < 4 * length:
        return None
    # In a batch that is nearly wide enough, a few passes already cost more than not cutting it.
    return Blocks(length, max(length // 8, 32), min(max(steps // length // 4, 2), 32))


def transfers_pay(rows: int, states: int) -> bool:
    """Tell whether d wide sweeps of blocks beat one sweep that is only this many rows wide."""
    return states <= _MOST_TO_TRANSFER and rows * states**2 <= efficient_rows(1) * 3 // 4
