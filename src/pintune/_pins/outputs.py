"""Pins on a model's output values."""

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
from pintune._model.rows import Rows
from pintune._pins.base import Clearance, PinSet

DEFAULT_ATOL = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.15}
ROUNDING = 4  # Units in the last place by which an output moves with the size of its batch.


class Outputs(PinSet):
    """Pins that hold when every output is within ``atol`` of ``y``, ``(samples, ...)``.

    The default ``atol`` follows the dtype of the model's outputs: 1e-8 for float64, 1e-4 for
    float32, 0.02 for float16 and 0.15 for bfloat16.
    """

    kind = "outputs"
    _joinable = _banded = True

    def __init__(
        self, x: Any, y: Any = None, atol: float | None = None, *, recorded: bool = False
    ) -> None:
        super().__init__(x, y, recorded=recorded)
        require_positive("atol", atol)
        self.atol = None if atol is None else float(atol)

    @classmethod
    def record(
        cls, model: nn.Module, x: Any, atol: float | None = None, *, forward: Forward | None = None
    ) -> "Outputs":
        """Pin the outputs that ``model`` gives ``x`` today."""
        inputs = Inputs.of(x)
        y = answers(model, inputs, forward)
        return cls(inputs, y, DEFAULT_ATOL[y.dtype] if atol is None else atol, recorded=True)

    def _record(self, call: Caller, x: Any) -> "Outputs":
        return Outputs.record(call.model, x, self.atol, forward=call.forward)

    @property
    def _atol(self) -> float:
        assert self.atol is not None, "the set is not bound to a model"
        return self.atol

    def settings(self) -> dict[str, Any]:
        return {"atol": self.atol}

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        error = (outputs.reshape(len(y), -1) - y.reshape(len(y), -1)).abs()
        atol = self.atol or DEFAULT_ATOL[outputs.dtype]
        return math.nextafter(atol, math.inf) - error  # An error of exactly atol holds.

    def _targets(self, rows: Tensor) -> Tensor:
        return self.y[rows].reshape(len(rows), -1).double()

    def _bind(self, traits: Traits) -> "Outputs":
        if [n for n in self.y.shape[1:] if n != 1] != [n for n in traits.shape if n != 1]:
            raise ValueError(
                f"y has shape {tuple(self.y.shape)}, "
                f"but the model's outputs have shape {(len(self), *traits.shape)}"
            )
        if self.atol is not None:
            return self
        bound = copy.copy(self)
        bound.atol = DEFAULT_ATOL[traits.dtype]
        return bound

    def _values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """A margin has a kink at the target, so a row bounds the output itself, on both sides."""
        return outputs.reshape(len(rows), -1)

    def _slack(self, values: Tensor, rows: Tensor) -> Tensor:
        return self.margins(values, self._targets(rows)).amin(1)

    def _rows(self, values: Tensor, rows: Tensor, below: Tensor, rivals: Tensor) -> Rows:
        targets = self._targets(rows)
        wanted = self._atol - (values - targets).abs() < below[:, None]
        sample, output = wanted.nonzero(as_tuple=True)
        return Rows(sample, output, targets[wanted] - self._atol, targets[wanted] + self._atol)

    def _loss(self, values: Tensor, rows: Tensor) -> Tensor:
        return (values - self._targets(rows)).square().mean(1)

    def _clearance(self, traits: Traits, headroom: float | None) -> Clearance:
        noise = min(max(traits.noise, self._atol / 50), self._atol / 8)
        # A recorded pin that rounding alone breaks must not be left out as one that was wrong.
        obstacle = self._too_fine(traits)
        forgiven = traits.noise if self.recorded and obstacle else 0
        return Clearance(self._atol / 2, self._atol / 2, noise, self._atol, forgiven, obstacle)

    def _too_fine(self, traits: Traits) -> str:
        size = float(torch.stack(self.y.aminmax()).double().abs().max())
        if self._atol >= (rounding := ROUNDING * torch.finfo(traits.dtype).eps * size):
            return ""
        return (
            f"atol={self._atol:g} is below the rounding of {traits.dtype} outputs as large as "
            f"{size:.3g}; give an atol of {2 * rounding:.1g} or more."
        )

    def _agrees(self, row: int, other: PinSet, other_row: int, *, strict: bool) -> bool:
        rows = torch.tensor([other_row])
        slack = float(other._slack(other._values(self.y[row][None].double(), rows), rows))
        # Between two logits, tolerance counts on both sides.
        return slack + (0 if strict else self._atol * (1 if other._banded else 2)) > 0
