"""A model as nested dicts of plain values and float64 arrays: the layout of docs/model-format.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hmmfix import parameters
from hmmfix.alphabet import Alphabet
from hmmfix.emissions import (
    Bernoulli,
    Categorical,
    Emission,
    Gaussian,
    GaussianMixture,
    LogLikelihoods,
    Poisson,
    Product,
)
from hmmfix.model import HMM

Layout = dict[str, Any]

_FAMILIES: dict[type, str] = {
    Categorical: "categorical",
    Gaussian: "gaussian",
    GaussianMixture: "gaussian-mixture",
    Poisson: "poisson",
    Bernoulli: "bernoulli",
    Product: "product",
    LogLikelihoods: "log-likelihoods",
}
# The keys that each part of a file must have, and those that it may have.
_KEYS = {
    "model": ("initial transition emission", "log_initial log_transition alphabet"),
    "categorical": ("probs", "log_probs alphabet unknown"),
    "gaussian": ("means covariances", "tied"),
    "gaussian-mixture": ("weights means covariances", "log_weights"),
    "poisson": ("rates", ""),
    "bernoulli": ("probs", "complements log_probs log_complements"),
    "product": ("parts", ""),
    "log-likelihoods": ("states", ""),
}
_SMALLEST = 1e-300


def family_name(emission: Emission) -> str:
    if type(emission) not in _FAMILIES:
        raise ValueError(f"only built-in emission families can be saved, not {type(emission).__name__}")
    return _FAMILIES[type(emission)]


def describe(model: HMM) -> Layout:
    return {
        **_table("initial", *model.stored_initial),
        **_table("transition", *model.stored_transition),
        "emission": _describe_emission(model.emission),
    }


def _table(name: str, probabilities: Any, tail: Any) -> Layout:
    """Give probabilities, and the logarithms of any that are too small even for float64."""
    values, tail = parameters.on_host(probabilities, tail), np.asarray(tail, np.float64)
    is_lost = (values < _SMALLEST) & (tail < 0)
    return {name: values} | ({f"log_{name}": np.where(is_lost, tail, 0)} if is_lost.any() else {})


def _describe_emission(emission: Emission) -> Layout:
    layout: Layout = {"family": family_name(emission)}
    if isinstance(emission, Categorical):
        layout |= _table("probs", *emission.stored)
        if emission.alphabet is not None:
            layout |= {"alphabet": list(emission.alphabet.labels), "unknown": emission.alphabet.unknown}
    if isinstance(emission, Gaussian | GaussianMixture):
        layout |= {"means": emission.means, "covariances": np.asarray(emission.covariances, np.float64)}
        is_mixture = isinstance(emission, GaussianMixture)
        layout |= _table("weights", *emission.choice.stored) if is_mixture else {"tied": emission.tied}  # type: ignore[union-attr]
    if isinstance(emission, Poisson):
        layout["rates"] = np.asarray(emission.rates, np.float64)
    if isinstance(emission, Bernoulli):
        for outcome, name in ((1, "probs"), (0, "complements")):
            layout |= _table(name, *(np.asarray(array)[..., outcome] for array in emission.stored))
    if isinstance(emission, Product):
        layout["parts"] = list(map(_describe_emission, emission.parts))
    if emission.names is not None:
        layout["names"] = emission.names
    if isinstance(emission, LogLikelihoods):
        layout["states"] = emission.num_states
    return layout


def _check_keys(layout: Mapping[str, Any], part: str) -> None:
    required, optional = (keys.split() for keys in _KEYS[part])
    if unknown := layout.keys() - {*required, *optional}:
        raise ValueError(
            f"{min(unknown)!r} is no key of a {part}, which takes {', '.join(required + optional)}"
        )
    if absent := [key for key in required if key not in layout]:
        raise ValueError(f"the {part} lacks {absent[0]!r}")


def _lost_logs(layout: Mapping[str, Any], name: str) -> np.ndarray:
    shape = np.shape(layout[name])
    logs = parameters.as_real(f"log_{name}", layout.get(f"log_{name}", np.zeros(shape)))
    if (
        logs.shape != shape
        or ((logs != 0) & (np.maximum(logs, np.log(np.maximum(layout[name], 1e-305))) > -690)).any()
    ):
        raise ValueError(f"log_{name} must be shaped like {name}, and 0 except for entries under {_SMALLEST}")
    return logs


def _tail(stored: tuple[Any, Any], lost_logs: np.ndarray) -> Any:
    return parameters.store(np.where(lost_logs < 0, lost_logs, stored[1]).astype(stored[1].dtype))


def build(layout: Mapping[str, Any]) -> HMM:
    """Invert `describe`, with the constructors' checks. A bare matrix as emission is categorical."""
    _check_keys(layout, "model")
    emission = layout["emission"]
    if not isinstance(emission, Mapping):
        emission = {"family": "categorical", "probs": emission}
    if "alphabet" in layout:
        emission = {**emission, "alphabet": layout["alphabet"]}
    model = HMM(layout["initial"], layout["transition"], _build_emission(emission))
    return model.evolve(
        _initial_tail=_tail(model.stored_initial, _lost_logs(layout, "initial")),
        _transition_tail=_tail(model.stored_transition, _lost_logs(layout, "transition")),
    )


def _build_emission(given: Mapping[str, Any]) -> Emission:
    layout = dict(given)
    names = layout.pop("names", None)
    emission = _build_family(layout)
    if names is None:
        return emission
    if not emission.event_shape == (len(names),) == (len(set(names)),):
        raise ValueError(f"observations of shape {emission.event_shape} take as many different names")
    return emission.evolve(names=tuple(names))


def _build_family(layout: Layout) -> Emission:
    family = str(layout.pop("family", None)).lower()
    if family not in _FAMILIES.values():
        raise ValueError(
            f"the emission's family is {family!r}, but must be one of {', '.join(_FAMILIES.values())}"
        )
    _check_keys(layout, family)
    if family == "categorical":
        labels = layout.get("alphabet")
        symbols = Categorical(
            layout["probs"], None if labels is None else Alphabet(labels, layout.get("unknown"))
        )
        return symbols.evolve(_tail=_tail(symbols.stored, _lost_logs(layout, "probs")))
    if family == "gaussian-mixture":
        mixture = GaussianMixture(layout["weights"], layout["means"], layout["covariances"])
        tail = _tail(mixture.choice.stored, _lost_logs(layout, "weights"))
        return mixture.evolve(choice=mixture.choice.evolve(_tail=tail))
    if family == "bernoulli":
        return _build_bernoulli(layout)
    if family == "product":
        return Product(list(map(_build_emission, layout["parts"])))
    if family == "log-likelihoods":
        return LogLikelihoods(int(layout["states"]))
    return Gaussian(**layout) if family == "gaussian" else Poisson(**layout)


def _build_bernoulli(layout: Layout) -> Bernoulli:
    bits = Bernoulli(layout["probs"])
    layout.setdefault("complements", 1 - np.asarray(layout["probs"]))
    names = ("complements", "probs")
    outcomes = np.stack([parameters.as_real(name, layout[name]) for name in names], -1)
    stored = parameters.store_probabilities("complements and probs", outcomes)
    tail = _tail(stored, np.stack([_lost_logs(layout, name) for name in names], -1))
    return bits.evolve(_outcomes=stored[0], _tail=tail)
