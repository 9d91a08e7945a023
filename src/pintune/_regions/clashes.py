"""Find pins that lie in a region, or overlap with it, and can't hold together with it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pintune._pins.base import PinSet
from pintune._pins.bound import BoundPins
from pintune._pins.clashes import Clashes, clashes_of
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs
from pintune._regions.proofs.conditions import Conditions
from pintune._regions.regions import Regions

ENTRIES = 2**22  # Of the inputs that are compared at once.


@clashes_of.register(Regions)
def clashes_with_regions(_: object, bound: BoundPins, learned: int, replace: bool) -> Clashes:
    replaced, conflicts = list[int](), list[tuple[int, ...]]()
    recorded = bound.numbering.spread([pins.recorded for pins in bound.sets]).bool()
    for first, second in map(sorted, _pairs(bound)):
        if first < learned <= second and (recorded[second] or replace):
            replaced.append(second)
        elif first < learned:  # Between two kept pins, the model decides.
            conflicts.append((first, second))
    return replaced, conflicts


def _pairs(bound: BoundPins) -> Iterator[tuple[int, int]]:
    numbers = torch.arange(len(bound)).split(bound.numbering.sizes)
    for regions, traits, own in zip(bound.sets, bound.traits, numbers, strict=True):
        if not isinstance(regions, Regions):
            continue
        outputs = math.prod(traits.shape)
        for pins, theirs in zip(bound.sets, numbers, strict=True):
            for row, rows in _meeting(regions, pins):
                conditions = regions._conditions(torch.tensor([row]), outputs)
                for other in rows[_opposed(conditions, pins, rows)].tolist():
                    yield int(own[row]), int(theirs[other])


def _meeting(regions: Regions, pins: PinSet) -> Iterator[tuple[int, Tensor]]:
    """Each region, with some rows of ``pins`` that have an input in it."""
    inputs, size = pins._inputs, regions.low[0].numel()
    if len(inputs.leaves) != 1 or inputs.leaves[0].shape[1:].numel() != size:
        return
    for rows in torch.arange(len(pins)).split(max(1, ENTRIES // size)):
        ends = (pins.low[rows], pins.high[rows]) if isinstance(pins, Regions) else inputs.take(rows)
        low, high = (own.reshape(len(rows), -1).cpu() for own in (ends[0], ends[-1]))
        dtype = low.dtype if low.is_floating_point() else torch.float64  # As the model gets them.
        boxes = (own.reshape(len(regions), -1).to(dtype) for own in (regions.low, regions.high))
        for row, (least, most) in enumerate(zip(*boxes, strict=True)):
            if len(found := rows[((low <= most) & (high >= least)).all(1)]):
                yield row, found


def _opposed(conditions: Conditions, pins: PinSet, rows: Tensor) -> Tensor:
    outputs, each = conditions.functions.shape[2] - 1, conditions[torch.zeros_like(rows)]
    if isinstance(pins, Regions):
        theirs = pins._conditions(rows, outputs)
        return ~(_classes(each) & _classes(theirs)).any(1) | _apart(each, theirs)
    y = pins.y[rows].reshape(len(rows), -1)
    if isinstance(pins, Outputs):
        leeway = pins._atol * each.functions[..., :-1].abs().sum(2)
        return each.deciding(each.values(y.double()) + leeway)[0] <= 0
    if isinstance(pins, Labels) and y.shape[1] == 1:
        return ~_classes(conditions)[0, y[:, 0]]
    return torch.zeros(len(rows), dtype=torch.bool)


def _classes(conditions: Conditions) -> Tensor:
    """``(regions, classes)``: false where a clause is sure to fail if that class wins."""
    weights, constant = conditions.functions[..., :-1], conditions.functions[..., -1:]
    if weights.shape[2] == 1:
        weights = torch.cat([-weights, weights], 2)
    alone = ((weights < 0).sum(2, keepdim=True) == 1) & (weights.sum(2, keepdim=True) == 0)
    possible = ~(alone & (weights < 0) & (constant <= 0))
    regions = torch.arange(len(possible))[:, None, None]
    return possible[regions, conditions.clauses].any(2).all(1)


def _apart(one: Conditions, other: Conditions) -> Tensor:
    """Where their bounds on one output leave no value."""
    least = _bounds(one).maximum(_bounds(other))
    return (least[:, 0] > -least[:, 1]).any(1)


def _bounds(conditions: Conditions) -> Tensor:
    """``(regions, 2, outputs)``: the lower bounds of the outputs, and of their negatives."""
    clauses, regions = conditions.clauses, torch.arange(len(conditions.clauses))[:, None]
    functions = conditions.functions[regions, clauses[..., 0]]
    weights, constant = functions[..., :-1], functions[..., -1:]
    plain = (clauses == clauses[..., :1]).all(2) & ((weights != 0).sum(2) == 1)
    limits = (-constant / weights.abs()).where(plain[..., None], -math.inf)
    return torch.stack([limits.where(s * weights > 0, -math.inf).amax(1) for s in (1, -1)], 1)
