"""How much slack each pin should end with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pintune._pins.board import Board

WIDE_GAP = 1.0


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
    relaxed: bool = False

    @classmethod
    def of(cls, board: Board, slack: Tensor, headroom: float | None) -> "Goals":
        """A pin that holds keeps what slack it has, up to a point. A fix gets the full headroom."""
        asked = [pins._headroom if headroom is None else headroom for pins in board.sets]
        sets = list(zip(board.sets, board.traits, asked, strict=True))
        rooms = [pins._room(traits, min(own, pins._kept_headroom)) for pins, traits, own in sets]
        full = board.spread([pins._room(traits, own).aim for pins, traits, own in sets])
        usual = board.spread([room.aim for room in rooms])
        least = board.spread([room.noise for room in rooms])
        limit = board.spread([room.limit for room in rooms])
        holds = slack > 0
        aim = torch.where(holds, slack.clamp(2 * least, usual), full)
        floor = torch.maximum(least, aim * torch.where(holds, 0.1, 0.5))
        return cls(aim, floor, least, limit, usual)

    def overshoot(self, pins: Tensor) -> None:
        """Steps keep falling short for ``pins``, so aim further than the little that they had."""
        if not self.relaxed:
            self.aim[pins] = self.aim[pins].maximum(self.usual[pins])

    def relax(self) -> bool:
        """Ask for less headroom, where bounded outputs may not allow it. False at the minimum."""
        aim = torch.where(self.limit.isinf(), self.aim / 20, self.aim / 2)
        aim = torch.maximum(aim, 2 * self.least).minimum(self.aim)
        changed = not torch.equal(self.floor, self.least) or bool((aim < self.aim / 4).any())
        self.aim, self.floor, self.relaxed = aim, self.least.clone(), True
        return changed

    def raise_by(self, pins: Tensor, deficit: Tensor) -> None:
        """The real model gave ``pins`` this much less slack than the solver saw."""
        limit, least = self.limit[pins], self.least[pins]
        # Rounding differs each time, so its gaps add up. A wide gap, such as a repetition penalty
        # makes, is the same one again.
        rise = deficit.where(deficit <= WIDE_GAP, (deficit - least).clamp(min=WIDE_GAP))
        self.floor[pins] = (self.floor[pins] + rise).minimum(0.9 * limit)
        self.least[pins] = (least + rise).minimum(0.9 * limit)
        self.aim[pins] = (self.aim[pins] + rise + rise.clamp(max=WIDE_GAP)).minimum(limit)
