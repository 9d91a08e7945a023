"""The Jacobian of many rows, within a memory budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from pintune._jacobian.blocks import Block, Dense, Factored, add_products
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Batch, Tape, pull_back
from pintune._model.budget import Budget
from pintune._model.feed import Feeds
from pintune._model.rows import Rows
from pintune._model.state import read, write

PANEL_ROWS = 512
# A Jacobian of up to this many entries is built: one product then beats one per parameter.
TINY = 2**18

Panel = dict[int, Block]  # One batch of rows, by parameter position.


class Jacobian(Protocol):
    """``J`` at the weights of the moment. A step is a list of tensors, one per parameter."""

    def gram(self) -> Tensor:
        """``K = J Jᵀ``, on the model's device."""

    def apply_transpose(self, weights: Tensor) -> list[Tensor]:
        """``Jᵀ weights``."""

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        """``J step``."""


class _TooLarge(Exception):
    """A parameter lost its fast path, and the batches as planned no longer fit."""


@dataclass(frozen=True)
class Lineariser:
    """Makes Jacobians of one model's rows, in the coordinates of ``metric``."""

    feeds: Feeds
    tape: Tape
    metric: Metric
    budget: Budget

    def __call__(self, rows: Rows) -> Jacobian:
        tiny = len(rows) * sum(p.numel() for p in self.tape.parameters) <= TINY
        while True:
            try:
                return Explicit(self, rows) if tiny else Panelled(self, rows)
            except _TooLarge:
                continue

    @property
    def panel_rows(self) -> int:
        slow = sum(self.tape.parameters[i].numel() for i in self.tape.slow)
        fitting = self.budget.jacobian // (4 * max(1, slow) * self.tape.dtype.itemsize)
        return max(1, min(PANEL_ROWS, fitting))

    def plan(self, rows: Rows) -> Iterator[tuple[Tensor, Batch]]:
        """Batches, each with the positions of its rows in ``rows``."""
        for feed, at, local in self.feeds.split(rows.sample):
            local, order = local.sort(stable=True)
            samples, counts = local.unique_consecutive(return_counts=True)
            turns = _turns(counts, self.panel_rows)
            rank = torch.arange(len(at)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
            copy = (rank % turns == 0).cumsum(0) - 1
            samples = local[rank % turns == 0]
            tokens = int(self.budget.jacobian / (2 * (2 + turns) * feed.traits.total))
            for chosen in feed.batches(samples, tokens, self.panel_rows // turns):
                chosen = chosen.sort().values
                own = torch.isin(copy, chosen)
                positions = at[order[own]]
                batch_rows = rows[positions].on(torch.searchsorted(chosen, copy[own]))
                yield positions, Batch(feed, samples[chosen], batch_rows, rank[own] % turns)

    def blocks(self, batch: Batch) -> Panel:
        """Not yet in the coordinates of the metric."""
        panel = self.tape.factor(batch)
        if len(batch.rows) > self.panel_rows:
            raise _TooLarge
        return panel | self.tape.row_by_row(batch)


def _turns(counts: Tensor, most: int) -> int:
    """How many backward passes a batch gets. A sample with more rows runs more than once."""
    options = counts.clamp(max=most).unique()
    copies = (-(-counts[None] // options[:, None])).sum(1)
    return int(options[(copies * (2 + options)).argmin()])


class Explicit:
    """A Jacobian held as one matrix."""

    def __init__(self, source: Lineariser, rows: Rows) -> None:
        parameters = source.tape.parameters
        self._shapes, self._sizes = [p.shape for p in parameters], [p.numel() for p in parameters]
        self._matrix = parameters[0].new_zeros(len(rows), sum(self._sizes), dtype=source.tape.dtype)
        for positions, batch in source.plan(rows):
            panel = self._matrix.new_zeros(len(positions), sum(self._sizes))
            columns = panel.split(self._sizes, 1)
            for i, block in source.blocks(batch).items():
                columns[i].copy_(
                    source.metric.whiten(i, block).dense().matrix.reshape_as(columns[i])
                )
            self._matrix[positions] = panel

    def gram(self) -> Tensor:
        return self._matrix @ self._matrix.T

    def apply_transpose(self, weights: Tensor) -> list[Tensor]:
        parts = (weights.to(self._matrix) @ self._matrix).split(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        return self._matrix @ torch.cat([part.flatten() for part in step]).to(self._matrix)


class Panelled:
    """A Jacobian held in factored panels while they fit the budget, and else made as needed."""

    def __init__(self, source: Lineariser, rows: Rows) -> None:
        self._source = source
        self._parameters = source.tape.parameters
        self._count = len(rows)
        self._positions, self._batches = zip(*source.plan(rows), strict=True)
        self._dense: dict[int, bool] = {}
        self._kept: dict[int, Panel] = {}
        self._gram = self._accumulate()
        self._point = None if len(self._kept) == len(self._batches) else read(self._parameters)

    def gram(self) -> Tensor:
        return self._gram

    def apply_transpose(self, weights: Tensor) -> list[Tensor]:
        weights = weights.to(self._gram)
        steps: dict[int, Tensor] = {}
        with self._at_own_point():
            for number, positions in enumerate(self._positions):
                own = weights[positions]
                if not own.any():
                    continue
                if number in self._kept:
                    parts = {i: b.apply_transpose(own) for i, b in self._kept[number].items()}
                else:
                    parts = self._pull_back(self._batches[number], own)
                for i, part in parts.items():
                    steps[i] = steps[i].add_(part) if i in steps else part
        return [
            steps[i] if i in steps else weights.new_zeros(parameter.shape)
            for i, parameter in enumerate(self._parameters)
        ]

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        values = self._gram.new_zeros(self._count)
        with self._at_own_point():
            for number, positions in enumerate(self._positions):
                panel = self._kept[number] if number in self._kept else self._panel(number)
                for i, block in panel.items():
                    values[positions] += block.apply(step[i].to(values))
        return values

    def _accumulate(self) -> Tensor:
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
        if (order.diff() > 0).all():
            return gram
        return gram.index_select(0, order).index_select(1, order)

    def _panel(self, number: int) -> Panel:
        source = self._source
        panel = source.blocks(self._batches[number])
        for i, block in panel.items():
            if isinstance(block, Factored):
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
