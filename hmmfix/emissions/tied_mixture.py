"""Mixtures whose components share their state's covariance."""

from typing import Self

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from hmmfix import parameters
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.emissions.mixture import GaussianMixture
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Layout, Limits

# The components' coordinates that describe their covariances.
_SHARED = ("log_scales", "shears")


class TiedMixture(GaussianMixture):
    """`weights[d, K]` and `means[d, K, *D]`, with `covariances` as for `Gaussian`: one for each state."""

    static = ("num_components",)
    saved_as = "gaussian-mixture-tied"
    fit_names = {"gaussian-mixture-tied": {}}
    num_components: int

    def __init__(self, weights: ArrayLike, means: ArrayLike, covariances: ArrayLike) -> None:
        self.num_components = (np.shape(weights) or (1,))[-1]
        covariances = parameters.as_real("covariances", covariances)
        if np.shape(covariances)[:1] != np.shape(weights)[:1] or not np.ndim(covariances):
            raise ValueError(f"covariances must have one entry for each state, not {np.shape(covariances)}")
        super().__init__(weights, means, covariances[:, None].repeat(self.num_components, 1))

    @property
    def covariances(self) -> Array:
        return super().covariances[:, 0]

    def estimates(self) -> dict[str, Estimate]:
        return {
            name: each if name in ("weights", "means") else each._replace(values=each.values[:, 0])
            for name, each in super().estimates().items()
        }

    def maximise(self, statistics: tuple[Array, PyTree], limits: Limits) -> Self:
        untied, sizes = super().maximise(statistics, limits), statistics[0]
        own = self._by_state(untied.components.covariances)
        shares = parameters.ratio(sizes, sizes.sum(1, keepdims=True), 1 / self.num_components)
        pooled = (own * shares.reshape(shares.shape + (1,) * (own.ndim - 2))).sum(1)
        repeated = Reals.plain(pooled.repeat(self.num_components, 0))
        return untied.evolve(components=untied.components.evolve(_covariances=repeated))

    @classmethod
    def from_weights(cls, x: np.ndarray, weights: np.ndarray, components: int = 2) -> Self:  # type: ignore[override]
        choice, shares = cls.split_states(x, weights, components)
        fitted = Gaussian.from_weights(x, shares, full=True)
        own, sizes = fitted.to_layout(), choice.table.on_host()
        means, covariances = (
            a.reshape(sizes.shape + a.shape[1:]) for a in (own["means"], own["covariances"])
        )
        return cls(sizes, means, np.einsum("dk,dk...->d...", sizes, covariances))

    def _once_a_state(self, by_component: dict[str, PyTree]) -> dict[str, PyTree]:
        step = self.num_components
        own = {key: a[::step] if key in _SHARED else a for key, a in by_component["components"].items()}
        return by_component | {"components": own}

    def to_unconstrained(self) -> dict[str, PyTree]:
        return self._once_a_state(super().to_unconstrained())

    def from_unconstrained(self, params: dict[str, PyTree]) -> Self:
        given = params["components"]
        repeated = {key: given[key].repeat(self.num_components, 0) for key in _SHARED if key in given}
        return super().from_unconstrained(params | {"components": given | repeated})

    def roles(self) -> dict[str, PyTree]:
        return self._once_a_state(super().roles())

    def to_layout(self) -> Layout:
        layout = super().to_layout()
        return layout | {"covariances": layout["covariances"][:, 0]}
