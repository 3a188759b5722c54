"""The dual control problem on the tree of all V^T paths, in NumPy float64, for small cases.

A process is a list with an array for each time t, whose first t axes are the symbols seen so far:
`U[2][0, 1]` is the control after the symbols 0, 1. So every process is adapted. The letters are the paper's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmmfix import parameters
from hmmfix.dual import inputs
from hmmfix.model import HMM

# The most numbers in one level of a tree: paths times states, and times states again for `apply_map`.
MAX_SIZE = 1 << 22
MAX_STEPS = 22

Process = list[np.ndarray]


class Representation(NamedTuple):
    """The predictor `constant - sum_t controls[t] . e(z_{t+1})`."""

    constant: float
    controls: Process


class Solution(NamedTuple):
    """`y[t][..., d]` and the estimates S_t up to T; `v[t][..., d, m]` and `controls[t][..., m]` before T."""

    y: Process
    v: Process
    controls: Process
    estimates: Process


def _require_small(symbols: int, steps: int, width: int) -> None:
    if steps > MAX_STEPS or symbols**steps * width > MAX_SIZE:
        raise ValueError(
            f"a tree of {symbols}^{steps} paths with {width} numbers each is past the limit of {MAX_SIZE:,} "
            f"numbers and {MAX_STEPS} steps: hf.explain and dual.apply_map work on one path of any length"
        )


def _read_model(model: HMM, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mu, A, C = inputs.on_host("the path tree", model)
    _require_small(C.shape[1], parameters.require_whole("steps", steps), len(mu))
    return mu, A, C


def _read_level(name: str, values: Any, symbols: int, t: int, width: int) -> np.ndarray:
    """Read a vector for each path of length t, or one for all of them."""
    shape = (symbols,) * t + (width,)
    if np.shape(values) not in (shape, shape[-1:]):
        raise ValueError(f"{name} must have shape {shape} or ({width},), not {np.shape(values)}")
    return np.broadcast_to(parameters.as_real(name, values) if width else 0, shape).astype(np.float64)


def _split(g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Write a function of the symbol, along the last axis, in its one form `mean + v . e(z)`."""
    mean = g.mean(-1)
    return mean, g[..., 1:] - mean[..., None]


def _dot_e(v: np.ndarray) -> np.ndarray:
    """Return `v . e(z)` for each z, where e(1)..e(m) are the unit vectors and e(0) is minus their sum."""
    return np.concatenate([-v.sum(-1, keepdims=True), v], -1)


def represent(predictor: Any) -> Representation:
    """Return the unique constant and adapted controls that give `predictor[z_1, ..., z_T]` on every path."""
    shape = np.shape(predictor)
    if len(set(shape)) > 1:
        raise ValueError(f"predictor must have shape (V,) * T, a value for each path, not {shape}")
    _require_small(max(shape, default=1), len(shape), 1)
    values, controls = parameters.as_real("predictor", predictor).astype(np.float64), list[np.ndarray]()
    for _ in shape:
        values, v = _split(values)
        controls.insert(0, -v)
    return Representation(float(values), controls)


def estimates(constant: float, controls: Sequence[np.ndarray]) -> Process:
    """Return S_0..S_T, where `S_t = constant - sum_{s<t} controls[s] . e(z_{s+1})`, undoing `represent`."""
    levels = [np.asarray(constant, np.float64)]
    for control in controls:
        levels.append(levels[-1][..., None] - _dot_e(np.asarray(control)))
    return levels


def _joints(mu: np.ndarray, A: np.ndarray, C: np.ndarray, steps: int) -> Process:
    """Return P(z_1..z_t, X_t = x) for t = 0..T."""
    levels = [mu]
    for _ in range(steps):
        levels.append((levels[-1][..., None, :] * C.T) @ A)
    return levels


def _divide(a: np.ndarray, b: np.ndarray, otherwise: Any = 0) -> np.ndarray:
    return np.where(b != 0, a / np.where(b != 0, b, 1), otherwise)


def probabilities(model: HMM, steps: int) -> np.ndarray:
    """Return the probability of each path, `(V,) * steps`."""
    return _joints(*_read_model(model, steps), steps)[-1].sum(-1)


def beliefs(model: HMM, steps: int) -> Process:
    """Return pi_1..pi_T, which are 0 on impossible paths."""
    joints = _joints(*_read_model(model, steps), steps)
    return [_divide(joint, joint.sum(-1, keepdims=True)) for joint in joints[1:]]


