"""The training loop: batches, validation, checkpoints and resuming."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hmmfix.storage import PathLike

from .config import Recipe, require_positive
from .data import Data
from .files import Training, load_training, save
from .model import GPT
from .step import optimiser, pieces_for, train_step

_TRAINING_LOSS_WINDOWS = 256


def mean_loss(model: GPT, windows: np.ndarray) -> float:
    """Return the loss in nats a token, without dropout, on each window's tokens after its first."""
    windows = np.atleast_2d(model.encode(windows))
    total = 0.0
    for part in np.split(windows, range(64, len(windows), 64)):
        logits = model.logits(part[:, :-1])
        total += float(optax.softmax_cross_entropy_with_integer_labels(logits, part[:, 1:]).sum())
    return total / windows[:, 1:].size


def _start(data: Data, recipe: Recipe, seed: int, fingerprint: str) -> Training:
    model = GPT.untrained(recipe.architecture, data.vocabulary, data.tokenizer, seed)
    return Training(model, recipe, seed, fingerprint, optimiser(recipe).init(model.weights), [])


def _settings(recipe: Recipe, seed: int) -> dict[str, object]:
    settings = asdict(recipe)
    return settings.pop("architecture") | settings | {"seed": seed}


def _resume(path: PathLike, recipe: Recipe, seed: int, fingerprint: str, steps: int) -> Training:
    run = load_training(path)
    before = _settings(run.recipe, run.seed)
    for name, value in _settings(recipe, seed).items():
        if value != before[name]:
            raise ValueError(f"cannot resume {path}: it was trained with {name} {before[name]}, not {value}")
    if run.data_fingerprint != fingerprint:
        raise ValueError(f"cannot resume {path}: it was trained on other data")
    if run.step > steps:
        raise ValueError(f"{path} is already at step {run.step}: steps is the total, so ask for more")
    return run


def _refuse_losing_work(path: Path, first_saved: int) -> None:
    """A new run is saved as it goes, so its first checkpoint is what would replace the file."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        step = load_training(path).step
    except ValueError as error:
        raise FileExistsError(
            f"{path} exists and is no checkpoint: choose another name, or pass --overwrite to replace it"
        ) from error
    if step > first_saved:
        raise FileExistsError(
            f"{path} holds a run of {step:,} steps: pass --overwrite to start afresh in its place, "
            "--resume with more --steps to go on, or choose another name"
        )


def _advance(run: Training, data: Data, stop: int, report: Callable[[int], None]) -> Training:
    recipe, length = run.recipe, run.recipe.architecture.context + 1
    weights, state = jax.tree.map(
        jnp.copy, (run.model.weights, run.optimiser_state)
    )  # A step eats its input.
    for step in range(run.step, stop):
        # Batches and masks depend on the seed and the step alone, so a resumed run is the same run.
        windows = data.draw(np.random.default_rng([run.seed, step]), recipe.batch, length)
        key = jax.random.fold_in(jax.random.key(run.seed), step)
        weights, state, loss = train_step(recipe, pieces_for(recipe), weights, state, windows, key)
        if not np.isfinite(loss):
            raise ValueError(f"training diverged at step {step + 1}: lower the learning rate")
        report(step + 1)
    model = replace(run.model, weights=weights)
    seen = data.draw(np.random.default_rng(0), _TRAINING_LOSS_WINDOWS, length)
    losses = {
        "training_loss": mean_loss(model, seen),
        "validation_loss": mean_loss(model, data.validation(length)),
    }
    return replace(run, model=model, optimiser_state=state, history=[*run.history, {"step": stop, **losses}])


def train(
    data: Data,
    recipe: Recipe,
    steps: int,
    *,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    validate_every: int = 250,
    progress: Callable[[str, int, int], None] | None = None,
) -> Training:
    """Train until `steps` steps have been taken in all, validating and writing `checkpoint` as it goes.

    With `resume`, go on from `checkpoint`; the result is that of a run that was never stopped.
    Without it, a longer run in `checkpoint`, or any other file there, is replaced only with `overwrite`.
    """
    require_positive(steps=steps, validate_every=validate_every)
    if not 0 <= seed < 2**31:
        raise ValueError(f"seed must be from 0 to {2**31 - 1}, not {seed}")
    fingerprint = data.fingerprint(recipe.architecture.context + 1)
    if not resume:
        if checkpoint is not None and not overwrite:
            _refuse_losing_work(Path(checkpoint), min(steps, validate_every))
        run = _start(data, recipe, seed, fingerprint)
    elif checkpoint is None:
        raise ValueError("resume needs a checkpoint to resume from")
    else:
        run = _resume(checkpoint, recipe, seed, fingerprint, steps)

    def report(step: int) -> None:
        if progress:
            latest = f" (validation loss {run.validation_loss:.3f})" if run.history else ""
            progress(f"training{latest}", step, steps)

    while run.step < steps:
        run = _advance(run, data, min(steps, (run.step // validate_every + 1) * validate_every), report)
        if checkpoint is not None:
            save(checkpoint, run)
    return run
