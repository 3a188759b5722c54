"""What a fit maximises: the `Exact` likelihood, or the one that `Unrolled` layers of N give.

Both run on windows, which are not independent: each hands its last belief forward, and for the exact
likelihood its evidence backward. Those messages are kept from one pass to the next. They settle as the model
does, and then a pass is that of the uncut data, however slow the chain.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import DTypeLike

from hmmfix import engine, part
from hmmfix.backend import eagerly, on_cpu
from hmmfix.compiling import Effort
from hmmfix.data.arrays import namespace
from hmmfix.dual.loss import surprise
from hmmfix.engine.statistics import Statistics
from hmmfix.engine.tile import Result, Rows, Tile, Verb
from hmmfix.kernels import fused
from hmmfix.kernels.semirings import Scaled
from hmmfix.kernels.sweep import Swept
from hmmfix.learn import device_passes, tuning, updates
from hmmfix.learn.candidates import Candidates, compiled_on_device
from hmmfix.learn.coordinates import Space, in_lanes, lane_groups, pack
from hmmfix.learn.device_passes import Data, Held
from hmmfix.learn.problem import Priors, Problem
from hmmfix.learn.repeats import Tabulated
from hmmfix.learn.windows import Windows, as_message
from hmmfix.model import HMM

_MOST_TO_SETTLE = 6


class Expected(NamedTuple):
    """The E-step's result, with a row for each candidate."""

    log_likelihood: np.ndarray
    statistics: np.ndarray


class Slope(NamedTuple):
    """For each candidate, a mini-batch's log-likelihood, and the gradient of the mean loss."""

    log_likelihood: np.ndarray
    gradient: np.ndarray
    collapses: np.ndarray
    rows: Rows | None = None  # What a line search needs to evaluate the loss again, if it can.


class _LinkedTile(Tile):
    """A tile whose `rows.after` is the likelihood of all that follows, given the next state."""

    def after(self, swept: Swept) -> Array:
        joint = self.probabilities(swept.predicted) * self.rows.after
        total = joint.sum(1, keepdims=True)
        return joint / jnp.where(total > 0, total, 1)


@dataclass(frozen=True)
class EStep:
    """The E-step of a tile under several models at once, whose messages lie on the second axis."""

    space: Space
    verb: Verb
    semiring: Scaled
    compile_effort: Effort

    def effort(self, parameters: object) -> Effort:
        return self.compile_effort

    def __call__(self, parameters: tuple[Array, Array | None], rows: Rows) -> Result:
        thetas, distinct_rows = parameters

        def of_one(theta: Array, before: Array, after: Array) -> Result:
            model = part.at_precision(self.space.model(theta), self.semiring.dtype)
            result = self._expect(model, rows._replace(before=before, after=after), distinct_rows)
            initial = model.dynamics.by_state(rows.by_row @ (result.first * jnp.isnan(before)))
            totals = pack(Statistics(initial, *result.totals))
            return Result(result.log_likelihood, totals=totals, first=result.first, end=jnp.exp(result.end))

        axes = Result(1, totals=0, first=1, end=1)
        if self.semiring.termwise:  # A compiled scan cannot be mapped, so it takes one model at a time.
            return jax.tree.map(jnp.expand_dims, of_one(thetas[0], rows.before[:, 0], rows.after[:, 0]), axes)
        return jax.vmap(of_one, (0, 1, 1), axes)(thetas, rows.before, rows.after)

    def _expect(self, model: HMM, rows: Rows, distinct_rows: Array | None) -> Result:
        if distinct_rows is None:
            return fused.either(
                self.semiring, lambda semiring: self.verb.run(_LinkedTile(model, rows, semiring))
            )
        table = Tabulated.of(model.emission, distinct_rows)
        found = self._expect(model.evolve(emission=table.as_symbols(self.semiring.dtype)), rows, None)
        return found._replace(
            log_likelihood=found.log_likelihood + table.shift(rows.values, rows.lengths),
            totals=(found.totals[0], table.statistics(found.totals[1])),
        )


