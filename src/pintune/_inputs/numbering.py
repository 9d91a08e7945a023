"""Items of several groups, numbered straight through."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor


class Numbering:
    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.total = sum(sizes)
        self._starts = torch.tensor([0, *sizes]).cumsum(0)

    def locate(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """The group of each item, and its row there."""
        groups = torch.searchsorted(self._starts, items.contiguous(), right=True) - 1
        return groups, items - self._starts[groups]

    def spread(self, per_group: Sequence[float]) -> Tensor:
        """One value per group, repeated for each of its items."""
        values = torch.tensor(per_group, dtype=torch.float64)
        return values.repeat_interleave(self._starts.diff())

    def items(self, places: Iterable[tuple[int, int]]) -> list[int]:
        """From ``(group, row)``."""
        return [int(self._starts[group]) + row for group, row in places]

    def split(self, items: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each group, the positions of its items in ``items``, and their rows."""
        if len(self.sizes) == 1 and len(items):
            yield 0, torch.arange(len(items)), items
            return
        groups, rows = self.locate(items)
        numbers, counts = groups.unique(return_counts=True)
        positions = groups.argsort(stable=True).split(counts.tolist())
        for number, at in zip(numbers.tolist(), positions, strict=True):
            yield number, at, rows[at]
