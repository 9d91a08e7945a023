"""Two parallel lines between which an activation stays, on an interval of its input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

PIECES = 12  # Of an interval, at whose ends a smooth activation is evaluated.
# Kernels approximate these functions. This is sixteen units in float32's last place at 1.
KERNEL_ERROR = 2.0**-19
TAIL_ERROR = 1e-6  # How far one may lie from a straight line, beyond its `bend`.


class Band(NamedTuple):
    """``f(x) − slope · x`` lies between ``low`` and ``high``, and ``|f(x)| ≤ size``."""

    slope: Tensor
    low: Tensor
    high: Tensor
    size: Tensor


class Activation(Protocol):
    def band(self, low: Tensor, high: Tensor) -> Band: ...

    def floors(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor] | None:
        """The least and the greatest slope of other lines that lie below it, through zero."""


class Relu:
    def band(self, low: Tensor, high: Tensor) -> Band:
        below, above = (-low).relu(), high.relu()
        slope = torch.where(low >= 0, 1, above / (above + below).where(low < 0, 1))
        return Band(slope, torch.zeros_like(low), slope * below, above)

    def floors(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return (low >= 0).to(low), ((high > 0) | (low >= 0)).to(low)


@dataclass(frozen=True)
class Smooth:
    """Between points that are ``h`` apart, it is within ``curvature · h² / 8`` of their chord."""

    function: Callable[[Tensor], Tensor]
    curvature: float  # The largest size of its second derivative.
    bend: float  # Further from zero, it is as good as straight.

    def band(self, low: Tensor, high: Tensor) -> Band:
        first, last = (
            end.clamp(-self.bend, self.bend).clamp(low, high).detach() for end in (low, high)
        )
        steps = torch.linspace(0, 1, PIECES + 1).to(low).view(-1, *[1] * low.ndim)
        x = torch.cat([low[None], first + steps * (last - first), high[None]])
        y = self.function(x)
        slope = (y[-1] - y[0]) / (high - low).clamp(min=1e-6)  # Any slope is sound.
        rest, size = y - slope * x, y.abs().amax(0)
        error = self.curvature * ((last - first) / PIECES).square() / 8
        error = error + KERNEL_ERROR * size.clamp(min=1) + TAIL_ERROR
        return Band(slope, rest.amin(0) - error, rest.amax(0) + error, size + error)

    def floors(self, low: Tensor, high: Tensor) -> None:
        return None


RELU = Relu()
TANH = Smooth(torch.tanh, 0.77, 8.0)
SIGMOID = Smooth(torch.sigmoid, 0.097, 16.0)
GELU = Smooth(torch.nn.functional.gelu, 0.8, 6.0)
