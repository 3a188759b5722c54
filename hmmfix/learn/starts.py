"""Varied starts. Each guesses the state behind a sample of steps, and roughly fits a model to that guess.

No one kind of guess serves all data, so they take turns: by the value at a step (or a symbol's context),
by averages over stretches from short to long, with transitions to match, and at random.
"""

from functools import cached_property

import numpy as np

from hmmfix import backend
from hmmfix.emissions import Emission
from hmmfix.kmeans import k_means, nearest
from hmmfix.learn import tuning
from hmmfix.learn.contexts import pair_counts, states_by_context
from hmmfix.learn.coordinates import encode
from hmmfix.learn.problem import Problem
from hmmfix.probabilities import Probabilities

# A state for each of some steps, and a transition matrix.
Guess = tuple[np.ndarray, np.ndarray]


def varied_starts(problem: Problem, numbers: range, rng: np.random.Generator) -> np.ndarray:
    """Return these starts as vectors, or the user's own."""
    if problem.settings.start is not None:
        return problem.theta[None].copy()
    guesser = _Guesser(problem, rng)
    with backend.eagerly():
        thetas = np.stack([guesser.start(number) for number in numbers])
    return thetas + tuning.JITTER * rng.normal(size=thetas.shape) * problem.movable


def assembled(problem: Problem, initial: np.ndarray, moves: np.ndarray, emission: Emission) -> np.ndarray:
    """Return the vector of the model with this emission, and a chain in proportion to these counts."""
    dynamics, initial = problem.base.dynamics, initial / initial.sum()
    with backend.eagerly():
        dynamics = dynamics.from_moves(moves / moves.sum(1, keepdims=True), **dynamics.options())
    initial_law = Probabilities(initial, np.zeros_like(initial))  # type: ignore[arg-type]
    return encode(problem.base.evolve(initial_law=initial_law, dynamics=dynamics, emission=emission))


