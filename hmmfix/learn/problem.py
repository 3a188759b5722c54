"""A fit's data and constraints, made ready once: checked, in standard units, labelled and cut up."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from hmmfix import engine, parameters
from hmmfix.batch import Batch
from hmmfix.emissions import Categorical, Emission, Product
from hmmfix.engine import verbs
from hmmfix.learn import families, labels, naming
from hmmfix.learn.families import Units
from hmmfix.learn.settings import Prior, Settings
from hmmfix.learn.space import Extra, Space, decode, encode
from hmmfix.learn.windows import MANY_STATES, Windows
from hmmfix.model import HMM

# Counts shared out over each row. They keep every outcome possible, and cost at most as many nats.
_CHAIN_SMOOTHING = 1e-6
_EMISSION_SMOOTHING = 1e-4
# With many states, held-out data meets many unseen transitions. So each gets this count, though
# never more in all than this share of the data.
_COUNT_OF_MANY, _MOST_SMOOTHING = 0.015, 0.002
_CHECKED_AT_ONCE = 1 << 22


class Problem:
    """`template`, `batch` and `finish` are in the user's terms, and the rest in those of the learner."""

    def __init__(
        self, obs: Any, lengths: Any, settings: Settings, restrict: Callable[[Batch], Batch] | None = None
    ) -> None:
        self.settings, d = settings, settings.num_states
        if settings.start is None:
            obs, emission = naming.template(obs, lengths, settings)
            self.template = HMM(np.full(d, 1 / d), np.full((d, d), 1 / d), emission)
        else:
            self.template = settings.start
        self.whole_batch = engine.read(self.template, obs, lengths)._replace(wants_jax=False)
        self.batch = restrict(self.whole_batch) if restrict else self.whole_batch
        given = Windows.cut(self.batch, 512 if d <= MANY_STATES else 64)
        seen = self._count_seen(given)
        self.num_observations = int(seen.sum())
        if not self.num_observations:
            raise ValueError("there are no observations to fit: obs is empty, or all of it is missing")

        steps = given.steps()
        self.units = Units.of(steps, self.template.emission)
        # What the change of units adds to a log-likelihood.
        self.unit_shift = -float((steps == steps).sum(0) @ np.log(self.units.scale))
        groups = [g._replace(values=self.units.standardise(np.asarray(g.values))) for g in self.batch.groups]
        self.data = self.batch._replace(groups=groups)
        with jax.enable_x64(True):
            self.base = families.rebuild(self.template.without_labels(), self.units.inverse)
            self.state_names: tuple[str, ...] | None = None
            if settings.labels is not None:
                self.data, self.state_names = labels.attach(self.data, settings.labels, d)
                self.base = self.base.evolve(emission=Product([self.base.emission, Categorical(np.eye(d))]))
        self.windows = Windows.cut(self.data, given.values.shape[1])._replace(seen=seen)
        self.theta = encode(self.base)
        self.by_gradient = settings.method == "gradient" or not self.base.emission.has_m_step
        self._check_method()
        self.space = Space.of(self.base, settings.frozen_parts, settings.stationary, self.by_gradient)
        self.extra = _extra(settings.prior or Prior(), d, self.num_observations)

    @property
    def is_symbolic(self) -> bool:
        return type(self.base.emission) is Categorical

    @cached_property
    def em_space(self) -> Space:
        return Space.of(self.base, self.space.frozen, self.space.stationary, False)

    @cached_property
    def free(self) -> np.ndarray:
        """Mark the coordinates that are neither frozen nor structural zeros."""
        words = {"means": ["'means'", "'mean_shifts'"], "covariances": ["'log_scales'", "'shears'"]}
        marks = [word for part in self.space.frozen for word in words.get(part, [f".{part}"])]
        is_frozen = self.space.mask(lambda path: any(word in path for word in marks))
        return ~is_frozen & (self.theta > parameters.ZERO_LOGIT / 2)

    @cached_property
    def lowest(self) -> np.ndarray:
        """The least value of each coordinate, which for a log-scale is that of the variance floor."""
        is_scale = self.space.mask(lambda path: "'log_scales'" in path) & self.free
        return np.where(is_scale, np.log(families.VARIANCE_FLOOR) / 2, -np.inf)

    @cached_property
    def num_parameters(self) -> int:
        model, frozen = self.template, self.space.frozen
        counts = {
            "initial": families.free_in_rows(model.stored_initial) * (not self.space.stationary),
            "transition": families.free_in_rows(model.stored_transition),
            "emission": families.free_parameters(model.emission, frozen),
        }
        return sum(count for part, count in counts.items() if part not in frozen)

    def finish(self, theta: np.ndarray) -> HMM:
        """Return the model that the user gets: in their units, with their labels and frozen parts."""
        model, settings = decode(self.space, theta), self.settings
        emission: Any = model.emission if settings.labels is None else model.emission.parts[0]  # type: ignore[attr-defined]
        emission = jax.tree.unflatten(jax.tree.structure(self.template.emission), jax.tree.leaves(emission))
        prior = settings.prior or Prior()
        is_ordered = settings.start is not None or settings.labels is not None
        is_ordered |= any(np.ndim(counts) for counts in (prior.initial, prior.transition))
        order = slice(None) if is_ordered else families.canonical_order(emission)
        model = families.rebuild(model.evolve(emission=emission), self.units, order)
        model = model.evolve(emission=model.emission.evolve(names=emission.names))
        names = {"means": ["._means"], "covariances": [".covariances"]}
        marks = [
            word for part in self.space.frozen for word in names.get(part, [f".{part}", f"._{part}_tail"])
        ]
        return jax.tree.map_with_path(
            lambda path, new, old: old if any(word in jax.tree_util.keystr(path) for word in marks) else new,
            model,
            self.template,
        )

    def _count_seen(self, windows: Windows) -> np.ndarray:
        seen, rows = [np.zeros(0, int)], max(_CHECKED_AT_ONCE // windows.values.shape[1], 1)
        emission = self.template.without_labels().emission
        for at in range(0, len(windows.lengths), rows):
            with jax.enable_x64(True):
                invalid, counts = _inspect(
                    emission, windows.values[at : at + rows], windows.lengths[at : at + rows]
                )
            if invalid:
                total_log_likelihood(self.template, self.batch)  # It raises, naming the value and its place.
            seen.append(np.asarray(counts))
        return np.concatenate(seen)

    def _check_method(self) -> None:
        method, emission = self.settings.method, self.template.emission
        if method in ("em", "stepwise") and self.by_gradient:
            raise ValueError(
                f"EM needs {type(emission).__name__} to define `statistics` and `maximise`: "
                'use method="gradient"'
            )
        if method == "unrolled":
            self.template.require_symbols('method="unrolled"')
            if self.settings.labels is not None:
                raise ValueError('method="unrolled" takes no labels')
        if self.settings.frozen_parts & {"means", "covariances"} and not families.gaussians(emission):
            raise ValueError("only Gaussian emissions have means and covariances to freeze")
        if self.settings.stationary:
            moves = parameters.on_host(*self.template.stored_transition) > 0
            if (
                np.linalg.matrix_rank(moves / moves.sum(1, keepdims=True) - np.eye(len(moves)))
                < len(moves) - 1
            ):
                raise ValueError("the zeros in the start's transitions leave more than one stationary law")


@jax.jit
def _inspect(emission: Emission, values: Any, lengths: Any) -> Any:
    x, wrong = emission.clean(values, lengths)
    return wrong.any(), emission.observed(x).sum(1)


def _extra(prior: Prior, d: int, observations: int) -> Extra:
    more = min(_COUNT_OF_MANY * d, _MOST_SMOOTHING * observations / d) if d > MANY_STATES else 0
    each = (_CHAIN_SMOOTHING + more) / d
    return Extra(
        prior.counts("initial", (d,)) + each,
        prior.counts("transition", (d, d)) + prior.counts("sticky", ()) * np.eye(d) + each,
        *np.array([prior.counts("emission", ()), _EMISSION_SMOOTHING + more, families.VARIANCE_FLOOR]),
    )


def total_log_likelihood(model: HMM, batch: Batch) -> float:
    """Return the exact log-likelihood, summed in float64."""
    return float(
        sum(result.log_likelihood.sum() for result in engine.run(verbs.Score(), model, batch).results)
    )
