"""Keeping users' text inert on a terminal."""

import re

# Control characters, and those that reverse the direction of the text after them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Tabs and line ends stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def visible(label: str, longest: int = 24) -> str:
    """Return a label as one short line in which white space can be seen."""
    shown = printable(label).replace("\n", r"\n").replace("\t", r"\t") if label != " " else "␣"
    return shown if len(shown) <= longest else shown[: longest - 1] + "…"


def flag(name: str, value: str) -> str:
    """Spell a flag and its value, for advice, so that a shell passes them on as they are."""
    quoted = value.replace("'", r"'\''")
    return f"{name}{'=' if value.startswith('-') else ' '}'{quoted}'"
