"""The paper's definitions, transcribed literally in NumPy, and a log-space reference for explanations."""

from types import SimpleNamespace

import numpy as np

from tests import reference


def phi(f, nu, c, A):
    variance = 1 - (nu @ c) ** 2
    return 0.0 if abs(variance) < 1e-14 else -(nu @ ((A @ f) * (c - nu @ c))) / variance


def backward(mu, A, C, z, rho, f):
    """Equations (9) to (11). A missing symbol is one that every state emits with probability 1."""
    y, u = [np.asarray(f, float)], []
    for s in reversed(range(len(z))):
        c = 2 * C[:, z[s]] - 1 if z[s] >= 0 else np.ones(len(mu))
        u.insert(0, phi(y[0], rho[s - 1] if s else mu, c, A))
        y.insert(0, A @ y[0] + c * u[0])
    return np.array(y), np.array(u)


def apply_map(mu, A, C, z, rho):
    """Equation (12): one backward pass for each time and each basis function."""
    passes = [[backward(mu, A, C, z[:t], rho, f) for f in np.eye(len(mu))] for t in range(1, len(z) + 1)]
    return np.array([[mu @ y[0] - u.sum() for y, u in row] for row in passes])


def log_beliefs(mu, A, step_logs):
    """The logarithms of pi_0..pi_T."""
    beliefs, total = [reference.log(mu)], np.logaddexp.reduce
    for logs in step_logs:
        joint = beliefs[-1] + logs
        beliefs.append(total((joint - total(joint))[:, None] + reference.log(A), 0))
    return np.array(beliefs)


def predicted(mu, A, C, z):
    return np.exp(log_beliefs(mu, A, reference.symbol_logs(C, z))[1:])


def log_events(C, z):
    """The logarithms of e and of 1 - e at each step, `[T, 2, d]`."""
    others = np.array([np.delete(C, v, 1).sum(1) for v in range(C.shape[1])] + [np.zeros(len(C))])
    return np.stack([reference.symbol_logs(C, z), reference.log(others)[z]], 1)


def controls(A, events, log_rho, f):
    """The controls from Bayes' rule on "this outcome" and "another one", which loses no digits."""
    y, u = np.asarray(f, float), np.zeros(len(events))
    for s in reversed(range(len(events))):
        y, joints = A @ y, log_rho[s] + events[s]
        totals = np.logaddexp.reduce(joints, 1, keepdims=True)
        if np.isfinite(totals).all():
            seen, unseen = np.exp(joints - totals) @ y
            u[s] = (unseen - seen) / 2
        y = y + np.subtract(*np.exp(events[s])) * u[s]
    return u


def explanation(mu, A, events, f):
    log_pi, prior, chances = log_beliefs(mu, A, events[:, 0]), np.asarray(mu, float), []
    for log_e, _ in events:
        chances.append(prior @ np.exp(log_e))
        prior = prior @ A
    terms = -2 * (1 - np.array(chances)) * controls(A, events, log_pi, f)
    return SimpleNamespace(probability=np.exp(log_pi[-1]) @ f, baseline=prior @ f, contributions=terms)


def draw(rng, mu, A, C, steps, missing=0.0):
    state, symbols = rng.choice(len(mu), p=mu), []
    for _ in range(steps):
        symbols.append(rng.choice(C.shape[1], p=C[state]))
        state = rng.choice(len(mu), p=A[state])
    return np.where(rng.random(steps) < missing, -1, symbols)
