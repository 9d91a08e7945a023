"""Find pins that give one input two answers."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import singledispatch
from itertools import chain

import torch
from torch import Tensor

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs, Streamed
from pintune._pins.base import PinSet
from pintune._pins.bound import BoundPins

Group = list[tuple[int, int, int]]  # Pins, each with its set and its row there.
Clashes = tuple[list[int], list[tuple[int, ...]]]


def find_clashes(bound: BoundPins, learned: int, *, replace: bool) -> Clashes:
    """Kept pins that give way to a pin to learn, and pairs or cycles of which none gives way.

    The first ``learned`` pins are to be learnt, and the rest kept.
    """
    found = [settled(_same_inputs(bound), bound, learned, replace)]
    for search in dict.fromkeys(clashes_of.dispatch(type(pins)) for pins in bound.sets):
        found.append(search(None, bound, learned, replace))
    replaced, conflicts = (sorted({*chain(*parts)}) for parts in zip(*found, strict=True))
    return replaced, conflicts


@singledispatch
def clashes_of(pins: PinSet | None, bound: BoundPins, learned: int, replace: bool) -> Clashes:
    """A kind whose pins can clash on different inputs registers a search of all ``bound``."""
    return [], []


def settled(groups: Iterable[Group], bound: BoundPins, learned: int, replace: bool) -> Clashes:
    """The pins of each group ask about the same thing."""
    replaced: list[int] = []
    conflicts: list[tuple[int, ...]] = []
    for group in groups:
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
    return replaced, conflicts


def equal_targets(bound: BoundPins, pins: Tensor) -> str:
    """A sentence on two of ``pins`` that ask for the same outputs, if there are such."""
    first: dict[bytes, int] = {}
    which, rows = bound.numbering.locate(pins)
    for pin, number, row in zip(pins.tolist(), which.tolist(), rows.tolist(), strict=True):
        own = bound.sets[number]
        width, target = sum(v[0].numel() for v in own._inputs.leaves), own.y[row]
        if own._banded and target.numel() >= width:
            other = first.setdefault(target.double().numpy().tobytes(), pin)
            if other != pin:
                return (
                    f" Two have equal targets ({bound.describe(torch.tensor([other, pin]))}), "
                    "which an invertible model, such as a flow with fixed end-points, can't give "
                    "to different inputs."
                )
    return ""


def _same_inputs(bound: BoundPins) -> Iterator[Group]:
    """Pins with equal inputs, as the model sees them."""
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
    groups: dict[bytes, Group] = {}
    which, rows = bound.numbering.locate(suspects)
    for pin, number, row in zip(suspects.tolist(), which.tolist(), rows.tolist(), strict=True):
        digest = _digest(bound.sets[number]._inputs, row, bound.evaluators.runner.call.dtype)
        groups.setdefault(digest, []).append((pin, number, row))
    yield from (group for group in groups.values() if len(group) > 1)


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
