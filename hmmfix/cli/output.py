"""What every command prints: results on stdout, notes and progress on stderr."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hmmfix.safe_text import printable
from hmmfix.tables import Table
from hmmfix.tables import counted as counted


def note(message: str) -> None:
    """Tell the user something that is not a result."""
    print(printable(message), file=sys.stderr)


def plain(value: Any) -> Any:
    """Return results as what JSON can hold: named tuples become objects, and NaN and infinity null."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: Any) -> None:
    """Print one JSON object."""
    print(json.dumps(plain(result), allow_nan=False))


def print_rows(rows: Iterable[Sequence[str]], align: str = "<") -> None:
    """Print aligned columns. `align` has < or > for each, and its last holds for the rest."""
    for line in Table(list(rows), align).lines():
        print(line)


def mean_and_spread(mean: float, deviation: float) -> str:
    # A mean far from zero needs more digits to show its spread.
    digits = 3 + len(f"{abs(mean) / deviation:.0f}") if deviation else 4
    return f"{_rounded(mean, min(digits, 15))} ± {_rounded(deviation, 3)}"


def _rounded(number: float, digits: int) -> str:
    """Spell out thousands, such as depths of reads, which are hard to compare in powers of ten."""
    text = f"{number:.{digits}g}"
    return f"{number:.0f}" if "e+" in text and abs(number) < 1e9 else text


def _occasional_lines() -> Callable[[str, int, int], None]:
    """A log has no use for a bar, but should show that a long run is alive."""
    last = time.monotonic()

    def report(description: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() > last + 10:
            last = time.monotonic()
            note(f"{description}: {done:,} of {total:,}")

    return report


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(description, done, total)`, the progress callback that long library calls take."""
    if not sys.stderr.isatty():
        yield _occasional_lines()
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda description, done, total: bar.update(
            task, description=description, completed=done, total=total
        )
