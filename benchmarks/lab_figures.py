"""Remake the figures and tables of docs/transformer-lab.md.

    python benchmarks/lab_figures.py FOLDER tinyshakespeare.txt [--train] [--only waves|beliefs|lens]

FOLDER holds the checkpoints, named waves-STEP.safetensors; `--train` makes the missing ones and can be
stopped and run again. Samples and small models are kept there too, with every checkpoint's figures.
"""

import argparse
import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from lab_claims import LABELS, measure_waves, spelling_claims, wave_claims
from matplotlib.figure import Figure
from PIL import Image

import hmmfix as hf
from hmmfix import gpt, plots, probes, studies
from hmmfix.processes import NAMED
from hmmfix.storage import atomic

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAPER_LOSSES = {100: (2.45, 2.47), 1000: (1.45, 1.63), 6500: (1.11, 1.49)}
CHARACTERS = 20_000
PROMPT = "A transformer reads a sequence of tokens and gives the probability of the next"


def publish_table(name: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table, and put it between the page's marks of this name."""
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(table, flush=True)
    page = DOCS / "transformer-lab.md"
    marked = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    text = re.sub(marked, lambda _: f"\n{table}\n", page.read_text(encoding="utf-8"), count=1)
    if table not in text:
        raise SystemExit(f"{page} has lost its marks <!-- {name} --> and <!-- end -->")
    with atomic(page) as scratch:
        scratch.write_text(text, encoding="utf-8")


def publish_figure(name: str, figure: Figure) -> None:
    """Save a figure among the docs' images, with few enough colours to keep it small."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    with atomic(DOCS / "images" / f"lab-{name}.png") as scratch:
        Image.open(buffer).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
            scratch, optimize=True
        )


def kept_text(path: Path, make: Callable[[], str]) -> str:
    """Return the text in a file, making it only the first time."""
    if not path.exists():
        with atomic(path) as scratch:
            scratch.write_text(make(), encoding="utf-8")
    return path.read_text(encoding="utf-8")


def train_missing(folder: Path, text: str) -> None:
    latest = folder / "waves.safetensors"
    for step in PAPER_LOSSES:
        if not (kept := folder / f"waves-{step}.safetensors").exists():
            recipe = gpt.PRESETS["waves"]
            gpt.save(
                kept, gpt.train(gpt.text_data(text), recipe, step, checkpoint=latest, resume=latest.exists())
            )


def hmm_text(training_text: str) -> str:
    hmm = studies.FixedPointLayers(hf.fit(training_text[:200_000], 32, starts=1, max_iterations=100).model)
    return hmm.decode(studies.sample_tokens(hmm, CHARACTERS))


def report_losses(runs: dict[int, gpt.Training]) -> None:
    rows = []
    for step in sorted(runs.keys() | PAPER_LOSSES.keys()):
        ours = [
            f"{runs[step].history[-1][name]:.3f}" if step in runs else "not run"
            for name in ("training_loss", "validation_loss")
        ]
        theirs = PAPER_LOSSES.get(step, ("", ""))
        rows.append([f"{step:,}", ours[0], theirs[0], ours[1], theirs[1]])
    publish_table("losses", ["Steps", "Training loss", "Paper's", "Validation loss", "Paper's"], rows)


def report_waves(
    folder: Path, runs: dict[int, gpt.Training], samples: dict[int, str]
) -> list[tuple[str, str, str]]:
    last = runs[max(runs)].model
    untrained = gpt.GPT.untrained(last.architecture, last.vocabulary, last.tokenizer)
    subjects = {0: (untrained, samples[max(runs)])} | {
        step: (runs[step].model, samples[step]) for step in runs
    }
    measures = {}
    for step, (model, sample) in subjects.items():
        hidden, tokens = studies.snapshots(model, sample)
        waves = probes.waves(
            hidden, tokens, model.encode("you ") if "you " in sample and model is last else None
        )
        measures[step] = measure_waves(model, hidden, waves)
        figures = plots.wave_figures(waves, model.decode)
        figures["waveforms"] = plots.plot_waveforms(studies.lone_waveforms(model, model.encode(" ")[0]))
        for name, figure in figures.items():
            plots.save_figure(figure, folder / f"waves-{step}-{name}.png")
            if model is last:
                publish_figure(name, figure)
    rows = [
        [label, *(f"{column[row]:.3g}".replace("nan", "too rare") for column in measures.values())]
        for row, label in enumerate(LABELS)
    ]
    publish_table(
        "waves", ["Measure", *(f"{step:,} steps" if step else "Untrained" for step in measures)], rows
    )
    return wave_claims(measures[max(runs)], measures[0])


def report_spelling(folder: Path, text: str, samples: dict[int, str]) -> list[tuple[str, str, str]]:
    known, real = gpt.split_text(text)
    vocabulary = probes.vocabulary_of(known)
    by_step = {step: probes.spelling(sample, vocabulary) for step, sample in samples.items()}
    controls = {
        "real text": real[:CHARACTERS],
        "32-state HMM": kept_text(folder / "hmm.txt", lambda: hmm_text(known)),
    }
    results = {f"{step:,} steps": result for step, result in by_step.items()}
    results |= {name: probes.spelling(control, vocabulary) for name, control in controls.items()}
    publish_figure("spelling", plots.plot_spelling(results))
    header = [
        "Text",
        "Misspelled",
        "Window",
        "Fano, misspelled",
        "Shuffled",
        "Fano, correct",
        "Shuffled",
        "Errors' correlation with the next window",
    ]
    rows = [
        [
            name,
            f"{found.misspelled_share:.1%}",
            found.window,
            found.misspelled.fano,
            found.misspelled.shuffled_fano,
            found.correct.fano,
            found.correct.shuffled_fano,
            found.misspelled.persistence,
        ]
        for name, found in results.items()
    ]
    publish_table("spelling", header, rows)
    return spelling_claims(by_step, results["32-state HMM"])


def report_wave_paper(folder: Path, text: str) -> None:
    loaded = map(gpt.load_training, folder.glob("waves-*.safetensors"))
    runs = {run.step: run for run in sorted(loaded, key=lambda run: run.step)}
    if not runs:
        raise SystemExit(f"{folder} has no waves-STEP.safetensors: add --train")
    report_losses(runs)
    samples = {
        step: kept_text(
            folder / f"waves-{step}.txt",
            lambda model=run.model: model.decode(gpt.generate(model, CHARACTERS)),
        )
        for step, run in runs.items()
    }
    claims = report_waves(folder, runs, samples) + report_spelling(folder, text, samples)
    publish_table("claims", ["Claim", "Rule", f"Verdict, with {max(runs):,} steps as well trained"], claims)


def report_beliefs(folder: Path) -> None:
    rows = []
    for name in ("mess3", "zero-one-random"):
        hmm, recipe, path = NAMED[name](), gpt.PRESETS["process"], folder / f"{name}.safetensors"
        model = gpt.train(
            studies.hmm_data(hmm), recipe, recipe.decay_steps, checkpoint=path, resume=path.exists()
        ).model
        probe, loss, exact = studies.study_beliefs(model, hmm, sequences=4096)
        scores = (
            probe.r2_by_layer[-1],
            probe.r2_all_layers,
            probe.r2_untrained_by_layer.max(),
            probe.r2_recent_linear,
            probe.r2_recent_table,
        )
        rows.append([f"`{name}`", *(f"{value:.4f}" for value in (loss, exact, *scores))])
        if name == "mess3":
            readings = studies.study_attention(model, hmm)
            publish_figure("simplex", plots.plot_belief_simplex(probe))
            publish_figure("attention", plots.plot_attention(readings, model.decode))
            publish_figure("signals", plots.plot_signals(readings))
    header = [
        "Process",
        "Loss",
        "Exact filter's",
        "R², last layer",
        "All layers",
        "Untrained, best layer",
        "Last 3 tokens, linear",
        "Last 3, table",
    ]
    publish_table("beliefs", header, rows)


def report_lens() -> None:
    model = gpt.load("openai-community/gpt2")
    lenses = studies.study_lens(model, PROMPT)
    publish_figure("lens", plots.plot_lens(lenses, model.decode))
    rows = [
        [name, *(f"{kl:.1f}" for kl in lens.kl_by_layer), "yes" if lens.monotone else "no"]
        for name, lens in lenses.items()
    ]
    publish_table("lens", ["Layer", *map(str, range(model.architecture.layers + 1)), "Monotone"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--only", choices=["waves", "beliefs", "lens"])
    arguments = parser.parse_args()
    folder, text = arguments.folder, arguments.text.read_text(encoding="utf-8-sig")
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.train:
        train_missing(folder, text)
    reports = {
        "waves": lambda: report_wave_paper(folder, text),
        "beliefs": lambda: report_beliefs(folder),
        "lens": report_lens,
    }
    for name, report in reports.items():
        if arguments.only in (None, name):
            report()


if __name__ == "__main__":
    main()
