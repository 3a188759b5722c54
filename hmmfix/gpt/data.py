"""What a transformer trains on: a text, or any source of fresh sequences."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from .config import require_positive
from .tokenizers import Characters, Numbers, Tokenizer


@dataclass(frozen=True)
class Data:
    """Windows of tokens to train on and to validate on."""

    vocabulary: int
    tokenizer: Tokenizer
    draw: Callable[[np.random.Generator, int, int], np.ndarray]  # (random, count, length) -> [count, length]
    validation: Callable[[int], np.ndarray]  # length -> [count, length], the same on every call

    def fingerprint(self, length: int) -> str:
        """Return a digest that tells a resumed run whether it was given the same data."""
        windows = np.concatenate([self.draw(np.random.default_rng(0), 256, length), self.validation(length)])
        return hashlib.sha256(windows.astype("<i4").tobytes() + repr(self.tokenizer).encode()).hexdigest()


def split_text(text: str, held_out: float = 0.1) -> tuple[str, str]:
    """Return a text's training part and its last `held_out` share."""
    if not 0 < held_out < 1:
        raise ValueError(f"held_out must be between 0 and 1, not {held_out}")
    cut = int(len(text) * (1 - held_out))
    return text[:cut], text[cut:]


def text_data(text: str, held_out: float = 0.1) -> Data:
    """Return a text's characters as data, with its end held out."""
    tokenizer = Characters("".join(sorted(set(text))))
    training, validation = (np.array(tokenizer.encode(part), np.int32) for part in split_text(text, held_out))

    def windows(tokens: np.ndarray, length: int) -> np.ndarray:
        if len(tokens) < length:
            raise ValueError(
                f"a text of {len(text)} characters is too short: it splits into {len(training)} to train on "
                f"and {len(validation)} to validate on, and each needs {length}, the context plus one"
            )
        return sliding_window_view(tokens, length)

    return Data(
        len(tokenizer.alphabet),
        tokenizer,
        draw=lambda random, count, length: (every := windows(training, length))[
            random.integers(len(every), size=count)
        ],
        validation=lambda length: windows(validation, length)[:: length - 1],
    )


def sampled_data(
    sample: Callable[[int, int, int], ArrayLike],
    vocabulary: int,
    tokenizer: Tokenizer | None = None,
    validation_count: int = 1024,
) -> Data:
    """Return endless data from `sample(seed, count, length)`. Seed 0 is kept for validation."""
    require_positive(vocabulary=vocabulary, validation_count=validation_count)

    def checked(seed: int, count: int, length: int) -> np.ndarray:
        tokens = np.asarray(sample(seed, count, length))
        if tokens.shape != (count, length) or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"expected integers [{count}, {length}], not {tokens.dtype} {list(tokens.shape)}"
            )
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError(
                f"tokens run from {tokens.min()} to {tokens.max()}, outside 0 to {vocabulary - 1}"
            )
        return tokens.astype(np.int32)

    return Data(
        vocabulary,
        tokenizer or Numbers(),
        draw=lambda random, count, length: checked(int(random.integers(1, 2**31)), count, length),
        validation=lambda length: checked(0, validation_count, length),
    )
