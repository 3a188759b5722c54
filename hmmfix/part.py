"""What emissions and transitions share: named parameters, free coordinates, an order and a saved form."""

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

from hmmfix import parameters
from hmmfix.constraints import POSITIVE, PROBABILITY, REAL, Constraint
from hmmfix.parameters import Reals
from hmmfix.probabilities import LargeTable, Probabilities, Role
from hmmfix.pytree import Frozen
from hmmfix.regressors import Regressors as Regressors

# A part as a model file holds it: plain values and float64 arrays, by key.
Layout = dict[str, Any]

_CLASSES: dict[tuple[str, str], type["Part"]] = {}


class Limits(NamedTuple):
    """What keeps an M-step from degenerate answers. The defaults give pure maximum likelihood."""

    pseudo_count: ArrayLike = 0.0  # Added to the count of each outcome that is not a structural zero,
    smoothing: ArrayLike = 0.0  # as is an equal share of this.
    variance_floor: ArrayLike = 0.0
    frozen: frozenset[str] = frozenset()

    def pseudo_counts(self, outcomes: int) -> ArrayLike:
        return self.pseudo_count + self.smoothing / outcomes


class Units(NamedTuple):
    """The map `x -> shift + scale * x` of each column."""

    shift: Any
    scale: Any

    @classmethod
    def none(cls, columns: int) -> "Units":
        return cls(np.zeros(columns), np.ones(columns))

    @classmethod
    def of(cls, values: np.ndarray) -> "Units":
        """Find each column's centre and spread, such that neither outliers nor ties mislead."""
        shift, scale = cls.none(values.shape[1])
        for index, column in enumerate(values.T):
            column = column[np.isfinite(column)].astype(np.float64)
            shift[index] = np.median(column) if len(column) else 0
            away = abs(column - shift[index])
            scale[index] = np.quantile(away[away > 0], 0.7) if away.any() else abs(shift[index]) or 1
        return cls(shift, scale)

    @classmethod
    def joined(cls, pieces: Collection["Units"]) -> "Units":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    @property
    def inverse(self) -> "Units":
        return Units(-self.shift / self.scale, 1 / self.scale)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        is_same = not self.shift.any() and (self.scale == 1).all()
        return values if is_same else (values - self.shift) / self.scale


class Estimate(NamedTuple):
    """A quantity in natural units, as a summary lists it. `labels` name its last axes' entries, if known."""

    values: Array
    constraint: Constraint = REAL
    labels: tuple[tuple[str, ...], ...] = ()

    def axis_labels(self) -> list[tuple[str, ...]]:
        """Return the labels along every axis, with numbers where none are given."""
        numbered = np.shape(self.values)[: np.ndim(self.values) - len(self.labels)]
        return [*(tuple(map(str, range(size))) for size in numbered), *self.labels]

    def entry_names(self, name: str) -> Iterator[str]:
        """Return a name for each entry, such as "means[0, speed]"."""
        places = itertools.product(*self.axis_labels())
        return (f"{name}[{', '.join(map(str, place))}]" if place else name for place in places)


