"""Find pins that give one input two answers."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs, Streamed
from pintune._language.completions import Completions
from pintune._pins.board import Board
from pintune._pins.outputs import Outputs


@dataclass(frozen=True)
class Clashes:
    replaced: list[int]  # Kept pins that give way to a pin to learn.
    conflicts: list[tuple[int, int]]  # Pairs of which neither gives way.

    def describe(self, board: Board) -> str:
        first, second = (board.describe(torch.tensor([pin])) for pin in self.conflicts[0])
        more = f" ({len(self.conflicts) - 1:,} more pairs do too)" if self.conflicts[1:] else ""
        return f"{first} and {second} give one input two answers{more}."


def find_clashes(board: Board, learned: int, *, replace: bool, dtype: torch.dtype) -> Clashes:
    """The first ``learned`` pins of ``board`` are to be learnt, and the rest kept."""
    replaced, conflicts = [], []
    for group in chain(_same_inputs(board, dtype), _same_contexts(board)):
        lead = None  # The first pin whose answer can't give way. Pins to learn come first.
        for pin, number, row in group:
            pins = board.sets[number]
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
    return Clashes(sorted(set(replaced)), sorted(set(conflicts)))


def equal_targets(board: Board, pins: Tensor) -> Tensor | None:
    """Two of ``pins`` that ask for the same outputs, from a model that could be invertible."""
    first: dict[bytes, int] = {}
    which, rows = board.numbering.locate(pins)
    for pin, number, row in zip(pins.tolist(), which.tolist(), rows.tolist(), strict=True):
        own = board.sets[number]
        width = sum(leaf[0].numel() for leaf in own._inputs.leaves)
        if isinstance(own, Outputs) and own.y[row].numel() >= width:
            other = first.setdefault(own.y[row].double().numpy().tobytes(), pin)
            if other != pin:
                return torch.tensor([other, pin])
    return None


def _same_inputs(board: Board, dtype: torch.dtype) -> Iterator[list[tuple[int, int, int]]]:
    """Groups of ``(pin, set, row)`` with equal inputs, as a model of ``dtype`` sees them."""
    # Two checksums, the quicker first, leave few rows that need a real hash.
    suspects = torch.arange(len(board))
    streamed = any(isinstance(pins._inputs, Streamed) for pins in board.sets)
    for thorough in (True,) if streamed else (False, True):
        parts = [(board.sets[n]._inputs, rows) for n, _, rows in board.numbering.split(suspects)]
        if not parts:
            return
        sums = torch.cat(
            [inputs.subset(rows).checksums(thorough=thorough) for inputs, rows in parts]
        )
        _, kind, counts = sums.unique(return_inverse=True, return_counts=True)
        suspects = suspects[counts[kind] > 1]
    groups: dict[bytes, list[tuple[int, int, int]]] = {}
    which, rows = board.numbering.locate(suspects)
    for pin, number, row in zip(suspects.tolist(), which.tolist(), rows.tolist(), strict=True):
        digest = _digest(board.sets[number]._inputs, row, dtype)
        groups.setdefault(digest, []).append((pin, number, row))
    yield from (group for group in groups.values() if len(group) > 1)


def _same_contexts(board: Board) -> Iterator[list[tuple[int, int, int]]]:
    """Groups of completions that choose different tokens after the same text."""
    nodes: dict[tuple[int, int], int] = {}  # A trie: (text, next token) to text.
    choices: dict[int, list[tuple[int, tuple[int, int, int]]]] = {}
    for number, pins, rows in board.numbering.split(torch.arange(len(board))):
        if not isinstance(own := board.sets[number], Completions):
            continue
        for row, (prompt, completion) in enumerate(zip(*own._tokens(rows), strict=True)):
            node, place = -1, (int(pins[row]), number, row)
            for position, token in enumerate(prompt + completion):
                if position >= len(prompt):
                    choices.setdefault(node, []).append((token, place))
                node = nodes.setdefault((node, token), len(nodes))
    for made in choices.values():
        if len({token for token, _ in made}) > 1:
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
