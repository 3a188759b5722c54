"""The search among local optima: a race of the starts, then variants that split and merge states."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from hmmfix.learn import tuning
from hmmfix.learn.baum_welch import Advance, advancing
from hmmfix.learn.candidates import Candidates
from hmmfix.learn.coordinates import pack
from hmmfix.learn.objectives import Exact
from hmmfix.learn.problem import Problem
from hmmfix.learn.runner import Run
from hmmfix.learn.starts import assembled, varied_starts

# The state to keep, the one that is merged into it and so freed, and the one to split.
Move = tuple[int, int, int]


def race(
    run: Run,
    phase: str,
    exact: Exact,
    passes: int,
    cycles: int = tuning.RACE_CYCLES,
    generation: int = 0,
    advance: Advance | None = None,
) -> None:
    """Run Baum-Welch on a generation's best candidates, fewer and fewer, for `passes` E-steps in all."""
    with advancing(run, exact, advance) as take_further:
        for step, _ in run.steps(phase, min(passes // 3 + 2, cycles)):
            candidates = run.candidates
            entrants = candidates.generation == generation
            running = _still_running(exact, candidates, entrants, step)
            if not len(running) or candidates.iterations[entrants].sum() >= passes:
                break
            take_further(running)


def _still_running(exact: Exact, candidates: Candidates, entrants: np.ndarray, step: int) -> np.ndarray:
    problem, ranking = exact.problem, candidates.ranking()
    best = candidates.objective[ranking[0]]
    with np.errstate(invalid="ignore"):
        is_level = candidates.converged & (abs(candidates.objective - best) <= problem.margin)
        hope = candidates.objective + tuning.OPTIMISM * candidates.gains.sum(1) + problem.margin
    if step >= tuning.LATE_CYCLE and is_level.sum() >= tuning.FINALISTS:
        return ranking[:0]
    has_hope = (hope >= best) & (candidates.collapses <= candidates.collapses[ranking[0]])
    can_run = entrants & has_hope & candidates.can_move(problem.settings.max_iterations)
    # The last digits are the leader's to find, and on a subset they are of no use.
    is_resting = (candidates.objective >= best - problem.margin) & (candidates.gains[:, -1] <= problem.margin)
    if problem.settings.polish and is_resting[can_run].all():
        return ranking[:0]
    is_resting[ranking[0]] = False
    can_run &= ~is_resting
    places = max(int(entrants.sum() * min(1, 4 / (step + 1)) ** 1.5), tuning.FINALISTS, exact.lanes)
    return ranking[can_run[ranking]][:places]


def race_in_waves(run: Run, phase: str, exact: Exact, passes: int, later_waves: list[range]) -> None:
    """Race the starts, and let further waves of them join until enough agree."""
    for numbers in later_waves:
        race(run, phase, exact, passes, tuning.WAVE_CYCLES)
        for _, rng in run.steps(phase, 1):
            if _agree(run, tuning.SHARE_FOR_NO_WAVE):
                break
            run.record(run.candidates.joined(exact.begin(varied_starts(run.problem, numbers, rng))))
    race(run, phase, exact, passes)


def _agree(run: Run, share: float) -> bool:
    """Tell whether this share of the starts reached the best fit, on data where none has collapsed."""
    enough = max(tuning.ENOUGH_AGREE, share * run.state.starts)
    return run.state.agreed >= enough and not run.candidates.collapses.any()


def split_and_merge(run: Run, phase: str, exact: Exact, passes: int, generations: int) -> None:
    """Race variants of the best candidate, for as long as the generations keep bettering it."""
    moves = max(tuning.MOST_VARIANTS, tuning.MERGES_TRIED * exact.problem.num_states)
    count = min(2 * passes // tuning.PASSES_A_START, moves)
    is_large = exact.problem.windows.size >= tuning.LARGE_DATA and exact.windows is not exact.problem.windows
    # If a generation can try only some of the moves, it takes several to show that none helps.
    patience = min(round(moves / max(count, 1)), tuning.MOST_IDLE_GENERATIONS) if is_large else 1
    for generation in range(1, generations + 1) if count >= 4 else ():
        for _, rng in run.steps(phase, 1):
            if _agree(run, tuning.SHARE_FOR_NO_VARIANTS) or not _is_worth_varying(run, generation, patience):
                break
            variants = _variants(exact, run.candidates.leaders(), count, rng)
            run.record(run.candidates.joined(exact.begin(variants, generation)))
        race(run, phase, exact, passes, tuning.VARIANT_CYCLES, generation)


def _is_worth_varying(run: Run, generation: int, patience: int) -> bool:
    problem, candidates, best = run.problem, run.candidates, run.candidates.leaders()
    if problem.settings.max_iterations and not best.converged[0]:
        return False
    if generation <= patience:
        return True
    earlier = candidates.take(candidates.generation < generation - patience).leaders()
    enough = max(problem.margin, tuning.WORTHWHILE * min(problem.num_parameters, 1000))
    return bool(
        best.collapses[0] < earlier.collapses[0] or best.objective[0] >= earlier.objective[0] + enough
    )


def _variants(exact: Exact, best: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the best candidate with its closed transitions reopened, and then with one move each."""
    problem = exact.problem
    merges, visits = _cheapest_merges(exact, best, rng), problem.visits(best.statistics[0])
    # Few states have few moves, which are then tried again with other noise.
    moves = (_likeliest_moves(merges, visits, rng) * count)[: count - 1]
    variants = _moved(exact, best, [None, *moves], rng)
    for variant, move in zip(variants[1:], moves, strict=True):
        variant += _pushed_apart(problem, best.theta[0], move[1:], rng)
    return variants


def _moved(
    exact: Exact, best: Candidates, moves: Sequence[Move | None], rng: np.random.Generator
) -> np.ndarray:
    """Return the candidate after each move, with the two halves of the split state still alike."""
    problem, theta, d = exact.problem, best.theta[0], exact.problem.num_states
    found, visits = problem.space.statistics.unpack(best.statistics[0]), problem.visits(best.statistics[0])
    model, counts = problem.space.decode(theta), problem.base.dynamics.move_counts(found.transition)
    shares = [_shares(d, *move) if move else np.eye(d) for move in moves]

    if model.emission.has_m_step:
        mixed = [found._replace(emission=jax.tree.map(_mixer(each), found.emission)) for each in shares]
        thetas = exact.update(np.tile(theta, (len(shares), 1)), np.stack([pack(m, np) for m in mixed])).onward
        emissions = [problem.space.decode(each).emission for each in thetas]
    else:  # With nothing to average, a merged state is the busier of the two.
        emissions = [model.emission.permuted((each * visits).argmax(1)) for each in shares]

    variants = []
    for move, each, emission in zip(moves, shares, emissions, strict=True):
        moved = each @ counts @ each.T
        if move and rng.random() < 0.5:  # The two halves may be regimes of their own, or mix freely.
            moved[np.ix_(move[1:], move[1:])] *= [[1.9, 0.1], [0.1, 1.9]]
        moved += (tuning.REOPENED * moved.sum(1, keepdims=True) + 0.5) / d
        # A subset of the data may hold no sequence's start.
        initial = each @ found.initial + max(found.initial.mean(), 1e-9)
        variants.append(assembled(problem, initial, moved, emission))
    return np.stack(variants)


def _by_state(tree: object, d: int) -> np.ndarray:
    """Gather the arrays that have the states on their first axis, as one row for each state."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if np.ndim(leaf) and len(leaf) % d == 0]
    return np.hstack([np.zeros((d, 0)), *(np.reshape(leaf, (d, -1)) for leaf in leaves)])


def _mixer(shares: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    d = len(shares)
    return lambda sums: (
        (shares @ sums.reshape(d, -1)).reshape(sums.shape) if sums.ndim and len(sums) % d == 0 else sums
    )


def _shares(d: int, kept: int, freed: int, split: int) -> np.ndarray:
    """Return how much of each old state goes into each new one."""
    shares = np.eye(d)
    shares[kept] += shares[freed]
    shares[split] /= 2
    shares[freed] = shares[split]
    return shares


def _cheapest_merges(exact: Exact, best: Candidates, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Return the pairs of states whose merging loses the least likelihood."""
    problem, d = exact.problem, exact.problem.num_states
    if d < 3:
        return []
    found, visits = problem.space.statistics.unpack(best.statistics[0]), problem.visits(best.statistics[0])
    if problem.base.emission.has_m_step:
        traits = _by_state(found.emission, d) / (visits[:, None] + 1e-9)
    else:
        traits = _by_state(problem.space.decode(best.theta[0]).emission, d)
    # Ward's cost is small for twins, but also for a rare state that is like no other, so it only shortlists.
    points = np.sign(traits) * np.sqrt(abs(traits))
    norms, (first, second) = (points**2).sum(1), np.triu_indices(d, 1)
    distances = norms + norms[:, None] - 2 * points @ points.T
    costs = distances * np.outer(visits, visits) / (visits + visits[:, None] + 1e-9)
    shortlist = np.argsort(costs[first, second], kind="stable")[: tuning.MERGES_SCORED_A_STATE * d]
    pairs = list(zip(first[shortlist].tolist(), second[shortlist].tolist(), strict=True))
    if len(pairs) <= tuning.MERGES_TRIED:
        return pairs
    merged = exact.begin(_moved(exact, best, [(kept, freed, kept) for kept, freed in pairs], rng))
    return [pairs[at] for at in np.argsort(-merged.objective, kind="stable")[: tuning.MERGES_TRIED]]


def _likeliest_moves(
    merges: list[tuple[int, int]], visits: np.ndarray, rng: np.random.Generator
) -> list[Move]:
    ranked: list[tuple[int, float, Move]] = []
    # Which state is split matters more than which are merged, so each is split once before any is twice.
    for split in range(len(visits)):
        odds = np.log(visits[split] + 1) - np.arange(len(merges)) / 2 + rng.gumbel(size=len(merges))
        possible = [at for at in np.argsort(-odds).tolist() if merges[at][1] != split]
        for turn, at in enumerate(possible):
            kept, freed = merges[at]
            ranked.append((turn, -odds[at], (kept, freed, split)))
    return [move for _, _, move in sorted(ranked)]


def _pushed_apart(
    problem: Problem, theta: np.ndarray, halves: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return noise for the coordinates of two states, sparing those on which all states agree."""
    noise, d = np.zeros_like(theta), problem.num_states
    for target, values in zip(
        *(jax.tree.leaves(problem.space.parameters.unpack(v)) for v in (noise, theta)), strict=True
    ):
        if values.ndim and len(values) % d == 0:
            target.reshape(d, -1)[list(halves)] = np.ptp(values.reshape(d, -1), axis=0) > 1e-6
    return noise * problem.movable * rng.normal(size=len(theta)) * np.exp(rng.uniform(-4, -0.5))