class Part(Frozen):
    """An emission or a transition. Its parameters are its attributes, except those named in `static`."""

    static: ClassVar[tuple[str, ...]] = ("regressors",)
    regressors: Regressors = Regressors()
    # The name of a built-in class in a model file.
    saved_as: ClassVar[str | None] = None
    # The names that `fit` and the command line know the class by, each with the options that it stands for.
    fit_names: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.saved_as, cls.fit_names = vars(cls).get("saved_as"), vars(cls).get("fit_names", {})
        _CLASSES[cls.__module__, cls.__qualname__] = cls

    @classmethod
    def subclasses(cls) -> list[type[Self]]:
        """Return every imported subclass, in the latest definition of each."""
        return [found for found in _CLASSES.values() if issubclass(found, cls)]

    @property
    def num_states(self) -> int:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """Return the options with which `fit` builds another part like this one."""
        return {}

    def fit_name(self) -> str:
        options = self.options().items()
        names = (name for name, meant in self.fit_names.items() if all(o in options for o in meant.items()))
        return next(names, self.saved_as or type(self).__name__.lower())

    def check(self) -> None:
        """Refuse parameters that got here without the constructor and that it would not take."""

    def to_unconstrained(self) -> PyTree:
        """Return a pytree of parameters that an optimiser may move freely."""
        return jax.tree.leaves(self)

    def from_unconstrained(self, params: PyTree) -> Self:
        """Invert `to_unconstrained`. Only the static attributes of `self` may be read."""
        return jax.tree.unflatten(jax.tree.structure(self), params)

    def roles(self) -> PyTree:
        """Return the `Role` of each unconstrained coordinate, which decides what counts as a parameter."""
        shapes = jax.eval_shape(type(self).to_unconstrained, self)
        return jax.tree.map(lambda leaf: np.full(leaf.shape, Role.FREE), shapes)

    def lower_bounds(self, params: PyTree, limits: Limits) -> PyTree:
        """Return the least value of each of the unconstrained `params`, as `maximise` would keep it."""
        return jax.tree.map(lambda leaf: np.full(leaf.shape, -np.inf), params)

    def log_prior(self, limits: Limits) -> ArrayLike:
        """Return what `maximise` maximises beside the expected log-likelihood."""
        return 0.0

    def parameter_names(self) -> tuple[str, ...]:
        """Return the names that can be frozen: those of the attributes, less a leading underscore."""
        return tuple(name.lstrip("_") for name, _ in self._parameters())

    def estimates(self) -> dict[str, Estimate]:
        """Return what a summary lists, differentiably: by default, the parameters as they are stored."""
        found: dict[str, Estimate] = {}
        for name, value in self._by_name().items():
            if isinstance(value, Part):
                found |= {f"{name}.{inner}": each for inner, each in value.estimates().items()}
            elif isinstance(value, Probabilities):
                found[name] = Estimate(value.linear(), PROBABILITY)
            elif jnp.issubdtype(jnp.result_type(value := _as_array(value)), jnp.floating):
                found[name] = Estimate(value, self._range_of(name))
        return found

    def _by_name(self) -> dict[str, Any]:
        stored = {name.lstrip("_"): value for name, value in self._parameters()}
        found = jax.tree.leaves_with_path(
            stored, lambda node: isinstance(node, Part) or _is_stored_number(node)
        )
        return {jax.tree_util.keystr(path, simple=True, separator="."): value for path, value in found}

    def _range_of(self, name: str) -> Constraint:
        """Find the range that `from_unconstrained` keeps a parameter in, from a few extreme coordinates."""
        if type(self).from_unconstrained is Part.from_unconstrained:
            return REAL

        def extremes() -> list[dict[str, Any]]:
            rng, shapes = np.random.default_rng(0), jax.eval_shape(type(self).to_unconstrained, self)
            signs = ([-1.0], [1.0], *[[-1.0, 1.0]] * 6)
            points = (jax.tree.map(lambda a, s=s: 15 * rng.choice(s, a.shape), shapes) for s in signs)
            return [self.from_unconstrained(point)._by_name() for point in points]

        with jax.core.eval_context():
            values = np.array([_as_array(each.get(name, -1.0)) for each in self.memo("extremes", extremes)])
        return REAL if not (values >= 0).all() else PROBABILITY if (values <= 1).all() else POSITIVE

    def replaced(self, names: Collection[str], other: Self) -> Self:
        """Return a copy that has the named parameters of `other`."""
        return self.evolve(
            **{name: value for name, value in other._parameters() if name.lstrip("_") in names}
        )

    def coordinates_of(self, names: Collection[str]) -> PyTree:
        """Mark the unconstrained coordinates on which the named parameters depend.

        A NaN pulled back from those parameters reaches just these, whatever `from_unconstrained` computes.
        """
        part, pull_back = jax.vjp(self.from_unconstrained, self.to_unconstrained())
        clear, spoiled = (jax.tree.map(lambda a, v=v: jnp.full_like(a, v), part) for v in (0, np.nan))
        return jax.tree.map(jnp.isnan, pull_back(clear.replaced(names, spoiled))[0])

    def permuted(self, order: np.ndarray) -> Self:
        """Return the part whose state i is state `order[i]` of this one. States may repeat or be left out."""
        d = self.num_states
        return jax.tree.map(lambda leaf: leaf[order] if np.shape(leaf)[:1] == (d,) else leaf, self)

    def rescaled(self, units: Units) -> Self:
        """Return the part for columns that have been mapped by `units`, if `units_of` is defined."""
        return self

    def units_of(self, values: np.ndarray) -> Units:
        """Return the units in which to fit `values[n, columns]`, so that the user's own do not matter."""
        return Units.none(values.shape[1])

    def require_identifiable(self, values: np.ndarray) -> None:
        """Refuse `values[n, columns]` from which no fit could tell the parameters apart."""

    def separated(self, statistics: PyTree, values: np.ndarray) -> list[tuple[int | None, tuple[str, ...]]]:
        """List the states, or None for all, whose coefficients run off to infinity, with those regressors.

        `statistics` are those of the last E-step, and `values[n, columns]` is a sample of the data.
        """
        return []

    def to_layout(self) -> Layout:
        """Return the keys of a built-in part in a model file. By default, the constructor's arguments."""
        keys = inspect.signature(type(self)).parameters
        stored = {name.lstrip("_"): value for name, value in self._parameters()}
        return {key: stored[key].on_host() if key in stored else getattr(self, key) for key in keys}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        """Invert `to_layout`, with the constructor's checks."""
        keys = inspect.signature(cls).parameters
        required = [key for key, about in keys.items() if about.default is about.empty]
        require_keys(layout, str(cls.saved_as), required, [key for key in keys if key not in required])
        return cls(**layout)

    @classmethod
    def from_saved(cls, layout: Layout, regressors: Regressors) -> Self:
        """`from_layout` for a part that takes these regressors."""
        return cls.from_layout(layout)

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        return ((name, value) for name, value in vars(self).items() if name not in self.static)


