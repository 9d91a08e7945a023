"""Train a network on the encoded rows of a table."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pintune._model.descent import descend, shuffled
from pintune._progress import Progress

_BATCH, _EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 256, 60, 1500, 20_000
_ROWS_TO_VALIDATE = 500


def train(network: nn.Module, x: Tensor, y: Tensor, rate: float, epochs: int | None) -> None:
    """AdamW on one cycle of the learning rate. ``y`` is classes ``(n,)`` or values ``(n, 1)``.

    With enough rows, a tenth of them choose the best weights along the way, so that noisy data is
    not learnt by heart. A short, gentle pass over all rows then takes that tenth in.
    """
    batches = math.ceil(len(x) / _BATCH)
    steps = min(max(_EPOCHS * batches, _FEWEST_STEPS), _MOST_STEPS)
    steps = max(epochs * batches, 10) if epochs else steps
    rows = torch.randperm(len(x))

    def run(rows: Tensor, steps: int, rate: float) -> Iterable[int]:
        losses = ([_loss(network(x[batch]), y[batch])] for batch in shuffled(rows, _BATCH))
        with Progress(None) as progress:
            progress.stage("training", steps)
            for step in descend(
                network.parameters(), lambda: next(losses), steps, rate, decay=0.05
            ):
                progress.advance(1)
                yield step

    if len(x) >= _ROWS_TO_VALIDATE:
        checked = rows[: min(len(x) // 10, 5000)]
        best_error, best = math.inf, network.state_dict()
        for step in run(rows[len(checked) :], steps, rate):
            if (steps - step) % max(steps // 30, 1) == 0:
                error = _error(network, x[checked], y[checked])
                if error <= 1.05 * best_error:  # Of near ties, the later weights fit more rows.
                    best_error, best = min(error, best_error), copy.deepcopy(network.state_dict())
        network.load_state_dict(best)
        steps, rate = max(steps // 8, 10), rate / 8
    for _ in run(rows, steps, rate):
        pass


@torch.no_grad()
def _error(network: nn.Module, x: Tensor, y: Tensor) -> float:
    errors = (network(x) - y).abs() if y.is_floating_point() else network(x).argmax(1) != y
    return errors.float().mean().item()


def _loss(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return nn.functional.smooth_l1_loss(outputs, y, beta=0.1)
    # Smoothing keeps logits moderate, so that a later fix has less far to go.
    return nn.functional.cross_entropy(outputs, y, label_smoothing=0.02)
