"""The command line. Commands import the library when they run, so `--help` answers without JAX."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from . import cache, check, decode, demo, explain, fit, forecast, gpt, predict, probe, sample, score, show
from .output import note

# Plain help is quicker to print, and leaves square brackets alone.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fit, score, decode and explain hidden Markov models. To see it work: hmmfix demo"""
    if version:
        from importlib import metadata

        print("hmmfix", metadata.version("hmmfix"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _one_line(message: object) -> str:
    return " ".join(filter(None, map(str.strip, str(message).splitlines())))


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not cache.mend(str(message)):
        note(f"note: {_one_line(message)}")


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status, turning a user's mistake into one line on stderr."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(list(arguments), "hmmfix", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        message = error.format_message()
        note(message if message.startswith("Usage:") else f"hmmfix: {_one_line(message)}")
        return error.exit_code
    except BrokenPipeError:
        # The reader has had enough, as `head` does; Python must not try to flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, MemoryError, ImportError) as error:
        note(f"hmmfix: {_one_line(error) or type(error).__name__}")
        return 1
    return status or 0


def main() -> None:
    cache.use_compilation_cache()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    # A short command would spend a good part of its time collecting among JAX's modules, most of all at exit.
    gc.set_threshold(50_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


for _command in (
    demo.demo,
    fit.fit,
    score.score,
    decode.decode,
    check.check,
    predict.predict,
    forecast.forecast,
    explain.explain,
    sample.sample,
    show.show,
):
    app.command(short_help=_command.__doc__)(_command)
app.add_typer(gpt.app, name="gpt")
app.add_typer(probe.app, name="probe")
