"""Users' text and tokens as labels that can be seen."""

from collections.abc import Callable, Iterable

from hmmfix.safe_text import visible

# A model's `decode`: token numbers to text.
Decode = Callable[[list[int]], str]


def plain_label(text: str, longest: int = 24) -> str:
    """Return users' text so that matplotlib shows it and does not read it as mathematics."""
    return visible(text, longest).replace("$", r"\$")


def token_labels(tokens: Iterable[int], decode: Decode | None) -> list[str]:
    """Name each token, showing its spaces, and escaping what the font may lack."""
    texts = (decode([int(token)]) if decode else str(token) for token in tokens)
    return [plain_label(text.encode("unicode_escape").decode().replace(" ", "␣")) for text in texts]
