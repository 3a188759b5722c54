"""Turn the cells that run.py wrote into the table and the plot of docs/benchmarks.md.

python benchmarks/report.py docs/images/speed.png cells.json [more.json ...]
"""

import json
import statistics
import sys
from pathlib import Path

from hmmfix.plots.style import new_figure, save_figure

TARGET_RATIO, TARGET_SHARE = 2, 0.8


def shape_of(cell):
    sizes = f"d = {cell['states']}, {cell['sequences']:,} x {cell['steps']:,}"
    return f"{cell['name']}, {cell['family']}, {sizes}"


def meets_target(cell):
    return cell["ratio"] >= TARGET_RATIO or cell["share"] >= TARGET_SHARE


def entry(cell):
    if cell is None:
        return ""
    text = f"{cell['ratio']:.1f} ({cell['share']:.0%})"
    return text if meets_target(cell) else f"**{text}**"


def on_one_core(cells):
    """The geometric mean of the ratios with hmmfix alone held to one core."""
    ratios = [cell["one_core_ratio"] for cell in cells if "one_core_ratio" in cell]
    return f"{statistics.geometric_mean(ratios):.1f}" if ratios else ""


def print_table(cells):
    verbs = list(dict.fromkeys(cell["verb"] for cell in cells))
    found = {(shape_of(cell), cell["verb"]): cell for cell in cells}
    print(f"| data | {' | '.join(verbs)} | one core |\n|---|{'--:|' * (len(verbs) + 1)}")
    for shape in dict.fromkeys(map(shape_of, cells)):
        entries = [entry(found.get((shape, verb))) for verb in verbs]
        print(
            f"| {shape} | {' | '.join(entries)} | {on_one_core(c for c in cells if shape_of(c) == shape)} |"
        )
    print()


def plot(cells, path):
    shapes = list(dict.fromkeys(map(shape_of, cells)))
    figure, axes = new_figure(size=(9, 1.5 + 0.28 * len(shapes)))
    for verb, marker in zip(dict.fromkeys(cell["verb"] for cell in cells), "os^vDPX", strict=False):
        chosen = [cell for cell in cells if cell["verb"] == verb]
        rows = [shapes.index(shape_of(cell)) for cell in chosen]
        axes.scatter([cell["ratio"] for cell in chosen], rows, marker=marker, label=verb, s=24, alpha=0.85)
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(TARGET_RATIO, color="grey", linewidth=1, linestyle="--")
    axes.set(xscale="log", xlabel="times faster than the fastest peer")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.set_yticks(range(len(shapes)), shapes)
    axes.invert_yaxis()
    figure.legend(loc="outside right upper")
    save_figure(figure, path)


def main(picture, *sources):
    runs = [json.loads(Path(source).read_text()) for source in sources]
    run = {"machine": runs[0]["machine"], "cells": [cell for run in runs for cell in run["cells"]]}
    print(run["machine"], end="\n\n")
    large = [cell for cell in run["cells"] if cell["name"] != "tiny"]
    print_table(large)
    print(
        f"Geometric mean {statistics.geometric_mean(cell['ratio'] for cell in large):.1f}x, "
        f"and on one core {on_one_core(large)}x; "
        f"{sum(map(meets_target, large))} of {len(large)} cells meet the target; "
        f"median time compiling {statistics.median(cell['compile_seconds'] for cell in large):.1f} s."
    )
    plot(large, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
