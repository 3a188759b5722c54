"""Standard errors: invert the observed information, and carry it to natural units by the delta method.

Coordinates on their boundary are held fixed, and directions in which the likelihood is flat are left out.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hmmfix import backend
from hmmfix.compiling import small_jit
from hmmfix.constraints import PROBABILITY, Constraint
from hmmfix.learn.budget import Budget
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.problem import Problem, Reporter
from hmmfix.learn.uncertainty.information import Information, Surface
from hmmfix.learn.uncertainty.summary import BOUNDARY, FIXED, FLAT, Row, Summary
from hmmfix.part import Estimate

# Each parameter costs a pass or two over the data.
MOST_PARAMETERS = 1000
# With this little information in its logit or logarithm, a quantity is a tenth of an error from its bound.
_WEAK = 0.01
# A direction of the information, scaled to a unit diagonal, is probed if its eigenvalue is under this.
_NARROW = 1e-3
# Two standard errors from a peak, the log-likelihood is 2 nats lower. A drop outside this range shows a
# plateau, or a straight line that has left a curved ridge.
_LEAST_DROP, _MOST_DROP = _WEAK / 2, 100.0


class _Findings(NamedTuple):
    """What a summary needs at any level, with a row for each quantity."""

    names: list[str]
    notes: list[str]
    values: np.ndarray
    constraints: list[Constraint]
    reals: np.ndarray  # The values, mapped onto all reals by their constraints,
    stretch: np.ndarray  # and that map's derivative.
    factor: np.ndarray  # The covariance is `factor @ factor.T`.
    flat: tuple[tuple[str, ...], ...]


class Uncertainty:
    """A fit's standard errors, found when first asked for. It holds the data until then."""

    def __init__(self, problem: Problem, best: Candidates) -> None:
        self._source: tuple[Problem, Candidates] | None = (problem, best)
        self._findings: _Findings | None = None
        self._summaries: dict[float, Summary] = {}
        self._refusal = "a pickled fit leaves its data behind: ask for this summary before pickling it"
        if problem.num_parameters > MOST_PARAMETERS:
            self._source = None
            self._refusal = (
                f"the model has {problem.num_parameters:,} parameters, but a summary takes at most "
                f"{MOST_PARAMETERS:,}: freeze some parts, or use fewer states"
            )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_source": None, "_findings": None}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def findings(self) -> _Findings:
        if self._findings is None:
            if (source := self._source) is None:
                raise ValueError(self._refusal)
            self._findings, self._source = _find(*source), None
        return self._findings

    def summary(self, level: float, heading: str) -> Summary:
        if not 0 < level < 1:
            raise ValueError(f"level is {level!r}, but it must lie between 0 and 1, such as 0.95")
        if level not in self._summaries:
            self._summaries[level] = self._at(level)
        return replace(self._summaries[level], heading=heading)

    def _at(self, level: float) -> Summary:
        found = self.findings
        factor = np.where(np.array(found.notes, bool)[:, None], np.nan, found.factor)
        errors = np.where(np.array(found.notes, bool), np.nan, np.linalg.norm(factor, axis=1))
        reach = NormalDist().inv_cdf((1 + level) / 2) * errors * found.stretch
        ends = np.stack([found.reals - reach, found.reals + reach], 1)
        with backend.eagerly():
            kinds = tuple(dict.fromkeys(found.constraints))
            mapped = np.asarray(_from_reals(kinds, ends))
        ends = mapped[[kinds.index(each) for each in found.constraints], np.arange(len(ends))]
        numbers = np.column_stack([found.values, errors, ends]).tolist()
        rows = tuple(
            Row._make([name, *row, note])
            for name, row, note in zip(found.names, numbers, found.notes, strict=True)
        )
        return Summary(rows, level, found.flat, factor)


@functools.partial(small_jit, static=1)
def _from_reals(constraints: tuple[Constraint, ...], reals: Array) -> Array:
    return jnp.stack([constraint.from_real(reals) for constraint in constraints])


