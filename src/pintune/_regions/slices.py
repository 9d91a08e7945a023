"""A plane through a region, to show what two models answer there."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Runner
from pintune._model.state import borrowed
from pintune._regions.proofs.attack import worst_input
from pintune._regions.regions import Regions

POINTS = 60  # Along each axis. The region takes the middle two thirds.


@dataclass(frozen=True)
class Slice:
    inputs: list[int]  # The one across, and the one upwards if a second varies.
    outputs: list[Tensor]  # Of each model: (upwards, across, outputs).
    holds: list[Tensor]  # Whether each of those is an answer that the region allows.


def slice_of(region: Regions, old: nn.Module, new: nn.Module) -> Slice:
    """Along the two widest inputs, and through the worst input that is found for ``old``."""
    low, high = region.low[0].flatten(), region.high[0].flatten()
    widest = (high - low).argsort(descending=True, stable=True)[:2]
    inputs = widest[: max(1, int((high > low).sum()))]
    steps = (torch.arange(POINTS) + 0.5) / POINTS * 1.5 - 0.25
    places = torch.cartesian_prod(steps, steps).flip(1)[:, : len(inputs)]
    found, x = Slice(inputs.tolist(), [], []), None
    for model in old, new:
        with borrowed(model):
            evaluator = Runner(Caller(model), Budget()).evaluator(region._inputs, region)
            subject, rows = region._subject(evaluator), torch.zeros(POINTS, dtype=torch.long)
            conditions = region._conditions(rows, evaluator.traits.shape[-1])
            if x is None:
                x = worst_input(subject, low, high, conditions).repeat(len(places), 1)
                x[:, inputs] = low[inputs] + (high - low)[inputs] * places
            outputs = torch.stack([subject(line).cpu().double() for line in x.split(POINTS)])
        found.outputs.append(outputs)
        found.holds.append(torch.stack([conditions.margins(line) > 0 for line in outputs]))
    return found
