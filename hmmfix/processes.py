"""Named example models, of the kinds on which transformers are compared with exact beliefs."""

from collections.abc import Callable

import numpy as np

from hmmfix.emissions import Categorical
from hmmfix.model import HMM


def _favouring_diagonal(size: int, diagonal: float) -> np.ndarray:
    return np.where(np.eye(size, dtype=bool), diagonal, (1 - diagonal) / (size - 1))


def casino() -> HMM:
    """The dishonest casino of Durbin, Eddy, Krogh and Mitchison (1998): a fair and a loaded die."""
    dice = Categorical([[1 / 6] * 6, [0.1] * 5 + [0.5]], alphabet="123456")
    return HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], dice)


def mess3(switch: float = 0.05, accuracy: float = 0.85) -> HMM:
    """Mess3, whose beliefs form a fractal; the defaults are those of Shai et al. (2024)."""
    emission = Categorical(_favouring_diagonal(3, accuracy), alphabet="ABC")
    return HMM(np.full(3, 1 / 3), _favouring_diagonal(3, 1 - 2 * switch), emission)


def _bits(initial: list[float], transition: list[list[float]], ones: list[float]) -> HMM:
    return HMM(initial, transition, Categorical([[1 - one, one] for one in ones], alphabet="01"))


def golden_mean() -> HMM:
    """Fair bits, except that a 0 is never followed by a 0."""
    return _bits([1 / 3, 2 / 3], [[0, 1], [0.5, 0.5]], [0, 1])


def even() -> HMM:
    """Ones come in runs of even length, so no finite window of the past fixes the state."""
    return _bits([1 / 3] * 3, [[0.5, 0.5, 0], [0, 0, 1], [0.5, 0.5, 0]], [0, 1, 1])


def zero_one_random() -> HMM:
    """A 0, a 1 and a fair bit, over and over, from an unknown phase."""
    return _bits([1 / 3] * 3, [[0, 1, 0], [0, 0, 1], [1, 0, 0]], [0, 1, 0.5])


NAMED: dict[str, Callable[[], HMM]] = {
    process.__name__.replace("_", "-"): process
    for process in (casino, mess3, golden_mean, even, zero_one_random)
}
