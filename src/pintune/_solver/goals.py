"""How much slack each pin should end with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pintune._pins.bound import BoundPins

WIDE_GAP = 1.0
RESTING = 0.1


@dataclass
class Goals:
    """Per pin. Steps aim at ``aim``, and a pin is left alone while it has ``floor``.

    The gap between the two keeps pins from flickering in and out of the working set. ``least`` is
    what a pin needs to hold in any batch; the solver never settles for less.
    """

    aim: Tensor
    floor: Tensor
    least: Tensor
    limit: Tensor
    usual: Tensor  # The most that a pin of its set aims to keep.
    banded: Tensor  # Bounded on both sides, as outputs are.
    kept: Tensor  # It held at first.
    crowded: bool
    relaxed: bool = False

    @classmethod
    def of(cls, bound: BoundPins, slack: Tensor, headroom: float | None) -> "Goals":
        """A pin that holds keeps what slack it has, up to a point. A fix gets the full headroom."""
        clearances, spread = bound.clearances(headroom), bound.numbering.spread
        full, usual = (
            spread([clearance.aim for clearance in clearances]),
            spread([clearance.usual for clearance in clearances]),
        )
        least, limit = spread([r.noise for r in clearances]), spread([r.limit for r in clearances])
        banded = spread([pins._banded for pins in bound.sets]).bool()
        holds = slack > 0
        aim = torch.where(holds, slack.clamp(2 * least, usual), full)
        floor = torch.maximum(least, aim * torch.where(holds, 0.1, 0.5))
        return cls(
            aim, floor, least, limit, usual, banded, holds, any(r.crowded for r in clearances)
        )

    def overshoot(self, pins: Tensor) -> None:
        """Steps keep falling short for ``pins``, so aim further than the little that they had."""
        if not self.relaxed:
            self.aim[pins] = self.aim[pins].maximum(self.usual[pins])

    def rest(self, pins: Tensor) -> None:
        """Let the kept ones among ``pins`` sink nearly to their floor, and stay there."""
        pins = pins[self.kept[pins] & ~self.banded[pins]]
        self.aim[pins] = self.aim[pins].minimum(self.floor[pins] + RESTING * self.usual[pins])

    def lower(self, aim: Tensor) -> None:
        """Go back to an earlier ``aim``, as far as today's floors allow."""
        self.aim = self.aim.minimum(aim.maximum(2 * self.floor))

    def relax(self) -> bool:
        """Ask for less headroom, where bounded outputs may not allow it. False at the minimum."""
        aim = torch.where(self.banded, self.aim / 2, self.aim / 20)
        aim = torch.maximum(aim, 2 * self.least).minimum(self.aim)
        changed = not torch.equal(self.floor, self.least) or bool((aim < self.aim / 4).any())
        self.aim, self.floor, self.relaxed = aim, self.least.clone(), True
        return changed

    def require(self, pins: Tensor, least: Tensor, spare: Tensor) -> None:
        """Never settle for less than ``least``, and aim ``spare`` beyond it."""
        limit = self.limit[pins]
        least = least.minimum(0.9 * limit)
        self.least[pins] = self.least[pins].maximum(least)
        self.floor[pins] = self.floor[pins].maximum(least)
        aim = (least + spare.maximum(0.1 * least)).minimum(limit)
        self.aim[pins] = self.aim[pins].maximum(aim)

    def retreat(self, slack: Tensor) -> None:
        """Goals that are out of reach come half-way back to the ``slack`` that pins have."""
        for goal in (self.least, self.floor, self.aim):
            goal.copy_(goal.minimum((goal + slack) / 2).where(slack > 0, goal))

    def raise_by(self, pins: Tensor, deficit: Tensor) -> None:
        """The real model gave ``pins`` this much less slack than the solver saw."""
        limit, least = self.limit[pins], self.least[pins]
        # Rounding differs each time, so its gaps add up. A wide gap, such as a repetition penalty
        # makes, is the same one again.
        rise = deficit.where(deficit <= WIDE_GAP, (deficit - least).clamp(min=WIDE_GAP))
        self.floor[pins] = (self.floor[pins] + rise).minimum(0.9 * limit)
        self.least[pins] = (least + rise).minimum(0.9 * limit)
        self.aim[pins] = (self.aim[pins] + rise + rise.clamp(max=WIDE_GAP)).minimum(limit)