@compiled_on_device
def _scores(total: np.ndarray, update: updates.Update, share: float, iterations: np.ndarray) -> PyTree:
    """Scale an E-step's log-likelihoods up from this share of the data."""
    xp, objective = namespace([total]), (total + update.log_prior) / share
    is_sound = xp.isfinite(objective) & xp.isfinite(update.onward).all(1)
    objective = xp.where(is_sound, objective, -np.inf)
    return {"log_likelihood": total / share, "objective": objective, "iterations": iterations + 1}


@dataclass(frozen=True)
class Exact:
    """The likelihood of some windows, run in tiles of `tile_size` windows and `lanes` candidates."""

    problem: Problem
    windows: Windows
    semiring: Scaled
    tile_size: int
    lanes: int
    is_uncut: bool = False  # Whether whole passes leave the windows aside, for a chain that may never forget.

    @property
    def compile_effort(self) -> Effort:
        """Optimising the code of a brief fit would take longer than all its passes."""
        problem = self.problem
        if problem.windows.size * problem.num_states <= tuning.TINY_PASS:
            return Effort.LEAST
        is_brief = problem.windows.size <= tuning.BRIEF_FIT or problem.has_regressors
        return Effort.SOME if is_brief else Effort.FULL

    @property
    def spares_compiling(self) -> bool:
        """Whether a few more passes of this program are sooner done than a quicker one is compiled."""
        is_modest = self.windows.size * self.problem.num_states <= tuning.MODEST_PASS
        return is_modest and not self.is_uncut and self.semiring.dtype == np.float64 and on_cpu()

    @property
    def step(self) -> EStep:
        return EStep(self.problem.space, self.problem.verb, self.semiring, self.compile_effort)

    @property
    def distinct_rows(self) -> np.ndarray | None:
        return None if self.problem.by_gradient else self.problem.distinct_rows

    @property
    def values(self) -> np.ndarray:
        return self.windows.values if self.distinct_rows is None else self.windows.codes

    @cached_property
    def _on_device(self) -> tuple[Data, Priors]:
        with eagerly():
            return Data.of(self.windows, self.values), jax.device_put(self.problem.priors)

    def at_precision(self, dtype: DTypeLike) -> "Exact":
        return replace(self, semiring=replace(self.semiring, dtype=np.dtype(dtype)))

    def begin(self, thetas: np.ndarray, generation: int = 0) -> Candidates:
        """Return new candidates at these points."""
        return self.evaluate(Candidates.at(thetas, self.fresh_messages(len(thetas)), generation), thetas)

    def evaluate(self, candidates: Candidates, thetas: np.ndarray) -> Candidates:
        """Move the candidates to `thetas`: take an E-step there, and find where EM goes next."""
        messages, priors = candidates.messages.copy(), self.problem.priors
        if isinstance(messages, jax.Array):
            held, priors = Held(messages, self.windows.count), self._on_device[1]
            found = self.expect(thetas, held, np.arange(self.windows.count))
            messages = held.messages
        else:
            found = self.expect_all(thetas, messages)
        update = self.update(thetas, found.statistics, priors)
        share = self.windows.seen.sum() / self.problem.num_observations
        moved = candidates._replace(
            theta=thetas,
            onward=update.onward,
            statistics=found.statistics,
            messages=messages,
            collapses=update.collapses,
        )
        scores = _scores(found.log_likelihood, update, share, candidates.iterations)
        return moved._replace(**scores)

    def update(
        self, thetas: np.ndarray, statistics: np.ndarray, priors: Priors | None = None
    ) -> updates.Update:
        function = updates.gradient if self.problem.by_gradient else updates.m_step
        return in_lanes(
            function, self.problem.space, self.lanes, (thetas, statistics), priors or self.problem.priors
        )

    def gradient(self, thetas: np.ndarray, statistics: np.ndarray) -> updates.Update:
        problem = self.problem
        return in_lanes(updates.gradient, problem.space, self.lanes, (thetas, statistics), problem.priors)

    def slope(self, candidates: Candidates, index: np.ndarray) -> Slope:
        """Differentiate a mini-batch's likelihood, updating the messages in place."""
        thetas, messages = candidates.theta, candidates.messages
        is_all = len(index) == self.windows.count
        found = self.expect_all(thetas, messages) if is_all else self.expect(thetas, messages, index)
        update = self.update(thetas, found.statistics * self.windows.count / len(index))
        return Slope(found.log_likelihood, -update.onward / self.problem.num_observations, update.collapses)

    def fresh_messages(self, count: int) -> np.ndarray:
        """Return `[candidates, 2, windows, d]`: each window's prior belief, and the evidence from it on."""
        d = self.problem.base.dynamics.num_substates
        return np.full((count, 2, self.windows.count, d), 1 / d, self.semiring.dtype)

    def expect_all(self, thetas: np.ndarray, messages: np.ndarray) -> Expected:
        """Pass over all the windows, updating `messages` in place."""
        if self.is_uncut:
            return Expected(*map(np.array, zip(*map(self._expect_uncut, thetas), strict=True)))
        found = self.expect(thetas, messages, np.arange(self.windows.count))
        for doubted in np.flatnonzero(np.isnan(found.log_likelihood)):
            if self.windows is self.problem.windows and np.isfinite(thetas[doubted]).all():
                found.log_likelihood[doubted], found.statistics[doubted] = self._expect_uncut(thetas[doubted])
        return found

    def settle(self, thetas: np.ndarray, messages: np.ndarray, share: float = 0.0) -> Expected | None:
        """Repeat the E-step until the messages change by under this share of their first change, if ever."""
        enough = None
        for _ in range(_MOST_TO_SETTLE):
            before = messages.copy()
            found = self.expect_all(thetas, messages)
            change = abs(messages - before).max((1, 2, 3))
            enough = np.maximum(share * change, 1e-12) if enough is None else enough
            if not (change > enough).any():
                return found
        return None

    def score(self, theta: np.ndarray) -> float | None:
        """Return the log-likelihood of the uncut data, if that `spares_compiling` and the messages settle."""
        found = self.spares_compiling and self.settle(theta[None], self.fresh_messages(1))
        return float(found.log_likelihood[0]) if found else None

    def expect(self, thetas: np.ndarray, messages: np.ndarray, index: np.ndarray) -> Expected:
        """Pass over the windows in `index`, updating `messages` in place."""
        if not on_cpu():
            return self._expect_on_device(thetas, messages, index)
        continues, is_followed = self.windows.continues[index], self.windows.is_followed[index]
        following = np.where(is_followed, index + 1, index)
        before, after = messages[:, 0, index], messages[:, 1, following] * is_followed[:, None]
        found = self._run(thetas, index, before, after)
        if not (is_followed.any() or continues.any()):
            return Expected(found.log_likelihood @ self.windows.weights[index], found.totals)

        evidence = np.nan_to_num(found.first / before)
        messages[:, 1, index] = as_message(evidence)
        messages[:, 0, following[is_followed]] = as_message(np.nan_to_num(found.end[:, is_followed]))
        # Until the messages settle, their mismatch corrects the log-likelihood to second order.
        agreement = np.where(continues, (evidence * messages[:, 0, index]).sum(-1), 1)
        corrected = found.log_likelihood + np.log(np.where(agreement > 0, agreement, 1))
        return Expected(corrected @ self.windows.weights[index], found.totals)

    def _expect_on_device(
        self, thetas: np.ndarray, messages: np.ndarray | Held, index: np.ndarray
    ) -> Expected:
        def run(thetas: np.ndarray, messages: PyTree, index: np.ndarray) -> PyTree:
            given = (thetas, self.distinct_rows), self._on_device[0], index
            return device_passes.expect(self.step, self.tile_size, messages, *given)

        if isinstance(messages, Held):
            padded = np.pad(index, (0, messages.most - len(index)), constant_values=self.windows.count)
            messages.messages, *found = run(thetas, messages.messages, padded)
            return Expected(*found)
        with eagerly():
            groups = [run(thetas[at], messages[at], index) for at in lane_groups(len(thetas), self.lanes)]
        messages[:], *found = (
            np.concatenate(part)[: len(thetas)] for part in zip(*jax.device_get(groups), strict=True)
        )
        return Expected(*found)

    def _run(self, thetas: np.ndarray, index: np.ndarray, before: np.ndarray, after: np.ndarray) -> Result:
        """Return the E-step's results with the candidates on their first axis."""
        windows, distinct_rows = self.windows, self.distinct_rows
        rows = Rows(self.values[index], windows.lengths[index], by_row=windows.weights[index])
        before = np.where(self.windows.offsets[index, None] == 0, np.nan, np.log(before))
        tasks = [
            (
                (thetas[at], distinct_rows),
                rows._replace(before=before[at].swapaxes(0, 1), after=after[at].swapaxes(0, 1)),
            )
            for at in lane_groups(len(thetas), self.lanes)
        ]
        found = engine.map_each(self.step, tasks, self.tile_size)
        totals = np.concatenate([result.totals for result in found])[: len(thetas)]
        by_window = (result._replace(totals=None) for result in found)
        joined = jax.tree.map(
            lambda *parts: np.concatenate(parts, 1).swapaxes(0, 1)[: len(thetas)], *by_window
        )
        return joined._replace(totals=totals)

    def _expect_uncut(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        problem = self.problem
        total, statistics = engine.expected_statistics(
            problem.verb, problem.space.decode(theta), problem.data
        )
        return total, pack(statistics, np)


@dataclass(frozen=True)
class LayeredLoss:
    """The layers' loss on a tile, whose `before` holds what they carry into each window."""

    space: Space
    layers: int
    dtype: np.dtype

    def nats(self, theta: Array, rows: Rows) -> tuple[Array, tuple[Array, Array]]:
        model = part.at_precision(self.space.model(theta), self.dtype)
        nats, carried = surprise(
            model, jnp.asarray(rows.values), jnp.asarray(rows.lengths), self.layers, rows.before
        )
        return nats.sum(), (nats, carried)

    def __call__(self, theta: Array, rows: Rows) -> Result:
        gradient, (nats, carried) = jax.grad(self.nats, has_aux=True)(theta, rows)
        return Result(-nats, totals=gradient, end=carried)


@dataclass(frozen=True)
class Unrolled:
    """The likelihood under the beliefs of `layers` layers of N, differentiated through those layers."""

    problem: Problem
    layers: int
    tile_size: int
    lanes = 1

    @property
    def windows(self) -> Windows:
        return self.problem.windows

    @property
    def loss(self) -> LayeredLoss:
        return LayeredLoss(self.problem.space, self.layers, self.problem.template.dtype)

    @cached_property
    def _on_device(self) -> tuple[Data, Priors]:
        return Data.of(self.windows, self.windows.values), jax.device_put(self.problem.priors)

    def fresh_messages(self, count: int) -> np.ndarray:
        """Return `[candidates, 1, windows, layers + 1, d]`: every layer's belief before each window."""
        d, opens = self.problem.num_states, self.windows.offsets[:, None, None] == 0
        before = np.where(opens, np.nan, np.full((self.layers + 1, d), 1 / d)).astype(
            self.problem.template.dtype
        )
        return np.tile(before, (count, 1, 1, 1, 1))

    def slope(self, candidates: Candidates, index: np.ndarray) -> Slope:
        """Differentiate a mini-batch's loss, updating the messages in place."""
        problem, thetas, priors = self.problem, candidates.theta, self.problem.priors
        if isinstance(held := candidates.messages, Held):
            data, priors = self._on_device
            held.messages, found = device_passes.differentiate(self.loss, held.messages, thetas, data, index)
        else:
            found = self._differentiate(thetas, held[:, 0], index)
        (log_likelihood, summed, rows), seen = found, max(self.windows.seen[index].sum(), 1)
        of_prior = in_lanes(updates.gradient_of_prior, problem.space, 1, (thetas,), priors)
        return Slope(
            log_likelihood, summed / seen - of_prior / problem.num_observations, candidates.collapses, rows
        )

    def _differentiate(self, thetas: np.ndarray, messages: np.ndarray, index: np.ndarray) -> PyTree:
        """The host's `device_passes.differentiate`."""

        def stacked(trees: list[PyTree]) -> PyTree:
            return jax.tree.map(lambda *parts: np.stack(parts), *trees)

        windows = self.windows
        rows = [Rows(windows.values[index], windows.lengths[index], before=own[index]) for own in messages]
        found = stacked(engine.map_each(self.loss, list(zip(thetas, rows, strict=True)), self.tile_size))
        is_followed = windows.is_followed[index]
        carried = found.end[:, is_followed]
        messages[:, index[is_followed] + 1] = np.where(
            np.isfinite(carried).all(-1, keepdims=True), carried, 1 / self.problem.num_states
        )
        return found.log_likelihood.sum(1), found.totals, stacked(rows)
