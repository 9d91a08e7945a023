"""The Jacobian of many rows, within a memory budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from pintune._jacobian.metric import Metric
from pintune._jacobian.operator import GramOperator
from pintune._jacobian.panels import MatrixFree, Panel, WithGram
from pintune._jacobian.sketch import NoSketch, Sketched
from pintune._jacobian.tape import Batch, NotTokenwise, Tape
from pintune._model.budget import Budget
from pintune._model.evaluator import Evaluator, Evaluators
from pintune._model.rows import Rows

PANEL_ROWS = 512
FULL_SPEED_TOKENS, FULL_SPEED_SAMPLES = 512, 16
LONG_PANEL = 4096  # Without a Gram matrix. Each panel costs a pass over the parameters.
# A Jacobian of up to this many entries is built: one product then beats one per parameter.
TINY = 2**18


class Jacobian(Protocol):
    """``J`` at the weights of the moment. A step is a list of tensors, one per parameter."""

    def gram(self) -> Tensor | GramOperator:
        """``K = J Jᵀ``: a matrix on the model's device, if that fits the budget."""

    def apply_transpose(self, weights: Tensor) -> list[Tensor]:
        """``Jᵀ weights``."""

    def change(self, weights: Tensor) -> list[Tensor]:
        """The same in the coordinates of the parameters: ``W Jᵀ weights``."""

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        """``J step``."""


class _TooLarge(Exception):
    """A parameter lost its fast path, and the batches as planned no longer fit."""


@dataclass
class Lineariser:
    """Makes Jacobians of one model's rows, in the coordinates of ``metric``."""

    evaluators: Evaluators
    tape: Tape
    metric: Metric
    budget: Budget
    most_panel_rows: int = PANEL_ROWS
    negligible: float = 0.0  # Tokens with this share of a row's largest gradient are left out.
    sketches: torch.Generator | None = None  # With one, the Gram matrix may be an estimate.

    def __call__(self, rows: Rows) -> Jacobian:
        tiny = len(rows) * sum(p.numel() for p in self.tape.parameters) <= TINY
        while True:
            try:
                if len(rows) > self.budget.rows:
                    # Conjugate gradients have no use for more precision than the model has.
                    tape = self.tape.narrowed()
                    return MatrixFree(replace(self, tape=tape, most_panel_rows=LONG_PANEL), rows)
                if self.sketches and not tiny:
                    return Sketched(self, rows, self.sketches)
                return Explicit(self, rows) if tiny else WithGram(self, rows)
            except (_TooLarge, NotTokenwise):
                continue
            except NoSketch:
                self.sketches = None

    @property
    def panel_rows(self) -> int:
        slow = sum(self.tape.parameters[i].numel() for i in self.tape.slow)
        fitting = self.budget.jacobian // (4 * max(1, slow) * self.tape.dtype.itemsize)
        return max(1, min(self.most_panel_rows, fitting))

    def plan(self, rows: Rows) -> Iterator[tuple[Tensor, Batch]]:
        """Batches, each with the positions of its rows in ``rows``."""
        for evaluator, at, local in self.evaluators.split(rows.sample):
            local, order = local.sort(stable=True)
            token = self._tokens(evaluator, rows[at[order]])
            copy, turn = _layout(local, token, self.panel_rows)
            samples, turns = local.new_empty(int(copy[-1]) + 1), int(turn.max()) + 1
            samples[copy], most = local, self.panel_rows // int(copy.bincount().max())
            room = self.budget.jacobian / (2 * (2 + turns))
            total = evaluator.taped if evaluator.traits.trim else evaluator.traits.total
            tokens = int(room / total)
            # With few tokens, a batch costs as much as reading the weights, whatever its size.
            if evaluator.traits.trim:
                graph = total * (1 + turns / 8)
                tokens = max(tokens, min(FULL_SPEED_TOKENS, int(self.budget.jacobian / graph)))
            elif tokens < FULL_SPEED_SAMPLES:
                tokens = min(FULL_SPEED_SAMPLES, int(room / evaluator.taped))
            for chosen in evaluator.batches(samples, tokens, most):
                chosen = chosen.sort().values
                own = torch.isin(copy, chosen)
                positions = at[order[own]]
                batch_rows = rows[positions].on(torch.searchsorted(chosen, copy[own]))
                read = None if token is None else token[own]
                yield positions, Batch(evaluator, samples[chosen], batch_rows, turn[own], read)

    def _tokens(self, evaluator: Evaluator, rows: Rows) -> Tensor | None:
        tokenwise = self.tape.tokenwise and not self.tape.slow
        return evaluator.readout._token(rows.index, evaluator.traits.shape) if tokenwise else None

    def blocks(self, batch: Batch) -> Panel:
        """Not yet in the coordinates of the metric."""
        slow, panel = len(self.tape.slow), self.tape.factor(batch)
        if len(self.tape.slow) > slow and len(batch.rows) > self.panel_rows:
            raise _TooLarge
        return panel | self.tape.row_by_row(batch)


def _layout(sample: Tensor, token: Tensor | None, most: int) -> tuple[Tensor, Tensor]:
    """For the rows of each ``sample``, ascending: which copy of it runs, and which backward pass.

    Rows that read different tokens can share both.
    """
    counts = sample.unique_consecutive(return_counts=True)[1]
    if token is None:
        rank = _ranks(sample) % _turns(counts, most)
        return (rank == 0).cumsum(0) - 1, rank
    copy = (_ranks(sample) % most == 0).cumsum(0) - 1
    return copy, _ranks(copy * (int(token.max()) + 1) + token)


def _ranks(keys: Tensor) -> Tensor:
    """How many equal keys come before each."""
    keys, order = keys.sort(stable=True)
    ranks = torch.arange(len(keys)) - torch.searchsorted(keys, keys)
    return ranks[order.argsort()]


def _turns(counts: Tensor, most: int) -> int:
    """How many backward passes a batch gets. A sample with more rows runs more than once."""
    options = counts.clamp(max=most).unique()
    copies = (-(-counts[None] // options[:, None])).sum(1)
    return int(options[(copies * (2 + options)).argmin()])


class Explicit:
    """A Jacobian held as one matrix."""

    def __init__(self, source: Lineariser, rows: Rows) -> None:
        parameters, self._metric = source.tape.parameters, source.metric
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

    def change(self, weights: Tensor) -> list[Tensor]:
        return [self._metric.step(i, z) for i, z in enumerate(self.apply_transpose(weights))]

    def apply(self, step: Sequence[Tensor]) -> Tensor:
        return self._matrix @ torch.cat([part.flatten() for part in step]).to(self._matrix)
