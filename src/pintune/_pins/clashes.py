"""Find pins that give one input two answers, or that put scores in a cycle."""

import hashlib
from collections import deque
from collections.abc import Hashable, Iterator
from itertools import chain

import torch
from torch import Tensor

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs, Streamed
from pintune._pins.bound import BoundPins


def find_clashes(
    bound: BoundPins, learned: int, *, replace: bool
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Kept pins that give way to a pin to learn, and pairs or cycles of which none gives way.

    The first ``learned`` pins are to be learnt, and the rest kept.
    """
    replaced, conflicts = _cycles(bound, learned, replace)
    for group in chain(_same_inputs(bound), _same_contexts(bound)):
        lead = None  # The first pin whose answer can't give way. Pins to learn come first.
        for pin, number, row in group:
            pins = bound.sets[number]
            recorded = pin >= learned and pins.recorded
            if lead is None:
                lead = None if recorded else (pin, pins, row)
                continue
            yields = lead[0] < learned <= pin and (recorded or replace)
            if recorded and not yields:
                continue  # Against another kept pin, the model decides which one holds.
            if not pins._agrees(row, lead[1], lead[2], strict=yields):
                if yields:
                    replaced.append(pin)
                else:
                    conflicts.append((lead[0], pin))
    return sorted(set(replaced)), sorted(set(conflicts))


def equal_targets(bound: BoundPins, pins: Tensor) -> str:
    """A sentence on two of ``pins`` that ask for the same outputs, if there are such."""
    first: dict[bytes, int] = {}
    which, rows = bound.numbering.locate(pins)
    for pin, number, row in zip(pins.tolist(), which.tolist(), rows.tolist(), strict=True):
        own = bound.sets[number]
        width, target = sum(v[0].numel() for v in own._inputs.leaves), own._fixed_outputs(row)
        if target is not None and target.numel() >= width:
            other = first.setdefault(target.double().numpy().tobytes(), pin)
            if other != pin:
                return (
                    f" Two have equal targets ({bound.describe(torch.tensor([other, pin]))}), "
                    "which an invertible model, such as a flow with fixed end-points, can't give "
                    "to different inputs."
                )
    return ""


def _cycles(
    bound: BoundPins, learned: int, replace: bool
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Orders join a graph, the firmest first. One that would close a cycle stays out."""
    orders = [
        (first >= learned and pins.recorded, first + row, above, below)
        for number, pins in enumerate(bound.sets)
        for first in bound.numbering.items([(number, 0)])
        for row, above, below in pins._orders()
    ]
    graph: dict[Hashable, dict[Hashable, int]] = {}
    replaced, conflicts = [], []
    for recorded, pin, above, below in sorted(orders, key=lambda order: order[:2]):
        if (path := _path(graph, below, above)) is None:
            graph.setdefault(above, {}).setdefault(below, pin)
        elif min(path) < learned <= pin and (recorded or replace):
            replaced.append(pin)
        elif not recorded:
            conflicts.append(tuple(sorted([*path, pin])))
    return replaced, conflicts


def _path(
    graph: dict[Hashable, dict[Hashable, int]], start: Hashable, end: Hashable
) -> list[int] | None:
    """The fewest pins that put ``start`` above ``end``."""
    paths: dict[Hashable, list[int]] = {start: []}
    waiting = deque([start])
    while waiting and end not in paths:
        for lower, pin in graph.get(score := waiting.popleft(), {}).items():
            if lower not in paths:
                paths[lower] = [*paths[score], pin]
                waiting.append(lower)
    return paths.get(end)


def _same_inputs(bound: BoundPins) -> Iterator[list[tuple[int, int, int]]]:
    """Groups of ``(pin, set, row)`` with equal inputs, as the model sees them."""
    # Two checksums, the quicker first, leave few rows that need a real hash.
    suspects = torch.arange(len(bound))
    streamed = any(isinstance(pins._inputs, Streamed) for pins in bound.sets)
    for thorough in (True,) if streamed else (False, True):
        parts = [(bound.sets[n]._inputs, rows) for n, _, rows in bound.numbering.split(suspects)]
        if not parts:
            return
        sums = torch.cat(
            [inputs.subset(rows).checksums(thorough=thorough) for inputs, rows in parts]
        )
        _, kind, counts = sums.unique(return_inverse=True, return_counts=True)
        suspects = suspects[counts[kind] > 1]
    groups: dict[bytes, list[tuple[int, int, int]]] = {}
    which, rows = bound.numbering.locate(suspects)
    for pin, number, row in zip(suspects.tolist(), which.tolist(), rows.tolist(), strict=True):
        digest = _digest(bound.sets[number]._inputs, row, bound.evaluators.runner.call.dtype)
        groups.setdefault(digest, []).append((pin, number, row))
    yield from (group for group in groups.values() if len(group) > 1)


def _same_contexts(bound: BoundPins) -> Iterator[list[tuple[int, int, int]]]:
    """Groups of pins that make different choices in the same context."""
    choices: dict[Hashable, list[tuple[Hashable, tuple[int, int, int]]]] = {}
    for number, pins in enumerate(bound.sets):
        (first,) = bound.numbering.items([(number, 0)])
        for row, context, choice in pins._choices():
            choices.setdefault(context, []).append((choice, (first + row, number, row)))
    for made in choices.values():
        if len({choice for choice, _ in made}) > 1:
            yield [place for _, place in made]


def _digest(inputs: Inputs, row: int, dtype: torch.dtype) -> bytes:
    leaves = [leaf[0].cpu() for leaf in inputs.take(slice(row, row + 1))]
    digest = hashlib.sha256(repr(inputs.keys).encode())
    for values, like in zip(leaves, inputs.leaves, strict=True):
        if inputs.is_sequence(like):
            values = values[leaves[inputs.keys.index(MASK)] != 0]
        if values.dtype == torch.float64 and dtype != torch.float64:
            values = values.float()
        digest.update(repr(tuple(values.shape)).encode())
        digest.update((values.double() + 0.0).numpy().tobytes())
    return digest.digest()
