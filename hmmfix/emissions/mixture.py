"""A mixture of Gaussians in each state."""

import zlib
from collections.abc import Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from hmmfix import parameters
from hmmfix.constraints import PROBABILITY
from hmmfix.emissions.base import Emission, Scorer, Weights
from hmmfix.emissions.categorical import Categorical
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.laws import Law, Normal
from hmmfix.kernels.semirings import log_sum
from hmmfix.kmeans import k_means, nearest
from hmmfix.part import Estimate, Layout, Limits, Units, require_keys
from hmmfix.probabilities import Probabilities


class GaussianMixture(Emission):
    """`weights[d, K]`, and `means` and `covariances` as for `Gaussian` with `[d, K]` in place of `[d]`."""

    saved_as = "gaussian-mixture"
    fit_names = {"gaussian-mixture": {}}
    m_step_can_freeze = True
    example = 0.0
    choice: Categorical
    components: Gaussian

    def __init__(self, weights: Any, means: Any, covariances: Any) -> None:
        weights = parameters.as_real("weights", weights)
        means = parameters.as_real("means", means)
        covariances = parameters.as_real("covariances", covariances)
        if weights.ndim != 2 or not weights.shape == means.shape[:2] == covariances.shape[:2]:
            raise ValueError(
                "weights, means and covariances must each start with the axes [states, components], "
                f"but their shapes are {weights.shape}, {means.shape} and {covariances.shape}"
            )
        self.choice = Categorical.assemble(_probs=Probabilities.of("weights", weights))
        self.components = Gaussian(*(a.reshape(-1, *a.shape[2:]) for a in (means, covariances)))

    @property
    def weights(self) -> Float[Array, "d K"]:
        return self.choice.probs

    @property
    def means(self) -> Any:
        return self._by_state(self.components.means)

    @property
    def covariances(self) -> Array:
        return self._by_state(self.components.covariances)

    @property
    def num_states(self) -> int:
        return self.choice.num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.components.event_shape

    def _by_state(self, by_component: Any) -> Any:
        return by_component.reshape(self.weights.shape + by_component.shape[1:])

    def joint_scorer(self) -> Scorer:
        """Return the function that gives log P(component, x given state), shaped `[K, d, n]`."""
        score, log_weights = self.components.scorer(), self.choice.log_probs

        def joint(x: Array) -> Array:
            logs = jax.lax.optimization_barrier(score(x).T).reshape(*log_weights.shape, len(x))
            return (logs + log_weights[..., None]).swapaxes(0, 1)

        return joint

    def scorer(self) -> Scorer:
        joint = self.joint_scorer()
        return lambda x: jnp.where(self.observed(x)[:, None], log_sum(joint(x), 0).T, 0)

    def sample(self, key: Array, states: Int[Array, "..."]) -> Array:
        choice_key, noise_key = jax.random.split(key)
        chosen = states * self.choice.num_symbols + self.choice.sample(choice_key, states)
        return self.components.sample(noise_key, chosen)

    def laws(self, steps: np.ndarray) -> list[Law]:
        means, variances = (np.moveaxis(self._by_state(m), -1, 0) for m in self.components.moments())
        weights = self.choice.table.on_host()
        return [law.mixed(weights) for law in map(Normal, means, np.sqrt(variances), strict=True)]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        weights = self.choice.table.on_host()[..., None]
        means, variances = map(self._by_state, self.components.moments())
        mean = (weights * means).sum(1)
        return mean, (weights * (variances + (means - mean[:, None]) ** 2)).sum(1)

    def estimates(self) -> dict[str, Estimate]:
        of_components = self.components.evolve(names=self.names).estimates().items()
        by_state = {name: each._replace(values=self._by_state(each.values)) for name, each in of_components}
        return {"weights": Estimate(self.choice.table.linear(), PROBABILITY)} | by_state

    def statistics(self, x: Array, weights: Weights) -> tuple[Array, PyTree]:
        seen = weights.T * self.observed(x)[None]
        shares = (jax.nn.softmax(self.joint_scorer()(x), 0) * seen[None]).swapaxes(0, 1)
        return shares.sum(-1), self.components.statistics(x, jax.lax.collapse(shares, 0, 2).T)

    def maximise(self, statistics: tuple[Array, PyTree], limits: Limits) -> Self:
        return self.evolve(
            choice=self.choice.maximise(statistics[0], Limits(smoothing=limits.smoothing)),
            components=self.components.maximise(statistics[1], limits),
        )

    def log_prior(self, limits: Limits) -> Array:
        return self.choice.log_prior(Limits(smoothing=limits.smoothing))

    def centre(self) -> Array:
        return self.components.centre()

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray, components: int = 2) -> Self:  # type: ignore[override]
        choice, shares = cls.split_states(x, weights, components)
        return cls.assemble(choice=choice, components=Gaussian.from_weights(x, shares))

    @staticmethod
    def split_states(x: np.ndarray, weights: np.ndarray, components: int) -> tuple[Categorical, np.ndarray]:
        """Split each state's observations by k-means, seeded by the weights so that starts differ."""
        rng, points = np.random.default_rng(zlib.crc32(weights.tobytes())), x.reshape(len(x), -1)
        members = [nearest(points, k_means(rng, points, components, of_state, 2)) for of_state in weights.T]
        # Soft edges keep a cluster of one value from starting as a spike.
        shares = (np.eye(components)[np.transpose(members)] + 0.02) * weights[..., None]
        sizes = shares.sum(0)
        return Categorical(sizes / sizes.sum(1, keepdims=True)), shares.reshape(len(x), -1)

    def options(self) -> dict[str, Any]:
        return {"components": self.weights.shape[1]}

    def is_degenerate(self, visits: Array, atoms: Array, limits: Limits) -> Array:
        shares = visits[:, None] * self.weights
        is_dead = (
            (shares < 0.5) & (self.weights > 0) & (visits[:, None] >= 1) & ("weights" not in limits.frozen)
        )
        return is_dead.sum() + self.components.is_degenerate(shares.ravel(), atoms, limits)

    def of_columns(self, params: dict[str, PyTree], chosen: np.ndarray) -> dict[str, PyTree]:
        weights = np.full(self.weights.shape, chosen.all())
        return {"weights": weights, "components": self.components.of_columns(params["components"], chosen)}

    def permuted(self, order: np.ndarray) -> Self:
        components = np.arange(self.weights.size).reshape(self.weights.shape)[order].ravel()
        return self.evolve(
            choice=self.choice.permuted(order), components=self.components.permuted(components)
        )

    def units_of(self, values: np.ndarray) -> Units:
        return self.components.units_of(values)

    def rescaled(self, units: Units) -> Self:
        return self.evolve(components=self.components.rescaled(units))

    def check(self) -> None:
        self.components.check()

    def parameter_names(self) -> tuple[str, ...]:
        return ("weights", "means", "covariances")

    def replaced(self, names: Collection[str], other: Self) -> Self:
        choice = (other if "weights" in names else self).choice
        return self.evolve(choice=choice, components=self.components.replaced(names, other.components))

    def to_unconstrained(self) -> dict[str, PyTree]:
        return {"weights": self.choice.to_unconstrained(), "components": self.components.to_unconstrained()}

    def from_unconstrained(self, params: dict[str, PyTree]) -> Self:
        return self.evolve(
            choice=self.choice.from_unconstrained(params["weights"]),
            components=self.components.from_unconstrained(params["components"]),
        )

    def roles(self) -> dict[str, PyTree]:
        return {"weights": self.choice.roles(), "components": self.components.roles()}

    def lower_bounds(self, params: dict[str, PyTree], limits: Limits) -> dict[str, PyTree]:
        of_components = self.components.lower_bounds(params["components"], limits)
        return super().lower_bounds(params, limits) | {"components": of_components}

    def to_layout(self) -> Layout:
        layout = self.components.to_layout()
        by_state = {key: self._by_state(layout[key]) for key in ("means", "covariances")}
        return by_state | self.choice.table.to_layout("weights")

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        require_keys(layout, "gaussian-mixture", ["weights", "means", "covariances"], ["log_weights"])
        checked = cls(layout["weights"], layout["means"], layout["covariances"])
        return checked.evolve(
            choice=Categorical.assemble(_probs=Probabilities.from_layout(layout, "weights"))
        )

    @property
    def support(self) -> str:
        return self.components.support

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self.components.invalid(x)
