"""The boxes of all regions during a repair, with what was last found on each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pintune._regions.proofs.attack import margins_at
from pintune._regions.proofs.boxes import examined
from pintune._regions.proofs.conditions import Conditions
from pintune._regions.proofs.partition import DEEPEST, Partition
from pintune._regions.proofs.proving import Claim
from pintune._regions.proofs.subject import Subject

FINE = 0.05  # A bound that loses less than this share of the worst fault is as good as exact.
LEVEL = 0.5  # Boxes are halved together if their bounds lose at least this share of the most.


class Cover:
    """Each box has its bound's ``margin``, and the real one ``seen`` at its worst ``corner``."""

    def __init__(self, subject: Subject, claims: Sequence[Claim]) -> None:
        self._subject, self._budgets = subject, torch.tensor([own.budget for own in claims])
        self.demands = Conditions.join([own.conditions for own in claims])
        low, high = (torch.cat(own) for own in zip(*((c.low, c.high) for c in claims), strict=True))
        self.regions, self.free = (low, high), int((high > low).any(0).sum())
        stored = [own.partition for own in claims]
        self.boxes = Partition.restored(low, high, stored, int(self._budgets.max()))
        self.margin, self.seen = torch.zeros(2, len(self)).double()
        self.watched = torch.zeros(len(self), dtype=torch.bool)  # Halves inherit it.
        self.corner, self._cut = self.boxes.low.clone(), torch.zeros_like(self.boxes.region)

    def __len__(self) -> int:
        return len(self.boxes)

    def conditions(self, boxes: Tensor) -> Conditions:
        return self.demands[self.boxes.region[boxes]]

    @property
    def proved(self) -> bool:
        return bool((self.margin > 0).all())

    @property
    def divisible(self) -> Tensor:
        return (self._cut >= 0) & (self.boxes.depth < DEEPEST) & (self._room() > 0)

    @property
    def unproved_share(self) -> float:
        """Of the volume, in the region that has the most. One that isn't split counts as none."""
        shares = 0.5 ** self.boxes.depth.double() * ((self.margin <= 0) & (self.boxes.depth > 0))
        return float(self.boxes.region.bincount(shares).max())

    def tightest(self, count: int) -> Tensor:
        """By their real margins, or by their bounds where no cut can raise those."""
        margins = self.seen.where(self.divisible, self.margin)
        return margins.topk(min(count, len(self)), largest=False).indices

    def unproved(self) -> Tensor:
        """The regions."""
        return self.boxes.region[self.margin <= 0].unique()

    def _room(self) -> Tensor:
        region = self.boxes.region
        return (self._budgets - region.bincount(minlength=len(self._budgets)))[region]

    def examine(self, boxes: Tensor) -> None:
        """At the weights as they are. Float32 is quicker, and the last word is a real proof."""
        self._network = self._subject.network(torch.float32)
        self._examine(boxes)

    def _examine(self, boxes: Tensor) -> None:
        for some in boxes.split(4096) if len(boxes) else ():
            low, high, conditions = (
                self.boxes.low[some],
                self.boxes.high[some],
                self.conditions(some),
            )
            found = examined(self._network, low, high, conditions)
            self.margin[some], self.corner[some] = found.margins, found.corners
            self.seen[some] = margins_at(self._subject, found.corners, conditions)
            self._cut[some] = found.cuts.where(found.worth, -1)

    def refine(self, quota: int, aim: float = 0.0) -> None:
        """Halve up to ``quota`` unproved boxes, first those whose bounds lose the most.

        Where an input fails, the weights must bring it to the ``aim`` anyway.
        """
        while quota > 0:
            losses = (self.seen.clamp(max=0) - self.margin).clamp(max=1e300)
            fine = FINE * float(-self.seen.min().clamp(-1e30, 0))
            least = torch.where(self.seen <= 0, aim / 2, 0).clamp(min=fine)
            losses = losses.where(self.divisible & (self.margin <= 0) & (losses > least), 0)
            if not losses.any():
                return
            count = max(64, int((losses >= LEVEL * losses.max()).sum()))
            boxes = losses.topk(min(count, quota, int((losses > 0).sum()))).indices
            boxes = boxes[: int(self._room()[boxes].min())]
            halves = self.boxes.split(boxes, self._cut[boxes])
            self.margin, self.seen, self.corner, self._cut, self.watched = (
                torch.cat([own, own[boxes]])
                for own in (self.margin, self.seen, self.corner, self._cut, self.watched)
            )
            self._examine(halves)
            quota -= len(boxes)
