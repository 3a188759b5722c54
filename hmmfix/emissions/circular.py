"""Laws on a circle, which has tails only once it is cut open. The cut lies opposite the mean direction."""

import math

import numpy as np
from jaxtyping import Array

from hmmfix.emissions.laws import Law, Mixture, Tails

# An integral stops where the density has fallen by this many nats.
_NEGLIGIBLE = 36
_NODES = 20


def wrapped[Angles: (Array, np.ndarray)](angles: Angles) -> Angles:
    """Return the same angles between -pi and pi. Those already there keep every digit."""
    return angles - 2 * math.pi * (angles / (2 * math.pi)).round()


class VonMisesLaw(Law):
    """Von Mises laws, as distributions on the turn about `centre`."""

    is_circular = True

    def __init__(
        self, means: np.ndarray, concentrations: np.ndarray, centre: np.ndarray | None = None
    ) -> None:
        self.means, self.concentrations = wrapped(means), concentrations
        self.centre = self.means if centre is None else centre

    def resultant(self) -> np.ndarray:
        """Return the mean of `exp(i x)`."""
        from scipy.special import i0e, i1e

        return np.exp(1j * self.means) * i1e(self.concentrations) / i0e(self.concentrations)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return _circular_moments(self.resultant())

    def mixed(self, weights: np.ndarray) -> Law:
        return _CircularMixture(self, weights)

    def log_tails(self, x: np.ndarray) -> Tails:
        start, along = wrapped(self.centre + math.pi - self.means), wrapped(x - self.centre) + math.pi
        return Tails(self._log_arc(start, along), self._log_arc(-start, 2 * math.pi - along))

    def mass(self, edges: np.ndarray) -> np.ndarray:
        return np.exp(self._log_arc(wrapped(edges[:-1] - self.means), np.diff(edges, axis=0)))

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        return self._between(self.centre - math.pi, self.centre + math.pi, levels)

    def _log_arc(self, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        """Return the log-probability of an arc that starts within half a turn of the mean."""
        start, stop, concentrations = np.broadcast_arrays(start, start + length, self.concentrations)
        found = np.full(start.shape, -np.inf)
        for half_turn in range(-1, 3):  # Within each, the density only rises or only falls.
            ends = np.clip([start, stop], half_turn * math.pi, (half_turn + 1) * math.pi)
            is_met = ends[1] > ends[0]
            near, far = np.sort(abs(wrapped(ends[:, is_met])), 0)
            found[is_met] = np.logaddexp(found[is_met], _log_integral(near, far, concentrations[is_met]))
        return found


def _log_integral(near: np.ndarray, far: np.ndarray, concentrations: np.ndarray) -> np.ndarray:
    """Integrate the density between two distances from the mean, by Gauss and Legendre's rule."""
    from scipy.special import i0e

    first = np.sin(near / 2) ** 2
    faded = 2 * np.arcsin(np.sqrt(np.minimum(first + _NEGLIGIBLE / (2 * concentrations), 1)))
    half = np.maximum(np.minimum(far, faded) - near, 0) / 2
    total = sum(
        weight * np.exp(2 * concentrations * (first - np.sin((near + half * (1 + node)) / 2) ** 2))
        for node, weight in zip(*np.polynomial.legendre.leggauss(_NODES), strict=True)
    )
    with np.errstate(divide="ignore"):
        return np.log(total * half / (2 * math.pi * i0e(concentrations))) - 2 * concentrations * first


def _circular_moments(resultant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean direction, and the square of the circular standard deviation."""
    with np.errstate(divide="ignore"):
        return np.angle(resultant), -2 * np.log(np.minimum(abs(resultant), 1))


class _CircularMixture(Mixture):
    is_circular = True

    def __init__(self, law: VonMisesLaw, weights: np.ndarray) -> None:
        self.resultant = (weights * law.resultant()).sum(-1)
        self.centre = np.angle(self.resultant)
        super().__init__(VonMisesLaw(law.means, law.concentrations, self.centre[..., None]), weights)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return _circular_moments(self.resultant)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        return self._between(self.centre - math.pi, self.centre + math.pi, levels)
