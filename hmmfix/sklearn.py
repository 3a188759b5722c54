"""scikit-learn estimators, which work with `clone`, pipelines and `GridSearchCV`."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from hmmfix import inference, sampling
from hmmfix.data.arrays import is_table
from hmmfix.data.layout import split
from hmmfix.emissions.naming import Asked
from hmmfix.extras import import_extra
from hmmfix.learn.groups import fit_each
from hmmfix.learn.settings import Prior

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin, TransformerMixin  # noqa: E402
from sklearn.utils import Tags, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted  # noqa: E402


@dataclass(repr=False, eq=False)
class _Base(BaseEstimator):
    """The parameters are those of `hmmfix.fit`, with `random_state` for its `seed`."""

    num_states: int = 2
    emission: Asked = "auto"
    structure: str | None = None
    durations: str | None = None
    lags: int | None = None
    components: int | None = None
    trials: int | None = None
    stationary: bool = False
    prior: Prior | None = None
    alphabet: Any = None
    method: str = "auto"
    starts: int | None = None
    max_iterations: int | None = None
    tolerance: float = 1e-8
    random_state: int | np.random.RandomState | None = 0

    def _options(self) -> dict[str, Any]:
        options = self.get_params(deep=False)
        seed = options.pop("random_state")
        seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31 - 1)
        return options | {"seed": seed}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        accepted = tags.input_tags
        accepted.allow_nan = accepted.string = accepted.one_d_array = accepted.three_d_array = True
        return tags


class HMMEstimator(TransformerMixin, DensityMixin, _Base):
    """One HMM for all of `X`.

    The rows of a frame, a series or an array of up to two axes are the steps of one sequence, or of several
    that `lengths` parts, as in hmmlearn. The items of a list or a 3-D array are whole sequences, and results
    for each step are then lists.

    Fitted attributes: `model_`, and `result_`, the `hmmfix.Fit`.
    """

    def fit(self, X: Any, y: object = None, lengths: ArrayLike | None = None) -> Self:
        sequences = _sequences(X, lengths)
        (self.result_,) = fit_each(sequences, [range(len(sequences))], self._options())
        self.model_ = self.result_.model
        return self

    def score(self, X: Any, y: object = None, lengths: ArrayLike | None = None) -> float:
        """Return the total log-likelihood."""
        check_is_fitted(self)
        return float(inference.log_likelihood(self.model_, _sequences(X, lengths)).sum())

    def score_samples(self, X: Any, lengths: ArrayLike | None = None) -> np.ndarray:
        """Return the log-likelihood of each item of `X`: a sequence's, or a step's given those before it."""
        check_is_fitted(self)
        if _holds_sequences(X):
            return inference.log_likelihood(self.model_, _sequences(X, lengths))
        return np.concatenate(inference.log_likelihood(self.model_, _sequences(X, lengths), per_step=True))

    def predict(self, X: Any, lengths: ArrayLike | None = None) -> np.ndarray | list[np.ndarray]:
        """Return the likeliest path of states."""
        check_is_fitted(self)
        return _like(X, inference.viterbi(self.model_, _sequences(X, lengths)).path)

    def predict_proba(self, X: Any, lengths: ArrayLike | None = None) -> np.ndarray | list[np.ndarray]:
        """Return each step's probabilities of the states, given its whole sequence."""
        check_is_fitted(self)
        return _like(X, inference.smooth(self.model_, _sequences(X, lengths)).smoothed)

    def transform(self, X: Any, lengths: ArrayLike | None = None) -> np.ndarray:
        """Return a feature for each state: a sequence's share of time in it, or a step's belief in it.

        A step's belief is filtered, so that no later step leaks into a model that is trained on it.
        """
        check_is_fitted(self)
        if _holds_sequences(X):
            return np.stack([each.sum(0) / max(len(each), 1) for each in self.predict_proba(X, lengths)])
        return np.concatenate(inference.filter(self.model_, _sequences(X, lengths)).filtered)

    def fit_transform(self, X: Any, y: object = None, lengths: ArrayLike | None = None) -> np.ndarray:
        return self.fit(X, y, lengths).transform(X, lengths)

    def fit_predict(
        self, X: Any, y: object = None, lengths: ArrayLike | None = None
    ) -> np.ndarray | list[np.ndarray]:
        return self.fit(X, y, lengths).predict(X, lengths)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"state{state}" for state in range(self.model_.num_states)], object)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the observations and the states of one sequence with this many steps."""
        check_is_fitted(self)
        drawn = sampling.sample(self._options()["seed"], self.model_, n_samples)
        return np.asarray(drawn.observations), np.asarray(drawn.states)


class HMMClassifier(ClassifierMixin, _Base):
    """An HMM for each class, and Bayes' rule. Each item of `X` is a sequence, such as an array or a text.

    Fitted attributes: `classes_`, and for each of them `class_prior_`, `models_` and `results_`.
    """

    def fit(self, X: Any, y: ArrayLike) -> Self:
        sequences, labels = _items(X), column_or_1d(y)
        check_classification_targets(labels)
        if len(sequences) != len(labels):
            raise ValueError(f"X has {len(sequences)} sequences, but y has {len(labels)} labels")
        classes, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
        members = [np.flatnonzero(numbers == number) for number in range(len(classes))]
        self.results_ = fit_each(sequences, members, self._options())
        self.models_ = [result.model for result in self.results_]
        self.classes_, self.class_prior_ = classes, counts / len(labels)
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        joint = inference.log_likelihood(self.models_, _items(X)).T + np.log(self.class_prior_)
        if (impossible := np.isneginf(joint).all(1)).any():
            raise ValueError(f"sequence {impossible.argmax()} has probability 0 in every class")
        return log_softmax(joint, 1)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]


def _holds_sequences(X: Any) -> bool:
    if isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 3:
        return bool(len(X)) and hasattr(X[0], "__len__")
    is_column = getattr(X, "ndim", 0) == 1 and len(X)
    return bool(is_column) and not isinstance(first := next(iter(X)), str) and hasattr(first, "__len__")


def _sequences(X: Any, lengths: ArrayLike | None) -> list[Any]:
    if not _holds_sequences(X):
        return _items([X] if lengths is None else split(X, lengths))
    if lengths is not None:
        raise ValueError("`lengths` parts the rows of one array, but X already holds whole sequences")
    return _items(X)


def _items(X: Any) -> list[Any]:
    """Return each item in a form that can only be read as a sequence."""
    items = X.to_numpy() if is_table(X) else X
    if getattr(items, "dtype", None) == np.dtype(object) and items.shape[1:] == (1,):
        items = items[:, 0]
    return [
        np.array(list(item), object)
        if isinstance(item, str)
        else np.asarray(item, object if item and isinstance(item[0], str) else None)
        if isinstance(item, list | tuple)
        else item
        for item in items
    ]


def _like(X: Any, by_sequence: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    return by_sequence if _holds_sequences(X) else np.concatenate(by_sequence)
