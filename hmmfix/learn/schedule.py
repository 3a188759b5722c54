"""Which stages a fit runs, and how much work each gets.

Work is counted in units of about one multiply-add of a transition, never by the clock, so that a seed
gives the same model on any machine.
"""

import dataclasses
from functools import cached_property

import numpy as np

from hmmfix import parameters
from hmmfix.backend import on_cpu
from hmmfix.engine import plan, verbs
from hmmfix.kernels.semirings import Scaled
from hmmfix.learn import families
from hmmfix.learn.expectation import Expectation
from hmmfix.learn.moves import Propose
from hmmfix.learn.pool import Stage
from hmmfix.learn.problem import Problem
from hmmfix.learn.race import Begin, Carry, Polish, Race, Verify
from hmmfix.learn.stochastic import Stepwise
from hmmfix.learn.windows import MANY_STATES, Windows
from hmmfix.sizes import round_up

_SEARCH = 5e10
_POLISH = 1e11
_PASSES_A_START = 40
_GENERATIONS = 8
_MINI_BATCH = 1 << 14
_DESCENT_UPDATES = 500


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings, self.states = problem, problem.settings, problem.base.num_states
        self.is_given = self.settings.start is not None

    @cached_property
    def method(self) -> str:
        if self.problem.by_gradient or self.settings.method != "auto":
            return "gradient" if self.problem.by_gradient else self.settings.method
        return "stepwise" if self._is_large else "em"

    @property
    def _is_large(self) -> bool:
        return (
            self.states > MANY_STATES and self.problem.windows.size >= 4 * _MINI_BATCH and not self._is_sparse
        )

    @cached_property
    def _is_sparse(self) -> bool:
        return parameters.on_host(*self.problem.base.stored_transition).min() < 1e-60

    def _cost(self, windows: Windows) -> float:
        """The work of one E-step of one start."""
        d, emission = self.states, self.problem.base.emission
        scoring = 0 if self.problem.is_symbolic else 100 * len(families.by_column(emission))
        return windows.size * (d * d + (60 + scoring) * d + 200.0)

    def _expectation(self, windows: Windows) -> Expectation:
        problem, d = self.problem, self.states
        is_single = problem.is_symbolic and d > MANY_STATES and problem.template.dtype == np.float32
        is_single &= not self.is_given and windows.size >= 4 * _MINI_BATCH
        semiring = plan.fuse(
            Scaled(np.dtype("f4" if is_single else "f8"), guarded=self._is_sparse), problem.base
        )
        count, length = windows.values.shape[:2]
        # Noise helps many states out of local optima, so their tile is also a small mini-batch.
        steps = (2048 if d <= 128 else 4096) if d > MANY_STATES else 16384 if d > 8 else 32768
        most = min(steps // length, 256) * (1 if on_cpu() or d > MANY_STATES else 64)
        rows = round_up(-(-count // -(-count // most)), 4)
        width = 128 if on_cpu() or d > MANY_STATES else (1 << 24) // length
        lanes = 1 if self.is_given else int(np.clip(round_up(width // (rows * d)), 1, 16))
        verb = verbs.Gradient() if problem.by_gradient else verbs.Expect()
        # Messages settle slowly, if ever, in a chain that need not forget.
        is_exact = self._is_sparse and bool(windows.continues.any())
        batch = problem.data if windows is problem.windows else None
        return Expectation(problem.space, verb, semiring, windows, rows, lanes, batch, is_exact)

    @cached_property
    def whole(self) -> Expectation:
        return self._expectation(self.problem.windows)

    @cached_property
    def sample(self) -> Expectation:
        """The windows on which starts are compared: all of them, unless that would starve the search."""
        windows = self.problem.windows
        affordable = self._search * windows.size / (1200 * self._cost(windows))
        subset = windows.subset(int(max(affordable, 30 * self.problem.num_parameters, 1 << 15)))
        is_whole = (
            subset is windows or self.is_given or self.settings.labels is not None or not subset.seen.any()
        )
        return self.whole if is_whole else dataclasses.replace(self.whole, windows=subset, batch=None)

    @property
    def _search(self) -> float:
        return _SEARCH * max(1, min(self.states, MANY_STATES) / 8)

    def _starts(self, expectation: Expectation, least: int, most: int) -> int:
        affordable = self._search / (_PASSES_A_START * self._cost(expectation.windows))
        return self.settings.starts or (1 if self.states == 1 else int(np.clip(affordable, least, most)))

    def _polish_passes(self, work: float, least: int) -> int:
        return self.settings.max_iterations or int(
            np.clip(work / self._cost(self.problem.windows), least, 6000)
        )

    def stages(self) -> list[Stage]:
        """Return the stages in order. The first makes the pool."""
        problem = self.problem
        if self.method in ("gradient", "unrolled"):
            return self._descent()
        if self.method == "stepwise":
            count = self.settings.starts or int(np.clip(_SEARCH / self._cost(problem.windows), 1, 4))
            return [Begin("start", problem, self._glimpse, count), *self._stepwise("stepwise", "polish")]
        count = self._starts(self.sample, 4, 32 if self.states <= 3 else 64)
        return [Begin("start", problem, self.sample, count), *self._baum_welch("search", "polish", count)]

    @property
    def _glimpse(self) -> Expectation:
        """A mini-batch, which is enough to give stochastic stages their first statistics."""
        subset = self.problem.windows.subset(4 * _MINI_BATCH)
        return self.whole if self.is_given else dataclasses.replace(self.whole, windows=subset, batch=None)

    def _baum_welch(self, search: str, polish: str, count: int) -> list[Stage]:
        problem, sample = self.problem, self.sample
        stages: list[Stage] = []
        if not self.is_given:
            passes = int(max(self._search / self._cost(sample.windows), _PASSES_A_START * count))
            stages += [Race(search, problem, sample, passes), *self._repairs(search, sample, _GENERATIONS)]
        if sample is not self.whole:
            stages += [Carry(polish, problem, self.whole, 1), Polish(polish, problem, self.whole, 15)]
            stages += self._repairs(polish, self.whole, 2)
        return stages + self._finish(polish, self._polish_passes(_POLISH, 60))

    def _repairs(self, phase: str, expectation: Expectation, generations: int) -> list[Stage]:
        passes = int(self._search / 3 / self._cost(expectation.windows))
        count = min(2 * passes // _PASSES_A_START, 16)
        if count < 4 or self.is_given or self.states == 1:
            return []
        return [
            stage
            for generation in range(1, generations + 1)
            for stage in (
                Propose(phase, self.problem, expectation, count, generation),
                Race(phase, self.problem, expectation, passes, generation),
            )
        ]

    def _finish(self, phase: str, passes: int) -> list[Stage]:
        return [kind(phase, self.problem, self.whole, passes) for kind in (Polish, Verify)]

    def _even_batches(self, steps: int) -> np.ndarray:
        count, length = self.problem.windows.values.shape[:2]
        return np.full(self.settings.max_iterations or _DESCENT_UPDATES, np.clip(steps // length, 1, count))

    def _growing_batches(self) -> np.ndarray:
        """Mini-batches that grow from one tile (two, if one is work enough for a core) to eight."""
        count, rows = len(self.problem.windows.lengths), self.whole.rows
        sizes, shares = ([2, 4, 8], [0.5, 0.25, 0.25]) if self.states > 128 else ([1, 2, 4, 8], [0.25] * 4)
        epochs = np.clip(self.states / 8, 12, 40)
        tiles = np.clip(epochs * count / rows, 300, max(10_000, 2 * count / rows))
        batches = np.repeat(sizes, (tiles * np.divide(shares, sizes)).astype(int)) * rows
        if most := self.settings.max_iterations:
            batches = batches[np.linspace(0, len(batches) - 1, most).astype(int)]
        return np.minimum(batches, count)

    def _stepwise(self, phase: str, polish: str) -> list[Stage]:
        problem, whole = self.problem, self.whole
        stages = [Stepwise(phase, problem, whole, self._growing_batches()), Carry(phase, problem, whole, 1)]
        if self.settings.polish:
            passes = self._polish_passes(_SEARCH if self._is_large else _POLISH, 3)
            stages += self._repairs(polish, whole, _GENERATIONS) + self._finish(polish, passes)
        return stages

    def _descent(self) -> list[Stage]:
        from hmmfix.learn import descent  # Importing optax takes as long as a small fit.

        problem, whole, settings = self.problem, self.whole, self.settings
        count = self._starts(self._glimpse, 4, 32)
        stages: list[Stage] = [Begin("start", problem, self._glimpse, count)]
        if self.method == "gradient":
            batches = self._even_batches(max(_MINI_BATCH, whole.rows * whole.windows.values.shape[1]))
            stages += [
                descent.Descent("gradient", problem, whole, batches),
                Carry("gradient", problem, whole, 1),
            ]
            finish = descent.QuasiNewton("polish", problem, whole, self._polish_passes(_SEARCH, 20))
            return stages + [finish] * settings.polish
        stages += [Carry("start", problem, self._glimpse, settings.starts or 1 + 3 * (self.states <= 8))]
        stages += [descent.Unrolled("unrolled", problem, whole, self._even_batches(_MINI_BATCH // 4))]
        if not settings.polish:
            return [*stages, Carry("", problem, whole, 1)]
        if self._is_large:
            return [*stages, Carry("exact", problem, self._glimpse, 1), *self._stepwise("exact", "exact")]
        return [*stages, Carry("exact", problem, self.sample, 1), *self._baum_welch("exact", "exact", 1)]
