"""`fit_custom`: fit any function from a user's parameters to a model, for tied and constrained models."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hmmfix import backend, part
from hmmfix.compiling import small_jit
from hmmfix.learn import tuning
from hmmfix.learn.baum_welch import baum_welch, verify
from hmmfix.learn.budget import Budget
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import Packing, Space, pack
from hmmfix.learn.custom import bfgs, declared
from hmmfix.learn.objectives import Exact, Expected
from hmmfix.learn.problem import Priors, Problem, Reporter
from hmmfix.learn.result import Fit, conclude
from hmmfix.learn.runner import Run
from hmmfix.learn.search import race
from hmmfix.learn.settings import Settings
from hmmfix.learn.uncertainty.information import Surface
from hmmfix.model import HMM
from hmmfix.part import Units
from hmmfix.probabilities import Probabilities, Role

# Each start keeps a square matrix of this size.
MOST_PARAMETERS = 500


def fit_custom(
    build: Callable[[PyTree], HMM],
    params: PyTree,
    obs: Any,
    lengths: Any = None,
    *,
    covariates: Any = None,
    transition_covariates: Any = None,
    stationary: bool = False,
    starts: int | None = None,
    seed: int = 0,
    max_iterations: int | None = None,
    tolerance: float = 1e-8,
    progress: Callable[[str, int, int], object] | None = None,
) -> Fit:
    """Find the parameters for which `build(params)` is likeliest, from many starts around a first guess.

    The result's `params` holds them, and its `summary()` lists them by name. Other arguments are `fit`'s.

    Args:
        build: A function that JAX can trace, from the parameters as plain arrays to an `HMM`. Any lags are
            those of that model's emission.
        params: The first guess: a pytree, such as a dict, of numbers and arrays. Wrap those that have a
            range in `Positive`, `Probability` or `Simplex`. Of equally good fits, such as those that differ
            in the order of their states, the one nearest to the guess is returned.
        stationary: Whether to replace the model's initial law with its chain's stationary law.
    """
    options = dict(locals())
    del options["build"], options["params"], options["obs"], options["lengths"]
    problem = _CustomProblem(build, declared.declare(params), obs, lengths, options)
    run, budget = Run(problem), Budget(problem)
    search = _Search(run, budget)
    run.execute(search.loops)
    return replace(
        conclude(run, budget.whole, "gradient"), params=problem.built(run.candidates.leaders().theta[0])[0]
    )


def _is_table(node: object) -> bool:
    return isinstance(node, Probabilities)


@dataclass(frozen=True)
class _Builder:
    """The user's function as a fit calls it. It keys compiled code."""

    function: Callable[[PyTree], HMM]
    stationary: bool
    # A digest of what it returned, since the arrays that it closes over may have changed since the last fit.
    behaviour: bytes = b""

    def as_given(self, params: PyTree) -> HMM:
        model = self.function(declared.values(params))
        if not isinstance(model, HMM):
            raise ValueError(f"build must return an hmmfix.HMM, not {type(model).__name__}")
        return model.evolve(dynamics=model.dynamics.started_stationary()) if self.stationary else model

    def __call__(self, params: PyTree) -> HMM:
        def spoiled_if_negative(node: PyTree) -> PyTree:
            """A likelihood under negative probabilities may be finite, and higher than any real one."""
            if not _is_table(node):
                return node
            return node._replace(values=jnp.where(node.values < 0, jnp.nan, node.values))

        return jax.tree.map(spoiled_if_negative, self.as_given(params).without_labels(), is_leaf=_is_table)


