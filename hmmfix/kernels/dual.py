"""The backward difference equation and the map N, in the paper's letters.

Arrays are time-major, and beliefs are in the layout of the semiring. Step s reads `z[s]` and the guess rho_s,
with rho_0 = mu. For a categorical model `z[T, n]` holds symbols, -1 where missing. For any other,
`z[T, n, d]` holds log e, 0 where missing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from hmmfix.kernels.moves import Moves
from hmmfix.kernels.semirings import Mixer, Scaled, Semiring, log_sum
from hmmfix.kernels.sweep import step_numbers

# With fewer numbers than this in a step, starting an operation costs more than running it.
_NARROW = 128
# Above this, 1 - e would cancel, so the other outcomes are added up instead.
NEARLY_CERTAIN = 0.75

Guess = Callable[[Array], Array]


def _complement(e: Array, total: Array | float, axis: int) -> Array:
    """Return `total - e`, where `total` is the sum along the axis."""
    is_dominant = e > NEARLY_CERTAIN
    return jnp.where(is_dominant, jnp.where(is_dominant, 0, e).sum(axis, keepdims=True), total - e)


class Tables(NamedTuple):
    """mu and A; and for symbols, a row each of e = C[:, z] and of 1 - e, after one for a missing symbol."""

    initial: Float[Array, " d"]
    transition: Float[Array, "d d"]
    likelihood: Float[Array, "V+1 d"] | None = None
    complement: Float[Array, "V+1 d"] | None = None
    # In explanations, these stand in for tables too large to form: products by A; look-ups of e and 1 - e.
    moves: Moves | None = None
    look_up: Callable[[Array], tuple[Array, Array]] | None = None

    @classmethod
    def of(cls, initial: Array, transition: Array, emission: Float[Array, "d V"]) -> "Tables":
        e, first_row = emission.T, ((1, 0), (0, 0))
        not_e = _complement(e, e.sum(0, keepdims=True), 0)
        return cls(initial, transition, jnp.pad(e, first_row, constant_values=1), jnp.pad(not_e, first_row))

    def mixer(self, semiring: Semiring, is_forward: bool = True) -> Mixer:
        if self.moves is not None:
            return functools.partial(self.moves.whole, is_forward)
        return semiring.mixer(self.transition if is_forward else self.transition.T)

    def rows(self, semiring: Semiring, z: Array) -> tuple[Array, Array]:
        """Return e and 1 - e at one step."""
        if self.look_up is not None:
            return self.look_up(z)
        if self.likelihood is None or self.complement is None:
            e = jnp.exp(semiring.arrange(z))
            return e, _complement(e, 1.0, semiring.state_axis)
        return semiring.rows(self.likelihood, z + 1), semiring.rows(self.complement, z + 1)

    def log_rows(self, semiring: Semiring, z: Array) -> tuple[Array, Array]:
        """Return the logarithms of `rows`, right also where an outlier makes those underflow."""
        e, not_e = self.rows(semiring, z)
        if self.likelihood is not None or self.look_up is not None:
            return jnp.log(e), jnp.log(not_e)
        log_e, is_dominant = semiring.arrange(z), e > NEARLY_CERTAIN
        others = log_sum(jnp.where(is_dominant, -jnp.inf, log_e), semiring.state_axis)
        return log_e, jnp.where(is_dominant, semiring.spread(others), jnp.log(not_e))

    def start(self, semiring: Semiring, count: int) -> Array:
        """Return mu for each of `count` sequences."""
        return semiring.arrange(jnp.broadcast_to(self.initial, (count, len(self.initial))))


def log_shares(logs: Float[Array, "... d"]) -> tuple[Float[Array, "... d"], Float[Array, "..."]]:
    """Split log-densities into log e, with e summing to 1 over the states, and the log of their sum."""
    # The peak goes first, or the rounding of an outlier's large logarithms would keep e from summing to 1.
    peak = lax.stop_gradient(logs.max(-1))
    below_peak = logs - jnp.where(peak > -jnp.inf, peak, 0)[..., None]
    log_total = jnp.maximum(log_sum(below_peak, -1), -1)  # It is at least 0, unless no state can emit.
    return below_peak - log_total[..., None], peak + log_total


@jax.custom_jvp
def _quotient(a: Array, b: Array) -> Array:
    return a / b


@_quotient.defjvp
def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's own rule squares b, which underflows for a rare symbol.
    (a, b), (da, db) = primals, tangents
    quotient = _quotient(a, b)
    return quotient, (da - quotient * db) / b


def _ratio(a: Array, b: Array, defined: Array) -> Array:
    return jnp.where(defined, _quotient(a, jnp.where(defined, b, 1)), 0)


def least_divisor(dtype: np.dtype) -> float:
    return 256 * float(np.finfo(dtype).tiny)


def _is_nonzero(p: Array) -> Array:
    """Tell whether p can be divided by. NaN passes, so that it shows in the result."""
    return ~(abs(p) < least_divisor(p.dtype))


def _scan(
    prepare: Callable[..., PyTree],
    step: Callable[..., PyTree],
    carry: PyTree,
    xs: PyTree,
    width: int,
    reverse: bool,
) -> PyTree:
    """Scan `step(carry, prepare(*x))`: narrow steps are prepared all at once, wide ones while in cache."""
    if width < _NARROW:
        return lax.scan(step, carry, jax.vmap(prepare)(*xs), reverse=reverse)[1]
    return lax.scan(lambda carry, x: step(carry, prepare(*x)), carry, xs, reverse=reverse)[1]


def guess_by_step(semiring: Semiring, first: Array, later: Array, lengths: Int[Array, " n"]) -> Guess:
    """Read rho_s from rho_0 and the array of rho_1.., without joining them. Past a row's end it is rho_0."""

    def rho(s: Array) -> Array:
        is_later = semiring.spread((s > 0) & (s < lengths))
        return jnp.where(
            is_later, lax.dynamic_index_in_dim(later, jnp.maximum(s - 1, 0), keepdims=False), first
        )

    return rho


