"""What the engine asks of the two ways to run tiles: from Python on the host, or inside one XLA program."""

from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Protocol

from jax.typing import ArrayLike
from jaxtyping import PyTree

from hmmfix.engine.tile import Job, Result, Rows
from hmmfix.model import HMM

type Pass[T] = Callable[[T], tuple[T, Result]]
type Again[T] = Callable[[T, Result], ArrayLike]


class TileFunction(Hashable, Protocol):
    """What is compiled for one tile: a `Job`, or one that a fit has wrapped to run several models at once.

    It may define `effort(parameters)`, to ask for less than the full `compiling.Effort`.
    """

    def __call__(self, parameters: PyTree, rows: Rows, /) -> Result: ...


class Executor(Protocol):
    @property
    def xp(self) -> ModuleType:
        """NumPy or `jax.numpy`, for the work between tiles."""

    def map(self, job: Job, model: HMM, rows: Rows) -> Result:
        """Run a job over any number of rows, in tiles of a size that suits it."""

    def map_each(
        self, function: TileFunction, tasks: Sequence[tuple[PyTree, Rows]], size: int
    ) -> list[Result]:
        """Run rows of one shape, each set with parameters of its own, in tiles of `size` rows."""

    def call[T](self, function: Callable[..., T], *arguments: PyTree) -> T:
        """Run a jitted function."""

    def repeat[T](self, step: Pass[T], state: T, again: Again[T]) -> tuple[T, Result]:
        """Run `state, result = step(state)`, and go on while `again(state, result)`."""

    def retry(
        self, result: Result | None, applies: ArrayLike, run: Callable[[Rows], Result], rows: Rows
    ) -> Result:
        """Run the rows that have no answer yet, if the strategy behind `run` applies."""
