"""Descend on the bounds of the boxes that aren't proved, and halve those whose bounds are loose.

Mending counterexamples alone would leave margins too thin for any proof.
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from pintune._regions.proofs.attack import margins_at
from pintune._regions.proofs.boxes import margins_on
from pintune._regions.proofs.subject import Subject, batch_size
from pintune._regions.repair.cover import Cover
from pintune._regions.repair.harm import Harm
from pintune._regions.repair.natural import NaturalDescent
from pintune._regions.repair.points import URGENT, Points

FIRST_CUTS, CUTS = 12_000, 2000  # Before the first round, and after each.
STEPS, WARMING = 150, 30  # Of a round, and those over which the first one gathers speed.
BOLDEST = 30  # Times the usual step.
OVERSHOT = 1.2  # If a round raises the shortfall by this factor, its steps were too long.
# Every so many steps take the real bounds of some boxes. The others run one corner of each box,
# and take its bound to be as far below that as it was.
BOUND_EVERY, BOUNDED, CORNERS = 8, 48, 256
AIM, WATCHED = 0.02, 0.5  # Margins, in units of the mean shortfall at first.
PENALTY = 0.03  # The harm that mending the shortfall is worth at first.
HIGH = 3.0  # A penalty above this is lowered before the steps shrink.
NEARLY = 0.1  # With this share of the first shortfall left, the steps start to shrink,
SHARES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.15, 0.07)  # to these, round by round.
MOST_ROUNDS, PATIENCE, PROGRESS = 60, 8, 0.9


class Descent:
    def __init__(
        self, subject: Subject, cover: Cover, harm: Harm, parameters: list[Tensor], points: Points
    ) -> None:
        self._subject, self._cover, self._harm, self._points = subject, cover, harm, points
        self._draw = torch.Generator().manual_seed(0)
        cover.examine(torch.arange(len(cover)))
        cover.refine(FIRST_CUTS)
        self._scale = self._shortfall() or points.look() or 1e-6
        self._least_aim = AIM * min(self._scale, float(-cover.seen.min())) / 2
        self.aim, self._penalty = AIM * self._scale, PENALTY
        self._steps = NaturalDescent(parameters, harm.probe)

    def rounds(self) -> Iterator[bool]:
        """After each, whether the harm has settled. They end when they get no further."""
        cover, stage, left = self._cover, 0, deque[float](maxlen=PATIENCE)
        first, far, caution = self._left() or self._scale, False, 1.0
        for number in range(MOST_ROUNDS):
            # Far from a proof, a high penalty needs longer steps to have any effect.
            share = min(max(1, self._penalty**0.5), BOLDEST) if far else SHARES[stage]
            watched = self._round(caution * share, first=not number)
            settled = stage == len(SHARES) - 1
            cover.examine(torch.arange(len(cover)) if settled or number % 3 == 2 else watched)
            cover.refine(max(CUTS, len(cover) // 8) * (4 if settled else 1), self.aim)
            yield settled
            left.append(self._left() + self._points.look())
            if len(left) == PATIENCE and min(left) > PROGRESS * left[0] > 0:
                return
            if len(left) > 1 and left[-1] > max(OVERSHOT * left[-2], NEARLY * first):
                caution /= 3
            if far := self._left() > NEARLY * first or cover.unproved_share > 0.5:
                stage, self._penalty = 0, self._penalty * (3 if number else 1.5)
                self.aim = max(self._least_aim, min(self.aim, AIM * self._shortfall()))
            elif settled:
                stage, self._penalty = len(SHARES) // 2, 3 * self._penalty
                self.aim *= 1.5
            elif left[-1]:
                stage, self._penalty = stage + 1, 1.5 * self._penalty
            elif self._penalty > HIGH and not stage:
                self._penalty /= 3  # Some of the harm that it took to get here can be undone.
            else:
                stage, self._penalty = stage + 1, self._penalty / 1.5
            if number % 2 or far:
                self._steps.measure()

    def _shortfall(self) -> float:
        """Of the boxes that aren't proved, in the mean."""
        margins = self._cover.margin
        return float(-margins[(margins <= 0) & margins.isfinite()].mean().nan_to_num())

    def _left(self) -> float:
        """The shortfall of the bounds, in the mean over each region."""
        boxes, short = self._cover.boxes, (-self._cover.margin).clamp(0, 1e30)
        return float((short * 0.5 ** boxes.depth.double()).sum())

    def _round(self, share: float, *, first: bool) -> Tensor:
        """Returns the boxes that it watched."""
        watched = self._watched()
        for step in range(STEPS):
            with torch.enable_grad():
                loss = self._loss(watched, bounded=step % BOUND_EVERY == 0)
            self._steps.step(loss, share * min(1, (step + 1) / WARMING if first else 1))
        return watched

    def _watched(self) -> Tensor:
        """None leaves, or the harm would pull it back. A box that only needs cuts stays out."""
        cover, near = self._cover, self.aim + WATCHED * self._scale
        tight = (cover.margin < near) & ((cover.seen < near) | ~cover.divisible)
        cover.watched |= tight | (cover.margin <= 0)
        self._looseness = (cover.seen - cover.margin).nan_to_num(0, 0, 0)
        return (cover.watched & cover.margin.isfinite()).nonzero()[:, 0]

    def _loss(self, watched: Tensor, *, bounded: bool) -> Tensor:
        misses = self._points.misses()
        shortfall = misses.sum() / max(2, int(misses.count_nonzero()))
        if len(watched):
            margins = self._bounds(watched) if bounded else self._corners(watched)
            shortfall = shortfall + (self.aim - margins).nan_to_num(0, 0, 0).relu().mean()
        return self._harm().cpu() + self._penalty * shortfall / self._scale

    def _drawn(self, boxes: Tensor, count: int) -> Tensor:
        chances = 1.0 + URGENT * (self._cover.margin[boxes] < self.aim)
        return boxes[chances.multinomial(min(count, len(boxes)), generator=self._draw)]

    def _bounds(self, watched: Tensor) -> Tensor:
        cover, network = self._cover, self._subject.network(torch.float32)
        boxes = self._drawn(watched, min(BOUNDED, 8 * batch_size(network, cover.free)))
        conditions, ends = cover.conditions(boxes), (cover.boxes.low, cover.boxes.high)
        margins = margins_on(network, ends[0][boxes], ends[1][boxes], conditions).cpu()
        cover.margin[boxes] = margins.detach().double()
        with torch.no_grad():
            seen = margins_at(self._subject, cover.corner[boxes], conditions)
            self._looseness[boxes] = (seen - margins).nan_to_num(0, 0, 0)
        return margins

    def _corners(self, watched: Tensor) -> Tensor:
        """The lower of two: at the box's worst corner, and at a random place on its faces."""
        cover, boxes = self._cover, self._drawn(watched, CORNERS)
        low, high = cover.boxes.low[boxes], cover.boxes.high[boxes]
        shares = (3 * torch.rand(low.shape, generator=self._draw) - 1).clamp(0, 1)
        x = torch.cat([cover.corner[boxes], low + (high - low) * shares])
        corner, other = margins_at(self._subject, x, cover.conditions(boxes.repeat(2))).view(2, -1)
        return (corner - self._looseness[boxes]).minimum(other)
