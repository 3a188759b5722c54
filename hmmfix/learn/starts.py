"""Varied starts. Each guesses the state behind a sample of steps, and takes an M-step from that guess.

No one kind of guess serves all data, so they take turns: by the value at a step (or a symbol's context),
by averages over stretches from short to long, with transitions to match, and at random.
"""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hmmfix.emissions import Categorical, Poisson
from hmmfix.learn import families
from hmmfix.learn.clusters import k_means, nearest
from hmmfix.learn.contexts import pair_counts, states_by_context
from hmmfix.learn.problem import Problem
from hmmfix.learn.space import Extra, Space, em_update, in_lanes, pack
from hmmfix.learn.windows import MANY_STATES
from hmmfix.sizes import round_up

_MOST_STEPS = 1 << 20
_SYMBOL_FEATURES = 16


class _Guesser:
    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem, self.rng, self.states = problem, rng, problem.base.num_states
        self.families = families.by_column(problem.base.emission)
        self.steps = problem.windows.subset(_MOST_STEPS // len(self.families)).steps()
        self.size = min(round_up(len(self.steps)), round_up(max(2048, 32 * self.states)))

    @cached_property
    def _features(self) -> tuple[np.ndarray, np.ndarray]:
        """Each step as reals with 0 for a gap, and running sums of those and of their sizes."""
        plain, sizes = [], []
        for family, column in zip(self.families, self.steps.T, strict=True):
            if isinstance(family, Categorical):
                count = family.num_symbols
                codes = (
                    np.eye(count)
                    if count <= _SYMBOL_FEATURES
                    else self.rng.normal(size=(count, _SYMBOL_FEATURES)) / 4
                )
                symbols = np.where(column >= 0, column, -1).astype(int)
                plain.append(np.vstack([codes, codes.mean(0)]).astype(np.float32)[symbols])
                continue
            values = column.astype(np.float64)
            if not families.gaussians(family):
                values = np.where(values < 0, np.nan, values)
                values = np.sqrt(abs(values)) if isinstance(family, Poisson) else values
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
        open_share = 0.5 if self.states > MANY_STATES else 0.2
        return (1 - open_share) * counts / counts.sum(1, keepdims=True) + open_share * self._random_moves()

    def by_stretches(self, places: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
        longest = max(min(len(self.steps) / (4 * self.states), 4096), 2)
        # The golden ratio spreads any number of turns evenly over the range.
        span = min(round(2 * (longest / 2) ** ((0.3 + 0.618 * turn) % 1)), len(self.steps))
        points = self._averages(places, span)
        return nearest(points, k_means(self.rng, points, self.states)), self._sticky(1 - 0.5 / span)

    def by_values(self, places: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
        features = self._features[0]
        centres = k_means(self.rng, features[places], self.states, rounds=6 if turn < 4 else turn % 3)
        now, then = (nearest(features[at], centres) for at in (places, (places + 1) % len(features)))
        return now, self._sticky(0.85) if turn % 2 else self._counted_moves(now, then)

    def at_random(self, places: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
        points = self._averages(places, 1)
        pull = points @ self.rng.normal(size=(points.shape[1], self.states)) * self.rng.uniform(1, 3)
        guess = np.argmax(pull + self.rng.gumbel(size=pull.shape), 1)
        return guess, self._sticky(0.8) if turn % 3 == 2 else self._random_moves()

    def counts(self, number: int) -> np.ndarray:
        """Return the statistics of start `number`."""
        problem, states = self.problem, self.states
        turn, kind = divmod(number, 4)
        if problem.is_symbolic and (kind == 0 if states <= MANY_STATES else kind != 3):
            symbols = self.steps[self.steps >= 0].astype(int)
            symbols = symbols[: max(1 << 15, 2048 * states)]
            guess = states_by_context(self.rng, symbols, states)
            emitted = pair_counts(guess, symbols, states, problem.space.counts.shapes[-1][-1])
            return self._joined(self._counted_moves(guess[:-1], guess[1:]), self._blurred(emitted))
        steps = len(self.steps)
        places = np.resize(self.rng.choice(steps, min(steps, self.size), replace=False), self.size)
        if kind % 2:
            guess, moves = self.by_stretches(places, number // 2)
        else:
            guess, moves = self.at_random(places, turn) if kind else self.by_values(places, turn)
        if problem.settings.labels is not None:
            guess = self._agreeing(guess, self.steps[places, -1].astype(int))
        values = self.steps[places].reshape(-1, *problem.base.emission.event_shape)
        sums = in_lanes(_statistics, problem.em_space, 1, (guess[None],), problem.theta, values)[0]
        if problem.is_symbolic:
            sums = self._blurred(sums.reshape(states, -1))
        return self._joined(moves, sums)

    def _agreeing(self, guess: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Follow the known labels, and elsewhere rename each guess to the label that it meets most."""
        met = pair_counts(guess[known >= 0], known[known >= 0], self.states, self.states)
        names = np.zeros(self.states, int)
        for _ in range(self.states):
            guessed, name = np.unravel_index(met.argmax(), met.shape)
            names[guessed], met[guessed], met[:, name] = name, -1, -1
        return np.where(known >= 0, known, names[guess])

    def _blurred(self, emitted: np.ndarray) -> np.ndarray:
        overall = (emitted.sum(0) + 1) / (emitted.sum() + emitted.shape[1])
        blur = 0.1 * emitted.sum(1, keepdims=True) + 1
        return 1e3 * (emitted + blur * overall * self.rng.uniform(0.5, 1.5, emitted.shape))

    def _joined(self, moves: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return np.concatenate([np.ones(self.states), 1e3 * moves.ravel(), sums.ravel()])


def _statistics(space: Space, guess: Any, theta: Any, values: Any) -> Any:
    emission = space.model(theta).emission
    x = emission.blank(values, jnp.ones(len(values), bool))
    return pack(emission.statistics(x, jax.nn.one_hot(guess, emission.num_states)))


def varied(problem: Problem, count: int, lanes: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` starts, or the user's own."""
    if problem.settings.start is not None:
        return problem.theta[None].copy()
    guesser = _Guesser(problem, rng)
    counts = np.stack([guesser.counts(number) for number in range(count)])
    d = guesser.states
    soft = Extra(np.zeros(d), np.zeros((d, d)), *np.array([0, 0.1 * guesser.size / d, 1e-3]))
    rows = (np.tile(problem.theta, (count, 1)), counts)
    thetas = in_lanes(em_update, problem.em_space, lanes, rows, soft).onward
    # States that were guessed alike would stay alike for ever.
    return thetas + 0.003 * rng.normal(size=thetas.shape) * problem.free
