"""Small tables of text, for a terminal and for a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from hmmfix.safe_text import printable


class Table(NamedTuple):
    """Rows of cells, the first being the headings. `align` has < or > a column; its last serves the rest."""

    rows: Sequence[Sequence[str]]
    align: str = "<>"

    def _sides(self) -> str:
        return self.align.ljust(max(map(len, self.rows), default=0), self.align[-1])

    def lines(self) -> list[str]:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        by_row = (zip(row, self._sides(), widths, strict=False) for row in rows)
        return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in by_row]

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ("left" if side == "<" else "right" for side in self._sides())
            pairs = zip(cells, sides, strict=False)
            return "".join(f'<{tag} style="text-align:{side}">{_escaped(c)}</{tag}>' for c, side in pairs)

        body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in self.rows[1:])
        return f"<table><thead><tr>{row(self.rows[0], 'th')}</tr></thead><tbody>{body}</tbody></table>"


# Paragraphs and tables, in the order in which they are shown.
Page = Sequence[str | Table]


def as_text(page: Page) -> str:
    return "\n\n".join(printable(item) if isinstance(item, str) else "\n".join(item.lines()) for item in page)


def as_html(page: Page) -> str:
    items = (f"<p>{_escaped(item)}</p>" if isinstance(item, str) else item.html() for item in page)
    # These classes keep a notebook from reading dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(items)}</div>'


def _escaped(text: str) -> str:
    return html.escape(printable(text)).replace("\n", "<br>")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
