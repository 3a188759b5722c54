"""The verbs behind explanations. They are exact: a row that float32 cannot explain is redone wider."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hmmfix.data.arrays import AnyArray
from hmmfix.dual import inputs
from hmmfix.engine.tile import Recursion, Result, Tile, Verb
from hmmfix.kernels import attribution, dual
from hmmfix.kernels.semirings import Scaled
from hmmfix.model import HMM

# How far a float32 sum may miss its prediction, relative to the largest value of the function explained.
_ALLOWED_MISS = 5e-6


class Question(NamedTuple):
    """A function of the state `[n, d]`; and the log of the prior at the first step, if it is not mu."""

    function: AnyArray
    prior: AnyArray | None = None


class Totals(NamedTuple):
    """`reach` is the range of y_0: what a change of belief before the first step could still change."""

    probability: Array
    baseline: Array
    reach: Array


class _Past:
    """What all explanations of a tile's rows share: pi_0..pi_T and the priors m_0..m_T."""

    def __init__(self, tile: Tile, prior: Array | None = None) -> None:
        self.tile, semiring = tile, tile.semiring
        self.tables, self.z = inputs.tables_to_explain(tile)
        self.plain = plain = Scaled(semiring.dtype, semiring.rows_last)
        self.swept = tile.sweep(keep=lambda step: step.predicted)
        first = jnp.broadcast_to(tile.model.log_initial, (tile.obs.shape[1], tile.model.num_states))
        first = semiring.arrange(semiring.from_log(first if tile.rows.before is None else tile.rows.before))
        self.pi = jnp.concatenate([first[None], self.swept.kept])
        start = self.tables.start(plain, 1) if prior is None else plain.arrange(plain.from_log(prior))
        self.priors = attribution.priors(plain, self.tables, start, len(tile.obs))
        self.weights = attribution.weights(plain, self.tables, self.z, self.priors[:-1])

    def explain(self, f: Array, stops: Array) -> tuple[Totals, Array, Array]:
        """Explain `pi . f` at each row's stop. Return the totals, `[T, n]` terms, and whether they add up."""
        semiring, plain = self.tile.semiring, self.plain
        y, _, u = dual.solve_backward(semiring, self.tables, self.z, self.pi.__getitem__, f, stops)

        def at_stop(laws: Array) -> Array:
            return jnp.take_along_axis(laws, plain.spread(stops)[None], 0, mode="clip")[0]

        belief = semiring.to_probability(at_stop(self.pi))
        # An impossible past predicts nothing, so there is nothing to share out.
        possible = plain.total(belief) != 0
        counted = (jnp.arange(len(u), dtype=jnp.int32)[:, None] < stops[None]) & possible[None]
        terms = jnp.where(counted, self.weights * u, 0)
        probability = plain.total(belief * f)
        baseline = jnp.where(possible, plain.total(at_stop(self.priors) * f), 0)
        earlier = plain.total((semiring.to_probability(self.pi[0]) - self.priors[0]) * y[0])
        miss = abs(baseline + earlier + terms.sum(0) - probability)
        adds_up = ~(miss > _ALLOWED_MISS * plain.largest(abs(f)))
        reach = jnp.where(possible, plain.largest(abs(y[0])), 0)
        return Totals(probability, baseline, reach), terms, adds_up

    def result(self, adds_up: Array, **outputs: PyTree) -> Result:
        """Return the outputs, asking for more digits where these were too few."""
        tile = self.tile
        trusted = attribution.gains_are_sound(tile.semiring, self.tables, self.z, self.pi[:-1])
        if tile.semiring.dtype == np.float32:
            trusted &= adds_up
        log_likelihood = jnp.where(trusted, self.swept.log_likelihood, jnp.nan)
        return tile.result(self.swept._replace(log_likelihood=log_likelihood), **outputs)


@dataclass(frozen=True)
class _Explainer(Verb):
    name = "`contributions`"
    recursion = Recursion.UNCUT


@dataclass(frozen=True)
class Contributions(_Explainer):
    """Explain the `Question` in `by_row` at the end of each row."""

    def run(self, tile: Tile) -> Result:
        function, prior = tile.rows.by_row
        past = _Past(tile, prior)
        f = past.plain.arrange(function.astype(past.plain.dtype))
        totals, terms, adds_up = past.explain(f, tile.lengths)
        totals = jax.tree.map(lambda total: total.astype(tile.dtype), totals)
        return past.result(adds_up, by_step=tile.by_step(terms), by_row=totals)

    def output_width(self, model: HMM) -> int:
        return 1

    def stored_width(self, model: HMM) -> int:
        return 8 * model.num_states


@dataclass(frozen=True)
class ContributionMap(_Explainer):
    """Explain, before each step, the function in `by_row`, or else the chance of that step's own symbol."""

    width: int

    def run(self, tile: Tile) -> Result:
        past, given = _Past(tile), tile.rows.by_row
        plain, lengths = past.plain, tile.lengths

        def explain(t: Array, z: Array) -> tuple[Array, ...]:
            f = past.tables.rows(plain, z)[0] if given is None else plain.arrange(given.astype(plain.dtype))
            totals, terms, adds_up = past.explain(f, jnp.minimum(t, lengths))
            return totals.probability, totals.baseline, terms[: self.width].T, adds_up | (t >= lengths)

        *outputs, adds_up = jax.vmap(explain)(jnp.arange(len(tile.obs), dtype=jnp.int32), past.z)
        return past.result(adds_up.all(0), by_step=tuple(map(tile.by_step, outputs)))

    def output_width(self, model: HMM) -> int:
        return self.width

    def stored_width(self, model: HMM) -> int:
        return 3 * self.width + 8 * model.num_states
