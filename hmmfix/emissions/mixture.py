"""A mixture of Gaussians in each state."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hmmfix import parameters
from hmmfix.emissions.base import Emission, Limits, Scorer
from hmmfix.emissions.categorical import Categorical
from hmmfix.emissions.gaussian import Gaussian
from hmmfix.kernels.semirings import log_sum


class GaussianMixture(Emission):
    """`weights[d, K]`, and `means` and `covariances` as for `Gaussian` with `[d, K]` in place of `[d]`."""

    choice: Categorical
    components: Gaussian

    def __init__(self, weights: Any, means: Any, covariances: Any) -> None:
        weights = parameters.as_real("weights", weights)
        means, covariances = (
            parameters.as_real("means", means),
            parameters.as_real("covariances", covariances),
        )
        if weights.ndim != 2 or not weights.shape == means.shape[:2] == covariances.shape[:2]:
            raise ValueError(
                "weights, means and covariances must each start with the axes [states, components], "
                f"but their shapes are {weights.shape}, {means.shape} and {covariances.shape}"
            )
        probs, tail = parameters.store_probabilities("weights", weights)
        self.choice = Categorical.assemble(probs=probs, _tail=tail, alphabet=None)
        self.components = Gaussian(*(a.reshape(-1, *a.shape[2:]) for a in (means, covariances)))

    @property
    def weights(self) -> Float[Array, "d K"]:
        return self.choice.probs

    @property
    def means(self) -> Any:
        return self.components.means.reshape(self.weights.shape + self.event_shape)

    @property
    def covariances(self) -> Array:
        return self.components.covariances.reshape(self.weights.shape + self.components.covariances.shape[1:])

    @property
    def num_states(self) -> int:
        return self.choice.num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.components.event_shape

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

    def statistics(self, x: Array, weights: Float[Array, "n d"]) -> tuple[Array, Any]:
        shape, seen = self.weights.shape, weights.T * self.observed(x)[None]
        shares = (jax.nn.softmax(self.joint_scorer()(x), 0) * seen[None]).swapaxes(0, 1)
        moments = self.components.statistics(x, jax.lax.collapse(shares, 0, 2).T)
        return shares.sum(-1), jax.tree.map(lambda sums: sums.reshape(*shape, *sums.shape[1:]), moments)

    def maximise(self, statistics: tuple[Array, Any], limits: Limits) -> Self:
        counts, moments = statistics
        moments = jax.tree.map(lambda sums: jax.lax.collapse(sums, 0, 2), moments)
        return self.evolve(
            choice=self.choice.maximise(counts, Limits(smoothing=limits.smoothing)),
            components=self.components.maximise(moments, limits),
        )

    def log_prior(self, limits: Limits) -> Array:
        return self.choice.log_prior(Limits(smoothing=limits.smoothing))

    def to_unconstrained(self) -> dict[str, Any]:
        return {"weights": self.choice.to_unconstrained(), "components": self.components.to_unconstrained()}

    def from_unconstrained(self, params: dict[str, Any]) -> Self:
        return self.evolve(
            choice=self.choice.from_unconstrained(params["weights"]),
            components=self.components.from_unconstrained(params["components"]),
        )

    @property
    def support(self) -> str:
        return self.components.support

    def invalid(self, x: Array) -> Bool[Array, "..."]:
        return self.components.invalid(x)
