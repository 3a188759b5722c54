"""Time whole commands as a user runs them, with their peak memory.

python benchmarks/command_line.py [CASE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from pydoc_data import topics

GENOME = {
    "initial": [0.5, 0.5],
    "transition": [[0.9998, 0.0002], [0.0002, 0.9998]],
    "emission": [[0.27, 0.21, 0.2, 0.32], [0.25, 0.25, 0.3, 0.2]],
    "alphabet": "ACGT",
}
SERIES = GENOME | {"emission": {"family": "gaussian", "means": [0.25, 0.75], "covariances": [0.05, 0.05]}}
del SERIES["alphabet"]
# A child's peak memory starts from its parent's, so this process stays small and imports no NumPy.
BASES = bytes(b"ACGT"[byte % 4] for byte in range(256))


def write_fasta(megabytes: float, command: str, bases_a_record: int | None = None) -> str:
    """Write random bases, 60 to a line, as one record or many."""
    lines, every = int(megabytes * 1e6 / 61), (bases_a_record or sys.maxsize) // 60
    with open("data.fa", "wb") as file:
        for line in range(lines):
            file.write(b">record%d\n" % (line // every) * (line % every == 0))
            file.write(os.urandom(60).translate(BASES) + b"\n")
    return command


def write_csv(rows: int, command: str) -> str:
    with open("data.csv", "w") as file:
        file.write("user,time,value\n")
        file.writelines(
            f"user{row % 1000},{row},{row * 0.618034 % 0.4 + row // 30_000 % 2 / 2:.4f}\n"
            for row in range(rows)
        )
    return f"{command} --column value --group user --order-by time"


def with_transformer(command: str) -> str:
    """Write 1 MB of English, and train the tiny transformer on it for a moment."""
    if not Path("gpt.safetensors").exists():
        Path("text.txt").write_text(("".join(topics.topics.values()) * 3)[:1_000_000], "utf-8")
        run("gpt train text.txt --steps 20 -o gpt.safetensors", Path("warm-up").resolve())
    return command


SCORE, SEGMENT = "score genome.json data.fa", "decode genome.json data.fa -o segments.bed"
FIT = "fit data.csv --states 2 -o fitted.safetensors"
FORECAST = "forecast series.json data.csv -o forecast.csv"
CASES: dict[str, Callable[[], str]] = {
    "help": lambda: "--help",
    "show": lambda: "show genome.json",
    "predict": lambda: "predict genome.json --text GATTACA",
    "explain": lambda: "explain genome.json --text GATTACA",
    "sample": lambda: "sample genome.json",
    "sample-5m": lambda: "sample genome.json --length 5000000 -o drawn.txt",
    "demo": lambda: "demo",
    "score-small": lambda: write_fasta(0.05, SCORE),
    "score-20mb": lambda: write_fasta(20, SCORE),
    "score-200mb": lambda: write_fasta(200, SCORE),
    "score-200mb-reads": lambda: write_fasta(200, SCORE, bases_a_record=300),
    "decode-small-plot": lambda: write_fasta(0.05, f"{SEGMENT} --plot segments.png"),
    "decode-20mb": lambda: write_fasta(20, SEGMENT),
    "decode-20mb-posterior": lambda: write_fasta(20, f"{SEGMENT} --method posterior"),
    "decode-5m-rows": lambda: write_csv(5_000_000, "decode series.json data.csv -o decoded.csv"),
    "fit-small": lambda: write_csv(300, FIT).replace("--group user", ""),
    "fit-1m-rows": lambda: write_csv(1_000_000, FIT),
    "fit-autoregression": lambda: write_csv(100_000, f"{FIT} --lags 2 --summary"),
    "fit-durations": lambda: write_csv(3000, f"{FIT} --durations negative-binomial").replace(
        "--group user", ""
    ),
    "forecast-small": lambda: write_csv(300, FORECAST).replace("--group user", ""),
    "forecast-1m-rows": lambda: write_csv(1_000_000, FORECAST).replace("--group user", ""),
    "check-small": lambda: write_csv(300, "check series.json data.csv").replace("--group user", ""),
    "check-1m-rows": lambda: write_csv(1_000_000, "check series.json data.csv"),
    "gpt-train-1": lambda: with_transformer("gpt train text.txt --steps 1 -o trained.safetensors"),
    "gpt-train-200": lambda: with_transformer("gpt train text.txt --steps 200 -o trained.safetensors"),
    "gpt-sample-20": lambda: with_transformer("gpt sample gpt.safetensors --length 20"),
    "gpt-sample-5000": lambda: with_transformer("gpt sample gpt.safetensors --length 5000"),
    "probe-lens": lambda: with_transformer("probe lens gpt.safetensors --text statement"),
    "probe-waves": lambda: with_transformer("probe waves gpt.safetensors text.txt"),
    "probe-waves-200k": lambda: with_transformer("probe waves gpt.safetensors text.txt --length 200000"),
    "probe-spelling": lambda: with_transformer("probe spelling text.txt --reference text.txt"),
    "probe-beliefs": lambda: "probe beliefs mess3 mess3",
}


def run(command: str, cache: Path) -> tuple[float, float]:
    """Return a command's seconds and peak megabytes."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    # Python keeps its bytecode as in any installation, but in the scratch folder.
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache.parent / "bytecode")}
    arguments = [sys.executable, "-m", "hmmfix", *command.split()]
    with open("log", "w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"hmmfix {command} failed:\n{Path('log').read_text()}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs after the first, of which the best counts"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    print("| case | first run, s | repeated, s | peak memory, MB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("genome.json").write_text(json.dumps(GENOME))
        Path("series.json").write_text(json.dumps(SERIES))
        for command in (CASES["decode-small-plot"](), CASES["fit-small"]()):
            run(command, Path(folder, "warm-up"))
        for name in arguments.cases or CASES:
            command = CASES[name]()
            runs = [run(command, Path(folder, f"cache-{name}")) for _ in range(1 + arguments.repeats)]
            seconds, peaks = zip(*runs, strict=True)
            best = f"{min(seconds[1:]):.2f}" if arguments.repeats else ""
            print(f"| {name} | {seconds[0]:.2f} | {best} | {max(peaks):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
