"""How a chain forgets its past, which decides the precision that it runs in and how it may be cut."""

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float


class Mixing:
    """What is sure of a chain with structure: nothing, so it runs guarded, and in float64 if it is long."""

    may_be_dense = False

    def __init__(self, may_forget: bool = True) -> None:
        # False if it is sure never to forget, as a left-to-right chain is, so that blocks are not even tried.
        self.may_forget = may_forget

    @property
    def least(self) -> Array | np.floating:
        """What every transition is at least, at any step."""
        return np.float64(0)

    @property
    def largest_inflow(self) -> Array | np.floating:
        """What the moves into one state sum to at most."""
        return np.float64(np.inf)

    def forgets(self, rate: float, within: int = 1) -> ArrayLike:
        """Tell whether some run of at most `within` steps is sure to erase `rate` of the past a step."""
        return False

    def is_primitive(self) -> ArrayLike:
        """Tell whether the chain may forget at last: it is not periodic, and leaves no state for good."""
        return self.may_forget


class MatrixMixing(Mixing):
    """What follows from a matrix that each transition is at least, at any step."""

    may_be_dense = True

    def __init__(self, lower_bound: Float[Array | np.ndarray, "d d"]) -> None:
        super().__init__()
        self.lower_bound = lower_bound

    @property
    def least(self) -> Array | np.floating:
        return self.lower_bound.min()

    @property
    def largest_inflow(self) -> Array | np.floating:
        # Whatever the bound leaves of each row could go to any one state.
        return self.lower_bound.sum(0).max() + len(self.lower_bound) - self.lower_bound.sum()

    def forgets(self, rate: float, within: int = 1) -> ArrayLike:
        power, steps = self.lower_bound, 1
        found: Array | np.bool_ = np.False_
        while True:
            found |= power.min(0).sum() >= steps * rate  # Doeblin's coefficient.
            if 2 * steps > within or found is np.True_:
                return found
            power, steps = power @ power, 2 * steps

    def is_primitive(self) -> ArrayLike:
        reach = self.lower_bound > 0
        for _ in range(2 * len(reach).bit_length()):
            reach = reach @ reach
        return reach.all()
