"""The command line. Commands import the library when they run, so `--help` answers without JAX."""

import sys

import typer

from . import gpt, probe

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(gpt.app, name="gpt")
app.add_typer(probe.app, name="probe")


@app.callback()
def _root() -> None:
    """Fit, score, decode and explain hidden Markov models."""


def main() -> None:
    """Run a command, turning a user's mistake into one line on stderr."""
    try:
        app()
    except (ValueError, OSError, MemoryError, ImportError) as error:
        sys.exit(f"hmmfix: {' '.join(str(error).split())}")
