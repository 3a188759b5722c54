"""A fit's data and constraints, made ready once: checked, in standard units, labelled and cut up."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hmmfix import backend, engine, model, part
from hmmfix.alphabet import MISSING
from hmmfix.compiling import Effort
from hmmfix.data import labels
from hmmfix.data.batch import Batch
from hmmfix.emissions import Categorical, Emission, Product
from hmmfix.emissions.atoms import MOST_ATOMS, find_atoms
from hmmfix.engine import verbs
from hmmfix.engine.statistics import Statistics
from hmmfix.engine.tile import Result, Rows
from hmmfix.learn import repeats, tuning
from hmmfix.learn.coordinates import Frozen, Space, encode, pack
from hmmfix.learn.settings import Prior, Settings
from hmmfix.learn.template import NOTHING_TO_FIT, template_for
from hmmfix.learn.windows import Windows
from hmmfix.model import HMM
from hmmfix.part import Estimate, Limits, Units
from hmmfix.probabilities import Role

_MOST_FIXED_ROWS = 1000


class Priors(NamedTuple):
    """The counts that priors and smoothing add, the variance floor, and the values that may be states."""

    initial: Any = 0.0
    transition: Any = 0.0
    pseudo_count: Any = 0.0
    smoothing: Any = 0.0
    variance_floor: Any = 0.0
    atoms: Any = None

    def of_transition(self, frozen: Frozen) -> Limits:
        return Limits(self.transition, frozen=frozen.transition)

    def of_emission(self, frozen: Frozen) -> Limits:
        return Limits(self.pseudo_count, self.smoothing, self.variance_floor, frozen.emission)

    def log_density(self, model: HMM, frozen: Frozen) -> Array:
        of_chain = model.initial_law.log_likelihood(self.initial) + model.dynamics.log_prior(
            self.of_transition(frozen)
        )
        return of_chain + model.emission.log_prior(self.of_emission(frozen))


class Reporter(NamedTuple):
    """`subject` turns a vector into what the user sees, on the host. `estimates` lists that, under `jit`."""

    subject: Callable[[np.ndarray], PyTree]
    estimates: Callable[[PyTree], dict[str, Estimate]]


class Problem:
    """`template`, `batch` and `finish` are in the user's terms, and the rest in the learner's.

    The learner's data is in standard units, with any known states as one more column; `base` is its model.
    """

    is_custom = False  # Whether the coordinates are a user's own parameters, and not the model's.

    def __init__(
        self,
        obs: Any,
        lengths: Any,
        settings: Settings,
        restrict: Callable[[Batch], Batch] | None = None,
        template: HMM | None = None,
    ) -> None:
        self.settings, self.num_states = settings, settings.num_states
        self._given = (obs, lengths, restrict, template)
        template = settings.start or template
        obs, self.template = (obs, template) if template else template_for(obs, lengths, settings)
        given = (settings.covariates, settings.transition_covariates)
        self.whole_batch = engine.read(self.template, obs, lengths, *given)._replace(wants_jax=False)
        self.batch = restrict(self.whole_batch) if restrict else self.whole_batch
        if settings.stationary:
            self.template = self.template.evolve(dynamics=self.template.dynamics.started_stationary())
        self.frozen = Frozen.of(self.template, settings.frozen_names)
        self._check_options()

        windows = Windows.cut(self.batch, self._window_length())
        seen = self._count_seen(windows)
        self.num_observations = int(seen.sum())
        self._standardise(steps := windows.steps())
        self._require_identifiable(steps)
        self.state_names: tuple[str, ...] | None = None
        self._frozen_in_base = self.frozen
        if settings.labels is not None:
            self._attach_labels()
        if any(a.values is not b.values for a, b in zip(self.data.groups, self.batch.groups, strict=True)):
            windows = Windows.cut(self.data, windows.length)
        self.windows = windows._replace(seen=seen)
        self.distinct_rows = self._tabulate()

    @cached_property
    def theta(self) -> np.ndarray:
        """The coordinates of `base`."""
        return encode(self.base)

    def _window_length(self) -> int:
        usual = tuning.window_length(self.num_states)
        return min(usual, tuning.SHORT_WINDOW) if self.has_short_windows else usual

    @property
    def has_short_windows(self) -> bool:
        """Many short sequences are cut shorter, so that whatever their lengths they share one program."""
        batch = self.batch
        steps = sum(int(group.lengths.sum()) for group in batch.groups)
        is_short = batch.size >= tuning.MANY_SEQUENCES and batch.longest <= tuning.window_length(
            self.num_states
        )
        return is_short and steps <= tuning.SMALL_DATA and self.forgets and backend.on_cpu()

    @cached_property
    def forgets(self) -> bool:
        """Whether windows are safe: not if the chain has zeros, or goes by the step's number."""
        return not (self.template.dynamics.has_zeros() or self.template.dynamics.num_moves)

    def revised(self, settings: Settings) -> "Problem":
        """Return the problem of the same data under other settings."""
        obs, lengths, restrict, template = self._given
        return Problem(obs, lengths, settings, restrict, template)

    def _check_options(self) -> None:
        settings, template = self.settings, self.template
        if (
            settings.prior
            and settings.prior.emission
            and not any(f.takes_pseudo_counts for f in template.emission.by_column())
        ):
            raise ValueError(
                "the prior's `emission` adds counts to outcomes, which this family does not have"
            )
        if settings.method == "unrolled":
            template.require_constant_transition('method="unrolled"')
            template.dynamics.require_markov('method="unrolled"')
        if settings.stationary and template.dynamics.is_constant:
            template.dynamics.require_markov("a stationary start")
            moves = template.dynamics.matrix().on_host() > 0
            if (
                np.linalg.matrix_rank(moves / moves.sum(1, keepdims=True) - np.eye(len(moves)))
                < len(moves) - 1
            ):
                raise ValueError("the zeros in the start's transitions leave more than one stationary law")

    def _count_seen(self, windows: Windows) -> np.ndarray:
        if not windows.count:
            raise ValueError(NOTHING_TO_FIT)
        found = windows.run(_Inspect(), self.template.without_labels())
        if found.invalid.any():
            engine.total_log_likelihood(
                self.template, self.batch
            )  # It raises, naming the value and its place.
        if not found.by_row.any() and self.num_left_out:
            raise ValueError("there are no observations to fit: every one lacks a lag or a covariate")
        if not found.by_row.any():
            raise ValueError(NOTHING_TO_FIT)
        if self.num_states > max(windows.lengths.sum(), tuning.MANY_STATES):
            raise ValueError(
                f"num_states is {self.num_states:,}, but obs has only {windows.lengths.sum():,} steps"
            )
        return found.by_row

    def _standardise(self, steps: np.ndarray) -> None:
        emission, dynamics = self.template.emission, self.template.dynamics
        width, columns = math.prod(emission.step_shape), math.prod(emission.event_shape)
        of_emission = emission.units_of(steps[:, :width])
        of_transition = dynamics.units_of(steps[:, width : width + dynamics.regressors.width])
        self.units, of_step = (
            (of_emission, of_transition),
            Units.joined([of_emission, of_transition, of_transition]),
        )
        # What the change of units adds to a log-likelihood. A step that lacks a regressor counts as missing.
        is_seen = steps[:, :columns] == steps[:, :columns]
        is_seen &= (steps[:, columns:width] == steps[:, columns:width]).all(1, keepdims=True)
        self.unit_shift = -float(is_seen.sum(0) @ np.log(of_emission.scale[:columns]))
        groups = [g._replace(values=of_step.standardise(np.asarray(g.values))) for g in self.batch.groups]
        self.data = self.batch._replace(groups=groups)
        self.base = self.in_standard_units(self.template)

    def in_standard_units(self, model: HMM) -> HMM:
        with backend.eagerly():
            return _rescaled(part.on_host(model.without_labels()), *(u.inverse for u in self.units))

    def _require_identifiable(self, steps: np.ndarray) -> None:
        emission, dynamics = self.template.emission, self.template.dynamics
        width = math.prod(emission.step_shape)
        if emission.regressors.width and not self.frozen.emission:
            emission.require_identifiable(steps[:, :width])
        if dynamics.regressors.width and not self.frozen.transition:
            dynamics.require_identifiable(steps[:, width : width + dynamics.regressors.width])

    def _tabulate(self) -> np.ndarray | None:
        """Number the steps by their distinct rows, and return those, if that spares scoring most steps."""
        is_plain = not (self.base.emission.as_categorical() or self.base.dynamics.regressors.width)
        is_large = self.windows.size >= tuning.LEAST_STEPS_TO_TABULATE
        if not (is_plain and is_large and (found := repeats.distinct_rows(self.windows.values))):
            return None
        self.windows = self.windows._replace(codes=found[1])
        return found[0]

    @property
    def is_looked_up(self) -> bool:
        """Whether a step's likelihoods come from a table."""
        return self.distinct_rows is not None or self.base.emission.as_categorical() is not None

    def _attach_labels(self) -> None:
        columns = math.prod(self.base.emission.event_shape)
        self.data, self.state_names = labels.attach(
            self.data, self.settings.labels, self.num_states, columns, self.template.state_names
        )
        self.base = self.base.evolve(emission=self.with_labels(self.base.emission))
        self._frozen_in_base = self.frozen._replace(
            emission=frozenset(f"0.{n}" for n in self.frozen.emission)
        )

    def with_labels(self, emission: Emission) -> Emission:
        """Turn an emission of the user's columns into the learner's."""
        if self.settings.labels is None:
            return emission
        with backend.eagerly():
            return Product([emission, Categorical(np.eye(self.num_states))])

    def without_labels(self, emission: Any) -> Emission:
        return emission if self.settings.labels is None else emission.parts[0]

    @cached_property
    def sample(self) -> Windows:
        """As much of the data as the starts and the checks on the host look at."""
        return self.windows.subset(tuning.SAMPLE_NUMBERS // self.base.num_columns)

    @cached_property
    def sample_steps(self) -> np.ndarray:
        """The sample's steps end to end, `[steps, columns]`, with NaN for every gap."""
        steps = self.sample.steps().astype(np.float64)
        for column, family in zip(steps.T, self.base.emission.by_column(), strict=False):
            column[(column == MISSING) & family.is_discrete] = np.nan
        return steps

    def filled_steps(self, places: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return steps of the sample as `refitted` takes them: each gap has a random value of its column."""
        emission, steps = self.without_labels(self.base.emission), self.sample_steps
        own = np.arange(math.prod(self.base.emission.step_shape))
        own = np.delete(own, math.prod(emission.event_shape)) if self.settings.labels is not None else own
        x = steps[np.ix_(places, own)]
        for column, whole in zip(x.T, own, strict=True):
            if (gaps := np.isnan(column)).any():
                present = steps[~np.isnan(steps[:, whole]), whole]
                column[gaps] = rng.choice(present, gaps.sum()) if len(present) else 0
        return x.reshape(len(x), *emission.step_shape)

    @cached_property
    def is_counted(self) -> bool:
        """Whether every state is known, and nothing else is hidden, so that the fit is a count."""
        if self.settings.labels is None or not self.base.emission.has_m_step:
            return False
        known = self.windows.steps()[:, len(self.base.emission.by_column()) - 1]
        return not self.has_components and bool((known >= 0).all())

    @property
    def has_components(self) -> bool:
        return any("components" in family.options() for family in self.base.emission.by_column())

    @cached_property
    def by_gradient(self) -> bool:
        """Whether the fit goes by the gradient, because it was asked to or because EM cannot do it."""
        emission, method = self.base.emission, self.settings.method
        size = sum(map(np.size, jax.tree.leaves(self.roles.emission)))
        obstacle = None
        if not self.base.dynamics.can_maximise:
            obstacle = f"{type(self.base.dynamics).__name__} to define `maximise`"
        elif not emission.can_maximise_given(self._frozen_in_base.emission):
            obstacle = "this family's parameters to be frozen all together or not at all"
        elif not emission.has_m_step and (method == "stepwise" or size > tuning.MOST_FOR_NEWTON):
            obstacle = f"{type(self.template.emission).__name__} to define `statistics` and `maximise`"
        if obstacle and method in ("em", "stepwise"):
            raise ValueError(f'EM needs {obstacle}: use method="gradient"')
        return method == "gradient" or obstacle is not None

    def with_gradient(self) -> "Problem":
        """Return the problem with an E-step that gives the gradient."""
        if self.by_gradient or self.base.emission.statistics_give_gradient:
            return self
        other = copy.copy(self)
        other.by_gradient = True
        del other.space
        return other

    @property
    def verb(self) -> verbs.Expect:
        return verbs.Gradient() if self.by_gradient else verbs.Expect()

    @cached_property
    def space(self) -> Space:
        return Space.of(
            self.base, self._statistics(), self._frozen_in_base, self.settings.stationary, self.by_gradient
        )

    def _statistics(self) -> Statistics:
        """Return the shapes of what an E-step finds."""
        with backend.eagerly():
            return _statistics_of.eval_shape(self.by_gradient, self.base)

    @cached_property
    def priors(self) -> Priors:
        prior, d = self.settings.prior or Prior(), self.num_states
        of_chain, of_emission = tuning.smoothing(d, self.num_observations)
        families = self.base.emission.by_column()
        atoms = np.full((MOST_ATOMS, len(families)), np.nan)
        for index, family in enumerate(families):
            if not family.is_discrete:
                found = find_atoms(self.sample_steps[:, index], d)
                atoms[: len(found), index] = found
        each = prior.counts("transition", (d, d) if np.ndim(prior.transition) else ())
        return Priors(
            prior.counts("initial", (d,)) + of_chain / d,
            self.base.dynamics.pseudo_counts(each + of_chain / d, float(prior.counts("sticky", ()))),
            prior.counts("emission", ()),
            np.float64(of_emission),
            np.float64(tuning.VARIANCE_FLOOR),
            atoms,
        )

    @cached_property
    def roles(self) -> model.Unconstrained:
        with backend.eagerly():
            return model.roles(self.base)

    @cached_property
    def movable(self) -> np.ndarray:
        """Mark the coordinates that are neither frozen nor structural zeros."""
        movable = pack(self.roles, np) != Role.ZERO
        if self.frozen == Frozen():
            return movable
        with backend.eagerly():
            return movable & (pack(jax.jit(self._frozen_in_base.marks)(self.base), np) == 0)

    @cached_property
    def free(self) -> np.ndarray:
        """Mark a minimal set of coordinates: the parameters that the data has to determine."""
        return self._free_given(self.roles)

    def free_at(self, theta: np.ndarray) -> np.ndarray:
        """Mark a minimal set that suits a fitted model, whose likeliest outcomes are the references."""
        with backend.eagerly():
            return self._free_given(model.roles(self.space.decode(theta)))

    def _free_given(self, roles: model.Unconstrained) -> np.ndarray:
        free = self.movable & (pack(roles, np) == Role.FREE)
        by_part = self.space.parameters.unpack(free)
        by_part.initial[:] &= not self.settings.stationary
        idle = self.base.emission.of_columns(by_part.emission, self.is_constant)
        for leaf, is_idle in zip(*map(jax.tree.leaves, (by_part.emission, idle)), strict=True):
            leaf[...] &= ~is_idle
        return free

    @cached_property
    def is_constant(self) -> np.ndarray:
        """Mark the columns of the observations that never change, and so have nothing to learn from."""
        columns = len(self.base.emission.by_column())
        low, high = (f.reduce(self.sample_steps[:, :columns]) for f in (np.fmin, np.fmax))
        return (low == high) & (columns > 1)

    @cached_property
    def num_left_out(self) -> int:
        """How many steps have an observation, but count as missing for lack of a lag or a covariate."""
        emission = self.template.emission
        if not emission.regressors.width:
            return 0
        steps, columns = self.template.split(self.batch.steps())[0], math.prod(emission.event_shape)
        x, are_discrete = steps[:, :columns], [family.is_discrete for family in emission.by_column()]
        is_gap = np.isnan(x) | ((x == MISSING) & are_discrete)
        return int((~is_gap.all(1) & np.isnan(steps[:, columns:]).any(1)).sum())

    @property
    def has_regressors(self) -> bool:
        return bool(self.template.emission.regressors.width or self.template.dynamics.regressors.width)

    @property
    def num_parameters(self) -> int:
        return int(self.free.sum())

    @cached_property
    def lowest(self) -> np.ndarray:
        """The least value of each coordinate, such as a log-scale at the variance floor."""
        bounds = jax.tree.map(lambda leaf: np.full(leaf.shape, -np.inf), self.roles)
        of_emission = self.base.emission.lower_bounds(bounds.emission, self.priors.of_emission(Frozen()))
        return np.where(self.movable, pack(bounds.evolve(emission=of_emission), np), -np.inf)

    @property
    def margin(self) -> float:
        """The gap in log-likelihood under which two fits count as the same."""
        return tuning.SAME_FIT + tuning.SAME_FIT_PER_OBSERVATION * self.num_observations

    def visits(self, statistics: np.ndarray) -> np.ndarray:
        """Return the expected number of steps in each state."""
        found = self.space.statistics.unpack(statistics)
        return found.initial + self.base.dynamics.arrivals(found.transition)

    def in_users_dtype(self, theta: np.ndarray) -> HMM:
        """Return the learner's model at the precision of the final score, whose program it shares."""
        return part.stored(self.space.decode(theta))

    def finish(self, theta: np.ndarray, statistics: np.ndarray) -> HMM:
        """Return the model that the user gets: in their units, with their labels and frozen parts."""
        fitted = self._in_users_terms(theta, statistics, self.order_of_states(theta))
        fitted = self.frozen.restored(part.stored(fitted), self.template)
        fitted.emission.check()
        return fitted.evolve(state_names=self._all_state_names() or self.template.state_names)

    def reporter(self, theta: np.ndarray, statistics: np.ndarray) -> Reporter:
        """Return what a summary needs in order to follow the estimates around a fitted point."""
        order = self.order_of_states(theta)
        free = self.space.parameters.unpack(self.free)
        # A frozen part may be far larger than a summary, as a known matrix for each step is.
        left_out = {
            name: part.Part()
            for name, marks in (
                ("dynamics", pack(free.transition, np)),
                ("emission", pack(free.emission, np)),
            )
            if len(marks) > _MOST_FIXED_ROWS and not marks.any()
        }
        return Reporter(
            lambda near: self._in_users_terms(near, statistics, order).evolve(**left_out), HMM.estimates
        )

    def _in_users_terms(self, theta: np.ndarray, statistics: np.ndarray, order: np.ndarray | None) -> HMM:
        fitted = self._with_users_labels(theta)
        if any(family.alphabet and family.alphabet.unknown for family in fitted.emission.by_column()):
            steps = self.template.split(self.batch.steps())[0]
            fitted = fitted.evolve(emission=fitted.emission.allowing_unseen(steps, self.visits(statistics)))
        with backend.eagerly():
            return _rescaled(fitted if order is None else fitted.permuted(order), *self.units)

    def _with_users_labels(self, theta: np.ndarray) -> HMM:
        fitted = self.space.decode(theta)
        leaves = jax.tree.leaves(self.without_labels(fitted.emission))
        return fitted.evolve(emission=jax.tree.unflatten(jax.tree.structure(self.template.emission), leaves))

    def _all_state_names(self) -> tuple[str, ...] | None:
        """The labels' names, and then numbers for any states that no label names."""
        if (names := self.state_names) is None:
            return None
        numbers = (str(number) for number in itertools.count(len(names)) if str(number) not in names)
        return (*names, *itertools.islice(numbers, self.num_states - len(names)))

    def order_of_states(self, theta: np.ndarray) -> np.ndarray | None:
        """Return the order in which to give the states, unless the user or the structure has set one."""
        prior, rng = self.settings.prior or Prior(), np.random.default_rng(0)
        is_ordered = self.settings.start is not None or self.settings.labels is not None
        is_ordered |= any(np.ndim(counts) for counts in (prior.initial, prior.transition))
        if is_ordered or not self.base.dynamics.is_exchangeable:
            return None
        steps = self.filled_steps(rng.integers(len(self.sample_steps), size=1024), rng)
        with backend.eagerly():
            keys = self._with_users_labels(theta).emission.sort_keys(steps)
        # Rounding passes over a column in which the states differ only by noise.
        return np.lexsort(np.round(keys[::-1], 7)) if keys else None


def _rescaled(model: HMM, of_emission: Units, of_transition: Units) -> HMM:
    return model.evolve(
        emission=model.emission.rescaled(of_emission), dynamics=model.dynamics.rescaled(of_transition)
    )


def _shapes_of_statistics(by_gradient: bool, model: HMM) -> Statistics:
    shape = (model.num_columns,) if model.dynamics.regressors.width else model.emission.step_shape
    rows = Rows(jnp.zeros((1, 1, *shape)), jnp.ones(1, jnp.int32))
    emission, x = model.emission, model.emission.clean(model.split(rows.values)[0], rows.lengths)[0][0]
    of_emission = emission if by_gradient else emission.statistics(x, model.initial[None])
    return Statistics(model.initial, model.dynamics.empty_statistics(), of_emission)


_statistics_of = jax.jit(_shapes_of_statistics, static_argnums=0)


@dataclass(frozen=True)
class _Inspect:
    """Find the windows with a value outside the support, and count each window's observations."""

    def effort(self, parameters: object) -> Effort:
        return Effort.SOME

    def __call__(self, model: HMM, rows: Rows) -> Result:
        x, is_wrong = model.emission.clean(model.split(rows.values)[0], rows.lengths)
        return Result(by_row=model.emission.observed(x).sum(1), invalid=is_wrong.any(1))