def control_gain(semiring: Semiring, tables: Tables, z: Array, rho: Array) -> Array:
    """Return the gain k: the belief had the symbol been seen, minus the belief had it not.

    The paper's form divides by 1 - rho(c)^2, which cancels to zero for rare symbols in float32.
    `rho` is in the semiring's numbers.
    """
    if isinstance(semiring, Scaled):
        e, not_e = tables.rows(semiring, z)
        p, q = semiring.total(rho * e), semiring.total(rho * not_e)
        defined = _is_nonzero(p) & _is_nonzero(q)
        seen, unseen = (semiring.spread(_ratio(jnp.ones_like(p), total, defined)) for total in (p, q))
        return rho * (e * seen - not_e * unseen)
    seen, unseen = (rho + logs for logs in tables.log_rows(semiring, z))
    p, q = semiring.spread(semiring.total(seen)), semiring.spread(semiring.total(unseen))
    return jnp.where(jnp.minimum(p, q) > -jnp.inf, jnp.exp(seen - p) - jnp.exp(unseen - q), 0)


def solve_backward(
    semiring: Semiring, tables: Tables, z: Array, rho: Guess, f: Array, lengths: Int[Array, " n"]
) -> tuple[Array, Float[Array, "T n"], Float[Array, "T n"]]:
    """Solve `y_s = A y_{s+1} + c u_s`, `u_s = -(k_s . A y_{s+1}) / 2` from `y = f` at each row's length.

    Given rho_0..rho_{T-1}, return y_0..y_{T-1} as a shape and a level that add up to it, and u. The level
    changes no control and never fades, so kept in y it would drown the small controls of the far past.
    """
    plain = Scaled(semiring.dtype, semiring.rows_last)
    pull_back = tables.mixer(plain, is_forward=False)

    def prepare(s: Array, z: Array) -> tuple[Array, ...]:
        e, not_e = tables.rows(plain, z)
        return s < lengths, e - not_e, control_gain(semiring, tables, z, rho(s))

    def level_of(y: Array) -> Array:
        return lax.stop_gradient(plain.largest(y))

    def retreat(carry: tuple[Array, Array], step: tuple[Array, ...]) -> PyTree:
        (shape, level), (active, c, gain) = carry, step
        g = pull_back(shape)
        u = -plain.total(gain * g) / 2
        y = jnp.where(plain.spread(active), g + c * plain.spread(u), shape)
        shape, level = y - plain.spread(level_of(y)), level + level_of(y)
        return (shape, level), (shape, level, u)

    end = (f - plain.spread(level_of(f)), level_of(f))
    return _scan(prepare, retreat, end, (step_numbers(z), z), f.size, True)


def _evidence(semiring: Semiring, rho: Array, e: Array, not_e: Array) -> tuple[Array, ...]:
    return rho, e, not_e, semiring.total(rho * e), semiring.total(rho * not_e)