def require_keys(layout: Mapping[str, Any], what: str, required: list[str], optional: list[str]) -> None:
    if unknown := layout.keys() - {*required, *optional}:
        raise ValueError(
            f"{min(unknown)!r} is no key of a {what}, which takes {', '.join(required + optional)}"
        )
    if absent := [key for key in required if key not in layout]:
        raise ValueError(f"the {what} lacks {absent[0]!r}")


def _is_stored_number(node: object) -> bool:
    return isinstance(node, Probabilities | Reals)


def _as_array(stored: Reals | Array) -> Array:
    return stored.widened() if isinstance(stored, Reals) else stored


def at_precision[T](tree: T, dtype: DTypeLike) -> T:
    """Convert a model or a part to a dtype, drawing on the digits that are stored beside its arrays."""

    def convert(node: Any) -> Any:
        if isinstance(node, LargeTable):
            return node
        return node.astype(dtype) if isinstance(node, Probabilities) else parameters.cast(node, dtype)

    return jax.tree.map(
        convert, tree, is_leaf=lambda node: isinstance(node, Probabilities | Reals | LargeTable)
    )


def on_host[T](tree: T) -> T:
    """Return a model or a part with float64 NumPy arrays for leaves, on which work compiles nothing."""

    def fetch(node: Any) -> Any:
        if isinstance(node, Probabilities):
            values, tail = node.on_host(), np.asarray(node.tail, np.float64)
            return Probabilities._make((values, np.where(tail < -1, tail, 0)))
        if isinstance(node, Reals):
            return Reals._make((node.on_host(), np.zeros(node.high.shape)))
        return np.asarray(node, np.float64 if np.asarray(node).dtype.kind == "f" else None)

    return jax.tree.map(fetch, tree, is_leaf=_is_stored_number)


def stored[T](tree: T) -> T:
    """Store a model or a part as its constructors would: in float32 unless x64 is on, losing no digit."""

    def store(node: Any) -> Any:
        if isinstance(node, Probabilities):
            return Probabilities.from_layout(node.to_layout("probs"), "probs")
        return Reals.of(node.on_host()) if isinstance(node, Reals) else parameters.store(node)

    return jax.tree.map(store, tree, is_leaf=_is_stored_number)
