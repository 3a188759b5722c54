"""The law of one column in each state, for residuals, forecasts and plots. All of it is float64 NumPy.

A law's parameters broadcast to `[steps, d]`, and so does the `x` of its methods, which may have more axes in
front. Mixing over the states takes the last axis away.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Under this, a tail that was computed before its logarithm was taken has lost digits to underflow.
_LEAST_LOG_TAIL = -690.0
# Up to this, 1 minus a lower tail loses at most three of its sixteen digits.
_NEAR_ONE = 0.999
_SIGN_BIT = np.iinfo(np.int64).min


class Tails(NamedTuple):
    """P(X <= x) and P(X > x), or their logarithms. One rounds to 1 where the other has its digits."""

    lower: np.ndarray
    upper: np.ndarray


class Law:
    has_atoms = False  # Whether some single values have positive probability.
    is_circular = False

    def log_tails(self, x: np.ndarray) -> Tails:
        raise NotImplementedError

    def tails(self, x: np.ndarray) -> Tails:
        """Return the tails themselves, which are quicker to mix but underflow far out."""
        return Tails(*map(np.exp, self.log_tails(x)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance, or NaN if they are not known."""
        return np.array(np.nan), np.array(np.nan)

    def mixed(self, weights: np.ndarray) -> "Law":
        """Return the law if the last axis is drawn with these probabilities."""
        return Mixture(self, weights)

    def mass(self, edges: np.ndarray) -> np.ndarray:
        """Return the probability between each of the edges on the first axis and the next."""
        return np.diff(self.tails(edges).lower, axis=0)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        """Return the least x with P(X <= x) >= level."""
        mean, variance = self.moments()
        # Cantelli's inequality brackets every quantile.
        tail = np.minimum(levels, 1 - levels)
        reach = np.sqrt(variance / tail) + 1e-9 * abs(mean) + 1e-300
        with np.errstate(invalid="ignore"):
            low = np.nan_to_num(mean - reach, nan=-1e100).clip(-1e100, 1e100)
            high = np.nan_to_num(mean + reach, nan=1e100).clip(-1e100, 1e100)
        return self._between(low, high, levels)

    def _between(self, low: np.ndarray, high: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Bisect over the floats in their order, which ends exactly on a count or an atom."""
        low, high = _ranks(low), _ranks(high)
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
            lower, upper = self.log_tails(_floats(middle))
            is_enough = np.where(levels <= 0.5, lower >= np.log(levels), upper <= np.log1p(-levels))
            low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
        found = _floats(high)
        return np.where(np.isnan(lower), np.nan, np.where(abs(found) < 1e-300, 0, found))


def _ranks(x: np.ndarray) -> np.ndarray:
    """Number the floats in increasing order."""
    bits = np.asarray(x, np.float64).view(np.int64)
    return np.where(bits < 0, _SIGN_BIT - bits, bits)


def _floats(ranks: np.ndarray) -> np.ndarray:
    return np.where(ranks < 0, _SIGN_BIT - ranks, ranks).view(np.float64)


class SciPyLaw(Law):
    """A distribution of `scipy.stats`, by its name and its arguments there."""

    def __init__(self, name: str, *shapes: ArrayLike, **location_and_scale: ArrayLike) -> None:
        from scipy import stats  # Importing it takes as long as a small fit.

        self.family, self.shapes, self.keywords = getattr(stats, name), shapes, location_and_scale
        self.has_atoms = isinstance(self.family, stats.rv_discrete)

    def _at(self, x: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, list, dict]:
        """Return the chosen entries of `x`, and the family's arguments there."""
        x, *shapes = (np.broadcast_to(array, chosen.shape)[chosen] for array in (x, *self.shapes))
        keywords = {key: np.broadcast_to(a, chosen.shape)[chosen] for key, a in self.keywords.items()}
        return x, shapes, keywords

    def tails(self, x: np.ndarray) -> Tails:
        is_steady = max(map(np.ndim, (*self.shapes, *self.keywords.values()))) <= 1
        if not (self.has_atoms and is_steady and np.shape(x)[-1:] == (1,)):
            return self._tails(x)
        counts, places = np.unique(np.floor(x[..., 0]), return_inverse=True)  # Counts repeat.
        return Tails(*(tail.take(places, 0) for tail in self._tails(counts[:, None])))

    def _tails(self, x: np.ndarray) -> Tails:
        x = np.floor(x) if self.has_atoms else x
        with np.errstate(all="ignore"):
            lower = np.asarray(self.family.cdf(x, *self.shapes, **self.keywords))
            upper, is_near_one = 1 - lower, lower > _NEAR_ONE
            x, shapes, keywords = self._at(x, is_near_one)
            upper[is_near_one] = self.family.sf(x, *shapes, **keywords)
        return Tails(lower, upper)

    def log_tails(self, x: np.ndarray) -> Tails:
        x = np.floor(x) if self.has_atoms else x
        with np.errstate(all="ignore"):
            lower, upper = map(np.log, self.tails(x))
            if (is_lost := lower < _LEAST_LOG_TAIL).any():
                lower[is_lost] = self._far_tail(x, is_lost, -1)
            if (is_lost := upper < _LEAST_LOG_TAIL).any():
                upper[is_lost] = self._far_tail(x + self.has_atoms, is_lost, 1)
        return Tails(lower, upper)

    def _far_tail(self, x: np.ndarray, chosen: np.ndarray, outward: int) -> np.ndarray:
        """Return the log of the tail from `x` on, where the density falls off as good as geometrically."""
        x, shapes, keywords = self._at(x, chosen)
        log_density = self.family.logpmf if self.has_atoms else self.family.logpdf
        if self.has_atoms:
            step = 1
        else:
            end = self.family.support(*shapes, **keywords)[outward > 0]
            step = 1e-6 * np.minimum(abs(x - keywords.get("loc", 0)), abs(end - x))
        here, beyond = (log_density(at, *shapes, **keywords) for at in (x, x + outward * step))
        width = -1 / np.expm1(beyond - here) if self.has_atoms else step / (here - beyond)
        found = here + np.log(width)
        return np.where(np.isnan(found), -np.inf, np.minimum(found, _LEAST_LOG_TAIL))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            return self.family.stats(*self.shapes, **self.keywords)


class Normal(Law):
    def __init__(self, means: np.ndarray, deviations: np.ndarray) -> None:
        self.means, self.deviations = means, deviations

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return (x - self.means) / self.deviations

    def tails(self, x: np.ndarray) -> Tails:
        from scipy.special import ndtr

        z = self.standardised(x)
        lesser = ndtr(-abs(z))
        return Tails(abs((z > 0) - lesser), abs((z <= 0) - lesser))

    def log_tails(self, x: np.ndarray) -> Tails:
        from scipy.special import log_ndtr

        z = self.standardised(x)
        return Tails(log_ndtr(z), log_ndtr(-z))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.means, self.deviations**2


class Table(Law):
    """The symbols 0, 1, ..., with `probs[..., d, V]`."""

    has_atoms = True

    def __init__(self, probs: np.ndarray) -> None:
        self.probs, none = probs, np.zeros((*probs.shape[:-1], 1))
        below, above = (np.concatenate([none, part.cumsum(-1)], -1) for part in (probs, probs[..., ::-1]))
        self._tails = Tails(below, above[..., ::-1])

    def tails(self, x: np.ndarray) -> Tails:
        counted = np.floor(np.nan_to_num(x)).clip(-1, self.probs.shape[-1] - 1).astype(int) + 1
        if self.probs.ndim == 2 and counted.shape[-1:] == (1,):  # Whole rows are far quicker to gather.
            return Tails(*(tail.T.take(counted[..., 0], 0) for tail in self._tails))
        index = (*np.indices(self.probs.shape[:-1], sparse=True), counted)
        return Tails(*(tail[index] for tail in self._tails))

    def log_tails(self, x: np.ndarray) -> Tails:
        with np.errstate(divide="ignore"):
            return Tails(*map(np.log, self.tails(x)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        symbols = np.arange(self.probs.shape[-1])
        means = self.probs @ symbols
        return means, (self.probs * (symbols - means[..., None]) ** 2).sum(-1)


class Mixture(Law):
    """`law` with its last axis drawn at random."""

    def __init__(self, law: Law, weights: np.ndarray) -> None:
        self.law, self.weights, self.has_atoms = law, weights, law.has_atoms

    def tails(self, x: np.ndarray) -> Tails:
        return Tails(*(np.einsum("...d,...d", self.weights, tail) for tail in self.law.tails(x[..., None])))

    def log_tails(self, x: np.ndarray) -> Tails:
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.weights)
        return Tails(*(_log_sum(log_weights + tail) for tail in self.law.log_tails(x[..., None])))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        # A state that cannot occur may have no finite moments.
        means, variances = (np.where(self.weights == 0, 0, moment) for moment in self.law.moments())
        with np.errstate(invalid="ignore"):
            mean = (self.weights * means).sum(-1)
            return mean, (self.weights * (variances + (means - mean[..., None]) ** 2)).sum(-1)


def _log_sum(logs: np.ndarray) -> np.ndarray:
    logs = np.ascontiguousarray(np.moveaxis(logs, -1, 0))  # NumPy is slow to reduce along a short last axis.
    peak = np.nan_to_num(logs.max(0), neginf=0)
    with np.errstate(divide="ignore"):
        return peak + np.log(np.exp(logs - peak).sum(0))


class FromCdf(Law):
    """A law of which only the distribution function is known, so that its upper tail ends at 1e-16."""

    def __init__(
        self, cdf: Callable[[np.ndarray], np.ndarray], moments: tuple[ArrayLike, ArrayLike], has_atoms: bool
    ) -> None:
        self.cdf, self.known_moments, self.has_atoms = cdf, moments, has_atoms

    def log_tails(self, x: np.ndarray) -> Tails:
        lower = self.cdf(np.floor(x) if self.has_atoms else x).clip(0, 1)
        with np.errstate(divide="ignore"):
            return Tails(np.log(lower), np.log1p(-lower))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.known_moments[0]), np.asarray(self.known_moments[1])
