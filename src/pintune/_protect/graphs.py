"""Run pins for a backward pass, in batches whose graphs fit the budget."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from pintune._pins.bound import BoundPins
from pintune._pins.evaluation import Batch


def graphs(bound: BoundPins, pins: Tensor) -> Iterator[Batch]:
    """Like ``bound.differentiable``. Use up each batch's graph before asking for the next."""
    room = bound.evaluators.runner.budget.jacobian
    for evaluator, positions, rows in bound.evaluators.split(pins):
        largest = int(evaluator.lengths[rows].max()) * evaluator.traits.total
        for part in positions.split(max(1, int(room / max(largest, 1)))):
            for batch in bound.differentiable(pins[part]):
                yield replace(batch, at=part[batch.at])
