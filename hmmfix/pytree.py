"""The immutable pytree that models, emissions and results are built on."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self

import jax


def is_traced(tree: Any) -> bool:
    """Tell whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Frozen:
    """A pytree whose attributes are set once. Each is a child, except those named in `static`."""

    __slots__ = ("__dict__", "__weakref__", "_memo")
    static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        inherited = (name for base in cls.__mro__ for name in vars(base).get("static", ()))
        cls.static = tuple(dict.fromkeys(inherited))
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or isinstance(getattr(type(self), name, None), property):
            raise AttributeError(f"{type(self).__name__} is immutable: build a new one to change `{name}`")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in vars(self).items() if not k.startswith("_") and v is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    @classmethod
    def assemble(cls, **attributes: Any) -> Self:
        """Make an instance from its attributes, without the constructor's checks."""
        instance = object.__new__(cls)
        vars(instance).update(attributes)
        return instance

    def evolve(self, **attributes: Any) -> Self:
        """Return a copy with some attributes replaced, without the constructor's checks."""
        if derived := [name for name in attributes if isinstance(getattr(type(self), name, None), property)]:
            raise AttributeError(f"`{derived[0]}` is derived: build a new {type(self).__name__} to change it")
        return self.assemble(**(vars(self) | attributes))

    def memo[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something about this instance once."""
        if not hasattr(self, "_memo"):
            self._memo: dict[Hashable, Any] = {}
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def _flatten(self) -> tuple[list[Any], Any]:
        attributes, static = vars(self), self.static
        names = tuple(sorted(attributes.keys() - static))
        return [attributes[name] for name in names], (names, tuple([getattr(self, name) for name in static]))

    def _flatten_with_keys(self) -> tuple[list[Any], Any]:
        children, structure = self._flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, structure[0]), children, strict=True)), structure

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        names, static = structure
        return cls.assemble(**dict(zip(names + cls.static, (*children, *static), strict=True)))