class _Guesser:
    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem, self.rng, self.states = problem, rng, problem.num_states
        self.families, self.emission = (
            problem.base.emission.by_column(),
            problem.without_labels(problem.base.emission),
        )
        self.steps = problem.sample_steps[:, : len(self.families)]
        regressors = problem.sample_steps[:, len(self.families) :][:, : self.emission.regressors.width]
        self.observed = np.flatnonzero(~np.isnan(self.steps).all(1) & ~np.isnan(regressors).any(1))

    def start(self, number: int) -> np.ndarray:
        turn, kind = divmod(number, 4)
        is_plain = self.problem.base.dynamics.is_exchangeable
        by_context = kind == 0 if self.states <= tuning.MANY_STATES else kind != 3
        if self.problem.base.emission.as_categorical() and by_context and is_plain and len(self.observed):
            moves, emission = self._by_context()
            return assembled(self.problem, np.ones(self.states), moves, emission)

        among = self.observed if len(self.observed) else np.arange(len(self.steps))
        places = self.rng.choice(
            among, min(len(among), max(tuning.START_STEPS, 32 * self.states)), replace=False
        )
        if not is_plain and number % 8 == 1:
            guess, moves = self._by_time(places)
        elif kind % 2:
            guess, moves = self._by_stretches(places, number // 2)
        else:
            guess, moves = self._at_random(places, turn) if kind else self._by_values(places, turn)
        if number % 3 == 0 and not np.isnan(self.problem.priors.atoms).all():
            guess = self._with_atoms(places, guess, number // 3)
        if self.problem.settings.labels is not None:
            guess = self._agreeing(guess, np.nan_to_num(self.steps[places, -1], nan=-1).astype(int))
        elif not is_plain:
            numbers = self.problem.base.dynamics.numbering(
                guess, self._features[0][places, 0], self._times[places]
            )
            guess, moves = numbers[guess], moves[np.ix_(*[np.argsort(numbers)] * 2)]
        emission = self.emission.refitted(self.problem.filled_steps(places, self.rng), self._weights(guess))
        return assembled(self.problem, np.ones(self.states), moves, self.problem.with_labels(emission))

    def _weights(self, guess: np.ndarray) -> np.ndarray:
        """Return one-hot weights, except that a state with hardly a step gets a little of every step."""
        weights = (guess[:, None] == np.arange(self.states)) + 1e-7
        return weights + (weights.sum(0) < 2.5) / len(guess)

    @cached_property
    def _times(self) -> np.ndarray:
        return self.problem.sample.times()

    @cached_property
    def _features(self) -> tuple[np.ndarray, np.ndarray]:
        """Each step as reals with 0 for a gap, and running sums of those and of their sizes."""
        plain, sizes = [], []
        steps = self.problem.base.emission.for_clustering(self.steps)
        for family, column in zip(self.families, steps.T, strict=True):
            if symbols := family.as_categorical():
                count, width = symbols.num_symbols, tuning.SYMBOL_FEATURES
                codes = np.eye(count) if count <= width else self.rng.normal(size=(count, width)) / 4
                codes = np.vstack([codes, codes.mean(0)]).astype(np.float32)
                plain.append(codes[np.nan_to_num(column, nan=-1).astype(int)])
                continue
            values = family.stabilised(column)
            known = values[~np.isnan(values)]
            values = np.nan_to_num(values - np.median(known)) if len(known) else np.zeros(len(values))
            values = np.clip(values / (values.std() or 1), -8, 8)
            plain.append(values[:, None])
            sizes.append(np.sqrt(abs(values))[:, None] * 2)
        features = np.hstack(plain)
        sums = np.cumsum(np.hstack([features, *sizes]), 0, np.float64)
        return features, np.vstack([np.zeros_like(sums[:1]), sums])

    def _averages(self, places: np.ndarray, span: int) -> np.ndarray:
        sums = self._features[1]
        first = np.clip(places - span // 2, 0, len(sums) - 1 - span)
        averages = (sums[first + span] - sums[first]) / span
        return averages - averages.mean(0)

    def _sticky(self, stay: float) -> np.ndarray:
        return stay * np.eye(self.states) + (1 - stay) / self.states

    def _random_moves(self) -> np.ndarray:
        return 0.9 * self.rng.dirichlet(np.ones(self.states), self.states) + 0.1 / self.states

    def _counted_moves(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        counts = pair_counts(before, after, self.states, self.states) + 1e-3
        counts *= np.exp(self.rng.normal(size=counts.shape) * np.log(self.states) / 6)
        open_share = 0.5 if self.states > tuning.MANY_STATES else 0.2
        return (1 - open_share) * counts / counts.sum(1, keepdims=True) + open_share * self._random_moves()

    def _by_context(self) -> tuple[np.ndarray, Emission]:
        symbols = self.steps[self.observed[: max(1 << 15, 2048 * self.states)], 0].astype(int)
        guess = states_by_context(self.rng, symbols, self.states)
        # Each symbol once, weighted by its counts, stands for all its occurrences.
        counts = pair_counts(symbols, guess, symbols.max() + 1, self.states)
        return self._counted_moves(guess[:-1], guess[1:]), self.emission.refitted(
            np.arange(len(counts)), counts
        )

    def _by_stretches(self, places: np.ndarray, turn: int) -> Guess:
        longest = max(min(len(self.steps) / (4 * self.states), 4096), 2)
        # The golden ratio spreads any number of turns evenly over the range.
        span = min(round(2 * (longest / 2) ** ((0.3 + 0.618 * turn) % 1)), len(self.steps))
        points = self._averages(places, span)
        return nearest(points, k_means(self.rng, points, self.states)), self._sticky(1 - 0.5 / span)

    def _by_values(self, places: np.ndarray, turn: int) -> Guess:
        features = self._features[0]
        centres = k_means(self.rng, features[places], self.states, rounds=6 if turn < 4 else turn % 3)
        now, then = (nearest(features[at], centres) for at in (places, (places + 1) % len(features)))
        return now, self._sticky(0.85) if turn % 2 else self._counted_moves(now, then)

    def _by_time(self, places: np.ndarray) -> Guess:
        """Cut each sequence into a stretch for each state, as suits a left-to-right chain."""
        edges = np.cumsum(self.rng.dirichlet(np.full(self.states, 8.0)))[:-1]
        stay = 1 - min(self.states / self.problem.sample.sequence_lengths.mean(), 0.5)
        return np.searchsorted(edges, self._times[places]), self._sticky(stay)

    def _at_random(self, places: np.ndarray, turn: int) -> Guess:
        points = self._averages(places, 1)
        pull = points @ self.rng.normal(size=(points.shape[1], self.states)) * self.rng.uniform(1, 3)
        guess = np.argmax(pull + self.rng.gumbel(size=pull.shape), 1)
        return guess, self._sticky(0.8) if turn % 3 == 2 else self._random_moves()

    def _with_atoms(self, places: np.ndarray, guess: np.ndarray, turn: int) -> np.ndarray:
        """Give the commonest values that repeat exactly a state each, and cluster the other steps again."""
        matches = (
            (self.steps[places, None] == self.problem.priors.atoms)
            .transpose(1, 2, 0)
            .reshape(-1, len(places))
        )
        matches = matches[matches.any(1) & ~matches.all(1)]
        if not len(matches) or self.states == 1:
            return guess
        most = min(len(matches), self.states - 1)
        chosen = matches[np.argsort(-matches.sum(1), kind="stable")[: most - turn % most]]
        is_atom, points = chosen.any(0), self._features[0][places]
        if is_atom.all():
            return chosen.argmax(0)
        others = nearest(points, k_means(self.rng, points[~is_atom], self.states - len(chosen)))
        return np.where(is_atom, chosen.argmax(0), len(chosen) + others)

    def _agreeing(self, guess: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Follow the known labels, and elsewhere rename each guess to the label that it meets most."""
        met = pair_counts(guess[known >= 0], known[known >= 0], self.states, self.states)
        names = np.zeros(self.states, int)
        for _ in range(self.states):
            guessed, name = np.unravel_index(met.argmax(), met.shape)
            names[guessed], met[guessed], met[:, name] = name, -1, -1
        return np.where(known >= 0, known, names[guess])
