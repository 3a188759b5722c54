"""Tokens as labels that can be seen."""

from collections.abc import Callable, Iterable

# A model's `decode`: token numbers to text.
Decode = Callable[[list[int]], str]


def token_labels(tokens: Iterable[int], decode: Decode | None) -> list[str]:
    """Name each token, showing spaces, and escaping what the font lacks or would read as mathematics."""
    texts = (decode([int(token)]) if decode else str(token) for token in tokens)
    return [text.encode("unicode_escape").decode().replace(" ", "␣").replace("$", r"\$") for text in texts]
