"""`fit`: start from many guesses, search among them, and polish the best."""

import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from hmmfix import engine
from hmmfix.alphabet import Alphabet
from hmmfix.data.batch import Batch
from hmmfix.emissions.naming import Asked
from hmmfix.learn import tuning
from hmmfix.learn.baum_welch import baum_welch, verify
from hmmfix.learn.budget import Budget
from hmmfix.learn.cloned.text import Text
from hmmfix.learn.durations import fit_durations
from hmmfix.learn.objectives import Exact
from hmmfix.learn.problem import Problem
from hmmfix.learn.progress import reporting_steadily
from hmmfix.learn.result import Fit, conclude, may_be_flat
from hmmfix.learn.runner import Run
from hmmfix.learn.search import race_in_waves, split_and_merge
from hmmfix.learn.settings import Prior, Settings
from hmmfix.learn.starts import varied_starts
from hmmfix.learn.stochastic import stepwise_em
from hmmfix.model import HMM
from hmmfix.storage import PathLike

if TYPE_CHECKING:
    import optax


def fit(
    obs: Any,
    num_states: int,
    lengths: Any = None,
    emission: Asked = "auto",
    method: str = "auto",
    seed: int = 0,
    *,
    covariates: Any = None,
    lags: int | None = None,
    offset: str | int | None = None,
    shared: Collection[str] = (),
    transition_covariates: Any = None,
    structure: str | None = None,
    durations: str | None = None,
    start: HMM | None = None,
    starts: int | None = None,
    frozen: Collection[str] = (),
    stationary: bool = False,
    prior: Prior | None = None,
    labels: Any = None,
    validation: Any = None,
    validation_covariates: Any = None,
    validation_transition_covariates: Any = None,
    alphabet: Alphabet | Iterable[str] | None = None,
    unknown: str | None = None,
    components: int | None = None,
    trials: int | None = None,
    layers: int | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    polish: bool = True,
    max_iterations: int | None = None,
    tolerance: float = 1e-8,
    checkpoint: PathLike | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Fit:
    """Fit a model by maximum likelihood, from many varied starts. The same seed gives the same model.

    Args:
        obs: One sequence, a padded batch with `lengths`, or a list of sequences. A 2-D array of reals
            is one sequence of vectors.
        emission: A family's name, such as "categorical", "gaussian", "poisson" or "gamma", or a class with
            `log_prob` and `from_weights`; a list or dict of these, one a column; or "auto".
        method: "em", "stepwise" (EM on mini-batches), "gradient", "unrolled" (the gradient through
            layers of N), or "auto", which picks one of the first two by size.
        covariates: What the emissions depend on beside the state: like `obs` with one more axis, or a frame.
        lags: How many past observations they depend on.
        offset: The name or number of a covariate whose slope is fixed at 1, such as a log-exposure.
        shared: What all states of a regression have in common: "intercept", a covariate's name, "lag1",
            "lags", "covariates", or "spread" (the variance, or the negative binomial's size).
        transition_covariates: What the transitions depend on. Row t drives the move into step t.
        structure: The kind of transition: "dense" (the default), "banded", "left-to-right", or
            "cloned", for text with thousands of states.
        durations: The law of how long a visit to a state lasts: "negative-binomial" or "free". By default
            it is geometric, as in any Markov chain.
        start: The one model to begin from. It sets the family and the order of states; its zeros stay.
        starts: How many starts to try. By default, as many as a fixed amount of work allows.
        frozen: Parts of `start` to keep: "initial", "transition", "emission", or a parameter by name.
        stationary: Whether to tie the initial law to the chain's stationary law.
        prior: Dirichlet and sticky priors.
        labels: The states where they are known, as numbers or names, shaped like `obs`; -1 or None elsewhere.
        validation: Held-out observations. The model that scores best on them along the way is returned.
        validation_covariates: Their `covariates`, if the model takes any.
        validation_transition_covariates: Their `transition_covariates`, likewise.
        alphabet: The symbols' labels in order; by default, those in `obs`, sorted.
        unknown: A label that stands for any outside the alphabet, which are otherwise an error.
        components: The number of Gaussians in each state of a mixture; by default 2.
        trials: The number of trials of a binomial. If it varies, pass two columns: successes and failures.
        layers: The number of layers that "unrolled" differentiates through; by default 8.
        optimizer: An optax optimiser, for "gradient" and "unrolled".
        polish: Whether the best model is then run to convergence on the exact likelihood of all the data.
        max_iterations: The most updates of any one start in a phase.
        tolerance: The gain, in nats an observation, under which a fit has converged.
        checkpoint: A file in which the fit is kept as it goes, and from which it resumes.
        progress: Called with a description, the work done, and the most work there can be; at least every
            few seconds, so during a long step from another thread.
    """
    options = dict(locals())
    del options["obs"], options["lengths"]
    with reporting_steadily(Settings(**options)) as settings:
        return solve(prepare(obs, lengths, settings))


def prepare(
    obs: Any, lengths: Any, settings: Settings, restrict: Callable[[Batch], Batch] | None = None
) -> Problem | Text:
    """Read and check what a fit is given."""
    if not settings.finds_clones:
        return Problem(obs, lengths, settings, restrict)
    return Text(obs, lengths, settings, restrict)


def solve(problem: Problem | Text, stop: threading.Event | None = None) -> Fit:
    if isinstance(problem, Text):
        from hmmfix.learn.cloned.running import fit_cloned  # A small fit would feel SciPy's import.

        return fit_cloned(problem)
    if problem.settings.adds_durations:
        return fit_durations(problem, lambda stage: solve(stage, stop))
    run, budget = Run(problem, stop), Budget(problem)

    def loops() -> None:
        _start(run, budget)
        _SEARCHES[budget.method](run, budget)
        if problem.settings.polish:
            _polish(run, budget)

    with ThreadPoolExecutor(1) as aside:
        if jax.default_backend() == "cpu" and not budget.has_many_states:
            aside.submit(_compile_ahead, budget.whole, problem.theta)
        run.execute(loops)
    return conclude(run, budget.whole, budget.method)


def _compile_ahead(exact: Exact, theta: np.ndarray) -> None:
    """Compile a fit's other programs while it compiles its E-step. It meets any error in them itself."""
    problem = exact.problem
    rows = theta[None], np.ones((1, problem.space.statistics.size))
    exact.update(*rows)
    problem.space.decode(theta)
    if problem.windows.size <= tuning.BRIEF_FIT and not problem.has_short_windows:
        engine.total_log_likelihood(problem.template, problem.batch)
    if may_be_flat(problem) and problem.base.emission.statistics_give_gradient:
        exact.gradient(*rows)


def _start(run: Run, budget: Budget) -> None:
    for _, rng in run.steps("start", 1):
        thetas = varied_starts(run.problem, budget.waves[0], rng) if run.inherited is None else run.inherited
        candidates = budget.first_objective.begin(thetas)
        if not np.isfinite(candidates.objective).any():
            raise ValueError(
                "no start has a finite likelihood and gradient: the observations are impossible under it, "
                "given its zeros and any labels, or the family's derivatives are NaN"
            )
        run.record(candidates)


def _search_by_em(run: Run, budget: Budget) -> None:
    if budget.searches:
        race_in_waves(run, "search", budget.subset, budget.race_passes, budget.waves[1:])
        split_and_merge(
            run, "search", budget.subset, budget.variant_passes(budget.subset), tuning.GENERATIONS
        )
    elif not run.settings.polish:
        baum_welch(run, "search", budget.subset, budget.polish_passes)
    if budget.subset is not budget.whole and run.settings.polish:
        _carry(run, "polish", budget.whole)
        baum_welch(run, "polish", budget.whole, tuning.PASSES_A_START // 3)
        split_and_merge(run, "polish", budget.whole, budget.variant_passes(budget.whole), 2)


def _search_stepwise(run: Run, budget: Budget) -> None:
    stepwise_em(run, "stepwise", budget.whole, budget.growing_batches())
    _carry(run, "stepwise", budget.whole)
    if run.settings.polish:
        split_and_merge(run, "polish", budget.whole, budget.variant_passes(budget.whole), tuning.GENERATIONS)


def _search_by_gradient(run: Run, budget: Budget) -> None:
    from hmmfix.learn.descent import descend  # Importing optax takes as long as a small fit.

    steps = max(tuning.MINI_BATCH, budget.whole.tile_size * run.problem.windows.length)
    descend(run, "gradient", budget.whole, budget.even_batches(steps))
    _carry(run, "gradient", budget.whole)


def _search_through_layers(run: Run, budget: Budget) -> None:
    from hmmfix.learn.descent import descend

    _carry(run, "start", budget.glimpse, budget.num_unrolled)
    descend(run, "unrolled", budget.unrolled, budget.even_batches(tuning.MINI_BATCH // 4))
    for _ in run.steps("exact" if run.settings.polish else "", 1):
        run.record(budget.whole.begin(run.candidates.leaders().theta), is_layered=True)


_SEARCHES = {
    "em": _search_by_em,
    "stepwise": _search_stepwise,
    "gradient": _search_by_gradient,
    "unrolled": _search_through_layers,
}


def _polish(run: Run, budget: Budget) -> None:
    phase = "exact" if budget.method == "unrolled" else "polish"
    if run.problem.by_gradient:
        from hmmfix.learn.descent import quasi_newton

        quasi_newton(run, phase, budget.whole, budget.polish_passes)
    else:
        baum_welch(run, phase, budget.whole, budget.polish_passes)
        verify(run, phase, budget.whole, budget.polish_passes)


def _carry(run: Run, phase: str, exact: Exact, count: int = 1) -> None:
    """Take the best candidates on to another objective."""
    for _ in run.steps(phase, 1):
        run.record(exact.begin(run.candidates.leaders(count).theta))
