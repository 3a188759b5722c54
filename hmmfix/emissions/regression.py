"""What all regressions share: each state has a linear predictor, any coefficient of which may be shared."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hmmfix import linear, parameters
from hmmfix.data.arrays import AnyArray
from hmmfix.emissions.base import Scorer
from hmmfix.emissions.conditional import Conditional
from hmmfix.parameters import Reals
from hmmfix.part import Estimate, Layout, Units
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors

# The names of covariates or their number, or all that a model file or a fit knows of the regressors.
Declared = Sequence[str] | Regressors | None


class Regression(Conditional):
    """A family whose law follows `intercepts[i] + slopes[i] @ regressors` in state i.

    The regressors are the last `lags` observations, latest first, and then the covariates. `shared` names
    what is the same in all states: "intercept", a covariate, "lag1", "lags", "covariates" or "spread".
    """

    static: ClassVar[tuple[str, ...]] = ("shared_terms", "tied")
    # The names of the family's spread, if it has one. The first is that of its parameter.
    spread_names: ClassVar[tuple[str, ...]] = ()
    takes_offset: ClassVar[bool] = False
    example = 0.0
    _coefficients: Reals  # [d, *outputs, 1 + K], with a shared one repeated for each state.
    shared_terms: tuple[int, ...]
    tied: bool  # Whether the states share the spread.

    def _declare(
        self,
        coefficients: Reals,
        covariates: Declared,
        lags: int,
        shared: Collection[str],
        offset: str | int | None = None,
        symbols: int = 0,
    ) -> None:
        """Set the coefficients and their regressors. A lagged symbol has `symbols` values."""
        self._coefficients, slopes = coefficients, coefficients.high.shape[-1] - 1
        if isinstance(covariates, Regressors):
            self.regressors = covariates
        else:
            lags = parameters.require_whole("lags", lags)
            columns = (symbols - 1 if symbols else math.prod(self.event_shape)) * bool(lags)
            count = max(slopes - lags * columns, 0) + (offset is not None)
            declared = Regressors.of(count if covariates is None else covariates).with_offset(offset)
            self.regressors = declared._replace(
                lags=lags, lagged_columns=columns, lagged_symbols=(symbols,) * bool(symbols and lags)
            )
        if len(self.terms) - 1 != slopes or not self.regressors.width:
            raise ValueError(f"there are {slopes} slopes, but the regressors are {list(self.terms[1:])}")
        self.shared_terms, self.tied = self._meant_by([shared] if isinstance(shared, str) else shared)
        if not is_traced(coefficients):
            for term in self.shared_terms:
                self._require_equal(self.terms[term], coefficients.on_host()[..., term])

    def _meant_by(self, names: Collection[str]) -> tuple[tuple[int, ...], bool]:
        terms, lagged = self.terms, self.regressors.lags * self.regressors.lagged_columns
        meanings: dict[str, Sequence[int]] = {
            "lags": range(1, lagged + 1),
            "covariates": range(lagged + 1, len(terms)),
        }
        for index, term in enumerate(terms):
            # "lag1" stands for all of "lag1.price" and its like, and a factor's name for all its levels.
            stem = re.split("[.=]" if index <= lagged else "=", term)[0]
            meanings[stem] = [*meanings.get(stem, ()), index]
        meanings |= {term: [index] for index, term in enumerate(terms)}
        # In a product, a name may be meant for a part that has a spread. `fit` checks that some part has.
        if wrong := [name for name in names if not meanings.get(name) and name not in SPREADS]:
            known = ", ".join([name for name in meanings if meanings[name]] + list(self.spread_names[1:2]))
            raise ValueError(f"cannot share {wrong[0]!r}: the choices are {known}")
        chosen = sorted({index for name in names for index in meanings.get(name, ())})
        return tuple(chosen), any(name in self.spread_names and name not in terms for name in names)

    @staticmethod
    def _require_equal(name: str, by_state: np.ndarray) -> None:
        if not np.allclose(by_state, by_state[:1], 1e-9, 0):
            raise ValueError(
                f"{name!r} is shared, so it must be the same in all states, not {by_state.tolist()}"
            )

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={np.asarray(value).tolist()}" for key, value in self.to_layout().items())
        return f"{type(self).__name__}({shown}, regressors={list(self.terms[1:])})"

    @property
    def num_states(self) -> int:
        return len(self._coefficients.high)

    @property
    def coefficients(self) -> AnyArray:
        """The intercept and then the slopes, on a last axis that `terms` names."""
        return linear.exact(self._coefficients)

    @property
    def intercepts(self) -> AnyArray:
        return self.coefficients[..., 0]

    @property
    def slopes(self) -> AnyArray:
        return self.coefficients[..., 1:]

    @property
    def terms(self) -> tuple[str, ...]:
        labels = self.regressors.labels()
        return ("intercept", *(labels[place] for place in _sloped(self.regressors)))

    @property
    def shared(self) -> tuple[str, ...]:
        return (*(self.terms[term] for term in self.shared_terms), *["spread"] * self.tied)

    @property
    def _own_terms(self) -> tuple[int, ...]:
        return tuple(term for term in range(len(self.terms)) if term not in self.shared_terms)

    def _columns(self, covariates: Float[Array, "n K"]) -> Float[Array, "slopes n"]:
        """Return the regressors that have a slope, a row each."""
        return covariates.T if self.regressors.offset is None else covariates.T[_sloped(self.regressors)]

    def predictor(self, covariates: Float[Array, "n K"]) -> Float[Array, "d *outputs n"]:
        """Return each state's linear predictor, in the widest floats, since its terms may nearly cancel."""
        found = linear.predictor(self._coefficients.widened(), self._columns(covariates))
        if self.regressors.offset is None or not self.takes_offset:
            return found
        return found + jnp.expand_dims(self.offsets(covariates, self.regressors), 0)

    def _predictor_on_host(self, steps: np.ndarray) -> Float[np.ndarray, "n d *outputs"]:
        covariates = self.split(np.asarray(steps, np.float64))[1]
        found = np.asarray(self.coefficients) @ design_of(covariates, self.regressors).T
        return np.moveaxis(found + self.offsets(covariates, self.regressors), -1, 0)

    @classmethod
    def offsets(cls, covariates: AnyArray, regressors: Regressors) -> AnyArray | float:
        if regressors.offset is None or not cls.takes_offset:
            return 0.0
        return covariates[:, regressors.offset - regressors.covariates]

    def _filled(self, steps: Array) -> tuple[Array, Array, Array]:
        """Split blanked steps, with zeros for the missing ones, and mark those that are not."""
        seen = ~jnp.isnan(steps[:, 0])
        return *self.split(jnp.where(seen[:, None], steps, 0).astype(parameters.widest_float())), seen

    def scorer(self) -> Scorer:
        def score(steps: Array) -> Array:
            x, covariates, seen = self._filled(steps)
            return jnp.where(seen[:, None], self.log_prob(x, covariates), 0)

        return score

    def options(self) -> dict[str, Any]:
        return {"regressors": self.regressors, "shared": self.shared}

    def to_layout(self) -> Layout:
        return {"intercepts": self.intercepts, "slopes": self.slopes} | (
            {"shared": list(self.shared)} if self.shared else {}
        )

    @classmethod
    def from_saved(cls, layout: Layout, regressors: Regressors) -> Self:
        return cls.from_layout(layout | {"covariates": regressors})

    def estimates(self) -> dict[str, Estimate]:
        coefficients, found = self._coefficients.widened(), {}
        for index, term in enumerate(self.terms):
            values = coefficients[0 if index in self.shared_terms else slice(None), ..., index]
            found[f"slope.{term}" if index else term] = Estimate(values, labels=self._output_labels())
        return found

    def _output_labels(self) -> tuple[tuple[str, ...], ...]:
        return ()

    def to_unconstrained(self) -> dict[str, PyTree]:
        coefficients = self._coefficients.high + self._coefficients.low
        own, shared = (np.array(terms, int) for terms in (self._own_terms, self.shared_terms))
        return {"own": coefficients[..., own], "shared": coefficients[:1, ..., shared]}

    def from_unconstrained(self, params: dict[str, PyTree]) -> Self:
        return self.evolve(_coefficients=Reals.plain(self._interleaved(params["own"], params["shared"])))

    def _interleaved(self, own: Array, shared: Array) -> Array:
        if not self.shared_terms:
            return own
        shared = jnp.broadcast_to(shared, own.shape[:-1] + shared.shape[-1:])
        return jnp.concatenate([own, shared], -1)[..., np.argsort(self._own_terms + self.shared_terms)]

    def _sharing(self, names: Collection[str], sizes: np.ndarray) -> Self:
        """Return the rough fit with the named coefficients made the same, by an average over the states."""
        terms, tied = self._meant_by(names)
        coefficients = np.array(self.coefficients)
        coefficients[..., terms] = np.average(coefficients[..., terms], 0, sizes) if terms else 0
        return self.evolve(_coefficients=linear.wrapped(coefficients), shared_terms=terms, tied=tied)

    def units_of(self, values: np.ndarray) -> Units:
        columns, units = math.prod(self.event_shape), Units.none(values.shape[1])
        places = columns + _sloped(self.regressors)
        units.shift[places], units.scale[places] = Units.of(values[:, places])
        if 0 in self.shared_terms:  # Then the states meet where a regressor is 0, which must stay its origin.
            units.shift[places[np.array(self._own_terms, int) - 1]] = 0
        return units

    def rescaled(self, units: Units) -> Self:
        places = math.prod(self.event_shape) + _sloped(self.regressors)
        moved = linear.rescaled(self.coefficients, Units(units.shift[places], units.scale[places]))
        return self.evolve(_coefficients=linear.wrapped(moved))

    def require_identifiable(self, values: np.ndarray) -> None:
        x, covariates = self.split(values)
        is_seen = ~np.isnan(values).any(1) & ~((x == -1) & self.is_discrete).reshape(len(x), -1).any(1)
        what = "the lags and covariates" if self.regressors.lags else "the covariates"
        linear.require_independent(what, self.terms[1:], covariates[is_seen][:, _sloped(self.regressors)])

    def sort_keys(self, x: np.ndarray) -> list[np.ndarray]:
        """The predictor at the mean regressors, so that the origin of a covariate does not matter."""
        typical = np.r_[1, self.split(x)[1].mean(0)[_sloped(self.regressors)]]
        return list((np.asarray(self.coefficients) @ typical).reshape(self.num_states, -1).T)


SPREADS = ("spread", "variance", "variances", "covariance", "covariances", "size", "sizes")


def _sloped(regressors: Regressors) -> np.ndarray:
    """Return the places of the regressors that have a slope: all but an offset."""
    places = np.arange(regressors.width)
    return (
        places if regressors.offset is None else np.delete(places, regressors.offset - regressors.covariates)
    )


def design_of(covariates: np.ndarray, regressors: Regressors) -> np.ndarray:
    """Return the `[n, terms]` matrix of a regression on the host."""
    return np.column_stack([np.ones(len(covariates)), covariates[:, _sloped(regressors)]])
