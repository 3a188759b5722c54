"""A model for each of several groups of sequences, all of which can score any of them."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from hmmfix.learn import tuning
from hmmfix.learn.problem import Problem
from hmmfix.learn.result import Fit
from hmmfix.learn.settings import Settings
from hmmfix.learn.side_by_side import solve_each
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
    by_group = ([sequences[number] for number in group] for group in groups)
    fits: list[Fit] = []
    with closing(solve_each(Problem(own, None, settings, template=template) for own in by_group)) as solved:
        for fit in solved:
            fits.append(fit)
            if fit.status == "interrupted" and len(fits) < len(groups):
                raise KeyboardInterrupt  # The later groups have no model to give.
    return fits
