"""The network behind both estimators. It is float64, so answers don't vary with the batch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pintune._model.head import resized_rows


class Network(nn.Module):
    """An MLP that takes inputs, and gives outputs, in the units of the data."""

    centre: Tensor
    scale: Tensor
    offset: Tensor
    unit: Tensor

    def __init__(self, x: Tensor, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        widths = [x.shape[1], *hidden]
        layers = [(nn.Linear(a, b, dtype=x.dtype), nn.GELU()) for a, b in pairwise(widths)]
        self.body = nn.Sequential(*(module for pair in layers for module in pair))
        self.head = nn.Linear(widths[-1], outputs, dtype=x.dtype)
        constant = (x == x[0]).all(0)
        self.register_buffer("centre", x[0].where(constant, x.mean(0)))
        self.register_buffer("scale", x.new_zeros(x.shape[1]))  # Zero until a column has varied.
        self.register_buffer("offset", x.new_zeros(()))
        self.register_buffer("unit", x.new_ones(()))

    def forward(self, x: Tensor) -> Tensor:
        standard = (x - self.centre) * self.scale
        return self.head(self.body(standard)) * self.unit + self.offset

    def scale_new_columns(self, x: Tensor) -> None:
        """Earlier rows lie at the centre of such a column, so its scale can't move them."""
        distance = (x - self.centre).abs()
        # The second term keeps a rare value, such as a one-hot column's, from becoming huge.
        spread = torch.maximum(distance.square().mean(0).sqrt(), distance.amax(0) / 4)
        self.scale = torch.where((self.scale == 0) & (spread > 0), 1 / spread, self.scale)

    def grow(self, outputs: int, places: Tensor) -> None:
        """Move the outputs to ``places``. The new ones start below their mean, and never win."""
        added = ~torch.isin(torch.arange(outputs), places)
        order = torch.cat([places, added.nonzero()[:, 0]]).argsort()
        self.head.weight = nn.Parameter(resized_rows(self.head.weight, outputs)[order])
        self.head.bias = nn.Parameter(resized_rows(self.head.bias, outputs)[order])
        self.head.out_features = outputs
