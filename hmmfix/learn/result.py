"""What a fit returns."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from hmmfix.model import HMM


class Record(NamedTuple):
    """The leading start's training loss, in nats an observation; on mini-batches or a subset, an estimate."""

    phase: str
    step: int
    loss: float
    validation_log_likelihood: float | None = None


@dataclass(frozen=True)
class Fit:
    """A fitted model, and how the fit ended. `log_likelihood` is exact, total, and without any prior.

    `converged` says whether the optimiser came to rest. `status` is the first that applies of "interrupted",
    "collapsed", "unused state", "no better than one state", "stopped early", "out of iterations" and
    "converged".
    """

    model: HMM = field(repr=False)
    log_likelihood: float
    converged: bool
    status: str
    family: str
    method: str
    starts: int
    starts_agreed: int
    num_observations: int
    num_parameters: int
    history: tuple[Record, ...] = field(repr=False)
    state_names: tuple[str, ...] | None = field(default=None, repr=False)

    @property
    def aic(self) -> float:
        return 2 * self.num_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.num_parameters * math.log(self.num_observations) - 2 * self.log_likelihood