class _CustomProblem(Problem):
    """A problem whose coordinates are the user's parameters. Its data stays in the user's units."""

    is_custom = True
    by_gradient = True

    def __init__(
        self, build: Callable[[PyTree], HMM], guess: PyTree, obs: Any, lengths: Any, options: dict[str, Any]
    ) -> None:
        self.packing, self.theta = Packing.of(guess), pack(guess, np)
        if not 0 < len(self.theta) <= MOST_PARAMETERS:
            raise ValueError(
                f"params holds {len(self.theta):,} numbers, but fit_custom takes 1 to {MOST_PARAMETERS}: "
                "for more, give the gradient of hf.log_likelihood to an optax optimiser"
            )
        self.movable, self.lowest = self._roles(self.theta) != Role.ZERO, np.full(len(self.theta), -np.inf)
        self.free = self.free_at(self.theta)
        builder = _Builder(build, options["stationary"])

        def both(theta: jax.Array) -> tuple[PyTree, HMM]:
            params = self.packing.unpack(theta)
            model = builder.as_given(params)
            if builder.stationary:
                model = model.evolve(initial_law=Probabilities.plain(model.dynamics.stationary_law()))
            return declared.values(params), model

        self._both = small_jit(both)
        template = self.finish(self.theta)
        nearby = self.built(self.theta + self.movable * np.sin(1 + np.arange(len(self.theta))) / 100)[1]
        leaves, structure = jax.tree.flatten(nearby)
        digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves) + str(structure).encode())
        self.builder = replace(builder, behaviour=digest.digest())
        settings = Settings(template.num_states, method="gradient", **options)
        super().__init__(obs, lengths, settings, template=template)

    def built(self, theta: np.ndarray) -> tuple[PyTree, HMM]:
        """Return the user's parameters and their model, in float64 on the host."""
        with backend.eagerly():
            return jax.device_get(self._both(theta))

    def finish(self, theta: np.ndarray, statistics: np.ndarray | None = None) -> HMM:
        """Return the model, with the checks that its constructors could not make while they were traced."""
        model = self.built(theta)[1]
        try:
            for path, node in jax.tree.leaves_with_path(model, _is_table):
                name = {"initial_law": "initial", "dynamics": "transition"}.get(path[0].name, path[0].name)
                if not np.isfinite(node.values if _is_table(node) else node).all():
                    raise ValueError(f"its {name} holds a number that is not finite")
                if _is_table(node):
                    Probabilities.of(name, node.values)
            model = part.stored(model)
            model.emission.check()
        except ValueError as error:
            raise ValueError(
                f"build gave no valid model: {error}. Positive, Probability and Simplex declare ranges"
            ) from None
        return model

    def reporter(self, theta: np.ndarray, statistics: np.ndarray) -> Reporter:
        return Reporter(self.packing.unpack, declared.estimates)

    def _roles(self, theta: np.ndarray) -> np.ndarray:
        return pack([node.roles() for node in declared.nodes(self.packing.unpack(theta))], np)

    def free_at(self, theta: np.ndarray) -> np.ndarray:
        return self._roles(theta) == Role.FREE

    def _window_length(self) -> int:
        """Short sequences stay whole, which spares each step of the optimiser a second pass."""
        longest = self.batch.longest
        return longest + -longest % 16 if 0 < longest <= tuning.LONGEST_WHOLE else tuning.window_length(1)

    def _standardise(self, steps: np.ndarray) -> None:
        self.data, self.unit_shift = self.batch, 0.0
        self.base = part.on_host(self.template.without_labels())

    def _require_identifiable(self, steps: np.ndarray) -> None:
        """Ties among the user's parameters may determine what free coefficients would not."""

    @cached_property
    def space(self) -> Space:
        return Space(
            self.packing,
            Packing.of(self._statistics()),
            self.frozen,
            self.builder.stationary,
            True,
            self.builder,
        )

    @cached_property
    def _spreads(self) -> Units:
        return Units.of(self.sample_steps[:, : len(self.is_constant)])

    @cached_property
    def priors(self) -> Priors:
        """No smoothing, and a variance floor in the data's own units, which only marks collapses."""
        shift, scale = self._spreads
        floor = tuning.VARIANCE_FLOOR * np.min(scale**2 / (1 + (abs(shift) + scale) ** 2))
        of_chain = self.base.dynamics.pseudo_counts(np.zeros(()), 0.0)
        return Priors(transition=of_chain, variance_floor=floor, atoms=super().priors.atoms)

    @cached_property
    def widest_scales(self) -> np.ndarray:
        """Bound each coordinate's scale, since the likelihood may be nearly flat in it at a poor guess."""
        # A positive parameter of the emission may be off by as much as the data's units are.
        of_logarithm = tuning.WIDEST_LOGIT + 1.5 * abs(np.log(self._spreads.scale)).max()
        by_kind = {declared.Declared: np.inf, declared.Positive: of_logarithm}
        nodes = declared.nodes(self.packing.unpack(self.theta))
        widest = pack([np.full(n.free.shape, by_kind.get(type(n), tuning.WIDEST_LOGIT)) for n in nodes], np)
        emission = pack(self.built(self.theta)[1].emission, np)
        for at in np.flatnonzero(widest > tuning.WIDEST_LOGIT):
            moved = self.theta + (np.arange(len(self.theta)) == at) * (1 + abs(self.theta)) / 100
            if (pack(self.built(moved)[1].emission, np) == emission).all():
                widest[at] = tuning.WIDEST_LOGIT
        return widest


