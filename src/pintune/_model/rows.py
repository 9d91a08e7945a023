"""Rows: bounds on single values that a readout gives. They are all that the solver sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


def logarithm(probabilities: Tensor) -> Tensor:
    """Finite and rising everywhere, so that it never changes which output is the largest."""
    tiny = torch.finfo(probabilities.dtype).tiny
    return probabilities.clamp(min=tiny).log() + probabilities.clamp(max=0)


@dataclass(frozen=True, eq=False)
class Rows:
    """``low ≤ values[sample, index] ≤ high``, with each sample's values flat.

    Every field has one entry per row. A bound may be infinite.
    """

    sample: Tensor
    index: Tensor
    low: Tensor
    high: Tensor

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

    def read(self, values: Tensor) -> Tensor:
        """The value of each row, from ``values`` of shape ``(samples, ...)``."""
        return values.reshape(len(values), -1)[self.sample, self.index]

    def slack(self, values: Tensor) -> Tensor:
        """How far each value lies inside its bounds."""
        return torch.minimum(values - self.low, self.high - values)


def class_logits(outputs: Tensor, *, probabilities: bool) -> Tensor:
    """Log-probabilities, ``(rows, classes)``. One output stands for two classes."""
    flat = outputs.reshape(len(outputs), -1).double()
    if flat.shape[1] == 1:
        return torch.cat([torch.zeros_like(flat), flat], 1).log_softmax(1)
    return (logarithm(flat) if probabilities else flat).log_softmax(1).clamp(-100)
