"""The forms of emission that a GPU kernel can score inside its loop."""

from typing import NamedTuple

from jaxtyping import Array, Float

from hmmfix.probabilities import Probabilities


class Table(NamedTuple):
    """The probability of each symbol in each state, `[d, V]`."""

    probs: Probabilities


class Normal(NamedTuple):
    """Independent columns, each with the log-density `log_peak - ((x - mean - rest) * scale) ** 2`."""

    mean: Float[Array, "d *D"]
    rest: Float[Array, "d *D"]  # The digits that `mean` has no room for.
    scale: Float[Array, "d *D"]
    log_peak: Float[Array, "d *D"]


Form = Table | Normal
