"""Linear predictors, which regressions and logistic transitions share.

Coefficients lie on a last axis: the intercept, then a slope for each regressor.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hmmfix import parameters
from hmmfix.data.arrays import AnyArray, namespace
from hmmfix.kernels.semirings import einsum
from hmmfix.parameters import Reals
from hmmfix.part import Units

# Up to this many regressors, a sum written out term by term fuses with what follows it.
_FEW_TERMS = 6
# A regressor is collinear if the others explain all but this share of its standard deviation.
_COLLINEAR = 1e-6
# With less information, a predictor has a standard error of over 30 on the scale of a logit or a logarithm.
_FLAT = 1e-3


def joined(intercepts: AnyArray, slopes: AnyArray) -> AnyArray:
    """Return the coefficients, from the results of `parameters.as_real`. One slope needs no axis."""
    slopes = slopes[..., None] if slopes.shape == intercepts.shape else slopes
    if slopes.shape[:-1] != intercepts.shape:
        raise ValueError(
            f"slopes must have the shape of the intercepts, {intercepts.shape}, and a last axis for the "
            f"regressors, not {slopes.shape}"
        )
    return namespace([intercepts, slopes]).concatenate([intercepts[..., None], slopes], -1)


def predictor(coefficients: Float[Array, "... 1+K"], columns: Float[Array, "K n"]) -> Float[Array, "... n"]:
    """Return `intercept + slopes @ columns`, with the steps last, where they fill the vector registers."""
    columns = columns.astype(coefficients.dtype)
    if not 0 < len(columns) <= _FEW_TERMS:
        return coefficients[..., :1] + einsum("...k,kn->...n", coefficients[..., 1:], columns)
    columns = jnp.expand_dims(columns, range(1, coefficients.ndim))
    terms = (coefficients[..., k + 1, None] * column for k, column in enumerate(columns))
    return functools.reduce(jnp.add, terms, coefficients[..., :1])


def with_ones(columns: Float[Array, "K n"]) -> Float[Array, "1+K n"]:
    return jnp.concatenate([jnp.ones((1, columns.shape[1]), columns.dtype), columns])


def rescaled(coefficients: AnyArray, units: Units) -> AnyArray:
    """Return the coefficients that give the same predictor once `units` has mapped the regressors."""
    slopes = coefficients[..., 1:] / units.scale.reshape(*[1] * (coefficients.ndim - 1), -1)
    return joined(coefficients[..., 0] - slopes @ units.shift, slopes)


def exact(stored: Reals) -> AnyArray:
    """Return all the digits that are stored: on the host outside a trace, where that compiles nothing."""
    return stored.on_host() if namespace(stored) is np else stored.widened()


def wrapped(values: AnyArray) -> Reals:
    """Wrap the result of a computation on the host or in a trace."""
    return Reals(values, namespace([values]).zeros_like(values))  # type: ignore[arg-type]


def least_squares(design: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return rough `[d, outputs, terms]` coefficients for `[n, d]` weights, however few steps a state has."""
    weighted = weights.T[:, None] * design.T
    gram = weighted @ design
    ridge = (1e-6 * np.diagonal(gram, axis1=1, axis2=2) + 1e-12)[..., None] * np.eye(design.shape[1])
    return np.linalg.solve(gram + ridge, weighted @ targets).swapaxes(1, 2)


def require_independent(what: str, labels: Sequence[str], values: np.ndarray) -> None:
    """Refuse regressors `[n, K]` whose slopes no data could tell from each other or from the intercept."""
    if not labels:
        return
    if len(values) <= len(labels):
        raise ValueError(
            f"{len(values)} usable steps are too few to fit an intercept and {len(labels)} slopes"
        )
    values = values.astype(np.float64)
    centred = values - values.mean(0)
    spreads = centred.std(0)
    if (is_constant := spreads <= 1e-14 * abs(values[0])).any():
        at = int(is_constant.argmax())
        raise ValueError(
            f"{what}: {labels[at]!r} is constant (always {values[0, at]:g}), and an intercept is always "
            "added: drop it"
        )
    factor = np.asarray(np.linalg.qr(centred / (spreads * len(values) ** 0.5), "r"))
    if (is_explained := abs(np.diagonal(factor)) < _COLLINEAR).any():
        at = int(is_explained.argmax())
        shares = np.linalg.solve(factor[:at, :at], factor[:at, at])
        others = ", ".join(repr(labels[other]) for other in np.flatnonzero(abs(shares) > 1e-4).tolist())
        raise ValueError(
            f"{what} are collinear: {labels[at]!r} is a linear function of {others}, so drop one of them"
        )


def runaway(information: Float[np.ndarray, "O P O P"], design: Float[np.ndarray, "n P"]) -> list[int] | None:
    """Return the terms along which predictors can change while the likelihood does not, if there are any.

    That is so where the fitted probabilities have reached 0 or 1. `design` is a sample, in standard units.
    """
    design = design[~np.isnan(design).any(1)]
    if not (information.size and len(design)):
        return None
    # A few outliers must not set the scale.
    design = design / np.maximum(abs(design - np.median(design, 0)).max(1, keepdims=True) / 10, 1)
    sizes, axes = np.linalg.eigh(design.T @ design / len(design))
    is_spanned = sizes > 1e-12 * sizes.max()
    # Each of these changes of the coefficients moves a predictor by about 1.
    changes = np.kron(np.eye(len(information)), axes[:, is_spanned] / sizes[is_spanned] ** 0.5)
    curvatures, directions = np.linalg.eigh(changes.T @ information.reshape(len(changes), -1) @ changes)
    if not (is_flat := abs(curvatures) < _FLAT).any():
        return None
    moved = (changes @ directions[:, is_flat]).reshape(len(information), design.shape[1], -1)
    shares = np.linalg.norm(moved, axis=(0, 2))
    return np.flatnonzero(shares > 0.2 * shares.max()).tolist()


def named_by_size(
    terms: Sequence[str], places: list[int], coefficients: Float[np.ndarray, "O P"]
) -> tuple[str, ...]:
    """Name those of the regressors at these places whose slopes, in standard units, have grown large."""
    sizes = {place: abs(coefficients[:, place]).max() for place in places if place}
    return tuple(terms[place] for place, size in sizes.items() if size > max(3, 0.2 * max(sizes.values())))


def stored(intercepts: object, slopes: object) -> Reals:
    """Check and store coefficients that a user gave."""
    given = parameters.as_real("intercepts", intercepts)
    if getattr(slopes, "size", None) == 0:
        return Reals.of(given[..., None])
    return Reals.of(joined(given, parameters.as_real("slopes", slopes)))