def _advance(semiring: Semiring, mix: Mixer, nu: Array, evidence: tuple[Array, ...]) -> Array:
    """One step of the adjoint, `(nu + (1 - nu . e) k) @ A`, grouped by whether the symbol is seen.

    In this form the mass returns to 1 at each step, and where the guess is nu itself the second
    term is exactly 0, which leaves the Bayes filter with all its digits.
    """
    rho, e, not_e, p, q = evidence
    nu_e, nu_not_e = semiring.total(nu * e), semiring.total(nu * not_e)
    defined = _is_nonzero(p) & _is_nonzero(q)
    gained = semiring.spread(_ratio(1 - nu_e - jnp.where(defined, 0, nu_not_e), p, _is_nonzero(p)))
    lost = semiring.spread(_ratio(nu_not_e, q, defined))
    return mix((nu + gained * rho) * e + (nu - lost * rho) * not_e)


def apply_map(semiring: Semiring, tables: Tables, z: Array, rho: Guess, start: Array) -> Array:
    """Given rho_0..rho_{T-1} and nu_0, return N(rho) at steps 1..T by the adjoint, in O(T d^2)."""
    mix = semiring.mixer(tables.transition)

    def prepare(s: Array, z: Array) -> tuple[Array, ...]:
        return _evidence(semiring, rho(s), *tables.rows(semiring, z))

    def advance(nu: Array, evidence: tuple[Array, ...]) -> tuple[Array, Array]:
        nu = _advance(semiring, mix, nu, evidence)
        return nu, nu

    return _scan(prepare, advance, start, (step_numbers(z), z), start.size, False)


def clip(beliefs: Array) -> Array:
    return jnp.where(beliefs <= 0, 0, beliefs)


def project(semiring: Semiring, beliefs: Array) -> tuple[Array, Array]:
    """Clip to non-negative values and renormalise; also return the mass before renormalising."""
    mass = semiring.total(clip(beliefs))
    return clip(beliefs) / semiring.spread(mass), mass


def first_guesser(semiring: Semiring, tables: Tables, from_token: bool) -> Callable[[Array], Array]:
    """Return the first guess after a step, given its e: uniform, or what that step alone suggests."""
    mix = semiring.mixer(tables.transition)

    def guess(e: Array) -> Array:
        uniform, mass = jnp.full_like(e, 1 / len(tables.initial)), semiring.spread(semiring.total(e))
        return mix(jnp.where(mass > 0, _ratio(e, mass, mass > 0), uniform)) if from_token else uniform

    return guess


def layer_stepper(semiring: Semiring, tables: Tables, from_token: bool) -> Callable[[Array, Array], Array]:
    """Return the step of every layer at once. `stack[0]` is the first guess, and the rest are unprojected.

    A layer reads the one below at the same step only, so the layers run side by side like a batch, and
    none has to be stored. A gain ignores its guess's mass, so here clipping is the whole projection.
    """
    mix, guess = semiring.mixer(tables.transition), first_guesser(semiring, tables, from_token)

    def step(stack: Array, z: Array) -> Array:
        e, not_e = tables.rows(semiring, z)

        def advance(nu: Array, below: Array) -> Array:
            return _advance(semiring, mix, nu, _evidence(semiring, clip(below), e, not_e))

        return jnp.concatenate([guess(e)[None], jax.vmap(advance)(stack[1:], stack[:-1])])

    return step


def first_stack(semiring: Semiring, tables: Tables, sequences: int, count: int) -> Array:
    """Return step 0 of the guess and of `count` layers, which is mu in all."""
    return jnp.repeat(tables.start(semiring, sequences)[None], count + 1, 0)


def run_layers(
    semiring: Semiring, tables: Tables, z: Array, lengths: Int[Array, " n"], stack: Array
) -> tuple[Array, Array]:
    """Return the last layer's projected belief before each step, and the stack at each sequence's length.

    The guess is uniform. Each step is rematerialised, so a gradient stores one array a layer.
    """
    step_layers = layer_stepper(semiring, tables, from_token=False)

    def advance(stack: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        s, z = step
        return jnp.where(semiring.spread(s < lengths)[None], step_layers(stack, z), stack), stack[-1]

    stack, last = lax.scan(jax.checkpoint(advance, prevent_cse=False), stack, (step_numbers(z), z))
    return project(semiring, last)[0], stack


def layers(tables: Tables, z: Array, count: int) -> Float[Array, "T n d"]:
    """Return rho_1..rho_T after `count` projected layers, for sequences that all have T steps."""
    steps, sequences = z.shape[:2]
    semiring = Scaled(tables.initial.dtype).laid_out(len(tables.initial), sequences)
    start = first_stack(semiring, tables, sequences, count)
    before, end = run_layers(semiring, tables, z, jnp.full(sequences, steps), start)
    return semiring.arrange(jnp.concatenate([before[1:], project(semiring, end[-1:])[0]]))