def _solve(model: HMM, steps: int, terminal: Any, control: Callable[[int, np.ndarray], Any]) -> Solution:
    """Solve the equation, with `control(t, g)` choosing U_t from `g[..., x, z] = (A Y_{t+1})(x)`."""
    mu, A, C = _read_model(model, steps)
    c = C[:, 1:] - C[:, :1]
    y, v, controls = [_read_level("terminal", terminal, C.shape[1], steps, len(mu))], [], []
    for t in reversed(range(steps)):
        g = np.swapaxes(y[-1] @ A.T, -1, -2)
        (mean, v_t), u_t = _split(g), control(t, g)
        y.append(mean + u_t @ c.T + (v_t * c).sum(-1))
        v.append(v_t)
        controls.append(u_t)
    return Solution(y[::-1], v[::-1], controls[::-1], estimates(mu @ y[-1], controls[::-1]))


def solve(model: HMM, controls: Sequence[Any], terminal: Any) -> Solution:
    """Solve `Y_t = A Y_{t+1} + c . (U_t + V_t) - V_t . e(Z_{t+1})` back from `Y_T = terminal`.

    `controls[t]` is `(V,) * t + (V - 1,)` and `terminal` is `(V,) * T + (d,)`, or one vector for all paths.
    """

    def given(t: int, g: np.ndarray) -> np.ndarray:
        return _read_level(f"controls[{t}]", controls[t], g.shape[-1], t, g.shape[-1] - 1)

    return _solve(model, len(controls), terminal, given)


def _variance(values: np.ndarray, law: np.ndarray) -> np.ndarray:
    return (law * (values - (law * values).sum(-1, keepdims=True)) ** 2).sum(-1)


def cost(model: HMM, controls: Sequence[Any], terminal: Any) -> float:
    """Return J(U; F), which by duality is the mean squared error of S_T as an estimate of F(X_T)."""
    found = solve(model, controls, terminal)
    mu, A, C = _read_model(model, len(controls))
    total = _variance(found.y[0], mu)
    for t, joint in enumerate(_joints(mu, A, C, len(controls))[:-1]):
        later = found.y[t + 1] - found.y[t + 1].mean(-1, keepdims=True)
        gamma = later**2 @ A.T - (later @ A.T) ** 2
        # R(x) is the covariance of e(Z) in state x, so its quadratic form is a variance.
        quadratic = _variance(_dot_e(found.controls[t][..., None, :] + found.v[t]), C)
        total += (joint * ((gamma * C.T).sum(-2) + quadratic)).sum()
    return float(total)


def feedback(model: HMM, guesses: Sequence[Any], terminal: Any) -> Solution:
    """Solve the equation with the optimal control's formula, but `guesses` rho_1..rho_T in place of pi.

    The control solves `rho(R) U = -(rho((c - rho(c)) Y_t) + rho(R V_t))`, in which Y_t contains U. These are
    the normal equations of regressing `(A Y_{t+1})(X_t)` on the next symbol, so their solution is a
    conditional mean and needs no inverse. The paper's pseudo-inverse misses it where rho(R) is singular.
    """
    mu, _, C = _read_model(model, len(guesses))
    rho = [mu] + [
        _read_level(f"guesses[{t}]", guess, C.shape[1], t + 1, len(mu)) for t, guess in enumerate(guesses)
    ]

    def regress(t: int, g: np.ndarray) -> np.ndarray:
        joint = rho[t][..., None] * C
        weighted, p = (joint * g).sum(-2), joint.sum(-2)
        overall = _divide(weighted.sum(-1, keepdims=True), p.sum(-1, keepdims=True))
        return -_split(_divide(weighted, p, overall))[1]

    return _solve(model, len(guesses), terminal, regress)


def optimal_control(model: HMM, steps: int, terminal: Any) -> Solution:
    """Return the solution that minimises J. On each possible path, its `estimates[t]` is `pi_t . y[t]`."""
    return feedback(model, beliefs(model, steps), terminal)


def apply_map(model: HMM, guesses: Sequence[Any]) -> Process:
    """Return the general N(rho): at time t, the estimate that `feedback` gives of each state's indicator."""
    mu, _, C = _read_model(model, len(guesses))
    _require_small(C.shape[1], len(guesses), len(mu) ** 2)
    return [
        np.stack([feedback(model, guesses[:t], f).estimates[-1] for f in np.eye(len(mu))], -1)
        for t in range(1, len(guesses) + 1)
    ]
