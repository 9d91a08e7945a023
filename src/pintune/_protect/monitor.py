"""The pins under guard, and what was last seen of each."""

import math

import torch
from torch import Tensor

from pintune._pins.bound import BoundPins
from pintune._solver.goals import Goals

# Work is counted in multiply-adds, and not in seconds, so that a run can be repeated exactly.
# A byte of activations stands for about this many, in MLPs and transformers alike.
WORK_PER_BYTE = 64


class Diverged(Exception):
    """Training has left numbers that aren't finite."""


class Monitor:
    """``slack`` is as last measured, which for a pin far from its limit may be long ago."""

    def __init__(self, bound: BoundPins, slack: Tensor) -> None:
        self.bound = bound
        self.held = (slack > 0).nonzero()[:, 0]
        self.slack = slack.clone()
        self.goals = Goals.of(bound, slack, None)
        self.banded = self.goals.banded
        self.widths = bound.numbering.spread([math.prod(traits.shape) for traits in bound.traits])
        activations = [
            evaluator.lengths.double() * evaluator.traits.total
            for evaluator in bound.evaluators.each
        ]
        self.work = WORK_PER_BYTE * torch.cat([slack[:0], *activations])  # Of one forward pass.

    def note(self, pins: Tensor, slack: Tensor) -> None:
        if len(lost := pins[~(slack > -math.inf)]):
            raise Diverged(f"the output is NaN or infinite for {self.bound.describe(lost)}")
        self.slack[pins] = slack

    def tightest(self, pins: Tensor, count: int) -> Tensor:
        if len(pins) <= count:
            return pins
        return pins[(self.slack[pins] / self.goals.usual[pins]).topk(count, largest=False).indices]
