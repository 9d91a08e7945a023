"""Pins on the class of each token, as in finding named entities."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pintune._checks import require_positive
from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._model.answers import answers
from pintune._model.calling import Caller, Forward
from pintune._model.readout import BY_TOKEN
from pintune._pins.base import NOT_PINNED, PinSet
from pintune._pins.confidence import class_odds


class TokenLabels(PinSet):
    """Pins that hold when, at every token, logit ``y`` beats the others by more than ``margin``.

    ``y`` holds class indices, ``(samples, tokens)``, and −100 where a token is not pinned. The
    model gives logits ``(samples, tokens, classes)``.
    """

    kind = "token_labels"
    per_token = _joinable = True

    def __init__(
        self, x: Any, y: Any = None, margin: float = 0.0, *, recorded: bool = False
    ) -> None:
        super().__init__(x, y, recorded=recorded)
        require_positive("margin", margin, zero=True)
        self.margin = float(margin)
        mask = self._inputs.mask
        if self.y.ndim != 2 or (mask is not None and self.y.shape[1] != mask.shape[1]):
            tokens = "tokens" if mask is None else mask.shape[1]
            raise ValueError(f"y has shape {tuple(self.y.shape)}, not ({len(self)}, {tokens})")
        pinned, whole = self.y != NOT_PINNED, self.y.long()
        self._refuse(pinned & ((whole != self.y) | (whole < 0)), "is not a class index or -100")
        self.y = whole
        self._refuse(pinned & _masked(self._inputs, whole), "is on padding; write -100 there")
        if len(idle := (~pinned.any(1)).nonzero()):
            raise ValueError(f"y is -100 for every token of row {int(idle[0])}, which pins nothing")

    @classmethod
    def record(cls, model: nn.Module, x: Any, *, forward: Forward | None = None) -> "TokenLabels":
        """Pin the label that ``model`` gives each token today, but for masked ones."""
        inputs = Inputs.of(x)

        def decide(logits: Tensor) -> Tensor:
            _require_tokens(logits.shape[1:])
            return logits.argmax(-1)

        y = answers(model, inputs, forward, decide, BY_TOKEN)
        return cls(inputs, y.masked_fill(_masked(inputs, y), NOT_PINNED), recorded=True)

    def _record(self, call: Caller, x: Any) -> "TokenLabels":
        return TokenLabels.record(call.model, x, forward=call.forward)

    def settings(self) -> dict[str, Any]:
        return {"margin": self.margin}

    def check(self, shape: tuple[int, ...]) -> None:
        _require_tokens(shape)
        self._refuse(self.y >= shape[1], f"is an unknown class: the model has 0 to {shape[1] - 1}")

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """``(samples, tokens, classes)``, infinite for a token's own class and where it's free."""
        own = y.clamp(min=0)[..., None]
        margins = (outputs.gather(2, own) - outputs - self.margin).scatter(2, own, math.inf)
        return margins.masked_fill((y == NOT_PINNED)[..., None], math.inf)

    def _token(self, index: Tensor, shape: tuple[int, ...]) -> Tensor:
        return index // shape[1]

    def _odds(self, outputs: Tensor, rows: Tensor) -> Tensor:
        y = self._answers(outputs, rows)
        return class_odds(outputs, y.clamp(min=0)[..., None]).masked_fill(y == NOT_PINNED, math.inf)

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        return bool(((y == other) | (y == NOT_PINNED) | (other == NOT_PINNED)).all())

    def _refuse(self, bad: Tensor, problem: str) -> None:
        if bad.any():
            row, token = bad.nonzero()[0].tolist()
            value = self.y[row, token].item()
            raise ValueError(f"y has {value} in row {row} at token {token}, which {problem}")


def _require_tokens(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[1] < 2:
        raise ValueError("the model doesn't give logits of shape (samples, tokens, classes)")


def _masked(inputs: Inputs, y: Tensor) -> Tensor:
    masked = torch.zeros_like(y, dtype=torch.bool)
    for rows in torch.arange(len(y)).split(4096) if inputs.mask is not None else ():
        masked[rows] = inputs.assemble(inputs.take(rows))[MASK].cpu() == 0
    return masked
