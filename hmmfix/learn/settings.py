"""The options of a fit, and their checks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from hmmfix.alphabet import Alphabet
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.storage import PathLike

METHODS = ("auto", "em", "stepwise", "gradient", "unrolled")
PARTS = ("initial", "transition", "emission", "means", "covariances")


@dataclass(frozen=True)
class Prior:
    """Dirichlet priors, given as the counts that they add (the concentration minus 1).

    `initial` and `transition` are numbers or arrays of those shapes. `sticky` is added to the diagonal,
    and `emission` to each outcome of a categorical or Bernoulli emission.
    """

    initial: Any = 0.0
    transition: Any = 0.0
    emission: float = 0.0
    sticky: float = 0.0

    def counts(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        counts = np.asarray(getattr(self, part), np.float64)
        if counts.shape not in ((), shape) or not (np.isfinite(counts) & (counts >= 0)).all():
            either = f"a number or an array of shape {shape}" if shape else "a number"
            raise ValueError(f"the prior's {part} must be {either}, finite and not negative")
        return np.broadcast_to(counts, shape)


@dataclass(frozen=True)
class Settings:
    """The arguments of `fit`, apart from the observations."""

    num_states: int
    emission: Any = "auto"
    method: str = "auto"
    seed: int = 0
    start: HMM | None = None
    starts: int | None = None
    frozen: Collection[str] = ()
    stationary: bool = False
    prior: Prior | None = None
    labels: Any = None
    validation: Any = None
    alphabet: Alphabet | Any = None
    unknown: str | None = None
    components: int = 2
    layers: int = 8
    optimizer: Any = None
    polish: bool = True
    max_iterations: int | None = None
    tolerance: float = 1e-8
    checkpoint: PathLike | None = None
    progress: Callable[[str, int, int], Any] | None = None

    def __post_init__(self) -> None:
        least = {"num_states": 1, "seed": 0, "starts": 1, "components": 1, "layers": 1, "max_iterations": 1}
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None or name not in ("starts", "max_iterations"):
                require_whole(name, value, bound)
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}, but it must be one of {', '.join(METHODS)}")
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance is {self.tolerance}, but it cannot be negative")
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise ValueError(f"prior must be an hmmfix.Prior, not {type(self.prior).__name__}")
        if self.optimizer is not None and self.method not in ("gradient", "unrolled"):
            raise ValueError('an optimizer needs method="gradient" or method="unrolled"')
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise ValueError("optimizer must be an optax optimiser, such as optax.adam(0.05)")
        if wrong := sorted(self.frozen_parts - set(PARTS)):
            raise ValueError(f"cannot freeze {wrong[0]!r}: the parts are {', '.join(PARTS)}")
        if self.stationary and "initial" in self.frozen_parts:
            raise ValueError("the initial law cannot be both frozen and stationary")
        self._check_start()

    @property
    def frozen_parts(self) -> frozenset[str]:
        return frozenset([self.frozen] if isinstance(self.frozen, str) else self.frozen)

    def _check_start(self) -> None:
        if self.start is None:
            if self.frozen_parts:
                raise ValueError("frozen parts take their values from `start`, which was not given")
            return
        if not isinstance(self.start, HMM):
            raise ValueError(f"start must be an hmmfix.HMM, not {type(self.start).__name__}")
        if self.start.num_states != self.num_states:
            raise ValueError(f"num_states is {self.num_states}, but start has {self.start.num_states} states")
        self.start.require_constant_transition("fit")
