"""Train a network on the encoded rows of a table."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import tqdm

from pintune._model.descent import descend, shuffled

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
    if len(x) < _ROWS_TO_VALIDATE:
        _descend(network, x, y, rows, steps, rate)
        return
    checked = rows[: min(len(x) // 10, 5000)]
    x_checked, y_checked = x[checked], y[checked]
    best_error, best_weights = math.inf, network.state_dict()

    @torch.no_grad()
    def remember_best() -> None:
        nonlocal best_error, best_weights
        outputs = network(x_checked)
        regress = y.is_floating_point()
        errors = (outputs - y_checked).abs() if regress else outputs.argmax(1) != y_checked
        error = errors.float().mean().item()
        if error <= 1.05 * best_error:  # a near tie goes to the later weights, which fit more rows
            best_error, best_weights = min(error, best_error), copy.deepcopy(network.state_dict())

    _descend(network, x, y, rows[len(checked) :], steps, rate, remember_best)
    network.load_state_dict(best_weights)
    _descend(network, x, y, rows, max(steps // 8, 10), rate / 8)


def _descend(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    rows: Tensor,
    steps: int,
    rate: float,
    check: Callable[[], None] | None = None,
) -> None:
    batches = shuffled(rows, _BATCH)

    def losses() -> list[Tensor]:
        batch = next(batches)
        return [_loss(network(x[batch]), y[batch])]

    taken = descend(network.parameters(), losses, steps, rate, decay=0.05)
    for step in tqdm(taken, "training", steps, leave=False, disable=None):
        if check and (steps - step) % max(steps // 30, 1) == 0:
            check()


def _loss(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return nn.functional.smooth_l1_loss(outputs, y, beta=0.1)
    # Smoothing keeps logits moderate, so that a later fix has less far to go.
    return nn.functional.cross_entropy(outputs, y, label_smoothing=0.02)
