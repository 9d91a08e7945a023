"""The values of some pins at one setting of the weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pintune._model.evaluator import Evaluators
from pintune._model.readout import Readout
from pintune._model.rows import Rows


@dataclass(frozen=True, eq=False)
class Batch:
    readout: Readout
    at: Tensor  # Positions among the pins that were asked for.
    rows: Tensor  # Those of the readout.
    values: Tensor
    slack: Tensor


class Evaluation:
    def __init__(self, pins: Tensor, batches: list[Batch]) -> None:
        self.pins, self.batches = pins, batches
        self.slack = torch.empty(len(pins), dtype=torch.float64)
        for batch in batches:
            self.slack[batch.at] = batch.slack

    def rows(self, below: Tensor, rivals: Tensor) -> Rows:
        """The rows with less slack than ``below``. Their samples are positions in ``pins``."""
        parts = []
        for batch in self.batches:
            rows = batch.readout._rows(batch.values, batch.rows, below[batch.at], rivals[batch.at])
            parts.append(rows.on(batch.at[rows.sample]))
        return Rows.join(parts)

    def values(self, rows: Rows) -> Tensor:
        starts, start = torch.empty_like(self.pins), 0
        for batch in self.batches:
            starts[batch.at] = start + torch.arange(len(batch.at)) * batch.values[0].numel()
            start += batch.values.numel()
        flat = torch.cat([batch.values.flatten() for batch in self.batches])
        return flat[starts[rows.sample] + rows.index]


def sweep(evaluators: Evaluators, pins: Tensor, padded: bool = True) -> Iterator[Batch]:
    for evaluator, positions, rows in evaluators.split(pins):
        for at, outputs in evaluator.sweep(rows, padded=padded):
            yield Batch(
                evaluator.readout, positions[at], rows[at], *evaluator.score(outputs, rows[at])
            )


def read(evaluators: Evaluators, pins: Tensor) -> Evaluation:
    return Evaluation(pins, list(sweep(evaluators, pins)))
