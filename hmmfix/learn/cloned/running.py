"""A cloned fit from end to end, with its history, held-out loss, progress, checkpoints and Ctrl-C."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from hmmfix import backend, engine, storage
from hmmfix.learn import tuning
from hmmfix.learn.checkpoint import Record, foreign
from hmmfix.learn.cloned.steps import Tables
from hmmfix.learn.cloned.text import Text, num_parameters
from hmmfix.learn.cloned.training import Shard, Training
from hmmfix.learn.result import Fit

_KIND, _VERSION = "cloned fit checkpoint", 1
_SECONDS_BETWEEN_CHECKPOINTS = 20
_PHASE = "stepwise"


class _Run:
    """`shards`, `losses`, `history` and `best` are all that the fit needs in order to go on."""

    def __init__(self, text: Text) -> None:
        self.text, self.settings = text, text.settings
        settings, given = text.settings, text.settings.validation
        self.validation = None if given is None else engine.read(text.template, given)
        if self.validation:
            engine.total_log_likelihood(text.template, self.validation)  # A bad value is refused now.
        options = (
            text.num_symbols,
            text.unknown,
            settings.num_states,
            settings.seed,
            settings.max_iterations,
        )
        digest = hashlib.sha256(repr((options, text.alphabet and text.alphabet.labels)).encode())
        for array in jax.tree.leaves(
            [text.ring, self.validation and [g[:2] for g in self.validation.groups]]
        ):
            digest.update(np.ascontiguousarray(array).data)
        self.key, self.training = digest.hexdigest(), Training(text.ring, *options)

        self.losses: list[float] = []
        self.history: list[Record] = []
        self.best: Tables | None = None
        self.shards = self._resumed() or self.training.start()
        self.tables, self.saved_at = self.training.maximise(self.shards), -np.inf

    @property
    def held_out(self) -> list[float]:
        return [r.validation_log_likelihood for r in self.history if r.validation_log_likelihood is not None]

    @property
    def setbacks(self) -> int:
        """For how many rounds the held-out loss has not been bettered."""
        return int(np.argmax(self.held_out[::-1])) if self.held_out else 0

    @property
    def is_over(self) -> bool:
        return len(self.losses) == self.training.updates or self.setbacks >= tuning.PATIENCE_OF_MINI_BATCHES

    def advance(self) -> None:
        number, updates = len(self.losses), self.training.updates
        self.shards, self.tables, loss = self.training.update(number, self.shards, self.tables)
        self.losses.append(loss)
        if (number + 1) * tuning.ROUNDS // updates > number * tuning.ROUNDS // updates:
            self._record()
        if time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
            self.save()

    def _record(self) -> None:
        held_out, recent = None, self.losses[-max(self.training.updates // tuning.ROUNDS, 1) :]
        if self.validation:
            model = self.text.model(self.training.design, self.tables)
            held_out = engine.total_log_likelihood(model, self.validation)
            if held_out >= max(self.held_out, default=-np.inf):
                self.best = jax.tree.map(np.array, self.tables)
        self.history.append(Record(_PHASE, len(self.history), float(np.mean(recent)), held_out))

    def save(self) -> None:
        if self.settings.checkpoint is not None:
            arrays = {str(i): leaf for i, leaf in enumerate(jax.tree.leaves((self.shards, self.best)))}
            header = {
                "key": self.key,
                "shards": len(self.shards),
                "losses": self.losses,
                "history": self.history,
            }
            storage.write(self.settings.checkpoint, _KIND, _VERSION, arrays, header)
        self.saved_at = time.monotonic()

    def _resumed(self) -> list[Shard] | None:
        if (path := self.settings.checkpoint) is None or not Path(path).exists():
            return None
        arrays, header = storage.read(path, _KIND, _VERSION)
        if header["key"] != self.key:
            raise foreign(path)
        self.losses, self.history = header["losses"], [Record(*record) for record in header["history"]]
        tables = Tables._make([0, 0, 0])
        shape = ([Shard._make([tables, 0, 0, 0])] * header["shards"], tables if self.held_out else None)
        leaves = [arrays[str(number)] for number in range(len(arrays))]
        shards, self.best = jax.tree.unflatten(jax.tree.structure(shape), leaves)
        return shards

    def report(self, description: str, is_done: bool = False) -> None:
        if (progress := self.settings.progress) is not None:
            total = self.training.updates + 1
            progress(description, total if is_done else len(self.losses), total)


def fit_cloned(text: Text) -> Fit:
    if text.settings.checkpoint is not None:
        storage.require_writable(text.settings.checkpoint)
    run, was_interrupted = _Run(text), False
    # An update works in place, so it runs in a thread of its own, where Ctrl-C cannot cut it in half.
    backend.claim()
    with ThreadPoolExecutor(1) as worker:
        try:
            while not run.is_over:
                worker.submit(backend.with_current_settings(run.advance)).result()
                run.report(f"{_PHASE}, loss {run.losses[-1]:.4f}")
        except KeyboardInterrupt:
            was_interrupted = True
    run.save()
    run.shards = []
    design = run.training.design
    model = text.model(design, run.best or run.tables)
    log_likelihood = engine.total_log_likelihood(model, text.batch)
    if was_interrupted:
        status = "interrupted"
    else:
        run.report(f"{_PHASE}, loss {-log_likelihood / text.num_observations:.4f}", is_done=True)
        is_cut_short = run.training.updates == text.settings.max_iterations
        status = "stopped early" if run.setbacks else "out of iterations" if is_cut_short else "completed"
    return Fit(
        model=model,
        log_likelihood=log_likelihood,
        converged=False,
        status=status,
        family="categorical",
        method=_PHASE,
        starts=1,
        starts_agreed=1,
        num_observations=text.num_observations,
        num_parameters=num_parameters(design),
        history=tuple(run.history),
    )
