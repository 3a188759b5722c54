"""Forecasts of the observations themselves: their means, deviations and quantiles, many steps ahead."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from hmmfix import backend, engine, forecasting, part, sampling_given
from hmmfix.data.batch import Batch
from hmmfix.emissions.laws import Law
from hmmfix.kernels.semirings import Scaled
from hmmfix.model import HMM
from hmmfix.parameters import require_whole
from hmmfix.pseudo_residuals import shares
from hmmfix.pytree import is_traced
from hmmfix.sampling import sample
from hmmfix.transitions import Transition

# With lags, each sequence is continued at random this often: as many times as the steps in all allow.
_LEAST_DRAWS, _MOST_DRAWS, _STEPS_DRAWN = 1 << 12, 1 << 16, 1 << 21


class Forecast(forecasting.Laws):
    """Row h - 1 is for h steps after `obs`. As a tuple, it holds the laws of the states and of the symbols.

    `means`, `deviations` and `quantiles` describe the observations, and are computed when first asked for.
    """

    _outlook: "_Outlook | None" = None

    @property
    def means(self) -> np.ndarray:
        return self._of_observations().means

    @property
    def deviations(self) -> np.ndarray:
        return self._of_observations().deviations

    def quantiles(self, levels: ArrayLike) -> np.ndarray:
        """Return the quantiles at one level, or at several along a new first axis."""
        levels = np.asarray(levels, np.float64)
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"the levels are {levels.tolist()}, but each must lie strictly between 0 and 1")
        found = self._of_observations().quantiles(levels.ravel())
        return found.reshape(levels.shape + found.shape[1:])

    def cdf(self, values: ArrayLike) -> np.ndarray:
        """Return P(X <= value) for one value, or for several along a new first axis."""
        values = np.asarray(values, np.float64)
        if np.isnan(values).any():
            raise ValueError("the values must be numbers, not NaN")
        found = self._of_observations().cdf(values.ravel())
        return found.reshape(values.shape + found.shape[1:])

    def _of_observations(self) -> "_Outlook":
        if self._outlook is None:
            raise ValueError("a forecast that went through jit, vmap or grad has only `states` and `symbols`")
        return self._outlook


def forecast(
    model: HMM,
    obs: Any,
    steps: int,
    lengths: Any = None,
    *,
    covariates: Any = None,
    transition_covariates: Any = None,
) -> Forecast:
    """Return the laws of the next `steps` states, `[..., steps, d]`, symbols and observations.

    Covariates have a row for each step of `obs`, and then one for each step to forecast.
    """
    engine.check_model(model)
    steps, given = require_whole("steps", steps, 1), (covariates, transition_covariates)
    ahead = None
    if model.emission.regressors.width or model.dynamics.regressors.width:
        obs, given = _unpadded(obs, lengths, steps, given)
        batch, ahead = _read_ahead(model, obs, steps, given)
        found = Forecast(*_laws_given(model, batch, ahead))
    else:
        found = Forecast(*forecasting.run_on(model, engine.read(model, obs, lengths, *given), steps))
    if not is_traced((found, model)):
        found._outlook = _Outlook(model, found.states, ahead, (obs, *given))
    return found


def _unpadded(obs: Any, lengths: Any, steps: int, given: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    if lengths is None:
        return obs, given
    if np.shape(lengths) != np.shape(obs)[:1]:
        raise ValueError(f"lengths must have an entry for each of {len(obs)} rows, not {np.shape(lengths)}")

    def cut(rows: Any, extra: int) -> Any:
        return rows if rows is None else [row[: n + extra] for row, n in zip(rows, lengths, strict=True)]

    return cut(obs, 0), tuple(cut(each, steps) for each in given)


def _read_ahead(model: HMM, obs: Any, steps: int, given: tuple[Any, ...]) -> tuple[Batch, np.ndarray]:
    try:
        batch, ahead = sampling_given.after_prompt(model, obs, steps, *given)
    except ValueError as error:
        said = str(error).replace("the prompt", "obs").replace("a prompt", "obs")
        raise ValueError(said.replace("drawn", "forecast").replace("draw", "forecast")) from None
    if is_traced((model, ahead)):
        raise ValueError("a forecast with covariates or lags cannot run under jit, vmap or grad")
    ahead = np.array(ahead, np.float64)
    ahead[..., : len(model.emission.by_column())] = np.nan
    return batch, ahead


def _laws_given(model: HMM, batch: Batch, ahead: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    emission, (of_emission, of_moves) = model.emission, model.split(ahead)
    if of_moves is None:
        states = forecasting.run_on(model, batch, ahead.shape[1]).states
    else:
        first = forecasting.next_belief(model, batch)
        beliefs = [first.reshape(len(ahead), 1, -1).astype(np.float64)]
        for matrix in _matrices(model, ahead)[:-1]:
            beliefs.append(beliefs[-1] @ matrix)
        states = np.concatenate(beliefs, 1).reshape(*first.shape[:-1], ahead.shape[1], -1).astype(model.dtype)
    if symbols := emission.as_categorical():
        return states, states @ np.asarray(symbols.probs)
    regressors = of_emission.reshape(states[..., 0].size, -1)[:, 1:]
    if emission.regressors.lags or (tables := emission.symbols_given(regressors)) is None:
        return states, None
    return states, (states[..., None] * np.reshape(tables, (*states.shape, -1))).sum(-2).astype(model.dtype)


@jax.jit
def _after_each(dynamics: Transition, covariates: Float[Array, "n T 2*M"]) -> Float[Array, "T #n d d"]:
    moves = part.at_precision(dynamics, jnp.float64).moves(
        Scaled(covariates.dtype), covariates.swapaxes(0, 1)
    )
    return jax.lax.map(moves.after, jnp.arange(covariates.shape[1], dtype=jnp.int32))


def transitions_at(dynamics: Transition, covariates: np.ndarray) -> Float[np.ndarray, "T #n d d"]:
    """Return the transition out of each step, given its covariates and the next step's, `[n, T, 2 M]`."""
    with backend.eagerly():
        return np.asarray(_after_each(dynamics, covariates.astype(np.float64)))


