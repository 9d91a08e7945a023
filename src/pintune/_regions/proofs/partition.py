"""Boxes that cover some regions, since each was made by halving another.

A stored partition is only the list of those cuts, a level at a time. Whatever it says, its boxes
cover the region, so a wrong one can slow a proof down but never make it false.
"""

import base64
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

LEAF = -1
DEEPEST = 400  # Cuts above a box.


class Partition:
    """``low`` and ``high`` are ``(boxes, inputs)``, and ``region`` says whose each box is."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high, self.region = low.clone(), high.clone(), torch.arange(len(low))
        self.depth, self._nodes = torch.zeros_like(self.region), self.region.clone()
        self._cuts = torch.full_like(self.region, LEAF)  # By node, as is its first child.
        self._children = self._cuts.clone()

    @classmethod
    def restored(cls, low: Tensor, high: Tensor, stored: Sequence[str], most: int) -> "Partition":
        """A region starts whole if its text is damaged, or has more than ``most`` boxes."""
        partition, lists = cls(low, high), [_decoded(own, low.shape[1], most) for own in stored]
        sizes = torch.tensor([len(own) for own in lists])
        cuts, end, boxes = torch.cat(lists), sizes.cumsum(0), partition.region.clone()
        at = end - sizes
        for _ in range(DEEPEST):
            region = partition.region[boxes]  # They are in order.
            places = at[region] + torch.arange(len(boxes)) - torch.searchsorted(region, region)
            at = at + region.bincount(minlength=len(low))
            boxes, inputs = boxes[places < end[region]], cuts[places[places < end[region]]]
            if not (inputs != LEAF).any():
                break
            halves = partition.split(boxes[inputs != LEAF], inputs[inputs != LEAF])
            boxes = halves.view(2, -1).T.flatten()
        return partition

    def __len__(self) -> int:
        return len(self.region)

    def split(self, boxes: Tensor, inputs: Tensor) -> Tensor:
        """Halve each along its one of ``inputs``. Returns them, and then their upper halves."""
        count, nodes = len(boxes), self._nodes[boxes]
        middle = (self.low[boxes, inputs] + self.high[boxes, inputs]) / 2
        first = len(self._cuts) + 2 * torch.arange(count)
        self._cuts[nodes], self._children[nodes], self._nodes[boxes] = inputs, first, first
        self._cuts, self._children = (
            torch.cat([own, own.new_full((2 * count,), LEAF)])
            for own in (self._cuts, self._children)
        )
        self.depth[boxes] += 1
        uppers, self._nodes = len(self) + torch.arange(count), torch.cat([self._nodes, first + 1])
        self.low, self.high, self.region, self.depth = (
            torch.cat([own, own[boxes]]) for own in (self.low, self.high, self.region, self.depth)
        )
        self.high[boxes, inputs] = self.low[uppers, inputs] = middle
        return torch.cat([boxes, uppers])

    def stored(self, region: int) -> str:
        nodes, levels = torch.tensor([region]), []
        while len(nodes):
            levels.append(self._cuts[nodes])
            nodes = (self._children[nodes[levels[-1] != LEAF], None] + torch.arange(2)).flatten()
        cuts = torch.cat(levels).numpy().astype("<i4")
        return base64.b64encode(zlib.compress(cuts.tobytes())).decode() if levels[1:] else ""


def _decoded(text: str, inputs: int, most: int) -> Tensor:
    with suppress(ValueError, zlib.error):
        data = zlib.decompressobj().decompress(base64.b64decode(text), 8 * most + 4)
        cuts = torch.from_numpy(np.frombuffer(data, "<i4").astype(np.int64))
        if len(cuts) < 2 * most and ((cuts >= LEAF) & (cuts < inputs)).all():
            return cuts
    return torch.arange(0)
