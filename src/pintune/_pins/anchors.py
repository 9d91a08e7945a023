"""Anchors: what rehearsal leads pins back to, as residuals in the units of the model's outputs."""

import math
from typing import Protocol

import torch
from torch import Tensor

from pintune._model.readout import Readout

# A pin that was barely right is rehearsed towards this share of its set's median slack.
LIFT = 0.7
TOLERANCE = 0.07  # Of the spread of a set's outputs.
# A class without pins can't be learnt unless its logit rises, at the pins too. Where there is one,
# the tolerance is twice as wide, and this many times wider again for about so many steps.
GRACE, GRACE_STEPS = 10, 50


class Anchor(Protocol):
    def tolerance(self, step: int) -> float:
        """The residual at which rehearsal pulls as hard as training does."""

    def residuals(self, values: Tensor, rows: Tensor) -> Tensor:
        """What to bring to zero. ``values`` are those of the set's readout."""


class TargetAnchor:
    """Outputs go back to their targets."""

    def __init__(self, targets: Tensor, atol: float) -> None:
        self._targets = targets
        spread = float(targets.double().std(correction=0)) or math.inf
        self._tolerance = min(atol / 2, TOLERANCE * spread)

    def tolerance(self, step: int) -> float:
        return self._tolerance

    def residuals(self, values: Tensor, rows: Tensor) -> Tensor:
        return values - self._targets[rows].reshape(values.shape)


class MarginAnchor:
    """The margins over all rivals go back to what they were, or to a larger multiple of that.

    A label alone stops pulling once it holds, and the inputs around it are then forgotten. The
    whole pattern of margins says much more about them. Allowing a multiple lets a model grow more
    confident as it trains. ``pinned`` are the classes that have pins, if the margins are rivals'.
    """

    def __init__(self, margins: Tensor, slack: Tensor, pinned: Tensor | None) -> None:
        self._margins = margins.clamp_(min=_least(slack))
        some = self._margins[:: 1 + len(margins) // 1024].nan_to_num(0, 0, 0)
        self._classes = pinned is not None
        some = some - some.mean(1, keepdim=True) if self._classes else some
        self._tolerance = TOLERANCE * float(some.square().mean().sqrt()) or 1.0
        pinned = torch.arange(margins.shape[1]) if pinned is None else pinned
        unpinned = ~torch.isin(torch.arange(margins.shape[1]), pinned)
        self._new_classes = bool(unpinned.any())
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

    def residuals(self, values: Tensor, rows: Tensor) -> Tensor:
        now, before = values.flatten(1), self._margins[rows].double()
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


class SlackAnchor:
    """A pin wins back the slack that it had. This suits any kind."""

    def __init__(self, readout: Readout, slack: Tensor) -> None:
        self._readout, self._slack = readout, slack.clamp(min=_least(slack))
        self._tolerance = TOLERANCE * float(self._slack.nan_to_num(0, 0, 0).mean()) or 1.0

    def tolerance(self, step: int) -> float:
        return self._tolerance

    def residuals(self, values: Tensor, rows: Tensor) -> Tensor:
        return (self._slack[rows] - self._readout._slack(values, rows)).relu()


def _least(slack: Tensor) -> float:
    sound = slack[(slack > 0) & slack.isfinite()]
    return LIFT * float(sound.median()) if len(sound) else 0.0
