"""`hmmfix gpt`: train a transformer, and sample from one."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .files import check_outputs
from .lab_files import is_model_file, is_process, load_hmm
from .options import Encoding, Json, Seed, composed
from .output import print_json, progress_bar

app = typer.Typer(no_args_is_help=True, help="Train a small transformer, or sample from one.")


def _changed(settings: Any, **changes: Any) -> Any:
    return replace(settings, **{name: value for name, value in changes.items() if value is not None})


@app.command()
def train(
    data: Annotated[str, Argument(help="A text file, an HMM's file, or a named process such as mess3.")],
    output: Annotated[Path, Option("--output", "-o", help="The model file, which is also the checkpoint.")],
    steps: Annotated[
        int | None,
        Option(min=1, help="Steps in all, with those before a resume: 1000, or the decay's length."),
    ] = None,
    preset: Annotated[
        str | None, Option(help="tiny (the default for a text), process (for an HMM) or waves.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the output file, with its settings.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start afresh, even if the output holds a longer run.")
    ] = False,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    context: int | None = None,
    positions: Annotated[str | None, Option(help="learned or sinusoidal.")] = None,
    norm: Annotated[str | None, Option(help="pre or post.")] = None,
    tied: Annotated[
        bool | None, Option("--tied/--untied", help="Share the embedding with the output.")
    ] = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    decay_steps: Annotated[int | None, Option(help="Lower the learning rate over this many steps.")] = None,
    dropout: float | None = None,
    validate_every: Annotated[int, Option(min=1, help="Steps between validations and checkpoints.")] = 250,
    seed: Annotated[int | None, Option(min=0, help="0 unless given.")] = None,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Train on a text's characters, with its last tenth held out, or on fresh samples from an HMM."""
    from hmmfix import gpt, studies
    from hmmfix.io.source import STDIN, read_string

    check_outputs([data], output)
    if preset is not None and preset not in gpt.PRESETS:
        raise ValueError(f"there is no preset {preset!r}: choose from {', '.join(gpt.PRESETS)}")
    is_text = data == STDIN or (Path(data).exists() and not is_process(data) and not is_model_file(data))
    hmm = None if is_text else load_hmm(data)
    default = "tiny" if hmm is None else "process"
    before = gpt.load_training(output) if resume else None
    recipe = before.recipe if before and preset is None else gpt.PRESETS[preset or default]
    sizes = {"layers": layers, "heads": heads, "width": width, "context": context}
    shape = _changed(recipe.architecture, **sizes, positions=positions, norm=norm, tied=tied)
    recipe = _changed(
        recipe,
        architecture=shape,
        batch=batch,
        learning_rate=learning_rate,
        decay_steps=decay_steps,
        dropout=dropout,
    )
    if seed is None:
        seed = before.seed if before else 0

    source = gpt.text_data(read_string(data, encoding)) if hmm is None else studies.hmm_data(hmm)
    with progress_bar() as progress:
        run = gpt.train(
            source,
            recipe,
            steps or recipe.decay_steps or 1000,
            seed=seed,
            checkpoint=output,
            resume=resume,
            overwrite=overwrite,
            validate_every=validate_every,
            progress=progress,
        )
    result = {**run.history[-1], "num_parameters": run.model.num_parameters}
    if hmm is not None:
        result["exact_loss"] = studies.exact_loss(hmm, source.validation(shape.context + 1))
    if as_json:
        print_json({**result, "history": run.history})
        return
    for name, value in result.items():
        print(f"{name.replace('_', ' '):16}", f"{value:.4f} nats a token" if "loss" in name else f"{value:,}")


@app.command()
def sample(
    model: Annotated[
        str, Argument(help="A model file, a GPT-2 folder, or a name like openai-community/gpt2.")
    ],
    length: Annotated[int, Option(min=1, help="How many tokens to generate.")] = 500,
    prompt: Annotated[
        str | None, Option("--prompt", "--text", help="Text to continue.", callback=composed)
    ] = None,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(min=1, help="Choose among only this many likeliest tokens.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Generate text, and print it after the prompt."""
    from hmmfix import gpt

    loaded = gpt.load(model)
    given = loaded.encode(prompt).tolist() if prompt else []
    with progress_bar() as progress:
        tokens = gpt.generate(
            loaded, length, given or None, temperature=temperature, top_k=top_k, seed=seed, progress=progress
        )
    text = loaded.decode([*given, *tokens])
    if as_json:
        print_json({"text": text, "tokens": tokens})
    else:
        print(text)
