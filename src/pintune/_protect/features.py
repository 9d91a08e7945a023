"""Samples as a model sees them: short vectors from the inputs of a few of its layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

LAYERS = 4
WIDTH = 96  # Per layer, after a random projection.
OUTPUTS = -1


class Features:
    """Two samples that are close here have similar gradients, so a pin on one holds the other."""

    def __init__(self, model: nn.Module, count: int) -> None:
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        picks = torch.linspace(0, len(layers) - 1, min(LAYERS, len(layers))).round().long()
        self._layers = [layers[i] for i in picks.tolist()]
        self._count = count
        self._seen: dict[int, Tensor] = {}
        self._kept: dict[int, Tensor] = {}
        self._filled: dict[int, int] = {}
        self._projections: dict[int, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number, layer in enumerate(self._layers):
                stack.enter_context(layer.register_forward_pre_hook(partial(self._see, number)))
            yield

    def keep(self, rows: Tensor, outputs: Tensor) -> None:
        """File the batch that has just run under ``rows``."""
        seen, self._seen = self._seen | {OUTPUTS: self._shortened(outputs)}, {}
        for number, vectors in seen.items():
            if len(vectors) == len(rows):  # Otherwise the layer doesn't take samples first.
                if number not in self._kept:
                    self._kept[number] = torch.zeros(self._count, vectors.shape[1])
                self._kept[number][rows] = vectors
                self._filled[number] = self._filled.get(number, 0) + len(rows)

    def vectors(self) -> Tensor:
        """``(samples, features)``. Layers count alike; the outputs serve if no layer does."""
        whole = [n for n, filled in self._filled.items() if filled == self._count and n != OUTPUTS]
        parts = [self._kept[number] for number in whole or [OUTPUTS]]
        return torch.cat(
            [p / p.var(0, correction=0).sum().sqrt().clamp(min=1e-12) for p in parts], 1
        )

    def _see(self, number: int, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(a := args[0], Tensor) and a.ndim > 1 and not a.is_nested:
            self._seen[number] = self._shortened(a.reshape(len(a), -1, a.shape[-1]).mean(1))

    def _shortened(self, vectors: Tensor) -> Tensor:
        vectors, width = vectors.float().cpu().nan_to_num(0, 0, 0), vectors.shape[1]
        if width <= WIDTH:
            return vectors
        if width not in self._projections:
            generator = torch.Generator().manual_seed(0)
            self._projections[width] = torch.randn(width, WIDTH, generator=generator)
        return vectors @ self._projections[width]
