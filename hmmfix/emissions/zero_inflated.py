"""Extra zeros, for any family of counts or of positive numbers."""

from collections.abc import Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from hmmfix import backend, parameters
from hmmfix.emissions.base import Emission, Scorer, Weights
from hmmfix.emissions.bernoulli import Bernoulli
from hmmfix.emissions.beta import Beta
from hmmfix.emissions.binomial import Binomial
from hmmfix.emissions.columns import weighted_means
from hmmfix.emissions.gamma import Gamma
from hmmfix.emissions.laws import Law, Tails
from hmmfix.emissions.lognormal import LogNormal
from hmmfix.emissions.negative_binomial import NegativeBinomial
from hmmfix.emissions.poisson import Poisson
from hmmfix.part import Estimate, Layout, Limits, require_keys

_SUITED = (Poisson, NegativeBinomial, Binomial, Gamma, LogNormal, Beta)


class ZeroInflated(Emission):
    """0 with probability `zero_probs[d]`, and otherwise a draw from `family`, which may give 0 too."""

    saved_as = "zero-inflated"
    fit_names = {f"zero-inflated-{family.saved_as}": {"family": family} for family in _SUITED}
    family: Emission
    zeros: Bernoulli

    def __init__(self, family: Emission, zero_probs: ArrayLike) -> None:
        if not isinstance(family, Emission) or family.step_shape or family.as_categorical():
            raise ValueError(
                "ZeroInflated takes a family of single counts or positive numbers, such as Gamma"
            )
        with backend.eagerly():
            if not (family.is_discrete or family.invalid(jnp.asarray([0.0]))[0]):
                raise ValueError(
                    f"ZeroInflated takes counts or positive numbers, not {type(family).__name__}"
                )
        probs = parameters.as_real("zero_probs", zero_probs)
        if probs.shape != (family.num_states,):
            raise ValueError(f"zero_probs must have shape {(family.num_states,)}, not {probs.shape}")
        parameters.reject(
            "zero_probs", probs, (probs < 0) | (probs > 1), "a probability lies between 0 and 1"
        )
        self.family, self.zeros = family, Bernoulli(probs)

    def __repr__(self) -> str:
        return f"ZeroInflated({self.family!r}, zero_probs={self.zero_probs!r})"

    @property
    def zero_probs(self) -> Float[Array, " d"]:
        return self.zeros.probs

    @property
    def num_states(self) -> int:
        return self.family.num_states

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.family.is_discrete

    @property
    def relative_cost(self) -> int:  # type: ignore[override]
        return self.family.relative_cost

    def _for_family(self, x: Array) -> Array:
        """A family of positive numbers sees a gap in place of each zero."""
        return x if self.is_discrete else jnp.where(x == 0, jnp.nan, x)

    def _log_zeros(self) -> tuple[Array, Array, Array]:
        """Return the log-probabilities of no extra zero, of an extra zero, and of any zero."""
        others, extra = self.zeros.table.astype(parameters.widest_float()).logs().T
        if not self.is_discrete:
            return others, extra, extra
        return others, extra, jnp.logaddexp(extra, others + self.family.scorer()(jnp.zeros(1))[0])

    def scorer(self) -> Scorer:
        score, (others, _, zero) = self.family.scorer(), self._log_zeros()

        def inflated(x: Array) -> Array:
            rest = jnp.where(jnp.isnan(x)[:, None], 0, others[None] + score(self._for_family(x)))
            return jnp.where((x == 0)[:, None], zero[None], rest)

        return inflated

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        zero_key, own_key = jax.random.split(key)
        return jnp.where(self.zeros.sample(zero_key, states) == 1, 0, self.family.sample(own_key, states))

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [_WithZeros(self.family.laws(steps)[0], *self.zeros.table.on_host().T)]

    def moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        moments = self.family.moments()
        return moments and _inflated_moments(*moments, *self.zeros.table.on_host().T[..., None])

    def estimates(self) -> dict[str, Estimate]:
        return self.family.estimates() | {"zero_probs": self.zeros.estimates()["probs"]}

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, PyTree]:
        _, extra, zero = self._log_zeros()
        share = jnp.where(jnp.isfinite(zero), jnp.exp(extra - zero), 0)
        inflated = weights * (x == 0)[:, None] * share[None]
        rest = weights * ~jnp.isnan(x)[:, None] - inflated
        return jnp.stack([rest.sum(0), inflated.sum(0)], -1), self.family.statistics(
            self._for_family(x), rest
        )

    def expected_log_likelihood(self, statistics: tuple[Array, PyTree]) -> ArrayLike:
        of_zeros = self.zeros.expected_log_likelihood(statistics[0])
        return of_zeros + self.family.expected_log_likelihood(statistics[1])

    @property
    def statistics_give_gradient(self) -> bool:
        return self.family.statistics_give_gradient

    def maximise(self, statistics: tuple[Array, PyTree], limits: Limits) -> Self:
        return self.evolve(
            zeros=self.zeros.maximise(statistics[0], Limits(smoothing=limits.smoothing)),
            family=self.family.maximise(statistics[1], limits),
        )

    def log_prior(self, limits: Limits) -> ArrayLike:
        return self.zeros.log_prior(Limits(smoothing=limits.smoothing)) + self.family.log_prior(limits)

    @property
    def has_m_step(self) -> bool:
        return self.family.has_m_step

    def can_maximise_given(self, frozen: Collection[str]) -> bool:
        return self.family.can_maximise_given(frozen)

    @classmethod
    def from_weights(  # type: ignore[override]
        cls, x: np.ndarray, weights: np.ndarray, family: type[Emission], **options: object
    ) -> Self:
        """Fit the family to the other values, and give it a few of the zeros if it can have them."""
        is_zero = x == 0
        stand_in = (
            0 if family.is_discrete else (family.example or 1) if is_zero.all() else np.median(x[~is_zero])
        )
        share = np.where(is_zero, 0.2 if family.is_discrete else 1e-9, 1)
        fitted = family.from_weights(np.where(is_zero, stand_in, x), weights * share[:, None], **options)
        # EM never leaves a probability of 0 or 1.
        return cls(fitted, weighted_means(1 - share, weights).clip(0.01, 0.99))

    def options(self) -> dict[str, object]:
        return {"family": type(self.family), **self.family.options()}

    def fit_name(self) -> str:
        return f"zero-inflated-{self.family.fit_name()}"

    @property
    def has_starts(self) -> bool:
        return self.family.has_starts

    def stabilised(self, column: np.ndarray) -> np.ndarray:
        if self.is_discrete or not (column > 0).any():
            return self.family.stabilised(column) if self.is_discrete else column
        return self.family.stabilised(np.maximum(column, np.quantile(column[column > 0], 0.01) / 4))

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> ArrayLike:
        return self.family.is_degenerate(visits * (1 - self.zero_probs), self._for_family(atoms), limits)

    def permuted(self, order: np.ndarray) -> Self:
        return self.evolve(family=self.family.permuted(order), zeros=self.zeros.permuted(order))

    def check(self) -> None:
        self.family.check()

    def parameter_names(self) -> tuple[str, ...]:
        return (*self.family.parameter_names(), "zero_probs")

    def replaced(self, names: Collection[str], other: Self) -> Self:
        zeros = (other if "zero_probs" in names else self).zeros
        return self.evolve(zeros=zeros, family=self.family.replaced(names, other.family))

    def to_unconstrained(self) -> dict[str, PyTree]:
        return {"family": self.family.to_unconstrained(), "zeros": self.zeros.to_unconstrained()}

    def from_unconstrained(self, params: dict[str, PyTree]) -> Self:
        return self.evolve(**{key: getattr(self, key).from_unconstrained(own) for key, own in params.items()})

    def roles(self) -> dict[str, PyTree]:
        return {"family": self.family.roles(), "zeros": self.zeros.roles()}

    def lower_bounds(self, params: dict[str, PyTree], limits: Limits) -> dict[str, PyTree]:
        of_family = self.family.lower_bounds(params["family"], limits)
        return super().lower_bounds(params, limits) | {"family": of_family}

    def to_layout(self) -> Layout:
        return {"parts": [self.family]} | {f"zero_{key}": a for key, a in self.zeros.to_layout().items()}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        optional = ["zero_complements", "zero_log_probs", "zero_log_complements"]
        require_keys(layout, "zero-inflated", ["parts", "zero_probs"], optional)
        if not isinstance(layout["parts"], list) or len(layout["parts"]) != 1:
            raise ValueError("the `parts` of a zero-inflated emission must list one family")
        zeros = {key.removeprefix("zero_"): value for key, value in layout.items() if key != "parts"}
        return cls(layout["parts"][0], layout["zero_probs"]).evolve(zeros=Bernoulli.from_layout(zeros))

    @property
    def num_outcomes(self) -> float:
        return self.family.num_outcomes

    @property
    def support(self) -> str:
        return self.family.support if self.is_discrete else f"0 or {self.family.support}"

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self.family.invalid(x) & (x != 0)

    def blank(self, x: Array, keep: Bool[Array, "..."]) -> Array:
        return self.family.blank(x, keep)


def _inflated_moments(
    means: np.ndarray, variances: np.ndarray, others: np.ndarray, zeros: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return others * means, others * (variances + zeros * means**2)


class _WithZeros(Law):
    has_atoms = True

    def __init__(self, law: Law, others: np.ndarray, zeros: np.ndarray) -> None:
        self.law, self.shares = law, (others, zeros)

    def tails(self, x: np.ndarray) -> Tails:
        (others, zeros), (lower, upper) = self.shares, self.law.tails(x)
        return Tails(others * lower + zeros * (x >= 0), others * upper + zeros * (x < 0))

    def log_tails(self, x: np.ndarray) -> Tails:
        with np.errstate(divide="ignore", invalid="ignore"):
            others, zeros = map(np.log, self.shares)
            sides = zip(self.law.log_tails(x), (x >= 0, x < 0), strict=True)
            return Tails(*(np.logaddexp(others + tail, np.where(has, zeros, -np.inf)) for tail, has in sides))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return _inflated_moments(*self.law.moments(), *self.shares)
