"""Logistic regression of yes or no, and of symbols."""

from collections.abc import Collection, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from hmmfix import linear, parameters
from hmmfix.alphabet import Alphabet
from hmmfix.data.arrays import AnyArray
from hmmfix.emissions.categorical import Categorical
from hmmfix.emissions.glm import GeneralisedLinear
from hmmfix.emissions.laws import Law, Table
from hmmfix.emissions.regression import Declared
from hmmfix.part import Layout
from hmmfix.pytree import is_traced
from hmmfix.regressors import Regressors


class BernoulliRegression(GeneralisedLinear):
    """In state i, the log-odds of a 1 are `intercepts[i] + slopes[i] @ regressors + offset`.

    `intercepts` is `[d]` and `slopes` is `[d, K]`, for the lags and then the covariates. `offset` is the name
    or number of a covariate that has no slope.
    """

    saved_as = "bernoulli-regression"
    fit_names = {"bernoulli": {}}

    def _outcomes(self, x: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the successes and the failures."""
        return x, 1 - x

    def log_density(self, x: Array, predictors: Array) -> Array:
        (successes, failures), odds = self._outcomes(x), predictors[:, 0]
        return successes[None] * odds - (successes + failures)[None] * jax.nn.softplus(odds)

    def derivatives(self, x: Array, predictors: Array) -> tuple[Array, Array]:
        successes, failures = (counts[None, None] for counts in self._outcomes(x))
        yes, no = jax.nn.sigmoid(predictors), jax.nn.sigmoid(-predictors)
        return successes * no - failures * yes, ((successes + failures) * yes * no)[:, None]

    def linked(self, x: np.ndarray) -> np.ndarray:
        successes, failures = self._outcomes(x)
        return np.log(successes + 0.25) - np.log(failures + 0.25)

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(self._of_states(states, regressors)[:, 0])).astype(
            jnp.int32
        )

    def _probs_on_host(self, steps: np.ndarray) -> Float[np.ndarray, "n d 2"]:
        with np.errstate(invalid="ignore"):
            return np.exp(-np.logaddexp(0, self._predictor_on_host(steps)[..., None] * [1, -1]))

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [Table(self._probs_on_host(steps))]

    @property
    def num_outcomes(self) -> float:
        return 2

    @property
    def support(self) -> str:
        return "0 or 1, or -1 for a missing one"


class CategoricalRegression(GeneralisedLinear):
    """In state i, the log-odds of symbol v + 1 against symbol 0 are `intercepts[i, v] + slopes[i, v] @ x`.

    `intercepts` is `[d, V - 1]` and `slopes` is `[d, V - 1, K]`. A lag is an indicator for each symbol but 0.
    """

    static = ("alphabet",)
    saved_as = "categorical-regression"
    fit_names = {"categorical": {}}
    takes_offset = False

    def __init__(
        self,
        intercepts: ArrayLike,
        slopes: ArrayLike,
        alphabet: Alphabet | Iterable[str] | None = None,
        *,
        covariates: Declared = None,
        lags: int = 0,
        shared: Collection[str] = (),
    ) -> None:
        if (given := parameters.as_real("intercepts", intercepts)).ndim != 2:
            raise ValueError(f"intercepts must have shape [states, symbols - 1], not {given.shape}")
        symbols = given.shape[1] + 1
        self.alphabet = Categorical(np.full((1, symbols), 1 / symbols), alphabet).alphabet
        self._declare(linear.stored(given, slopes), covariates, lags, shared, symbols=symbols)

    @property
    def num_outcomes(self) -> int:
        return self._coefficients.high.shape[1] + 1

    def _log_probs(self, predictors: Float[Array, "d O n"]) -> Float[Array, "d V n"]:
        return jax.nn.log_softmax(jnp.pad(predictors, ((0, 0), (1, 0), (0, 0))), 1)

    def _indicators(self, x: Array) -> Float[Array, "1 V n"]:
        return jax.nn.one_hot(x.astype(jnp.int32), self.num_outcomes, dtype=x.dtype, axis=0)[None]

    def log_density(self, x: Array, predictors: Array) -> Array:
        return (self._indicators(x) * self._log_probs(predictors)).sum(1)

    def derivatives(self, x: Array, predictors: Array) -> tuple[Array, Array]:
        probs = jnp.exp(self._log_probs(predictors)[:, 1:])
        identity = np.eye(probs.shape[1])[None, :, :, None]
        return self._indicators(x)[:, 1:] - probs, probs[:, :, None] * (identity - probs[:, None])

    def symbols_given(self, regressors: AnyArray) -> Float[AnyArray, "n d V"]:
        if is_traced((self, regressors)):
            return jnp.exp(self._log_probs(self._predictors(jnp.asarray(regressors)))).transpose(2, 0, 1)
        logits = self._predictor_on_host(np.pad(regressors, ((0, 0), (1, 0))))
        logits = np.pad(logits, ((0, 0), (0, 0), (1, 0)))
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def sample_given(self, key: Array, states: Int[Array, " n"], regressors: Array) -> Array:
        logits = jnp.pad(self._of_states(states, regressors), ((0, 0), (1, 0)))
        return jax.random.categorical(key, logits).astype(jnp.int32)

    def laws(self, steps: np.ndarray) -> list[Law]:
        return [Table(np.asarray(self.symbols_given(self.split(steps)[1])))]

    @classmethod
    def from_weights(  # type: ignore[override]
        cls,
        x: np.ndarray,
        weights: np.ndarray,
        covariates: np.ndarray,
        regressors: Regressors | None = None,
        shared: Collection[str] = (),
        alphabet: Alphabet | None = None,
        symbols: int | None = None,
    ) -> Self:
        if (size := symbols or (len(alphabet) if alphabet else int(x.max()) + 1)) < 2:
            raise ValueError("obs has only one symbol, so there is nothing for covariates or lags to explain")
        shaped = linear.wrapped(np.zeros((weights.shape[1], size - 1, 1)))
        return cls.assemble(alphabet=alphabet, _coefficients=shaped)._roughly_fitted(
            x, weights, covariates, regressors, shared
        )

    def linked(self, x: np.ndarray) -> np.ndarray:
        logs = np.log(np.eye(self.num_outcomes)[x.astype(int)] + 0.5 / self.num_outcomes)
        return logs[:, 1:] - logs[:, :1]

    def options(self) -> dict[str, Any]:
        return super().options() | {"alphabet": self.alphabet, "symbols": self.num_outcomes}

    def _symbols(self) -> tuple[str, ...]:
        return self.alphabet.labels if self.alphabet else tuple(map(str, range(self.num_outcomes)))

    def _output_labels(self) -> tuple[tuple[str, ...], ...]:
        return (self._symbols()[1:],)

    def require_identifiable(self, values: np.ndarray) -> None:
        if len(absent := np.setdiff1d(np.arange(self.num_outcomes), values[:, 0])):
            raise ValueError(
                f"the symbol {self._symbols()[absent[0]]!r} never occurs, so its odds cannot be found: "
                "number the symbols 0, 1, 2, ... with none left out, or pass them as strings"
            )
        super().require_identifiable(values)

    def encode(self, sequence: Any) -> np.ndarray:
        return Categorical.assemble(alphabet=self.alphabet).encode(sequence)

    def labelled(self, names: tuple[str, ...] | None, alphabets: list[Alphabet | None]) -> Self:
        return self.evolve(alphabet=alphabets[0])

    def without_labels(self) -> Self:
        return self.evolve(alphabet=None)

    def to_layout(self) -> Layout:
        return super().to_layout() | ({"alphabet": list(self.alphabet.labels)} if self.alphabet else {})

    @property
    def support(self) -> str:
        return f"a symbol from 0 to {self.num_outcomes - 1}, or -1 for a missing one"
