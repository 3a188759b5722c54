"""`hmmfix explain`: how much each symbol of a text contributed to a prediction."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from hmmfix.safe_text import printable, visible

from .files import check_outputs
from .options import Json, Model, Plot, UnknownAsMissing
from .output import counted, note, print_json, print_rows

if TYPE_CHECKING:
    import numpy as np
    from rich.text import Text

    from hmmfix.dual.explanation import Explanation
    from hmmfix.model import HMM

_LISTED = 8
_COLOURED = 2000
_LONGEST_MAP = 2048
# Red raises the prediction and blue lowers it, as in the plots.
_RAISES, _LOWERS = (235, 95, 70), (80, 150, 225)


class Explained(NamedTuple):
    """An explanation, the labels of the symbols that it credits, and the symbol or state it is about."""

    found: Explanation
    tokens: list[str]
    symbol: str | None
    state: int | None

    @property
    def subject(self) -> str:
        return f"next state = {self.state}" if self.symbol is None else f"next = {visible(self.symbol)}"


def explain_past(model: HMM, past: Any, symbol: str | None = None, state: int | None = None) -> Explained:
    """Explain a symbol, a state, or else the likeliest next symbol, after a string or an array of symbols."""
    import numpy as np

    import hmmfix as hf
    from hmmfix.io.summary import profiles

    from .running import streamed

    emission = model.require_symbols("explain")
    model.require_constant_transition("explain")
    past = np.asarray(emission.encode(past) if isinstance(past, str) else past)
    (profile,), so_far = profiles(model), streamed(model, past)
    labels = list(profile.labels or ())
    if so_far.log_likelihood == -np.inf:
        raise ValueError("the model gives this past probability 0, so nothing follows from it")
    if symbol is None and state is None:
        symbol = labels[(so_far.predicted @ profile.probabilities).argmax()]
    if symbol is not None and symbol not in labels:
        raise ValueError(f"--symbol {symbol!r} is not one of the model's {counted(len(labels), 'symbol')}")
    found = hf.explain(model, past, None if symbol is None else labels.index(symbol), state=state)
    return Explained(found, [labels[int(code)] if code >= 0 else "?" for code in past], symbol, state)


def _coloured(tokens: Sequence[str], contributions: np.ndarray) -> Text:
    from rich.text import Text

    text, largest = Text(), abs(contributions).max(initial=0) or 1
    gap = " " * any(len(token) > 1 for token in tokens)
    for token, share in zip(tokens, contributions / largest, strict=True):
        # The square root lets small contributions show beside the last symbol's, which is often far larger.
        shade = [
            round(255 + (part - 255) * abs(share) ** 0.5) for part in (_RAISES if share > 0 else _LOWERS)
        ]
        style = "black on rgb({},{},{})".format(*shade) if abs(share) > 1e-3 else None
        text.append("↵" if token == "\n" else printable(token), style)
        text.append("\n" if token == "\n" else gap)
    return text


def print_explanation(explained: Explained, listed: int = _LISTED) -> None:
    """Print the text coloured by contribution, and a sum that lists the largest ones."""
    from rich.console import Console

    found, tokens = explained.found, explained.tokens
    terms, console = found.contributions, Console(highlight=False, soft_wrap=True)
    console.print("…" * (len(tokens) > _COLOURED), _coloured(tokens[-_COLOURED:], terms[-_COLOURED:]), sep="")
    if console.color_system:
        console.print("(red raises the prediction, blue lowers it)", style="dim")
    largest = sorted((-abs(terms)).argsort(kind="stable")[:listed].tolist())
    rows = [("baseline, with nothing seen", f"{found.baseline:.4f}")]
    rows += [(f"{visible(tokens[t])} at position {t}", f"{terms[t]:+.4f}") for t in largest]
    if others := len(terms) - len(largest):
        rest = terms.sum(dtype=float) - terms[largest].sum(dtype=float)
        rows.append((counted(others, "other symbol"), f"{rest:+.4f}"))
    print_rows([*rows, (f"P({explained.subject})", f"{found.probability:.4f}")], "<>")


def explain(
    model: Model,
    text: Annotated[str, Option(help="The past: letters, or labels or numbers with spaces between.")],
    symbol: Annotated[
        str | None, Option(help="The next symbol to explain; by default the likeliest.")
    ] = None,
    state: Annotated[int | None, Option(help="Explain the chance of this next state instead.")] = None,
    top: Annotated[int, Option(min=0, help="How many of the largest contributions to list.")] = _LISTED,
    plot: Plot = None,
    map_plot: Annotated[
        Path | None, Option("--map", help="Also draw the contributions to each symbol of the text itself.")
    ] = None,
    unknown_as_missing: UnknownAsMissing = False,
    as_json: Json = False,
) -> None:
    """Split a prediction into a baseline and a signed contribution from each symbol of a text."""
    import hmmfix as hf
    from hmmfix.io.model_file import load_with_reading
    from hmmfix.io.read.typed import read_typed

    check_outputs([model], map_plot, plot)
    check_outputs([model], None, map_plot)
    hmm, reading = load_with_reading(model)
    hmm.require_symbols("explain")
    past = read_typed(hmm, reading, text, unknown_as_missing)
    if map_plot and not 1 <= len(past) <= _LONGEST_MAP:
        raise ValueError(f"--map draws from 1 to {_LONGEST_MAP:,} symbols, but the text has {len(past):,}")
    explained = explain_past(hmm, past, symbol, state)
    found, tokens = explained.found, explained.tokens
    if plot:
        hf.plots.save_figure(hf.plots.plot_explanation(found, tokens, explained.subject), plot)
    if map_plot:
        hf.plots.save_figure(hf.plots.plot_contribution_map(hf.explain_each(hmm, past), tokens), map_plot)
    for path in filter(None, (plot, map_plot)):
        note(f"wrote {path}")
    if as_json:
        print_json({"symbol": explained.symbol, "state": state, "tokens": tokens} | found._asdict())
    else:
        print_explanation(explained, top)