def _find(problem: Problem, best: Candidates) -> _Findings:
    theta = best.theta[0]
    coordinates = np.flatnonzero(problem.free_at(theta))
    surface = Surface(Budget(problem.with_gradient()).whole, best, coordinates)
    information = surface.information()
    reporter = problem.reporter(theta, best.statistics[0])
    natural = _Natural.of(reporter, theta, coordinates, 1000 * information.steps)

    # A probability on its way to 0 changes, as a logit, as fast as its coordinate does.
    with np.errstate(invalid="ignore"):
        is_moved = abs(natural.jacobian) * natural.stretch[:, None] > 0.1
    is_held = (
        _on_boundary(surface, information, natural, is_moved) | (theta <= problem.lowest + 1e-3)[coordinates]
    )
    root, flat = _invert(surface, information.matrix, ~is_held)

    factor = natural.jacobian @ root
    errors, along_flat = np.linalg.norm(factor, axis=1), abs(natural.jacobian @ flat)
    # A row is spared if all its uncertainty along a flat direction is under what it has anyway.
    is_flat = along_flat > errors[:, None]
    is_bound = (is_moved & is_held).any(1) & natural.is_bounded | ~np.isfinite(natural.reals)
    is_bound |= (errors == 0) & natural.jacobian[:, is_held].any(1)
    is_fixed = ~natural.jacobian.any(1) & (np.isfinite(natural.reals) | ~is_held.any())
    notes = np.select([is_fixed, is_bound, is_flat.any(1), errors == 0], [FIXED, BOUNDARY, FLAT, FIXED], "")

    is_probability = np.array([each == PROBABILITY for each in natural.constraints], bool)
    kept = np.flatnonzero(~(is_probability & (natural.values == 0)))  # Structural zeros are no estimates.
    named = (
        tuple(natural.names[row] for row in np.flatnonzero(marks & (notes == FLAT))) for marks in is_flat.T
    )
    return _Findings(
        [natural.names[row] for row in kept],
        notes[kept].tolist(),
        natural.values[kept],
        [natural.constraints[row] for row in kept],
        natural.reals[kept],
        natural.stretch[kept],
        factor[kept],
        tuple(dict.fromkeys(filter(None, named))),
    )


class _Natural(NamedTuple):
    """The quantities that a summary lists, and their derivatives by the coordinates."""

    names: list[str]
    constraints: list[Constraint]
    values: np.ndarray
    reals: np.ndarray
    stretch: np.ndarray
    jacobian: np.ndarray

    @classmethod
    def of(
        cls,
        reporter: Reporter,
        theta: np.ndarray,
        coordinates: np.ndarray,
        steps: np.ndarray,
    ) -> "_Natural":
        """Take differences, because a part may change its units and its order with NumPy."""

        def at(coordinate: int, step: float) -> np.ndarray:
            moved = theta.copy()
            moved[coordinate] += step
            return np.asarray(_listed(reporter.estimates, reporter.subject(moved))[0])

        with backend.eagerly():
            values, reals, stretch, layout = jax.device_get(
                _listed(reporter.estimates, reporter.subject(theta))
            )
            jacobian = np.zeros((len(values), len(steps)))
            for column, (coordinate, step) in enumerate(zip(coordinates, steps, strict=True)):
                up, down = at(coordinate, step) - values, values - at(coordinate, -step)
                # An angle may wrap round on one side.
                smaller = np.where(abs(up) < abs(down), up, down)
                jacobian[:, column] = (
                    np.where(abs(up + down) > 8 * abs(smaller), smaller, (up + down) / 2) / step
                )
        return cls(list(layout.names), list(layout.constraints), values, reals, stretch, jacobian)

    @property
    def is_bounded(self) -> np.ndarray:
        return np.array([not each.holds(np.float64(-1e9)) for each in self.constraints], bool)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    names: tuple[str, ...]
    constraints: tuple[Constraint, ...]


