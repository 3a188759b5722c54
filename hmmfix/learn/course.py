"""Running a fit's stages, with its history, held-out loss, progress, checkpoints and Ctrl-C."""

import time
from typing import Any, NamedTuple

import numpy as np

from hmmfix import engine
from hmmfix.learn import checkpoint
from hmmfix.learn.pool import Pool, Stage, margin
from hmmfix.learn.problem import Problem, total_log_likelihood
from hmmfix.learn.result import Record

_SECONDS_BETWEEN_CHECKPOINTS = 10


class State(NamedTuple):
    """All that a fit needs in order to go on. Each step makes a new one, so Ctrl-C finds it whole."""

    pool: Any = None
    stage: int = 0
    step: int = 0
    history: tuple[Record, ...] = ()
    starts: int = 0
    agreed: int = 0
    held_out: float = -np.inf  # The best held-out log-likelihood so far,
    held_out_theta: Any = None  # where it was,
    setbacks: int = 0  # and for how many steps this stage has not bettered it.


class Course:
    def __init__(self, problem: Problem, stages: list[Stage]) -> None:
        self.problem, self.settings, self.stages = problem, problem.settings, stages
        self.state, self.was_interrupted = State(), False
        given = self.settings.validation
        self.validation = None if given is None else engine.read(problem.template, given)
        self.path = self.settings.checkpoint
        self.key = "" if self.path is None else checkpoint.fingerprint(problem, self.validation)

    def run(self) -> State:
        if self.path is not None and (saved := checkpoint.read(self.path, self.key)):
            self.state = State(**saved)
        saved_at = -np.inf
        try:
            while self.state.stage < len(self.stages):
                records, self.state = len(self.state.history), self._advance(self.state)
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()
                    saved_at = time.monotonic()
                if len(self.state.history) > records:
                    self._report()
            self._report()
        except KeyboardInterrupt:
            if self.state.pool is None:
                raise
            self.was_interrupted = True
        self._save()
        return self.state

    def _advance(self, state: State) -> State:
        stage = self.stages[state.stage]
        rng = np.random.default_rng([self.settings.seed, state.stage, state.step])
        pool = stage.advance(state.pool, state.step, rng) if state.step < stage.steps else None
        if pool is None:
            return state._replace(stage=state.stage + 1, step=0, setbacks=0)
        state = self._count_agreement(state._replace(pool=pool, step=state.step + 1))
        best, problem = pool.best, self.problem
        held_out = None
        if self.validation is not None:
            held_out = total_log_likelihood(problem.finish(pool.theta[best]), self.validation)
            if held_out > state.held_out and not pool.collapses[best]:
                state = state._replace(held_out=held_out, held_out_theta=pool.theta[best], setbacks=0)
            elif held_out < state.held_out - margin(problem):
                state = state._replace(setbacks=state.setbacks + 1)
            if state.setbacks >= stage.patience:
                state = state._replace(stage=len(self.stages), step=0)
        if not stage.phase:
            return state
        loss = -(pool.log_likelihood[best] + problem.unit_shift) / problem.num_observations
        record = Record(stage.phase, len(state.history), float(loss), held_out)
        return state._replace(history=(*state.history, record))

    def _count_agreement(self, state: State) -> State:
        pool: Pool = state.pool
        is_start = pool.generation == 0
        starts = max(state.starts, int(is_start.sum()))
        if is_start.sum() < starts:  # The starts have been left behind, so the count stands.
            return state
        is_level = abs(pool.objective - pool.objective[pool.best]) <= margin(self.problem)
        return state._replace(starts=starts, agreed=max(int((is_start & is_level).sum()), 1))

    def _report(self) -> None:
        state = self.state
        if self.settings.progress is not None:
            sizes = [min(stage.steps, 30) for stage in self.stages] + [0]
            done = sum(sizes[: state.stage]) + min(state.step, sizes[state.stage])
            latest = state.history[-1]
            self.settings.progress(f"{latest.phase}, loss {latest.loss:.4f}", done, sum(sizes))

    def _save(self) -> None:
        if self.path is not None:
            checkpoint.write(self.path, self.key, self.state._asdict())