def _matrices(model: HMM, ahead: np.ndarray) -> Float[np.ndarray, "T #n d d"]:
    """Return the transition out of each step."""
    if (covariates := model.split(ahead)[1]) is None:
        matrix = model.dynamics.matrix().on_host()
        return np.broadcast_to(matrix, (ahead.shape[1], 1, *matrix.shape))
    return transitions_at(model.dynamics, covariates)


@dataclass
class _Outlook:
    """Each column's law is a mixture over the states. With lags that holds only one step ahead."""

    model: HMM
    states: Float[np.ndarray, "... T d"]
    ahead: Float[np.ndarray, "n T columns"] | None
    given: tuple[Any, Any, Any]  # The observations and both kinds of covariates.

    @cached_property
    def means(self) -> np.ndarray:
        means = self._by_column(
            lambda law: law.moments()[0], lambda drawn: np.nanmean(drawn, 0), self._linear
        )
        return self._shaped(means)

    @cached_property
    def deviations(self) -> np.ndarray:
        return self._shaped(np.sqrt(self._by_column(lambda law: law.moments()[1], lambda x: np.nanvar(x, 0))))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        found = self._by_column(
            lambda law: law.quantile(levels[:, None]),
            lambda drawn: np.nanquantile(drawn, levels, 0, method="inverted_cdf"),
        )
        return self._shaped(found)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        found = self._by_column(
            lambda law: law.tails(values[:, None]).lower,
            lambda drawn: np.stack([(drawn <= value).sum(0) for value in values]) / (~np.isnan(drawn)).sum(0),
        )
        return self._shaped(found)

    def _shaped(self, found: Float[np.ndarray, "... n T D"]) -> np.ndarray:
        return found.reshape(found.shape[:-3] + self.states.shape[:-1] + self.model.emission.event_shape)

    @cached_property
    def _beliefs(self) -> Float[np.ndarray, "n T d"]:
        return np.asarray(self.states, np.float64).reshape(-1, *self.states.shape[-2:])

    @cached_property
    def _steps(self) -> Float[np.ndarray, "n T width"]:
        shape = self._beliefs.shape[:2]
        if self.ahead is None:
            return np.full((*shape, len(self.model.emission.by_column())), np.nan)
        return self.model.split(self.ahead)[0].reshape(*shape, -1)

    def _laws(self, steps: np.ndarray) -> list[Law]:
        return self.model.emission.laws(steps.reshape(-1, *self.model.emission.step_shape))

    def _by_column(
        self,
        of_law: Callable[[Law], np.ndarray],
        of_draws: Callable[[np.ndarray], np.ndarray],
        exact: np.ndarray | None = None,
    ) -> Float[np.ndarray, "... n T D"]:
        """Compute something from each column's law, or where that is unknown from `exact` or from draws."""
        shape, weights = self._beliefs.shape[:2], shares(self._beliefs).reshape(-1, self.model.num_states)
        found = np.stack([of_law(law.mixed(weights)) for law in self._laws(self._steps)], -1)
        found = found.reshape(found.shape[:-2] + shape + found.shape[-1:])
        if shape[1] > 1 and self._has_lags.any():
            later = of_draws(self._drawn) if exact is None else exact
            found[..., 1:, self._has_lags] = later[..., 1:, self._has_lags]
        return found

    @cached_property
    def _has_lags(self) -> np.ndarray:
        return np.array([family.regressors.lags > 0 for family in self.model.emission.by_column()])

    @cached_property
    def _drawn(self) -> Float[np.ndarray, "draws n T D"]:
        rows, steps = self._beliefs.shape[:2]
        draws = int(np.clip(_STEPS_DRAWN // (rows * steps), _LEAST_DRAWS, _MOST_DRAWS))
        obs, of_emission, of_moves = self.given
        drawn = sample(
            0, self.model, steps, draws, prompt=obs, covariates=of_emission, transition_covariates=of_moves
        )
        values = np.array(drawn.observations, np.float64).reshape(draws, rows, steps, -1)
        values[np.asarray(drawn.states).reshape(draws, rows, steps) < 0] = np.nan
        return values

    @property
    def _linear(self) -> Float[np.ndarray, "n T D"] | None:
        """The exact means, if linear in the lags: each state's expected lags move with the chain."""
        emission, dynamics, (rows, _, d) = self.model.emission, self.model.dynamics, self._beliefs.shape
        is_linear = self._has_lags.all() and all(family.is_linear_in_lags for family in emission.by_column())
        if self.ahead is None or not is_linear or dynamics.has_end or dynamics.num_substates > d:
            return None
        columns, width = len(self._has_lags), emission.regressors.lags * emission.regressors.lagged_columns
        lags, found = self._steps[:, :1, columns : columns + width].repeat(d, 1), []
        for step, matrix in enumerate(_matrices(self.model, self.ahead)):
            by_state = self._steps[:, step, None].repeat(d, 1)
            by_state[..., columns : columns + width] = lags
            every = np.stack([law.moments()[0].reshape(rows, d, d) for law in self._laws(by_state)], -1)
            means, beliefs = np.einsum("niic->nic", every), self._beliefs[:, step, :, None]
            found.append((beliefs * means).sum(1) / beliefs.sum(1))
            joint = beliefs * matrix
            lags = (joint / np.maximum(joint.sum(1, keepdims=True), 1e-300)).mT @ emission.next_lags(
                means, lags
            )
        return np.stack(found, 1)
