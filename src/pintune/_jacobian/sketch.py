"""A Jacobian whose Gram matrix is estimated, for rows that sum over many tokens.

A row ``Σ_t g_t a_tᵀ`` is projected on both sides onto random directions, which keeps products
between rows on average. That costs a time linear in the tokens, where the exact products are
quadratic. The step that follows from the estimate is made of the exact rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pintune._jacobian.blocks import Block, Dense, Factored
from pintune._jacobian.metric import Metric
from pintune._jacobian.moments import Factor
from pintune._jacobian.panels import Panel, Panelled
from pintune._model.rows import Rows

DIRECTIONS = 192
FEWEST_TOKENS = 16
SMALLEST = 16 * DIRECTIONS**2  # The rows of a smaller matrix are quickly built whole.


class NoSketch(Exception):
    """The exact Gram matrix is about as quick, or the rows have no factors."""


class Sketched(Panelled):
    """Its panels are not whitened. The metric goes into the directions."""

    def __init__(self, source: Any, rows: Rows, draw: torch.Generator) -> None:
        self._metric, self._draw = source.metric, draw
        self._directions: dict[int, tuple[Tensor, Tensor]] = {}
        super().__init__(replace(source, metric=Metric()), rows)

    def gram(self) -> Tensor:
        return self._gram

    def apply_transpose(self, weights: Tensor, times_w: Any = ()) -> list[Tensor]:
        plain = (Dense(own[None]) for own in super().apply_transpose(weights))
        return [self._metric.whiten(i, own).dense().matrix[0] for i, own in enumerate(plain)]

    def change(self, weights: Tensor) -> list[Tensor]:
        return [self._metric.step(i, z) for i, z in enumerate(self.apply_transpose(weights))]

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        return super().apply([self._metric.step(i, z) for i, z in enumerate(step)])

    def _panel(self, number: int) -> Panel:
        return self._source.blocks(self._batches[number])

    def _prepare(self) -> None:
        room, sketches = self._source.budget.jacobian, dict[int, Tensor]()
        for number, positions in enumerate(self._positions):
            panel = self._panel(number)
            if not (number or any(map(self._is_costly, panel.values()))):
                raise NoSketch
            for i, block in panel.items():
                own = self._sketch(i, block).flatten(1)
                if i not in sketches:
                    sketches[i] = own.new_zeros(self._count, own.shape[1])
                    room -= sketches[i].nbytes
                sketches[i][positions] = own
            if (room := room - sum(block.nbytes for block in panel.values())) >= 0:
                self._kept[number] = panel
            elif not number:
                raise NoSketch
        self._gram = self._like.new_zeros(self._count, self._count)
        for sketch in sketches.values():
            self._gram.addmm_(sketch, sketch.T)

    def _is_costly(self, block: Block) -> bool:
        if not isinstance(block, Factored) or block.shape.numel() < SMALLEST:
            return False
        return block.sparse(self._source.negligible).tokens >= FEWEST_TOKENS * len(block.g)

    def _sketch(self, index: int, block: Block) -> Tensor:
        whitener = self._metric.whiteners.get(index)
        if isinstance(block, Dense) and block.matrix[0].numel() <= DIRECTIONS**2:
            return self._metric.whiten(index, block).dense().matrix
        if not isinstance(block, Factored) or block.lookup:
            raise NoSketch
        if index not in self._directions:
            left = self._drawn(block.g, whitener and whitener.outputs)
            scale = whitener.scale if whitener and whitener.outputs else 1.0
            self._directions[index] = (
                left * scale,
                self._drawn(block.a, whitener and whitener.inputs),
            )
        left, right = self._directions[index]
        return (block.g @ left).mT @ (block.a @ right)[block.sample]

    def _drawn(self, vectors: Tensor, factor: Factor | None) -> Tensor:
        """``W P``, where ``P Pᵀ`` is the identity on average."""
        width = vectors.shape[2]
        basis = torch.linalg.qr(torch.randn(width, min(width, DIRECTIONS), generator=self._draw)).Q
        rows = basis.T.to(vectors) * math.sqrt(width / basis.shape[1])
        return (factor.times(rows, transpose=True) if factor else rows).T
