"""Jacobians too large to build: panels of factors, with or without their Gram matrix."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from pintune._jacobian.blocks import Block, Dense, Factored, add_products
from pintune._jacobian.metric import Metric
from pintune._jacobian.operator import BLOCK_ROWS, PADDING, GramOperator
from pintune._jacobian.tape import Batch, Tape, pull_back
from pintune._model.budget import Budget
from pintune._model.rows import Rows
from pintune._model.state import read, write

Panel = dict[int, Block]  # One batch of rows, by parameter position.


class Source(Protocol):
    tape: Tape
    metric: Metric
    budget: Budget
    negligible: float

    def plan(self, rows: Rows) -> Iterator[tuple[Tensor, Batch]]: ...

    def blocks(self, batch: Batch) -> Panel: ...


class Panelled(ABC):
    """A Jacobian held in factored panels while they fit the budget, and else made as needed."""

    def __init__(self, source: Source, rows: Rows) -> None:
        self._source = source
        self._parameters = source.tape.parameters
        self._count = len(rows)
        self._positions, self._batches = zip(*source.plan(rows), strict=True)
        self._dense: dict[int, bool] = {}
        self._kept: dict[int, Panel] = {}
        self._like = self._parameters[0].new_empty(0, dtype=source.tape.dtype)
        self._prepare()
        self._point = None if len(self._kept) == len(self._batches) else read(self._parameters)

    @abstractmethod
    def _prepare(self) -> None:
        """Make every panel, for what ``gram`` needs, and keep those that fit."""

    def change(self, weights: Tensor) -> list[Tensor]:
        """For a few rows of a large matrix, ``W`` is cheaper on their factors than on their sum."""
        metric, tokens = self._source.metric, Counter[int]()
        for i, block in (entry for panel in self._kept.values() for entry in panel.items()):
            tokens[i] += sys.maxsize if isinstance(block, Dense) else block.tokens
        few = {
            i
            for i, count in tokens.items()
            if count < min(self._parameters[i].shape[:2], default=0)
        }
        early = few if self._point is None else set()
        steps = self.apply_transpose(weights, early)
        return [z if i in early else metric.step(i, z) for i, z in enumerate(steps)]

    def apply_transpose(self, weights: Tensor, times_w: Container[int] = ()) -> list[Tensor]:
        whiten = self._source.metric.whiten
        weights = weights.to(self._like)
        steps: dict[int, Tensor] = {}
        with self._at_own_point():
            for number, positions in enumerate(self._positions):
                own = weights[positions]
                if not own.any():
                    continue
                if number in self._kept:
                    parts = {
                        i: (whiten(i, b, True) if i in times_w else b).apply_transpose(own)
                        for i, b in self._kept[number].items()
                    }
                else:
                    parts = self._pull_back(self._batches[number], own)
                for i, part in parts.items():
                    steps[i] = steps[i].add_(part) if i in steps else part
        return [
            steps[i] if i in steps else weights.new_zeros(parameter.shape)
            for i, parameter in enumerate(self._parameters)
        ]

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        values = self._like.new_zeros(self._count)
        with self._at_own_point():
            for number, positions in enumerate(self._positions):
                panel = self._kept[number] if number in self._kept else self._panel(number)
                for i, block in panel.items():
                    values[positions] += block.apply(step[i].to(values))
        return values

    def _panel(self, number: int) -> Panel:
        source = self._source
        panel = source.blocks(self._batches[number])
        for i, block in panel.items():
            if isinstance(block, Factored):
                block = block.sparse(source.negligible)
                room = source.budget.jacobian // 2 // len(self._parameters)
                if self._dense.setdefault(i, block.cheaper_dense(self._count, room)):
                    block = block.dense()
            panel[i] = source.metric.whiten(i, block)
        return panel

    def _pull_back(self, batch: Batch, weights: Tensor) -> dict[int, Tensor]:
        _, values = batch.values()
        everyone = list(range(len(self._parameters)))
        grads = pull_back(values, weights.to(values), self._parameters, everyone)
        whiten = self._source.metric.whiten
        return {
            i: whiten(i, Dense(grad[None].to(weights))).dense().matrix[0].clone()
            for i, grad in grads.items()
        }

    @contextmanager
    def _at_own_point(self) -> Iterator[None]:
        if self._point is None:
            yield
            return
        now = read(self._parameters)
        write(self._parameters, self._point)
        yield
        write(self._parameters, now)


class WithGram(Panelled):
    def gram(self) -> Tensor:
        return self._gram

    def _prepare(self) -> None:
        device = self._parameters[0].device
        gram = torch.zeros(self._count, self._count, dtype=self._source.tape.dtype, device=device)
        ends = list(accumulate(map(len, self._positions), initial=0))
        spans = [slice(start, end) for start, end in pairwise(ends)]
        pending = list(range(len(self._batches)))
        while pending:
            self._kept, later, room = {}, [], self._source.budget.jacobian * 3 // 4
            for number in pending:
                panel = self._panel(number)
                room -= sum(block.nbytes for block in panel.values())
                if room >= 0 or not self._kept:
                    self._kept[number] = panel
                else:
                    later.append(number)
                for other, other_panel in self._kept.items():
                    products = gram[spans[number], spans[other]]
                    for i in sorted(panel.keys() & other_panel.keys()):
                        add_products(products, panel[i], other_panel[i])
                    if other != number:
                        gram[spans[other], spans[number]] = products.T
            pending = later
        order = torch.cat(self._positions).argsort().to(device)
        in_order = (order.diff() > 0).all()
        self._gram = gram if in_order else gram.index_select(0, order).index_select(1, order)


class MatrixFree(Panelled):
    def gram(self) -> GramOperator:
        return GramOperator(self._times, self._blocks, self._rows)

    def _times(self, weights: Tensor) -> Tensor:
        return self.apply(self.apply_transpose(weights)).cpu().double()

    def _prepare(self) -> None:
        # Two thirds of the Gram matrix's share are free.
        room = self._source.budget.jacobian * 7 // 4
        spans = [list(_whole_samples(batch.rows.sample)) for batch in self._batches]
        self._blocks = self._like.new_zeros(sum(map(len, spans)), BLOCK_ROWS, BLOCK_ROWS)
        self._rows = torch.full(self._blocks.shape[:2], PADDING)
        places = zip(self._blocks, self._rows, strict=True)
        for number, positions in enumerate(self._positions):
            panel = self._panel(number)
            room -= sum(block.nbytes for block in panel.values())
            if room >= 0:
                self._kept[number] = panel
            for span, (gram, rows) in zip(spans[number], places, strict=False):
                size = span.stop - span.start
                rows[:size] = positions[span]
                for part in (block.part(span) for block in panel.values()):
                    add_products(gram[:size, :size], part, part)


def _whole_samples(sample: Tensor) -> Iterator[slice]:
    """Runs of up to ``BLOCK_ROWS`` rows that end with a sample, unless that halves them."""
    start = 0
    while start < len(sample):
        end = min(start + BLOCK_ROWS, len(sample))
        if end < len(sample):
            boundary = int(torch.searchsorted(sample, sample[end]))
            end = boundary if boundary > start + BLOCK_ROWS // 2 else end
        yield slice(start, end)
        start = end
