"""What a fit returns, and the judgement of how it ended."""

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hmmfix import backend, engine, tables
from hmmfix.compiling import Effort, small_jit
from hmmfix.description import tables_of
from hmmfix.emissions import Emission
from hmmfix.engine.tile import Result, Rows
from hmmfix.learn import tuning
from hmmfix.learn.baum_welch import em_iteration
from hmmfix.learn.checkpoint import Record
from hmmfix.learn.coordinates import encode
from hmmfix.learn.custom import declared
from hmmfix.learn.objectives import Exact
from hmmfix.learn.problem import Problem
from hmmfix.learn.runner import Run
from hmmfix.learn.starts import assembled
from hmmfix.learn.uncertainty import separation
from hmmfix.learn.uncertainty.standard_errors import Uncertainty
from hmmfix.learn.uncertainty.summary import Summary, describe_flat
from hmmfix.model import HMM
from hmmfix.part import Limits
from hmmfix.probabilities import Role
from hmmfix.tables import counted


@dataclass(frozen=True, repr=False)
class Fit:
    """A fitted model, and how the fit ended. `log_likelihood` is exact, total, and without any prior.

    `converged` says whether the optimiser came to rest. `status` is the first that applies of "interrupted",
    "collapsed", "separated", "unused state", "no better than one state", "flat", "stopped early", "out of
    iterations", "starts disagreed" and "converged". If it is "separated", `message` names the state and its
    covariates. A regression or a custom fit is "flat" if the data does not determine the estimates that
    `message` names.

    `params` holds a custom fit's parameters. After an unrolled fit, `layered_model` is what the layers alone
    reached, and `layered_gap` is how many nats its exact log-likelihood lies under `log_likelihood`.
    A cloned fit takes a fixed number of updates, and is then "completed".
    """

    model: HMM
    log_likelihood: float
    converged: bool
    status: str
    family: str
    method: str
    starts: int
    starts_agreed: int
    num_observations: int
    num_parameters: int
    history: tuple[Record, ...]
    state_names: tuple[str, ...] | None = None
    layered_model: HMM | None = None
    layered_gap: float | None = None
    message: str | None = None
    num_left_out: int = 0  # The observations that count as missing for lack of a lag or a covariate.
    params: PyTree = field(default=None, compare=False)
    _uncertainty: Uncertainty | None = field(default=None, compare=False)

    def summary(self, level: float = 0.95) -> Summary:
        """Return the estimates in natural units, with standard errors and intervals at this level."""
        if self._uncertainty is None:
            raise ValueError(
                "only a fit that hmmfix made has a summary, and a cloned one has too many parameters"
            )
        return self._uncertainty.summary(level, self._heading())

    def __repr__(self) -> str:
        return tables.as_text(self._page())

    def _repr_html_(self) -> str:
        return tables.as_html(self._page())

    def _page(self) -> tables.Page:
        search = f"{self.starts_agreed} of {counted(self.starts, 'start')} reached it, by {self.method}"
        if self.params is None:
            shown = self.model.page()[1:]
        else:
            shown = tables_of(declared.as_estimates(self.params), [], -1)
        return [f"{self._heading()}\n{search}", *shown]

    def _heading(self) -> str:
        states, seen = counted(self.model.num_states, "state"), counted(self.num_observations, "observation")
        seen += f" ({self.num_left_out:,} left out for lack of a lag or covariate)" * bool(self.num_left_out)
        return (
            f"{states}, {self.family}, {seen}: {self.status}\n"
            f"log-likelihood {self.log_likelihood:,.3f}, {counted(self.num_parameters, 'parameter')}, "
            f"AIC {self.aic:,.1f}, BIC {self.bic:,.1f}"
        ) + (f"\n{self.message}" if self.message else "")

    @property
    def aic(self) -> float:
        return 2 * self.num_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.num_parameters * math.log(self.num_observations) - 2 * self.log_likelihood


def conclude(run: Run, exact: Exact, method: str) -> Fit:
    problem, state, last = run.problem, run.state, run.candidates.leaders()
    best = state.best_held_out or last
    is_early = not np.array_equal(best.theta, last.theta)
    model = problem.finish(best.theta[0], best.statistics[0])
    log_likelihood = _score(exact, model)
    converged = bool(last.converged[0]) and not is_early and not run.was_interrupted
    is_sound, uncertainty = not (run.was_interrupted or best.collapses[0]), Uncertainty(problem, best)
    message = separation.describe(problem, best) if is_sound and not problem.is_custom else None
    if run.was_interrupted:
        status = "interrupted"
    elif best.collapses[0]:
        status = "collapsed"
    elif message:
        status, converged = "separated", False
        warnings.warn(message, stacklevel=4)
    elif not problem.is_custom and problem.visits(last.statistics[0]).min() < 0.5:
        status = "unused state"
    elif not problem.is_custom and _is_no_better_than_one_state(exact, log_likelihood):
        status = "no better than one state"
    elif converged and may_be_flat(problem) and (flat := uncertainty.findings.flat):
        status, converged, message = "flat", False, " ".join(map(describe_flat, flat))
        warnings.warn(message, stacklevel=4 - problem.is_custom)
    elif is_early or (state.setbacks and not converged):
        status = "stopped early"
    elif not converged:
        status = "out of iterations"
    else:
        # Only EM's race runs several starts to rest, so only there can they be seen to differ.
        status = "starts disagreed" if method == "em" and state.agreed == 1 < state.starts else "converged"

    layered = state.layered or (last if method == "unrolled" else None)
    layered_model, gap = None, None
    if layered is not None:
        layered_model = problem.finish(layered.theta[0], layered.statistics[0])
        gap = log_likelihood - _score(exact, layered_model)
    return Fit(
        model=model,
        log_likelihood=log_likelihood,
        converged=converged,
        status=status,
        family=model.emission.fit_name(),
        method=method,
        starts=state.starts,
        starts_agreed=state.agreed,
        num_observations=problem.num_observations,
        num_parameters=problem.num_parameters,
        history=state.history,
        state_names=problem.state_names,
        layered_model=layered_model,
        layered_gap=gap,
        message=message,
        num_left_out=problem.num_left_out,
        _uncertainty=uncertainty,
    )


