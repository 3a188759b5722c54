"""Any state may follow any other."""

import functools
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hmmfix import parameters
from hmmfix.backend import on_cpu
from hmmfix.data.batch import Batch, Group
from hmmfix.probabilities import Probabilities, Role
from hmmfix.pytree import is_traced
from hmmfix.transitions.base import Inputs, StandIn, Tabular
from hmmfix.transitions.graph import Graph
from hmmfix.transitions.sparse import Sparse, graph_of

if TYPE_CHECKING:
    from hmmfix.engine.tile import Result, Verb
    from hmmfix.model import HMM

# A call with fewer beliefs than this does not look for zeros.
_WORTH_A_LOOK = 1 << 14
# A pass of a sparse product over the states takes as long as this many rows of a dense one, on the CPU.
_ROWS_A_PASS, _ROWS_A_PASS_ON_DEVICE = 12, 512
# A chain that goes one way runs step by step, where a few passes beat even the smallest matrix.
_FEW_PASSES, _FEW_SEQUENCES = 4, 32
# With fewer states than this, blocks joined by transfer matrices cost little and use every core.
_FEWEST_STATES = 5


class Dense(Tabular):
    """One `[d, d]` matrix for every step."""

    saved_as = "dense"
    fit_names = {"dense": {}}
    is_exchangeable = True
    is_bare_array = True

    def __init__(self, probs: Any) -> None:
        probs = parameters.as_real("transition", probs)
        if probs.ndim != 2 or len(probs) != probs.shape[1]:
            raise ValueError(f"transition must have shape [states, states], not {probs.shape}")
        self._probs = Probabilities.of("transition", probs)

    def __repr__(self) -> str:
        return repr(self._probs.values)

    @classmethod
    def from_moves(cls, moves: np.ndarray, **options: Any) -> Self:
        return cls(moves)

    def knowing_zeros(self, is_zero: np.ndarray) -> Self:
        self.memo("graph", lambda: _graph_if_sparse(~is_zero))
        return self

    def _graph(self) -> Graph | None:
        return self.memo(
            "graph", lambda: None if is_traced(self) else _graph_if_sparse(self.roles() != Role.ZERO)
        )

    def stand_in(self, model: "HMM", batch: Batch, verb: "Verb", inputs: Inputs) -> StandIn | None:
        """Run a matrix with many zeros as a sparse one, where that is faster."""
        if (d := self.num_states) < _FEWEST_STATES:
            return None
        if (
            batch.size * batch.longest * d < _WORTH_A_LOOK
            or not verb.is_by_moves
            or not (graph := self._graph())
        ):
            return None
        passes = graph.blocks["state", "state"][1].passes
        is_stepwise = (
            on_cpu() and graph.goes_one_way and batch.size < _FEW_SEQUENCES and passes <= _FEW_PASSES
        )
        if not (is_stepwise or passes * (_ROWS_A_PASS if on_cpu() else _ROWS_A_PASS_ON_DEVICE) <= d):
            return None

        def as_sparse() -> "HMM":
            return model.evolve(dynamics=Sparse.of_matrix(self._probs, graph))

        sparse = as_sparse() if is_traced(self) else model.memo("as sparse", as_sparse)

        def lift(result: "Result", _: Group) -> "Result":
            if not verb.has_totals:
                return result
            return result._replace(totals=(sparse.dynamics.move_counts(result.totals[0]), *result.totals[1:]))

        return StandIn(sparse, batch, inputs, lift)

    def permuted(self, order: np.ndarray) -> Self:
        return self.evolve(_probs=self._probs.take(np.ix_(order, order)))


def _graph_if_sparse(is_possible: np.ndarray) -> Graph | None:
    d, count = len(is_possible), np.count_nonzero(is_possible)
    if count == d * d or count > d * max(d / _ROWS_A_PASS, _FEW_PASSES):
        return None
    return _graph_of_places(d, np.flatnonzero(is_possible).tobytes())


@functools.lru_cache(maxsize=8)  # Each step of EM or of an optimiser brings the same zeros again.
def _graph_of_places(states: int, places: bytes) -> Graph:
    return graph_of(states, 0, *np.divmod(np.frombuffer(places, np.intp), states))[0]
