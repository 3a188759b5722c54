"""The model that a fit begins by laying out: its family, labels and structure, read from the data."""

from typing import Any

import numpy as np

from hmmfix import part
from hmmfix.alphabet import Alphabet
from hmmfix.data import covariates
from hmmfix.data.arrays import is_table
from hmmfix.data.survey import Coded, survey
from hmmfix.emissions import naming
from hmmfix.learn.settings import Settings
from hmmfix.model import HMM
from hmmfix.transitions import Transition, structures

NOTHING_TO_FIT = "there are no observations to fit: obs is empty, or all of it is missing"


def template_for(obs: Any, lengths: Any, settings: Settings) -> tuple[Any, HMM]:
    """Return `obs` as the model will read it, and a model whose shape fits it."""
    asked, given, d = settings.emission, settings.alphabet, settings.num_states
    if asked == "auto" and (given is not None or settings.unknown is not None) and not is_table(obs):
        asked = "categorical"
    alphabet = given if given is None or isinstance(given, Alphabet) else Alphabet(given)
    found = survey(obs, lengths, naming.expected(asked), alphabet)
    if not any(column.labels or not np.isnan(column.numbers).all() for column in found.columns):
        raise ValueError(NOTHING_TO_FIT)
    regressors = covariates.describe("covariates", found.batch, settings.covariates)._replace(
        lags=settings.lags or 0
    )
    options: dict[str, object] = {
        "alphabet": alphabet,
        "unknown": settings.unknown,
        "components": settings.components,
    }
    options["trials"] = settings.trials
    shared = (settings.shared,) if isinstance(settings.shared, str) else tuple(settings.shared)
    options |= {"shared": shared or None, "offset": settings.offset}
    emission = naming.template(
        found, naming.Request(asked, d, options, regressors.with_offset(settings.offset))
    )
    if isinstance(obs, Coded):
        emission = emission.labelled(emission.names, obs.alphabets)
    regressors = covariates.describe("transition_covariates", found.batch, settings.transition_covariates)
    return found.obs, HMM(
        np.full(d, 1 / d), _structure(settings.structure or "dense", regressors, d), emission
    )


def _structure(name: str, regressors: part.Regressors, d: int) -> Transition:
    known = structures(with_covariates=bool(regressors.width))
    if name not in known:
        within = "with transition covariates " * bool(regressors.width)
        raise ValueError(
            f"structure is {name!r}, but {within}it must be one of {', '.join(known) or 'your own'}"
        )
    options = dict(known[name].fit_names[name]) | ({"regressors": regressors} if regressors.width else {})
    return known[name].from_moves(np.full((d, d), 1 / d), **options)
