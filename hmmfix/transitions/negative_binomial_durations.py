"""Durations with a mean and a spread: one step, plus a negative binomial number of further ones.

A negative binomial cannot be narrower than its limit, the Poisson law. Past that limit the family goes on
smoothly, as a Poisson law times a Gaussian factor, so that any bell shape can be fitted.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from hmmfix import newton, parameters
from hmmfix.parameters import Reals
from hmmfix.part import Layout, Limits, require_keys
from hmmfix.probabilities import ZERO_LOGIT, Probabilities, Role
from hmmfix.transitions.durations import LEAVE, STAY, AgeCounts, SemiMarkov

MOST_AGES = 1 << 16
# By default, ages are told apart until a visit is this unlikely to last longer.
_TAIL = 1e-9
_NEWTON_STEPS = 4


def _odds_of_staying(mean: Array, variance: Array, ages: int) -> Float[Array, " ages"]:
    """Return the log-odds at each age, from the nominal mean and variance of the steps after the first."""
    k, excess = jnp.arange(ages, dtype=mean.dtype), variance / mean - 1
    is_wide = excess >= 0
    wide = jnp.log1p(jnp.where(is_wide, excess, 0) * k / mean) - jnp.log1p(jnp.where(is_wide, excess, 0))
    # The factor is centred so that a very narrow law peaks at its mean, and a nearly Poisson one joins on.
    narrow = (1 / mean - 1 / variance) * (k - mean + (1 - variance / mean) / 2)
    ratios = jnp.log(mean / (k + 1)) + jnp.where(is_wide, wide, narrow)  # log P(k + 1) / P(k)

    def retreat(later: Array, ratio: Array) -> tuple[Array, Array]:
        return (ratio + jax.nn.softplus(later),) * 2

    # The geometric tail keeps the last ratio, which is held under 1 in case the mode lies beyond it.
    tail = jnp.minimum(ratios[-1], -1e-2 / (ages + mean + excess))
    last = tail - jnp.log(-jnp.expm1(tail))
    return jnp.append(lax.scan(retreat, last, ratios[:-1], reverse=True)[1], last)


def _logits(coordinates: Float[Array, " 2"], ages: int) -> Float[Array, "ages 2"]:
    odds = _odds_of_staying(jnp.exp(coordinates[0]), jnp.exp(coordinates[1]), ages)
    # Far past the mode of a narrow law, the odds would pass for those of a structural zero.
    return jnp.zeros((ages, 2), odds.dtype).at[:, STAY].set(jnp.maximum(odds, -1e4))


class NegativeBinomialDurations(SemiMarkov):
    """Visits to state i last `means[i]` steps on average, give or take `deviations[i]`.

    `jumps[i, j]` is the probability that state j comes next. A step costs in proportion to `longest`, past
    which the law has a geometric tail. By default, one visit in a billion reaches it.
    """

    static = ("longest",)
    saved_as = "negative-binomial durations"
    duration_name = "negative-binomial"

    def __init__(self, jumps: Any, means: Any, deviations: Any, longest: int | None = None) -> None:
        self._set_jumps(jumps)
        means, deviations = _checked(means, deviations, self.final)
        needed = ages_needed(means, deviations, _TAIL)
        self.longest = parameters.require_whole("longest", needed if longest is None else longest, 2)
        if self.longest > MOST_AGES:
            raise ValueError(
                f"these durations reach {self.longest:,} steps, but longest is at most {MOST_AGES:,}"
            )
        is_exact = self.longest >= needed and (deviations**2 >= means - 1).all()
        nominal = (means, deviations) if is_exact else self._matching(means, deviations)
        self._means, self._deviations = map(Reals.of, nominal)

    def _matching(self, means: np.ndarray, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the nominal moments at which a narrow or a shortened law has these actual ones."""
        wanted = nominal = np.stack([means - 1, deviations])
        for _ in range(500):
            extra, spread = nominal
            law = self.evolve(_means=Reals(1 + extra, 0 * extra), _deviations=Reals(spread, 0 * extra))
            shortfall = np.where(self.final, 1, wanted / np.stack([law.means - 1, law.deviations]))
            if (is_met := abs(shortfall - 1).max(0) < 1e-11).all():
                return 1 + nominal[0], nominal[1]
            nominal = nominal * np.clip(shortfall, 0.5, 2) ** 0.7
        state = is_met.argmin()
        raise ValueError(
            f"no law of whole steps in this family has the mean {means[state]:g} and the deviation "
            f"{deviations[state]:g} of state {state}: raise the deviation or `longest`, or use hf.Durations"
        )

    @classmethod
    def near(cls, jumps: np.ndarray, means: np.ndarray, deviations: np.ndarray, longest: int) -> Self:
        """Return the law with these nominal moments, which are its actual ones unless it is narrow or cut."""
        law = cls.assemble(longest=parameters.require_whole("longest", longest, 2))
        law._set_jumps(jumps)
        law._means, law._deviations = map(Reals.of, _checked(means, deviations, law.final))
        return law

    @property
    def num_ages(self) -> int:
        return self.longest

    def _coordinates(self) -> Float[Array, "d 2"]:
        further = (self._means.high - 1).astype(parameters.widest_float()) + lax.stop_gradient(
            self._means.low
        )
        return jnp.stack([jnp.log(jnp.maximum(further, 1e-12)), 2 * jnp.log(self._deviations.widened())], 1)

    def _at(self, coordinates: Array) -> Self:
        means, deviations = 1 + jnp.exp(coordinates[:, 0]), jnp.exp(coordinates[:, 1] / 2)
        return self.evolve(_means=Reals.plain(means), _deviations=Reals.plain(deviations))

    def hazards(self, dtype: DTypeLike) -> Probabilities:
        logits = jax.vmap(_logits, (0, None))(self._coordinates(), self.longest)
        never = jnp.zeros(2).at[LEAVE].set(ZERO_LOGIT)
        table = Probabilities.from_logits(jnp.where(np.array(self.final)[:, None, None], never, logits))
        return parameters.cast(table, dtype)

    def maximise(self, statistics: AgeCounts, limits: Limits) -> Self:
        is_frozen = jnp.array(["means" in limits.frozen, "deviations" in limits.frozen])

        def maximised(coordinates: Array, counts: Array) -> Array:
            def expected(coordinates: Array) -> Array:
                return jnp.sum(counts * jax.nn.log_softmax(_logits(coordinates, self.longest)))

            def improve(_: Array, at: Array) -> Array:
                onward = newton.step(at, newton.expand(expected, at, counts[:, LEAVE].sum()), is_frozen)
                tried = at + jnp.array([0, 1, 0.5, 0.1, 0.01])[:, None] * jnp.nan_to_num(onward - at)
                tried = jnp.maximum(tried, np.log(1e-4))
                return tried[jnp.argmax(jnp.nan_to_num(jax.vmap(expected)(tried), nan=-jnp.inf))]

            return lax.fori_loop(0, _NEWTON_STEPS, improve, coordinates)

        jumps = self._jumps.reestimated(statistics.jumps, limits.pseudo_count)
        return self._at(jax.vmap(maximised)(self._coordinates(), statistics.by_age)).evolve(_jumps=jumps)

    def to_unconstrained(self) -> PyTree:
        return {"jumps": self._jumps.logits(), "durations": self._coordinates().astype(self.jumps.dtype)}

    def from_unconstrained(self, params: PyTree) -> Self:
        return self._at(params["durations"]).evolve(_jumps=Probabilities.from_logits(params["jumps"]))

    def roles(self) -> PyTree:
        of_state = np.where(self.final, Role.REDUNDANT, Role.FREE)
        return {"jumps": self._jumps.roles(), "durations": np.stack([of_state] * 2, 1)}

    def permuted(self, order: np.ndarray) -> Self:
        means, deviations = jax.tree.map(lambda leaf: leaf[order], (self._means, self._deviations))
        final = tuple(self.final[state] for state in order)
        jumps = self._jumps.take(np.ix_(order, order))
        return self.evolve(_jumps=jumps, _means=means, _deviations=deviations, final=final)

    def to_layout(self) -> Layout:
        nominal = {"nominal_means": self._means.on_host(), "nominal_deviations": self._deviations.on_host()}
        return {"jumps": self._jumps.on_host(), **nominal, "longest": self.longest}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        if "nominal_means" not in layout:
            return super().from_layout(layout)
        keys = ["jumps", "nominal_means", "nominal_deviations", "longest"]
        require_keys(layout, str(cls.saved_as), keys, [])
        return cls.near(*(layout[key] for key in keys))


def _checked(means: Any, deviations: Any, final: tuple[bool, ...]) -> tuple[np.ndarray, np.ndarray]:
    found = []
    for name, given, least in (("means", means, 1), ("deviations", deviations, 0)):
        if np.shape(given) != (len(final),):
            raise ValueError(f"jumps has {len(final)} states, so {name} must have shape ({len(final)},)")
        # What is said of a state that is never left does not matter, and may be infinite.
        values = parameters.as_real(name, np.where(final, 2, given)).astype(np.float64)
        parameters.reject(name, values, values <= least, f"it must be more than {least}")
        found.append(values)
    return found[0], found[1]


def ages_needed(means: np.ndarray, deviations: np.ndarray, tail: float) -> int:
    """Return about how many steps the longest visits last, all but a share `tail` of them."""
    from scipy import special

    further, variances = means - 1, deviations**2
    success = np.minimum(further / variances, 1 - 1e-6)
    wide = special.nbdtrik(1 - tail, further * success / (1 - success), success)
    narrow = further - special.ndtri(tail) * (deviations + 0.3)
    return int(np.ceil(np.where(variances > 0.5 * further, np.fmax(wide, narrow), narrow).max())) + 2
