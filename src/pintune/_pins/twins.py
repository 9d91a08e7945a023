"""Twins: each pin once more, as another runtime's frozen layers see it.

Quantising the frozen layers can move a margin by more than any headroom covers. That error stays
while the rest is tuned, so the solver can see it and learn around it.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from pintune._inputs.numbering import Numbering
from pintune._model.evaluator import Evaluators, Runner
from pintune._pins.bound import BoundPins


def with_twins(bound: BoundPins, wanted: Tensor, slack: Tensor) -> tuple[BoundPins, Tensor, Tensor]:
    """The same three, each continued for every runtime that has twins."""
    each = list(bound.evaluators.each)
    first: dict[Any, int] = {}
    bound.twins = {}
    for runtime in bound.served:
        bound.progress.stage(f"reading the pins in {runtime.name}", len(bound))
        twins = [runtime.twin(evaluator) for evaluator in bound.evaluators.each]
        if all(twins):
            first[runtime] = len(bound) * (1 + len(first))
            own = [*filter(None, twins)]
            bound.twins[runtime] = Evaluators(Runner(own[0].call, own[0].budget), own)
            each += own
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