class _Hasty(Exact):
    """It scores NaN for a model that underflows, rather than compile the careful strategies for it."""

    def expect_all(self, thetas: np.ndarray, messages: np.ndarray) -> Expected:
        if self.is_uncut:
            return super().expect_all(thetas, messages)
        return self.expect(thetas, messages, np.arange(self.windows.count))


class _Search:
    """Improve the guess, race starts that are scattered around it, and polish the best."""

    def __init__(self, run: Run, budget: Budget) -> None:
        assert isinstance(run.problem, _CustomProblem)
        self.run, self.budget, self.problem = run, budget, run.problem
        self.scales, self.subset, self.whole = np.ones(0), budget.subset, budget.whole
        # In a chain without zeros, only a wild model underflows. The guess itself may be one.
        hasty = [_Hasty(**vars(exact)) for exact in (self.subset, self.whole)]
        if not self.whole.semiring.guarded and np.isfinite(
            hasty[1].begin(self.problem.theta[None]).objective
        ):
            self.subset, self.whole = hasty

    def cycle(self, exact: Exact, candidates: Candidates) -> Candidates:
        return bfgs.cycle(exact, candidates, self.scales)

    def loops(self) -> None:
        run, budget, subset, whole = self.run, self.budget, self.subset, self.whole
        for _ in run.steps("start", 1):
            run.record(self._begin(subset, self.problem.theta[None]))
        if budget.num_starts > 1:
            baum_welch(run, "start", subset, tuning.PASSES_A_START, self.cycle)
            for _, rng in run.steps("start", 1):
                run.record(self._scattered(run.candidates.theta[0], rng))
            race(run, "search", subset, 2 * budget.race_passes, advance=self.cycle)
        for _ in run.steps("polish", 1):
            run.record(self._begin(whole, self._nearest_of_the_best(run.candidates)[None]))
        baum_welch(run, "polish", whole, budget.polish_passes, self.cycle)
        verify(run, "polish", whole, budget.polish_passes, self.cycle)

    def _begin(self, exact: Exact, thetas: np.ndarray) -> Candidates:
        """Evaluate candidates, and take the parameters' scales from the curvature at the first."""
        problem, candidates = self.problem, exact.begin(thetas)
        if not np.isfinite(candidates.objective[0]):
            raise ValueError(
                "the first guess has no finite likelihood and gradient: the observations are impossible "
                "under its model, or the derivatives of build are NaN there"
            )
        moving, curvature = np.flatnonzero(problem.movable), np.zeros(thetas.shape[1])
        curvature[moving] = abs(Surface(exact, candidates.take([0]), moving).information().matrix.diagonal())
        scales = np.sqrt(
            exact.windows.seen.sum() / np.where(curvature > 0, curvature, exact.windows.seen.sum())
        )
        self.scales = np.minimum(scales, problem.widest_scales) * problem.movable
        return candidates

    def _scattered(self, improved: np.ndarray, rng: np.random.Generator) -> Candidates:
        """Return the improved guess, and starts at varied distances from it and from the guess itself."""
        count, subset = self.budget.num_starts, self.subset
        self._begin(subset, improved[None])
        centres = np.where(np.arange(count)[:, None] % 2, self.problem.theta, improved)
        distances = rng.uniform(*tuning.SCATTER, (count, 1)) * (np.arange(count) > 0)[:, None]
        with np.errstate(invalid="ignore"):
            return bfgs.prepared(
                subset.begin(centres + distances * self.scales * rng.normal(size=centres.shape))
            )

    def _nearest_of_the_best(self, candidates: Candidates) -> np.ndarray:
        best = candidates.leaders()
        is_level = (candidates.objective >= best.objective - tuning.SAME_FIT / 10) & (
            candidates.collapses == best.collapses
        )
        thetas = candidates.theta[is_level]
        away = np.minimum(abs(thetas - self.problem.theta) / np.where(self.scales > 0, self.scales, 1), 3)
        return thetas[(away**2).sum(1).argmin()]
