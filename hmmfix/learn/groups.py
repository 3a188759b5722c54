"""A model for each of several groups of sequences, all of which can score any of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from hmmfix.learn import tuning
from hmmfix.learn.fitting import solve
from hmmfix.learn.problem import Problem
from hmmfix.learn.result import Fit
from hmmfix.learn.settings import Settings
from hmmfix.learn.template import template_for

_UNKNOWN = "<unknown>"


def fit_each(sequences: Sequence[Any], groups: Sequence[Iterable[int]], options: dict[str, Any]) -> list[Fit]:
    """Fit each group, given by its sequences' numbers, with the family and the symbols of all together.

    Labels get one more for any that is new, so that held-out sequences can be scored.
    """
    settings = Settings(**options)
    if len(groups) > 1 and settings.starts is None:
        settings = replace(settings, starts=tuning.STARTS_FOR_EACH_GROUP)
    template = template_for(sequences, None, settings)[1]
    if settings.alphabet is None and any(family.alphabet for family in template.emission.by_column()):
        settings = replace(settings, unknown=_UNKNOWN)
        template = template_for(sequences, None, settings)[1]
    return [
        solve(Problem([sequences[number] for number in group], None, settings, template=template))
        for group in groups
    ]
