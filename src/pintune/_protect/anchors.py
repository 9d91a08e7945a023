"""Anchors: what rehearsal leads pins back to, as residuals in the units of the model's outputs.

``passes`` is how often each pin has been rehearsed so far.
"""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from pintune._model.readout import Readout
from pintune._pins.base import PinSet
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs

# A pin that was barely right is rehearsed towards this share of its set's median slack.
LIFT = 0.7
TOLERANCE = 0.07  # Of the spread of a set's outputs.
MOST_PULL = 2.0

# For labels:
WORN_PASSES = 500  # After so many passes, pins are half worn.
MOST_HASTE = 4  # They wear faster by the square of the pinned classes per new one, up to this.
LEAD = 6.0  # Logits.
SOFT, TEMPERATURE = 7.0, 3.0
PATTERN = 4.0
USUAL_ERROR = 0.55  # The length of a sample's ``p − y`` in training.
STRIDE = 10.0  # A step of rehearsal may move the logits by this many times their gradient.


class Anchor(Protocol):
    replays: bool
    """Whether it stands for the pins' classes, so that no pin need be forced in mid-training."""

    def tolerance(self, passes: float) -> float:
        """The residual at which rehearsal pulls as hard as training does."""

    def most_pull(self, passes: float) -> float:
        """In lengths of the training gradient."""

    def residuals(self, values: Tensor, rows: Tensor, passes: float) -> Tensor:
        """What to bring to zero. ``values`` are those of the set's readout."""


class TargetAnchor:
    """Outputs go back to their targets."""

    replays = False

    def __init__(self, targets: Tensor, atol: float) -> None:
        self._targets = targets
        spread = float(targets.double().std(correction=0)) or math.inf
        self._tolerance = min(atol / 2, TOLERANCE * spread)

    def tolerance(self, passes: float) -> float:
        return self._tolerance

    def most_pull(self, passes: float) -> float:
        return MOST_PULL

    def residuals(self, values: Tensor, rows: Tensor, passes: float) -> Tensor:
        return values - self._targets[rows].reshape(values.shape)


class MarginAnchor:
    """Labels are replayed at first, and distilled more and more as the pins wear.

    Fresh pins stand for their classes, so cross-entropy on them is right, and anything firmer only
    slows learning. But the model learns them by heart. They then stop pulling, and the inputs
    around them are forgotten. So with wear ``a``, from 0 to 1, the gradient at the logits ``z`` is

        softmax(z + a lead) − y  +  a SOFT (softmax(z/T) − softmax(z₀/T))  +  a PATTERN (z − γ z₀)/s

    where ``z₀`` are the old logits, ``s`` their usual length, and ``γ ≥ 1`` lets a model grow more
    confident. The last two terms leave out the classes without pins, whose logits must be free to
    rise. ``pinned`` are the others, or ``None`` if each logit is a decision of its own.
    """

    replays = True

    def __init__(self, margins: Tensor, pinned: Tensor | None) -> None:
        self._margins, self._rivals = margins, 1 if pinned is None else margins.shape[1]
        rivals = torch.arange(self._rivals)
        known = torch.isin(rivals, rivals if pinned is None else pinned)
        self._known = pad(known, (1, 0), value=True)
        some = self._logits(margins[:: 1 + len(margins) // 1024])
        shown = some.isfinite() & self._known
        self._length = float(_centred(some, shown).square().sum(1).mean().sqrt()) or 1.0
        leads = -some.where(shown, -math.inf)[:, 1:].amax(1)
        usual = leads[leads.isfinite() & (leads > 0)].median().nan_to_num(0)
        self._lead = pad(LEAD + usual * ~known, (1, 0))
        new = int((~known).sum())
        self._haste = min(max(int(known.sum()) / new, 1), MOST_HASTE) ** 2 if new else 1
        width = margins.shape[1] // self._rivals * (1 + self._rivals)
        self._tolerance = USUAL_ERROR / math.sqrt(width)

    def tolerance(self, passes: float) -> float:
        return self._stride(passes) * self._tolerance

    def most_pull(self, passes: float) -> float:
        return 1 + MOST_PULL * self._wear(passes)

    def residuals(self, values: Tensor, rows: Tensor, passes: float) -> Tensor:
        logits, wear = self._logits(values), self._wear(passes)
        now, before = logits.detach(), self._logits(self._margins[rows]).to(values.dtype)
        error = (now + wear * self._lead).softmax(1)
        error[:, 0] -= 1
        shown = now.isfinite() & before.isfinite() & self._known
        soft, was = ((z / TEMPERATURE).where(shown, -math.inf).softmax(1) for z in (now, before))
        pattern, old = _centred(now, shown), _centred(before, shown)
        growth = ((pattern * old).sum() / old.square().sum().clamp(min=1e-30)).clamp(min=1)
        error += wear * (SOFT * (soft - was) + PATTERN * (pattern - growth * old) / self._length)
        logits = logits.where(now.isfinite(), 0)
        # The sum of squares of these has the gradient above, times the stride.
        return self._stride(passes) * error + (logits - logits.detach())

    def _wear(self, passes: float) -> float:
        return passes / (passes + WORN_PASSES / self._haste)

    def _stride(self, passes: float) -> float:
        """It shortens as the added terms make the loss stiffer, or large steps would overshoot."""
        return STRIDE / (1 + (2 * self._wear(passes)) ** 2)

    def _logits(self, margins: Tensor) -> Tensor:
        """``(decisions, 1 + rivals)``: the answer's at 0, then its rivals'.

        Among those, its own class and any that the model rules out are at −∞.
        """
        return pad(-margins.reshape(-1, self._rivals), (1, 0))


class SlackAnchor:
    """A pin wins back the slack that it had. This suits any kind."""

    replays = False

    def __init__(self, readout: Readout, slack: Tensor) -> None:
        self._readout, self._slack = readout, slack.clamp(min=_least(slack))
        self._tolerance = TOLERANCE * float(self._slack.nan_to_num(0, 0, 0).mean()) or 1.0

    def tolerance(self, passes: float) -> float:
        return self._tolerance

    def most_pull(self, passes: float) -> float:
        return MOST_PULL

    def residuals(self, values: Tensor, rows: Tensor, passes: float) -> Tensor:
        return (self._slack[rows] - self._readout._slack(values, rows)).relu()


@singledispatch
def anchor_of(pins: PinSet, values: Tensor | None, slack: Tensor, held: Sequence[PinSet]) -> Anchor:
    """From before training. ``held`` are all the pins that are protected."""
    return SlackAnchor(pins, slack)


@anchor_of.register
def _(pins: Outputs, values: Tensor | None, slack: Tensor, held: Sequence[PinSet]) -> Anchor:
    return TargetAnchor(pins.y, pins._atol)


@anchor_of.register
def _(pins: Labels, values: Tensor | None, slack: Tensor, held: Sequence[PinSet]) -> Anchor:
    if values is None or pins._confidence is not None:
        return SlackAnchor(pins, slack)
    pinned = [own.y.flatten() for own in held if isinstance(own, Labels)]
    classes = torch.cat([pins.y.flatten()[:0], *pinned]).unique()
    return MarginAnchor(values, None if pins.y[0].numel() == values.shape[1] else classes)


def _centred(logits: Tensor, shown: Tensor) -> Tensor:
    logits = logits.where(shown, 0)
    return (logits - logits.sum(1, keepdim=True) / shown.sum(1, keepdim=True)) * shown


def _least(slack: Tensor) -> float:
    sound = slack[(slack > 0) & slack.isfinite()]
    return LIFT * float(sound.median()) if len(sound) else 0.0
