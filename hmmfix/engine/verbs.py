"""The exact verbs, each a choice of what to keep from the shared kernels."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from hmmfix import parameters
from hmmfix.engine.tile import Result, Tile, Verb
from hmmfix.kernels import backward
from hmmfix.kernels.algebra import einsum
from hmmfix.kernels.paths import trace_back
from hmmfix.kernels.sweep import Step, Swept
from hmmfix.model import HMM


@dataclass(frozen=True)
class Score(Verb):
    """Only the log-likelihood."""

    def run(self, tile: Tile) -> Result:
        return tile.result(tile.sweep())


@dataclass(frozen=True)
class ScoreSteps(Verb):
    name = "the log-likelihood by step"

    def run(self, tile: Tile) -> Result:
        swept = tile.sweep(keep=lambda step: step.log_likelihood)
        return tile.result(swept, by_step=tile.by_step(swept.kept))

    def output_width(self, model: HMM) -> int:
        return 1


@dataclass(frozen=True)
class Continue(Verb):
    """The log-likelihood, and final beliefs from which more observations can be taken."""

    needs_edges = True
    continues = True

    def run(self, tile: Tile) -> Result:
        return tile.result(tile.sweep(resumable=True))


@dataclass(frozen=True)
class Filter(Verb):
    name = "`filtered`"

    def run(self, tile: Tile) -> Result:
        swept = tile.sweep(keep=lambda step: step.filtered)
        return tile.result(swept, by_step=tile.by_step(tile.probabilities(swept.kept)))

    def output_width(self, model: HMM) -> int:
        return model.num_states


@dataclass(frozen=True)
class Predict(Verb):
    name = "the array of next-symbol probabilities"

    def run(self, tile: Tile) -> Result:
        swept = tile.sweep(keep=lambda step: step.predicted)
        probs = tile.model.require_symbols("predict").probs.astype(tile.dtype)
        predicted = tile.by_step(tile.probabilities(swept.kept))
        return tile.result(swept, by_step=einsum("nti,iv->ntv", predicted, probs))

    def output_width(self, model: HMM) -> int:
        return model.require_symbols("predict").num_symbols

    def stored_width(self, model: HMM) -> int:
        return max(self.output_width(model), model.num_states)


@dataclass(frozen=True)
class PredictTop(Verb):
    name = "the array of likeliest next symbols"
    count: int

    def run(self, tile: Tile) -> Result:
        probs = tile.model.require_symbols("predict_top").probs.astype(tile.dtype)

        def likeliest(step: Step) -> Any:
            predicted = tile.probabilities(step.predicted).astype(tile.dtype)
            return lax.top_k(einsum("ni,iv->nv", predicted, probs), self.count)

        swept = tile.sweep(keep=likeliest)
        probabilities, symbols = swept.kept
        symbols = jnp.where(probabilities[..., :1] > 0, symbols, -1)
        return tile.result(swept, by_step=(tile.by_step(symbols, -1), tile.by_step(probabilities)))

    def output_width(self, model: HMM) -> int:
        return 2 * self.count


def _usable_lengths(tile: Tile, swept: Swept) -> tuple[Array, Array]:
    """Return `lengths` and `after`, with impossible and doubted rows emptied so that they add nothing."""
    alive = jnp.isfinite(swept.log_likelihood)
    after = tile.rows.after
    after = jnp.zeros((len(alive), tile.model.num_states)) if after is None else after
    return jnp.where(alive, tile.rows.lengths, 0), jnp.where(alive[:, None], after, 0)


@dataclass(frozen=True)
class _Smoother(Verb):
    looks_back = True

    def outputs(self, tile: Tile, posterior: backward.Posterior, smoothed: Array) -> dict[str, Any]:
        raise NotImplementedError

    def run(self, tile: Tile) -> Result:
        swept = tile.sweep(keep=lambda step: (step.filtered, step.predicted))
        lengths, after = _usable_lengths(tile, swept)
        following = tile.algebra.arrange(tile.algebra.from_log(jnp.log(after)))
        filtered, predicted = swept.kept
        posterior = backward.smooth_back(tile.chain, filtered, predicted, lengths, following)
        smoothed = tile.probabilities(posterior.smoothed)
        first = smoothed[0].astype(jnp.float64)
        return tile.result(swept, first=first, **self.outputs(tile, posterior, smoothed))

    def stored_width(self, model: HMM) -> int:
        return 2 * model.num_states + self.output_width(model)


@dataclass(frozen=True)
class Smooth(_Smoother):
    name = "the array of posteriors"
    counts: bool = False
    pairs: bool = False

    def outputs(self, tile: Tile, posterior: backward.Posterior, smoothed: Array) -> dict[str, Any]:
        pairs = tile.by_step(backward.pair_posteriors(tile.chain, posterior)) if self.pairs else None
        counts = backward.transition_counts(tile.chain, posterior, None) if self.counts else None
        return {"by_step": (tile.by_step(smoothed), pairs), "by_row": parameters.cast(counts, tile.dtype)}

    def output_width(self, model: HMM) -> int:
        return model.num_states + self.pairs * model.num_states**2


@dataclass(frozen=True)
class Expect(_Smoother):
    """Totals of expected transition counts and of the emission's statistics, weighted by `by_row`."""

    needs_edges = True
    has_totals = True

    def of_emission(self, tile: Tile, obs: Array, weights: Array) -> tuple[Any, Array | None]:
        return tile.model.emission.statistics(obs, weights), None  # type: ignore[attr-defined]

    def outputs(self, tile: Tile, posterior: backward.Posterior, smoothed: Array) -> dict[str, Any]:
        given = tile.rows.by_row
        weights = (
            jnp.ones(smoothed.shape[1], smoothed.dtype) if given is None else given.astype(smoothed.dtype)
        )
        counts = backward.transition_counts(tile.chain, posterior, weights)
        weighted = (smoothed * weights[None, :, None]).reshape(-1, tile.model.num_states)
        statistics, by_obs = self.of_emission(tile, tile.obs.reshape(-1, *tile.obs.shape[2:]), weighted)
        return {
            "totals": parameters.cast((counts, statistics), jnp.float64),
            "by_step": None if by_obs is None else tile.by_step(by_obs.reshape(tile.obs.shape)),
        }


@dataclass(frozen=True)
class Gradient(Expect):
    """`Expect` with the emission's gradient for its statistics, and on request the gradient by `obs`."""

    by_obs: bool = False

    def of_emission(self, tile: Tile, obs: Array, weights: Array) -> tuple[Any, Array | None]:
        by_parameters, by_obs = tile.model.emission.gradient(obs, weights)
        return by_parameters, by_obs if self.by_obs else None


@dataclass(frozen=True)
class DrawPath(Verb):
    """A path from the posterior, drawn with the uniform numbers in `by_step`."""

    name = "the array of paths"
    looks_back = True

    def run(self, tile: Tile) -> Result:
        swept = tile.sweep(keep=lambda step: step.filtered)
        lengths, after = _usable_lengths(tile, swept)
        following = jnp.where(after.any(1), lax.argmax(after > 0, 1, jnp.int32), -1)
        uniform = None if self.maximises else tile.rows.by_step.T
        path = trace_back(tile.chain, swept.kept, lengths, following, uniform)
        first = jax.nn.one_hot(path[0], tile.model.num_states, dtype=jnp.float64)
        return tile.result(swept, by_step=path.T, first=first)

    def output_width(self, model: HMM) -> int:
        return 1

    def stored_width(self, model: HMM) -> int:
        return model.num_states


@dataclass(frozen=True)
class BestPath(DrawPath):
    maximises = True