def _score(exact: Exact, model: HMM) -> float:
    """Return the log-likelihood of the model as the user gets it."""
    problem = exact.problem
    # The verb would compile a program for each shape of many short sequences.
    if problem.has_short_windows and not problem.is_custom and problem.settings.labels is None:
        found = exact.score(encode(problem.in_standard_units(model)))
        if found is not None:
            return found + problem.unit_shift
    return engine.total_log_likelihood(model, problem.batch)


def may_be_flat(problem: Problem) -> bool:
    """Tell whether to look for flat directions now. In other models, the statuses before it catch them."""
    return problem.is_custom or (problem.has_regressors and problem.num_parameters <= tuning.MOST_TO_CHECK)


@dataclass(frozen=True)
class _Pooled:
    """The E-step of a single state, which needs no recursion."""

    columns: int

    def effort(self, parameters: object) -> Effort:
        return Effort.SOME

    def __call__(self, emission: Emission, rows: Rows) -> Result:
        values = rows.values.reshape(*rows.values.shape[:2], -1)[..., : self.columns]
        x = jax.lax.collapse(
            emission.clean(values.reshape(values.shape[:2] + emission.step_shape), rows.lengths)[0], 0, 2
        )
        return Result(totals=(emission.scorer()(x).sum(), emission.statistics(x, jnp.ones((len(x), 1)))))


@small_jit
def _maximise(emission: Emission, statistics: PyTree) -> Emission:
    return emission.maximise(statistics, Limits(variance_floor=tuning.VARIANCE_FLOOR))


def _pooled(problem: Problem, single: Emission) -> Iterator[float]:
    """Yield the log-likelihoods of EM on one state."""
    while True:
        total, statistics = problem.windows.run(_Pooled(math.prod(single.step_shape)), single).totals
        yield total
        single = _maximise(single, statistics)


def _can_copy(exact: Exact) -> bool:
    """Tell whether states that begin alike stay alike under the fit's own EM, and that pays."""
    problem = exact.problem
    is_even = problem.base.dynamics.is_exchangeable and problem.settings.prior is None
    is_even &= problem.settings.start is None and not (problem.by_gradient or problem.has_components)
    return is_even and (exact.spares_compiling or (problem.has_regressors and problem.num_states <= 4))


def _in_copies(exact: Exact, x: np.ndarray) -> Iterator[float]:
    """`_pooled` with a copy of the state for each of the fit's, which compiles nothing more."""
    problem, d = exact.problem, exact.problem.num_states
    copies = problem.base.emission.refitted(x, np.full((len(x), d), 1 / d))
    candidates = exact.begin(assembled(problem, np.ones(d), np.ones((d, d)), copies)[None])
    while True:
        yield candidates.log_likelihood[0]
        candidates = em_iteration(exact, candidates)


def _is_no_better_than_one_state(exact: Exact, log_likelihood: float) -> bool:
    """Tell whether the gain over one state is within what the extra parameters win by chance."""
    problem = exact.problem
    emission, settings, rng = problem.base.emission, problem.settings, np.random.default_rng(0)
    if (
        settings.labels is not None
        or settings.frozen_names
        or problem.num_states == 1
        or not emission.has_starts
    ):
        return False
    with backend.eagerly():
        x = problem.filled_steps(rng.integers(len(problem.sample_steps), size=tuning.START_STEPS), rng)
        single, total = emission.refitted(x, np.ones((len(x), 1))), -np.inf
        roles = single.roles()
        idle = single.of_columns(roles, problem.is_constant)
        climb = _in_copies(exact, x) if _can_copy(exact) else _pooled(problem, single)
        for found in itertools.islice(climb, 50):
            earlier, total = total, found
            if not total > earlier + problem.margin:
                break
    counted = jax.tree.map(lambda role, is_idle: ((role == Role.FREE) & ~is_idle).sum(), roles, idle)
    extra = problem.num_parameters - sum(jax.tree.leaves(counted))
    gain = log_likelihood - problem.unit_shift - max(total, earlier)
    return math.isfinite(gain) and gain < extra * min(2, math.log(problem.num_observations) / 2)
