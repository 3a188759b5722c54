"""A model as nested dicts of plain values and float64 arrays: the layout of docs/model-format.md."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hmmfix import parameters
from hmmfix.alphabet import Alphabet
from hmmfix.emissions import Emission
from hmmfix.model import HMM
from hmmfix.parameters import Reals
from hmmfix.part import Layout, Part, Regressors, require_keys
from hmmfix.probabilities import Probabilities
from hmmfix.transitions import Transition, as_transition

# The key that names a part's class.
_NAMING = {Emission: "family", Transition: "kind"}


def describe(model: HMM) -> Layout:
    layout: Layout = model.initial_law.to_layout("initial")
    if model.dynamics.is_bare_array:
        layout |= model.dynamics.matrix().to_layout("transition")
    else:
        layout["transition"] = _describe_part(model.dynamics)
    layout["emission"] = _describe_part(model.emission)
    return layout | ({"state_names": model.state_names} if model.state_names else {})


def build(layout: Mapping[str, Any]) -> HMM:
    """Invert `describe`, with the constructors' checks. A bare matrix as emission is categorical."""
    require_keys(
        layout,
        "model",
        ["initial", "transition", "emission"],
        ["log_initial", "log_transition", "alphabet", "state_names"],
    )
    transition, emission = layout["transition"], layout["emission"]
    if not isinstance(emission, Mapping):
        emission = {"family": "categorical", "probs": emission}
    if "alphabet" in layout:
        emission = {**emission, "alphabet": layout["alphabet"]}
    if isinstance(transition, Mapping):
        dynamics = _build_part(Transition, transition)
    else:
        table = {key.replace("transition", "probs"): layout[key] for key in layout if "transition" in key}
        dynamics = as_transition(transition, len(np.atleast_1d(layout["initial"]))).from_layout(table)
    model = HMM(
        layout["initial"], dynamics, _build_part(Emission, emission), state_names=layout.get("state_names")
    )
    return model.evolve(initial_law=Probabilities.from_layout(layout, "initial"))


def _describe_part(part: Part) -> Layout:
    cls, layout = type(part), Layout()
    naming = next(key for base, key in _NAMING.items() if issubclass(cls, base))
    if cls.saved_as is None:
        fields = {name: value for name, value in vars(part).items() if name not in Emission.static}
        own = {name: _describe_field(value, f"{cls.__name__}.{name}") for name, value in fields.items()}
        layout = {naming: cls.__qualname__, "module": cls.__module__, "fields": own}
    else:
        layout = {naming: cls.saved_as, **part.to_layout()}
        if "parts" in layout:
            layout["parts"] = list(map(_describe_part, layout["parts"]))
    if (names := getattr(part, "names", None)) is not None:
        layout["names"] = names
    return layout | ({"regressors": part.regressors.to_layout()} if part.regressors.width else {})


def _build_part[P: Part](base: type[P], given: Mapping[str, Any]) -> P:
    layout, naming = dict(given), _NAMING[base]
    name, names, regressors = (
        str(layout.pop(naming, None)),
        layout.pop("names", None),
        Regressors.from_layout(layout.pop("regressors", {})),
    )
    if "fields" in layout:
        fields = {key: _build_field(value) for key, value in layout["fields"].items()}
        part = _imported_class(base, name, layout.get("module")).assemble(**fields)
    else:
        known = {cls.saved_as: cls for cls in base.subclasses() if cls.saved_as}
        if name.lower() not in known:
            what = base.__name__.lower()
            raise ValueError(f"the {what}'s {naming} is {name!r}, but must be one of {', '.join(known)}")
        if isinstance(layout.get("parts"), list):
            layout["parts"] = [_build_part(base, each) for each in layout["parts"]]
        part = known[name.lower()].from_saved(layout, regressors)
    if regressors.width:
        part = part.evolve(regressors=regressors)
    if names is None:
        return part
    if not (shape := getattr(part, "event_shape", ())) == (len(names),) == (len(set(names)),):
        raise ValueError(f"observations of shape {shape} take as many different names")
    return part.evolve(names=tuple(names))


def _imported_class[P: Part](base: type[P], name: str, module: str | None) -> type[P]:
    """Find a user's class among those already imported, so that loading imports and runs nothing."""
    named = [cls for cls in base.subclasses() if cls.__qualname__ == name and not cls.saved_as]
    # A class that was saved from a script may since have moved to a module.
    found = [cls for cls in named if cls.__module__ == module] or named
    if len(found) != 1:
        raise ValueError(f"it uses the class {name} from {module}: import that class before loading")
    return found[0]


def _describe_field(value: Any, name: str) -> Any:
    """Describe an attribute of a user's class, as `{type: content}` unless it is a plain value."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        kind = {"b": "booleans", "i": "integers", "u": "integers"}.get(value.dtype.kind, "reals")
        return {kind: np.asarray(value, np.float64)}
    if isinstance(value, Probabilities):
        return {"probabilities": value.to_layout("probs")}
    if isinstance(value, Reals):
        return {"exact reals": value.on_host()}
    if isinstance(value, Alphabet):
        return {"alphabet": {"labels": list(value.labels), "unknown": value.unknown}}
    if isinstance(value, Emission):
        return {"emission": _describe_part(value)}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_describe_field(item, name) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe_field(item, name) for key, item in value.items()}}
    raise ValueError(
        f"cannot save {name}, a {type(value).__name__}: a saved attribute is an array, a number or a string, "
        "or a list, tuple or dict of these"
    )


def _build_field(described: Any) -> Any:
    if not isinstance(described, Mapping):
        return described
    ((kind, content),) = described.items()
    if kind not in _FIELDS:
        raise ValueError(f"{kind!r} is no type of field: they are {', '.join(_FIELDS)}")
    return _FIELDS[kind](content)


_FIELDS = {
    "reals": lambda values: parameters.store(np.asarray(values, np.float64)),
    "integers": lambda values: parameters.store(np.asarray(values).astype(np.int32)),
    "booleans": lambda values: parameters.store(np.asarray(values).astype(bool)),
    "probabilities": lambda layout: Probabilities.from_layout(layout, "probs"),
    "exact reals": lambda values: Reals.of(parameters.as_real("the field", values)),
    "alphabet": lambda layout: Alphabet(**layout),
    "emission": lambda layout: _build_part(Emission, layout),
    "list": lambda items: list(map(_build_field, items)),
    "tuple": lambda items: tuple(map(_build_field, items)),
    "dict": lambda items: {key: _build_field(item) for key, item in items.items()},
}
