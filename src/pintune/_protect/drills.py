"""What rehearsal asks of each kind of pin, as residuals in the units of the model's outputs."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pintune._pins.base import PinSet
from pintune._pins.board import Board
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs

# A pin that was barely right is rehearsed towards this share of its set's median slack.
LIFT = 0.7
TOLERANCE = 0.07  # Of the spread of a set's outputs.
# A class without pins can't be learnt unless its logit rises, at the pins too. Where there is one,
# the tolerance is twice as wide, and this many times wider again for about so many steps.
GRACE, GRACE_STEPS = 10, 50
MOST_MARGINS = 2**26  # Of one set. Beyond that, only each pin's narrowest is remembered.


class Drill(Protocol):
    def tolerance(self, step: int) -> float:
        """The residual at which rehearsal pulls as hard as training does."""

    def residuals(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """What to bring to zero. ``outputs`` is ``(rows, outputs)`` in float64."""


class Values:
    """Outputs go back to their targets."""

    def __init__(self, pins: Outputs) -> None:
        self._pins = pins
        spread = float(pins.y.double().std(correction=0)) or math.inf
        self._tolerance = min(pins._atol / 2, TOLERANCE * spread)

    def tolerance(self, step: int) -> float:
        return self._tolerance

    def residuals(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return outputs - self._pins._targets(rows)


class Margins:
    """The margins over all rivals go back to what they were, or to a larger multiple of that.

    A label alone stops pulling once it holds, and the inputs around it are then forgotten. The
    whole pattern of margins says much more about them. Allowing a multiple lets a model grow more
    confident as it trains.
    """

    def __init__(self, pins: Labels, margins: Tensor, least: float, pinned: Tensor) -> None:
        self._pins = pins
        self._margins = margins.clamp_(min=least)
        some = self._margins[:: 1 + len(margins) // 1024].nan_to_num(0, 0, 0)
        self._classes = pins.y[0].numel() != margins.shape[1]
        some = some - some.mean(1, keepdim=True) if self._classes else some
        self._tolerance = TOLERANCE * float(some.square().mean().sqrt()) or 1.0
        unpinned = ~torch.isin(torch.arange(margins.shape[1]), pinned)
        self._new_classes = self._classes and bool(unpinned.any())
        if self._new_classes and len(pinned) > 1:
            # Training has pushed such classes far down. They may come up among the pinned rivals.
            rivals = margins[:, ~unpinned]
            rivals = rivals.where(rivals.isfinite(), torch.nan)
            usual = (rivals.nanmedian(1).values - (-rivals).nanmedian(1).values)[:, None] / 2
            margins[:, unpinned] = margins[:, unpinned].fmin(usual)

    def tolerance(self, step: int) -> float:
        if not self._new_classes:
            return self._tolerance
        return 2 * self._tolerance * (1 + GRACE / (1 + (step / GRACE_STEPS) ** 2))

    def residuals(self, outputs: Tensor, rows: Tensor) -> Tensor:
        now, before = self._pins._margins(outputs, rows), self._margins[rows].double()
        # A pin's own class, and classes that the model rules out, have infinite margins.
        finite = now.isfinite() & before.isfinite()
        now, before = now.where(finite, 0), before.where(finite, 0)
        growth = (now.detach() * before).sum() / before.square().sum().clamp(min=1e-300)
        growth = growth.clamp(min=1)
        residuals = now - growth * before
        # A model that has outgrown its past has less to learn from it: the target comes nearer.
        residuals = residuals - (1 - growth**-3) * residuals.detach()
        if not self._classes:
            return residuals
        # Centred, these are the changes of the logits, and every class counts alike.
        return residuals - residuals.mean(1, keepdim=True)


class Slack:
    """A pin wins back the slack that it had. This suits any kind."""

    def __init__(self, pins: PinSet, slack: Tensor) -> None:
        self._pins, self._slack = pins, slack
        self._tolerance = TOLERANCE * float(slack.nan_to_num(0, 0, 0).mean()) or 1.0

    def tolerance(self, step: int) -> float:
        return self._tolerance

    def residuals(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return (self._slack[rows] - self._pins._slack(outputs, rows)).relu()


def first_look(board: Board) -> tuple[Tensor, Sequence[Drill]]:
    """One sweep: every pin's slack, and a drill for each set."""
    slack = torch.empty(len(board), dtype=torch.float64)
    shapes = [(len(p), math.prod(t.shape)) for p, t in zip(board.sets, board.traits, strict=True)]
    margins = {
        pins: torch.empty(shape)
        for pins, shape in zip(board.sets, shapes, strict=True)
        if isinstance(pins, Labels) and math.prod(shape) <= MOST_MARGINS
    }
    for part in board.sweep(torch.arange(len(board)), real=True, most=None):
        slack[part.at] = part.slack()
        for number, at, rows in board.numbering.split(part.at):
            if isinstance(labels := board.sets[number], Labels) and labels in margins:
                margins[labels][rows] = labels._margins(part.outputs[at], rows).float()
        board.progress.advance(len(part.at))
    if board.decodes:
        slack = board.slack(torch.arange(len(board)), real=True)
    classes = {
        label
        for pins, own in zip(board.sets, slack.split(board.numbering.sizes), strict=True)
        if isinstance(pins, Labels)
        for label in pins.y[own > 0].unique().tolist()
    }
    drills: list[Drill] = []
    for pins, own in zip(board.sets, slack.split(board.numbering.sizes), strict=True):
        sound = own[(own > 0) & own.isfinite()]
        least = LIFT * float(sound.median()) if len(sound) else 0.0
        if isinstance(pins, Outputs):
            drills.append(Values(pins))
        elif isinstance(pins, Labels) and pins in margins:
            drills.append(Margins(pins, margins[pins], least, torch.tensor(list(classes))))
        else:
            drills.append(Slack(pins, own.clamp(min=least)))
    return slack, drills
