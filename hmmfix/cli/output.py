"""What every command prints: results on stdout, notes and progress on stderr."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def note(message: str) -> None:
    """Tell the user something that is not a result."""
    print(message, file=sys.stderr)


def print_json(result: dict[str, Any]) -> None:
    """Print one JSON object; arrays become lists."""
    print(json.dumps(result, default=lambda array: array.tolist()))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(description, done, total)`, the progress callback that long library calls take."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda description, done, total: bar.update(
            task, description=description, completed=done, total=total
        )
