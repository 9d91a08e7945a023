"""Harmless variations of the fixes: some for the solver to aim at, and others to judge it by."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pintune._inputs.inputs import Inputs
from pintune._pins.base import PinRef, PinSet
from pintune._pins.bound import BoundPins, named

SEEN, UNSEEN = 4, 2  # Of each fix, from a function that is random.
MOST_VARIED = 256  # Fixes.

# From fixes, by their places in `learn`, to sets that the solver sees, and sets that it doesn't.
Variations = Callable[[Sequence[PinRef]], tuple[Sequence[PinSet], Sequence[PinSet]]]


def from_function(vary: Callable[[Any], Any], learn: Sequence[PinSet]) -> Variations:
    """``vary(x)`` gives a batch like ``x``, or a list of them."""
    if not callable(vary):
        raise ValueError("vary must be a function from a batch of inputs to a variation of it")

    def varied(pins: PinSet) -> list[PinSet]:
        given, sets = vary(pins.x), []
        for x in given if isinstance(given, list) else [given]:
            sets.append(copy.copy(pins))
            try:
                sets[-1]._inputs = Inputs.of(x)
            except ValueError as error:
                raise ValueError(f"vary: {error}") from error
            if len(sets[-1]._inputs) != len(pins):
                raise ValueError(
                    f"vary gave {len(sets[-1]._inputs)} rows for {len(pins)}; "
                    "return one row for each, or a list of such batches"
                )
        return sets

    def variations(fixes: Sequence[PinRef]) -> tuple[list[PinSet], list[PinSet]]:
        seen: list[PinSet] = []
        unseen: list[PinSet] = []
        for number in sorted({ref.set for ref in fixes}):
            pins = learn[number][[ref.row for ref in fixes if ref.set == number]]
            calls: Iterator[list[PinSet]] = iter(lambda: varied(pins), [])  # noqa: B023
            first = next(calls, [])
            more = -(-SEEN // max(1, len(first))) - 1
            seen += [*first, *(own for sets in islice(calls, more) for own in sets)]
            unseen += [own for sets in islice(calls, UNSEEN) for own in sets]
        return seen, unseen

    return variations


def _novel(groups: Sequence[Sequence[PinSet]], pins: Sequence[PinSet]) -> list[list[PinSet]]:
    """``groups`` less each input that is pinned or came before. So a clash always yields."""
    known = [own._inputs.checksums() for own in pins]
    taken = set(torch.cat(known).tolist())
    result: list[list[PinSet]] = []
    for sets in groups:
        result.append([])
        for own in sets:
            first = {key: row for row, key in enumerate(own._inputs.checksums().tolist())}
            result[-1].append(own[sorted(first[key] for key in first.keys() - taken)])
            taken |= first.keys()
    return result


def bind_variations(
    variations: Variations | None, bound: BoundPins, fixes: Tensor
) -> tuple[BoundPins, BoundPins]:
    """Those for the solver, and those that it never sees."""
    seen, unseen = [], []
    if variations and len(fixes):
        fixes = fixes[:: math.ceil(len(fixes) / MOST_VARIED)]
        seen, unseen = _novel(variations(bound.refs(fixes)), bound.sets)
    runner, progress = bound.evaluators.runner, bound.progress
    first, second = (BoundPins(runner, named("vary", sets), progress) for sets in (seen, unseen))
    return first, second
