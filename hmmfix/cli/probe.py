"""`hmmfix probe`: run one probe, print its main numbers, and write its figures and JSON."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .lab_files import load_hmm, load_layered, write_results
from .options import Encoding, Json, Seed, composed
from .output import print_json, progress_bar

app = typer.Typer(no_args_is_help=True, help="Look inside a transformer's layers, or an HMM's.")

Model = Annotated[
    str, Argument(help="A transformer's file, GPT-2 by folder or name, an HMM's file, or a named process.")
]
Process = Annotated[str, Argument(help="The HMM that made the data: a file, or a name such as mess3.")]
Layers = Annotated[int | None, Option(min=1, help="For an HMM: how many layers of its map N (8).")]
Folder = Annotated[Path, Option("--output", "-o", help="The folder for the figures and the JSON.")]
_FOLDER = Path("probe-results")


def _row(name: str, values: Iterable[float], digits: int = 4) -> str:
    return f"{name:28}" + " ".join(f"{value:8.{digits}f}" for value in values)


def _show(numbers: Any, lines: Iterable[str], as_json: bool) -> None:
    if as_json:
        print_json(numbers)
    else:
        print("\n".join(lines))


@app.command()
def lens(
    model: Model,
    text: Annotated[str, Option(help="The text to read.", callback=composed)],
    layers: Layers = None,
    output: Folder = _FOLDER,
    as_json: Json = False,
) -> None:
    """Read every layer as if it were the last, and measure how far its predictions are from the last's."""
    from hmmfix import plots, studies

    subject = load_layered(model, layers)
    lenses = studies.study_lens(subject, text)
    numbers: dict[str, Any] = {}
    for suffix, found in zip(("", "_without_final_norm"), lenses.values(), strict=False):
        numbers[f"kl_by_layer{suffix}"] = found.kl_by_layer
        numbers[f"monotone{suffix}"] = found.monotone
        numbers[f"next_token_by_layer{suffix}"] = [
            subject.decode([token]) for token in found.next_token.argmax(1)
        ]
    write_results(output, "lens", numbers, {"lens": plots.plot_lens(lenses, subject.decode)}, [model])
    lines = [
        _row(name, found.kl_by_layer) + "  (not monotone)" * (not found.monotone)
        for name, found in lenses.items()
    ]
    _show(numbers, ["mean KL divergence from the last layer in nats, from the input on", *lines], as_json)


@app.command()
def waves(
    model: Model,
    data: Annotated[
        Path | None, Argument(help="A text file to read. Without one, the model generates.")
    ] = None,
    length: Annotated[int, Option(min=2, help="How many tokens to generate or read.")] = 20_000,
    word: Annotated[
        str | None,
        Option(help="The word to average; by default the commonest four tokens.", callback=composed),
    ] = None,
    layers: Layers = None,
    seed: Seed = 0,
    encoding: Encoding = None,
    output: Folder = _FOLDER,
    as_json: Json = False,
) -> None:
    """Study hidden states as waves: waveforms, signature channels, coherence and autocorrelation."""
    from hmmfix import plots, probes, studies
    from hmmfix.io.source import read_string

    subject = load_layered(model, layers)
    if word is not None:
        subject.encode_one(word)  # Refuse a word outside the alphabet before the wait.
    if data is None:
        with progress_bar() as progress:
            tokens = studies.sample_tokens(subject, length, seed, progress)
    else:
        tokens = subject.encode_one(read_string(data, encoding))[:length]
    found = studies.study_waves(subject, tokens, word, seed)
    lone = studies.lone_waveforms(subject, found.signatures.tokens[0])
    signatures = zip(found.signatures.tokens, found.signatures.channels, strict=True)
    numbers = {
        "similarity_by_layer": found.similarity,
        "lone_token_similarity_by_layer": probes.layer_similarity(lone[None]),
        "word": subject.decode(found.word),
        "word_occurrences": found.word_waveform.occurrences,
        "word_relative_spread": found.word_waveform.relative_spread,
        "signature_channels": {subject.decode([token]): channels for token, channels in signatures},
    }
    arrays = ("amplitude_by_channel", "word_waveform", "coherence", "autocorrelation", "channel_map")
    figures = {"waveforms": plots.plot_waveforms(lone), **plots.wave_figures(found, subject.decode)}
    write_results(
        output, "waves", numbers | {name: getattr(found, name) for name in arrays}, figures, [model, data]
    )
    lines = [
        _row("cosine with layer 0", found.similarity, 2),
        _row(f"spread / mean of {numbers['word']!r}", [found.word_waveform.relative_spread], 2),
    ]
    _show(numbers, lines, as_json)