@functools.partial(small_jit, static=1)
def _listed(
    estimates: Callable[[PyTree], dict[str, Estimate]], subject: PyTree
) -> tuple[Array, Array, Array, _Layout]:
    names: list[str] = []
    constraints, pieces = [], [jnp.zeros((3, 0))]
    for name, estimate in estimates(subject).items():
        values = jnp.ravel(estimate.values).astype(jnp.float64)
        pieces.append(
            jnp.stack([values, *jax.jvp(estimate.constraint.to_real, [values], [jnp.ones_like(values)])])
        )
        names += estimate.entry_names(name)
        constraints += [estimate.constraint] * len(values)
    values, reals, stretch = jnp.concatenate(pieces, 1)
    return values, reals, stretch, _Layout(tuple(names), tuple(constraints))


def _on_boundary(
    surface: Surface, information: Information, natural: _Natural, is_moved: np.ndarray
) -> np.ndarray:
    """Mark the coordinates that have taken a bounded quantity to its bound, or are still taking it there."""
    curvature, is_bounded = abs(information.matrix.diagonal()), natural.is_bounded[:, None]

    def is_beyond(limit: float) -> np.ndarray:
        return (is_moved & is_bounded & (abs(natural.reals) > limit)[:, None]).any(0)

    # Far out, as at a negative binomial's Poisson limit, a small curvature may be nothing but rounding.
    is_doubted = (
        is_beyond(12) & (curvature >= _WEAK) & (curvature < 1 + surface.exact.windows.seen.sum() / 100)
    )
    if is_doubted.any():
        curvature[is_doubted] = abs(_drops(surface, np.eye(len(curvature))[is_doubted])).max(0)
    # However near the bound, Newton's step in a logit stays about 1 if the peak lies beyond it.
    is_pushed = (abs(information.gradient) > 0.3 * curvature) & (curvature < 10 * _WEAK)
    is_pushed &= (abs(information.gradient) > 1e-9) & is_beyond(0)
    return ~(is_moved & ~is_bounded).any(0) & (is_pushed | is_beyond(4) & (curvature < _WEAK))


def _drops(surface: Surface, shifts: np.ndarray) -> np.ndarray:
    """Return how far the log-likelihood falls after each shift, and after its opposite: `[2, shifts]`."""
    heights = np.nan_to_num(surface.at(np.vstack([shifts, -shifts]))[0], nan=-np.inf, neginf=-np.inf)
    return surface.height - heights.reshape(2, -1)


def _invert(surface: Surface, matrix: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a square root of the covariance, and the flat directions, both as columns."""
    curvature = np.where(np.isfinite(matrix[:, moves]).all(1), matrix.diagonal(), 0)
    axes = np.diag(np.maximum(abs(curvature), 1e-16) ** -0.5)
    is_flat = moves & (curvature <= 0)
    is_flat |= _has_no_peak(surface, axes, moves & ~is_flat & (curvature < _WEAK))

    kept = np.flatnonzero(moves & ~is_flat)
    unit = axes.diagonal()[kept]
    sizes, vectors = np.linalg.eigh(matrix[np.ix_(kept, kept)] * np.outer(unit, unit))
    directions = axes[:, kept] @ vectors / np.sqrt(np.maximum(abs(sizes), 1e-16))
    is_ridge = sizes <= 0
    is_ridge |= _has_no_peak(surface, directions, ~is_ridge & (sizes < _NARROW))
    # Rounding leaves a little of every coordinate in a flat direction, which its great length would magnify.
    ridges = axes[:, kept] @ vectors[:, is_ridge] / np.sqrt(_NARROW)
    return directions[:, ~is_ridge], np.hstack([axes[:, is_flat], ridges])


def _has_no_peak(surface: Surface, directions: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
    """Go two standard errors either way along the suspect columns, and see if the likelihood falls as due."""
    has_none = np.zeros(len(is_suspect), bool)
    if is_suspect.any():
        drop = _drops(surface, 2 * directions[:, is_suspect].T).min(0)
        has_none[is_suspect] = (drop < _LEAST_DROP) | (drop > _MOST_DROP)
    return has_none
