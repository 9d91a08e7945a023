"""Rows: bounds on linear readings of a model's outputs. They are all that the solver sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

NOTHING = -1


def logarithm(probabilities: Tensor) -> Tensor:
    """Finite and rising everywhere, so that it never changes which output is the largest."""
    tiny = torch.finfo(probabilities.dtype).tiny
    return probabilities.clamp(min=tiny).log() + probabilities.clamp(max=0)


@dataclass(frozen=True, eq=False)
class Rows:
    """``low ≤ out[sample, plus] − out[sample, minus] ≤ high``, with each sample's outputs flat.

    Every field has one entry per row. ``minus`` may be ``NOTHING``, and a bound may be infinite.
    Where ``logs`` is set, the outputs are probabilities and the row reads their logarithms.
    """

    sample: Tensor
    plus: Tensor
    minus: Tensor
    low: Tensor
    high: Tensor
    logs: Tensor

    @classmethod
    def of(
        cls,
        sample: Tensor,
        plus: Tensor,
        minus: Tensor | None,
        low: Tensor,
        high: Tensor,
        *,
        logs: bool = False,
    ) -> "Rows":
        minus = torch.full_like(plus, NOTHING) if minus is None else minus
        return cls(sample, plus, minus, low, high, torch.full(plus.shape, logs))

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, which: Tensor) -> "Rows":
        return Rows(*(column[which] for column in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Rows(*(torch.cat(column) for column in columns))

    def on(self, sample: Tensor) -> "Rows":
        """The same rows with their samples renumbered."""
        return replace(self, sample=sample)

    def read(self, outputs: Tensor) -> Tensor:
        """The value of each row, from ``outputs`` of shape ``(samples, ...)``."""
        flat = outputs.reshape(len(outputs), -1)
        sample, plus, minus = (v.to(flat.device) for v in (self.sample, self.plus, self.minus))
        pair = flat[sample, torch.stack([plus, minus])]
        if self.logs.any():
            pair = torch.where(self.logs.to(flat.device), logarithm(pair), pair)
        return pair[0] - torch.where(minus == NOTHING, 0, pair[1])

    def slack(self, values: Tensor) -> Tensor:
        """How far each value lies inside its bounds."""
        return torch.minimum(values - self.low, self.high - values)
