"""Twins: each pin once more, on the features that another runtime's frozen layers give it.

Quantising the frozen layers can move a margin by more than any headroom covers. That error stays
while the rest is tuned, so the solver can see it and learn around it.
"""

import copy
import math

import torch
from torch import Tensor

from pintune._inputs.numbering import Numbering
from pintune._model.evaluator import Evaluator, Evaluators
from pintune._pins.bound import BoundPins
from pintune._runtimes.base import Runtime


def with_twins(bound: BoundPins, wanted: Tensor, slack: Tensor) -> tuple[BoundPins, Tensor, Tensor]:
    """The same three, each continued for every runtime that shows its features."""
    each, first = list(bound.evaluators.each), {}
    for runtime in bound.served:
        bound.progress.stage(f"reading the pins in {runtime.name}", len(bound))
        twins = [_twin(bound, evaluator, runtime) for evaluator in bound.evaluators.each]
        if all(twins):
            first[runtime] = len(bound) * (1 + len(first))
            each += filter(None, twins)
    if not first:
        return bound, wanted, slack
    wide, copies = copy.copy(bound), 1 + len(first)
    wide.original, wide.first_twin = bound, first
    wide.sets, wide.traits = bound.sets * copies, bound.traits * copies
    wide.numbering = Numbering(bound.numbering.sizes * copies)
    wide.evaluators = Evaluators(bound.evaluators.runner, each)
    wide.evaluators.cached = True
    more = torch.cat([wanted + start for start in first.values()])
    slack = slack.repeat(copies)
    slack[more] = wide.slack(more)
    return wide, torch.cat([wanted, more]), slack


def _twin(bound: BoundPins, evaluator: Evaluator, runtime: Runtime) -> Evaluator | None:
    rows, cache = torch.arange(len(evaluator.inputs)), evaluator.cache
    if cache is None or not cache.fits(rows) or not (tapped := runtime.tapped(evaluator)):
        return None
    twin = copy.copy(evaluator)
    twin.cache, twin.odds = cache.emptied(), torch.full_like(evaluator.odds, math.nan)
    for row in rows.split(1):
        outputs = [output.to(cache.store) for output in tapped(row)]
        twin.cache.put(row, cache.prefix.features(outputs, evaluator.ends(row)))
        bound.progress.advance(1)
    return twin
