"""How a fit spends its work: the method, the number of starts, and the sizes of tiles and mini-batches."""

import dataclasses
import itertools
from functools import cached_property

import numpy as np

from hmmfix.backend import on_cpu
from hmmfix.engine import plan
from hmmfix.kernels.semirings import MANY_PATHS, Scaled
from hmmfix.learn import tuning
from hmmfix.learn.objectives import Exact, Unrolled
from hmmfix.learn.problem import Problem
from hmmfix.learn.windows import Windows
from hmmfix.sizes import round_up


class Budget:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings, self.states = problem, problem.settings, problem.num_states
        self.has_start = self.settings.start is not None
        self.is_symbolic = problem.base.emission.as_categorical() is not None
        self.has_many_states = self.states > tuning.MANY_STATES

    @cached_property
    def method(self) -> str:
        if self.settings.method != "auto":
            return self.settings.method
        return "gradient" if self.problem.by_gradient else "stepwise" if self.is_large else "em"

    @property
    def is_large(self) -> bool:
        """Whether mini-batches beat passes over all the data."""
        problem = self.problem
        can_blend = problem.base.emission.has_m_step and problem.base.dynamics.has_m_step
        is_large = self.has_many_states and problem.windows.size >= 4 * tuning.MINI_BATCH
        return is_large and can_blend and problem.forgets and not problem.is_counted

    @property
    def searches(self) -> bool:
        """Whether there are local optima to choose among."""
        return not (self.has_start or self.states == 1 or self.problem.is_counted)

    @property
    def _is_long_lookup(self) -> bool:
        """Whether the CPU will spend this fit in the recursions, and not in compiling or scoring."""
        is_long = self.problem.windows.size > tuning.BRIEF_FIT and not self.has_many_states
        return is_long and self.problem.is_looked_up and on_cpu()

    def _cost(self, windows: Windows) -> float:
        """The work of one E-step and M-step of one candidate."""
        columns = 0 if self.problem.is_looked_up else self.problem.base.num_columns
        columns += sum(family.relative_cost - 1 for family in self.problem.base.emission.by_column())
        width = self.problem.base.dynamics.step_width
        of_moves = self.states**2 if width is None else 4 * width
        each = (
            of_moves
            + self.states * (tuning.WORK_A_STATE + tuning.WORK_A_COLUMN * columns)
            + tuning.WORK_A_STEP
        )
        return float(windows.size * each + tuning.WORK_A_COORDINATE * len(self.problem.theta))

    @cached_property
    def whole(self) -> Exact:
        """The objective on all the data."""
        problem, windows, d = self.problem, self.problem.windows, self.states
        is_single = self.is_symbolic and self.has_many_states and problem.template.dtype == np.float32
        is_single &= not self.has_start and windows.size >= 4 * tuning.MINI_BATCH
        semiring = plan.fuse(
            Scaled(np.dtype("f4" if is_single else "f8"), guarded=not problem.forgets), problem.base
        )
        tile_size, is_alone = self._tile_size(on_cpu()), self.has_start or problem.is_counted
        # Candidates run side by side until a step holds enough beliefs to be worth its overhead. On an
        # accelerator that is all the starts at once, unless the data alone fill it.
        starts = self.settings.starts or (4 if self.has_many_states else 64)
        width, most = (128, 16) if on_cpu() else ((1 << 25) // windows.length, starts)
        lanes = round_up(width // (tile_size * d))
        if windows.size <= tuning.SMALL_DATA and not self.has_many_states:  # And a call enough steps.
            lanes = max(lanes, tuning.STEPS_A_CALL // (tile_size * windows.length))
        lanes = 1 if is_alone else min(lanes, most)
        if lanes == 1 and tile_size >= MANY_PATHS and self._is_long_lookup:
            semiring = dataclasses.replace(semiring, termwise=plan.is_termwise(problem.base))
        # Messages settle slowly, if ever, in a chain that need not forget.
        is_uncut = not problem.forgets and bool(windows.continues.any())
        return Exact(problem, windows, semiring, tile_size, lanes, is_uncut)

    def _tile_size(self, is_for_cpu: bool) -> int:
        windows, widening = self.problem.windows, 1 if is_for_cpu else 16 if self.has_many_states else 64
        most = max(min(tuning.tile_steps(self.states) // windows.length, 256), 1) * widening
        tiles = -(-windows.count // most)
        if windows.size <= tuning.SMALL_DATA and is_for_cpu and not self.has_many_states:
            return min(round_up(windows.count), tuning.SMALL_TILE)
        if self.problem.has_regressors and tiles > 2:  # The starts race on a subset, which is one such tile.
            return most
        return round_up(-(-windows.count // tiles), 4)

    def _on(self, windows: Windows) -> Exact:
        is_whole = windows is self.problem.windows or self.has_start or not windows.seen.any()
        return self.whole if is_whole else dataclasses.replace(self.whole, windows=windows, is_uncut=False)

    @cached_property
    def subset(self) -> Exact:
        """The objective on which starts race: all the data, unless that would starve the search."""
        windows = self.problem.windows
        if self.settings.labels is not None or self.whole.is_uncut:
            return self.whole
        affordable = self.search_work * windows.size / (tuning.PASSES_A_SEARCH * self._cost(windows))
        least = max(tuning.SEARCH_STEPS_A_PARAMETER * self.problem.num_parameters, tuning.LEAST_SEARCH_STEPS)
        steps, tile = int(max(affordable, least)), self.whole.tile_size * windows.length
        if self.whole.semiring.termwise:  # A tile costs the same however few of its rows are filled.
            steps = max(round(steps / tile), 1) * tile
        exact = self._on(windows.telling_subset(steps))
        # Float32 is enough to rank starts, and a long search repays its second program.
        is_race = windows.size >= tuning.LARGE_DATA and exact is not self.whole and self.settings.polish
        is_safe = self._is_long_lookup and self.problem.forgets
        return exact.at_precision(np.float32) if is_race and is_safe else exact

    @cached_property
    def glimpse(self) -> Exact:
        """The objective on a few mini-batches, which is enough to rank starts for the stochastic methods."""
        return self._on(self.problem.windows.subset(4 * tuning.MINI_BATCH))

    @cached_property
    def unrolled(self) -> Unrolled:
        size = int(self.even_batches(tuning.MINI_BATCH // 4)[0])
        return Unrolled(self.problem, self.settings.layers or tuning.LAYERS, size)

    @property
    def first_objective(self) -> Exact:
        return self.subset if self.method == "em" else self.glimpse

    @property
    def search_work(self) -> float:
        for_size = np.clip(np.sqrt(self.problem.windows.size / tuning.LARGE_DATA), 1, tuning.MOST_FOR_SIZE)
        return tuning.SEARCH_WORK * max(1, min(self.states, tuning.MANY_STATES) / 8) * for_size

    @property
    def _lean_to_variants(self) -> float:
        """The share by which starts get less work than usual, and variants more."""
        is_large = self.method == "em" and self.problem.windows.size >= tuning.LARGE_DATA
        return tuning.LEAN_TO_VARIANTS if is_large and self.states > 2 else 0

    @cached_property
    def num_starts(self) -> int:
        if self.settings.starts or not self.searches:
            return self.settings.starts or 1
        if self.method == "stepwise":
            return int(np.clip(tuning.SEARCH_WORK / self._cost(self.problem.windows), 1, 4))
        affordable = self.search_work / (tuning.PASSES_A_START * self._cost(self.first_objective.windows))
        affordable *= 1 - self._lean_to_variants
        return int(np.clip(affordable, 4, 64 if self.method == "em" and self.states > 3 else 32))

    @cached_property
    def waves(self) -> list[range]:
        """The starts' numbers, in the waves in which they race until enough of them agree."""
        count, stops = self.num_starts, []
        if self.method == "em" and self.settings.starts is None and (on_cpu() or self.problem.has_regressors):
            affordable = tuning.WAVE_WORK / (tuning.PASSES_A_START * self._cost(self.subset.windows))
            stops = [stop for stop in tuning.WAVES if affordable <= stop <= count / 2]
        return list(itertools.starmap(range, itertools.pairwise([0, *stops, count])))

    @property
    def num_unrolled(self) -> int:
        """How many of the starts are trained through the layers."""
        return self.settings.starts or (4 if self.states <= 8 else 1)

    @property
    def race_passes(self) -> int:
        return int(
            max(self.search_work / self._cost(self.subset.windows), tuning.PASSES_A_START * self.num_starts)
        )

    def variant_passes(self, exact: Exact) -> int:
        """The E-steps of a generation of variants; none if states cannot be split and merged."""
        can_vary = self.searches and self.problem.base.dynamics.is_exchangeable
        # Two states have no split to try, and a variant would forget the slopes of the transitions.
        can_vary &= self.states > 2 or not self.problem.base.dynamics.regressors.width
        work = self.search_work / 3 * (1 if exact is self.whole else 1 + self._lean_to_variants)
        return int(work / self._cost(exact.windows)) if can_vary else 0

    @property
    def polish_passes(self) -> int:
        if self.problem.by_gradient:
            work, least = tuning.SEARCH_WORK, 20
        elif self.method == "stepwise":
            work, least = tuning.SEARCH_WORK if self.is_large else tuning.POLISH_WORK, 3
        else:
            work, least = tuning.POLISH_WORK, 12 if self.method == "unrolled" and self.is_large else 60
        affordable = work / self._cost(self.problem.windows)
        return self.settings.max_iterations or int(np.clip(affordable, least, tuning.MOST_POLISH_PASSES))

    def even_batches(self, steps: int) -> np.ndarray:
        """Return the windows in each update of an optimiser."""
        windows, updates = self.problem.windows, self.settings.max_iterations or tuning.DESCENT_UPDATES
        return np.full(updates, np.clip(steps // windows.length, 1, windows.count))

    def growing_batches(self) -> np.ndarray:
        """Return mini-batches that grow from one tile (two, if one is work enough for a core) to eight."""
        # The CPU's tile, on any platform: the noise of small mini-batches is part of the method.
        count, tile = self.problem.windows.count, self._tile_size(is_for_cpu=True)
        sizes, shares = ([2, 4, 8], [0.5, 0.25, 0.25]) if self.states > 128 else ([1, 2, 4, 8], [0.25] * 4)
        tiles = np.clip(tuning.epochs(self.states) * count / tile, 300, max(10_000, 2 * count / tile))
        batches = np.repeat(sizes, (tiles * np.divide(shares, sizes)).astype(int)) * tile
        if most := self.settings.max_iterations:
            batches = batches[np.linspace(0, len(batches) - 1, most).astype(int)]
        return np.minimum(batches, count)
