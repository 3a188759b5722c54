"""What goes on around a fit's loops: its history, held-out loss, progress, checkpoints and Ctrl-C."""

import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from hmmfix import engine
from hmmfix.learn import checkpoint
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.checkpoint import Record, State
from hmmfix.learn.problem import Problem

_SECONDS_BETWEEN_CHECKPOINTS = 10
_FINISHED = 1 << 30


class Run:
    """A fit is a series of loops over `run.steps(...)`, each of whose steps ends in `run.record` or `break`.

    All work is done inside those loops, and all that it leaves is in `state`. So a resumed fit runs the same
    code, and `steps` skips what the checkpoint has behind it.
    """

    def __init__(self, problem: Problem, stop: threading.Event | None = None) -> None:
        self.problem, self.settings = problem, problem.settings
        self._stop = stop  # Ctrl-C, for a fit that is not in the main thread.
        self.state, self.was_interrupted = State(), False
        self.inherited: np.ndarray | None = (
            None  # The candidates of a checkpoint that can only serve as starts.
        )
        given = self.settings.validation
        covariates = self.settings.validation_covariates, self.settings.validation_transition_covariates
        self._validation = None if given is None else engine.read(problem.template, given, None, *covariates)
        self._key = (
            "" if self.settings.checkpoint is None else checkpoint.fingerprint(problem, self._validation)
        )
        self._sizes: list[int] = []
        self._total, self._saved_at, self._phase, self._patience = 0, -np.inf, "", np.inf

    @property
    def candidates(self) -> Candidates:
        assert self.state.candidates is not None
        return self.state.candidates

    @property
    def reads_models(self) -> bool:
        """Whether `record` may look at the candidates' parameters, and not only at their scores."""
        return self._validation is not None or self.settings.checkpoint is not None

    def execute(self, loops: Callable[[], None]) -> State:
        """Run a fit's loops, from the checkpoint if there is one, until they end or Ctrl-C does."""
        self.state = State(loop=_FINISHED)
        loops()  # With every loop skipped, this only sizes them up for the progress bar.
        self._total, self._sizes, self.state = sum(self._sizes), [], State()
        if self.settings.checkpoint is not None:
            self.state, self.inherited = checkpoint.read(self.settings.checkpoint, self._key, self.problem)
        try:
            loops()
            self.state = self.state._replace(loop=_FINISHED, step=0)
            self._report()
        except KeyboardInterrupt:
            if self.state.candidates is None:
                raise
            self.was_interrupted = True
        self._save()
        return self.state

    def steps(
        self, phase: str, most: int, patience: float = np.inf
    ) -> Iterator[tuple[int, np.random.Generator]]:
        """Yield a loop's steps. After `patience` of them with a worse held-out loss, the whole fit ends."""
        loop, self._phase, self._patience = len(self._sizes), phase, patience
        self._sizes.append(min(most, 30))
        if self.state.loop < loop:
            self.state = self.state._replace(loop=loop, step=0, setbacks=0)
        while self.state.loop == loop and self.state.step < most:
            yield self.state.step, np.random.default_rng([self.settings.seed, loop, self.state.step])

    def record(self, candidates: Candidates, is_layered: bool = False) -> None:
        """End a step. The state is replaced in one piece, so that Ctrl-C finds it whole."""
        layered = candidates if is_layered else self.state.layered
        state = self._counting_agreement(
            self.state._replace(candidates=candidates, step=self.state.step + 1, layered=layered)
        )
        state, held_out = self._validating(state, candidates.leaders()) if self._validation else (state, None)
        if self._phase:
            total = candidates.log_likelihood[candidates.best] + self.problem.unit_shift
            record = Record(
                self._phase, len(state.history), float(-total / self.problem.num_observations), held_out
            )
            state = state._replace(history=(*state.history, record))
        self.state = state
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
            self._save()
        self._report()
        if self._stop and self._stop.is_set():
            raise KeyboardInterrupt

    def _counting_agreement(self, state: State) -> State:
        candidates = state.candidates
        assert candidates is not None
        is_start = candidates.generation == 0
        with np.errstate(invalid="ignore"):
            is_level = (
                abs(candidates.objective - candidates.objective[candidates.best]) <= self.problem.margin
            )
        # Once the starts are left behind the count stands, unless a variant has beaten what they agreed on.
        if is_start.sum() < state.starts:
            return state if (is_start & is_level).any() else state._replace(agreed=1)
        return state._replace(starts=int(is_start.sum()), agreed=max(int((is_start & is_level).sum()), 1))

    def _validating(self, state: State, best: Candidates) -> tuple[State, float]:
        assert self._validation is not None
        held_out = engine.total_log_likelihood(
            self.problem.finish(best.theta[0], best.statistics[0]), self._validation
        )
        if held_out > state.held_out and not best.collapses[0]:
            state = state._replace(held_out=held_out, best_held_out=best, setbacks=0)
        elif held_out < state.held_out - self.problem.margin:
            state = state._replace(setbacks=state.setbacks + 1)
        return state._replace(loop=_FINISHED, step=0) if state.setbacks >= self._patience else state, held_out

    def _report(self) -> None:
        if self.settings.progress is not None:
            loop, latest = self.state.loop, self.state.history[-1]
            done = (
                self._total
                if loop == _FINISHED
                else sum(self._sizes[:loop]) + min(self.state.step, self._sizes[loop])
            )
            self.settings.progress(f"{latest.phase}, loss {latest.loss:.4f}", done, self._total)

    def _save(self) -> None:
        if self.settings.checkpoint is not None:
            checkpoint.write(self.settings.checkpoint, self._key, self.state)
        self._saved_at = time.monotonic()
