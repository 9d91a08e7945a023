"""Pins on a classifier's decision."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from pintune._checks import require_positive
from pintune._inputs.inputs import Inputs
from pintune._model.answers import answers
from pintune._model.calling import Caller, Forward
from pintune._model.probe import Traits
from pintune._model.rows import logarithm
from pintune._pins.base import PinSet
from pintune._pins.confidence import class_odds


class Labels(PinSet):
    """Pins that hold when logit ``y`` beats every other by more than ``margin``.

    ``y`` holds class indices, ``(samples,)``. With a single logit, or a 0/1 matrix ``y`` shaped
    like the logits (multi-label), each logit must lie more than ``margin`` to its side of zero.
    """

    kind = "labels"
    _joinable = True

    def __init__(
        self, x: Any, y: Any = None, margin: float = 0.0, *, recorded: bool = False
    ) -> None:
        super().__init__(x, y, recorded=recorded)
        require_positive("margin", margin, zero=True)
        self.margin = float(margin)
        self._logs = self._softmax = False
        whole = self.y.long()
        self._refuse((whole != self.y) | (whole < 0), "is not a class index")
        self.y = whole
        if math.prod(whole.shape[1:]) > 1:
            self._refuse(whole > 1, "is not 0 or 1, as a multi-label matrix must be")

    @classmethod
    def record(
        cls, model: nn.Module, x: Any, *, forward: Forward | None = None, multi_label: bool = False
    ) -> "Labels":
        """Pin the labels that ``model`` gives ``x`` today."""
        inputs = Inputs.of(x)

        def decide(logits: Tensor) -> Tensor:
            if multi_label:
                return logits > 0
            if sum(n > 1 for n in logits.shape[1:]) > 1:
                raise ValueError(
                    f"the model gives each sample logits of shape {tuple(logits.shape[1:])}, not "
                    "one for each class. For a label on each token use TokenLabels, and for a "
                    "language model Completions"
                )
            flat = logits.reshape(len(logits), -1)
            return flat[:, 0] > 0 if flat.shape[1] == 1 else flat.argmax(1)

        return cls(inputs, answers(model, inputs, forward, decide), recorded=True)

    def _record(self, call: Caller, x: Any) -> "Labels":
        several = math.prod(self.y.shape[1:]) > 1
        return Labels.record(call.model, x, forward=call.forward, multi_label=several)

    def _refuse(self, bad: Tensor, problem: str) -> None:
        if bad.any():
            first = tuple(bad.nonzero()[0].tolist())
            raise ValueError(f"y has {self.y[first].item()} in row {first[0]}, which {problem}")

    def settings(self) -> dict[str, Any]:
        return {"margin": self.margin}

    def _bind(self, traits: Traits) -> "Labels":
        logits = [n for n in traits.shape if n != 1]
        given = [n for n in self.y.shape[1:] if n != 1]
        if given != logits and (given or len(logits) > 1):
            raise ValueError(
                f"y has shape {tuple(self.y.shape)}, but the model gives each sample logits of "
                f"shape {traits.shape}; y must be one class per sample, or 0/1 for each logit"
            )
        classes = 2 if given == logits else logits[0]
        self._refuse(self.y >= classes, f"is an unknown class: the model has 0 to {classes - 1}")
        bound = copy.copy(self)
        # A softmax is flat where a model is confidently wrong. Its logarithm decides alike.
        bound._softmax = traits.probabilities and given != logits
        bound._logs = bound._softmax and self.margin == 0
        return bound

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """``(samples, classes)``, infinite for a pin's own; or ``(samples, logits, 1)``."""
        outputs, y = outputs.reshape(len(y), -1), y.reshape(len(y), -1)
        if y.shape == outputs.shape:
            return (outputs * (2 * y - 1) - self.margin)[..., None]
        outputs = logarithm(outputs) if self._logs else outputs
        return (outputs.gather(1, y) - outputs - self.margin).scatter_(1, y, math.inf)

    def _telling(self, outputs: Tensor) -> Tensor | None:
        return outputs if math.prod(self.y.shape[1:]) > 1 else None

    def _odds(self, outputs: Tensor, rows: Tensor) -> Tensor:
        outputs, y = outputs.reshape(len(rows), -1), self.y[rows].reshape(len(rows), -1)
        if y.shape == outputs.shape:
            return outputs * (2 * y - 1)
        return class_odds(logarithm(outputs) if self._softmax else outputs, y)

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        mine, theirs = sorted((y.flatten(), other.flatten()), key=len)
        if len(mine) == len(theirs):
            return torch.equal(mine, theirs)
        # A class against a multi-label row: its logit can't be the largest, off, while one is on.
        return bool(theirs[mine] == 1 or not theirs.any())