@app.command()
def spelling(
    text: Annotated[Path, Argument(help="The text file to judge, from any model.")],
    reference: Annotated[Path, Option(help="The training text. Its last tenth is the real-text control.")],
    control: Annotated[list[Path] | None, Option(help="Another text to judge beside it; repeatable.")] = None,
    window: Annotated[
        int | None, Option(min=1, help="Characters; by default the distance between errors.")
    ] = None,
    seed: Seed = 0,
    encoding: Encoding = None,
    output: Folder = _FOLDER,
    as_json: Json = False,
) -> None:
    """Count correct and misspelled words in windows, against a Poisson law and controls."""
    from hmmfix import gpt, plots, probes
    from hmmfix.io.source import read_string

    paths = [text, *(control or [])]
    texts = {str(path): read_string(path, encoding) for path in paths}
    known, texts["held-out real text"] = gpt.split_text(read_string(reference, encoding))
    results = probes.compare_spelling(texts, probes.vocabulary_of(known), window, seed)
    numbers = {name: {**found._asdict(), "ratio": found.ratio} for name, found in results.items()}
    write_results(
        output, "spelling", numbers, {"spelling": plots.plot_spelling(results)}, [*paths, reference]
    )
    lines = []
    for name, found in results.items():
        lines.append(f"{name}: {found.misspelled_share:.1%} misspelled, windows of {found.window} characters")
        for kind, counts in (("correct", found.correct), ("misspelled", found.misspelled)):
            lines.append(f"  {kind:10}  Fano {counts.fano}  shuffled {counts.shuffled_fano}")
    _show(numbers, lines, as_json)


@app.command()
def beliefs(
    model: Model,
    process: Process,
    sequences: Annotated[int, Option(min=2, help="Half fit the map and half score it.")] = 512,
    recent: Annotated[int, Option(min=1, help="How many of the last tokens the control sees.")] = 3,
    layers: Layers = None,
    seed: Seed = 0,
    output: Folder = _FOLDER,
    as_json: Json = False,
) -> None:
    """Read the exact beliefs from each layer with a linear map, beside controls."""
    from hmmfix import plots, studies

    study = studies.study_beliefs(load_layered(model, layers), load_hmm(process), sequences, recent, seed)
    scores = {name: value for name, value in study.probe._asdict().items() if name.startswith("r2")}
    numbers = {"loss": study.loss, "exact_loss": study.exact_loss, **scores}
    figures = {
        "beliefs": plots.plot_belief_scores(study.probe),
        "simplex": plots.plot_belief_simplex(study.probe),
    }
    write_results(output, "beliefs", numbers | {"recent": recent}, figures, [model, process])
    rows = {name: value for name, value in numbers.items() if value is not None}
    lines = [
        _row(name.replace("_", " "), [value] if isinstance(value, float) else value)
        for name, value in rows.items()
    ]
    _show(numbers | {"recent": recent}, lines, as_json)


@app.command()
def attention(
    model: Annotated[str, Argument(help="A transformer's file.")],
    process: Process,
    text: Annotated[
        str | None, Option(help="The text to read; by default a sample from the HMM.", callback=composed)
    ] = None,
    layer: Annotated[int, Option(help="The block whose backward signals are drawn, from 0.")] = 0,
    seed: Seed = 0,
    output: Folder = _FOLDER,
    as_json: Json = False,
) -> None:
    """Set attention beside the HMM's exact contributions, and its backward signals beside the HMM's."""
    from hmmfix import gpt, plots, studies

    loaded, hmm = gpt.load(model), load_hmm(process)
    found = studies.study_attention(loaded, hmm, text, layer=layer, seed=seed)
    figures = {"attention": plots.plot_attention(found, loaded.decode), "signals": plots.plot_signals(found)}
    write_results(output, "attention", found, figures, [model, process])
    lines = [f"{'token':10}{'contribution':>12}  attention by block"]
    for token, term, weights in zip(found.tokens, found.contributions, found.attention.T, strict=True):
        lines.append(_row(f"{loaded.decode([token])!r:10}{term:12.4f}", weights))
    _show(found, lines, as_json)
