"""Descent: the one loop of training, and the pieces of loops that mustn't write ``.grad``."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn


def descend(
    parameters: Iterable[nn.Parameter],
    losses: Callable[[], Iterable[Tensor]],
    steps: int,
    rate: float,
    *,
    decay: float,
    clip: bool = True,
) -> Iterator[int]:
    """AdamW over one cycle of the learning rate. ``losses()`` add up to a step's loss.

    Yields each step's number, from 1, after taking it.
    """
    parameters = list(parameters)
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
    for step in range(steps):
        done = (step + 0.5) / steps  # Up for a tenth of the run, then down to zero.
        optimizer.param_groups[0]["lr"] = rate * min(done / 0.1, (1 - done) / 0.9)
        with torch.enable_grad():
            for loss in losses():
                loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step + 1


def shuffled(rows: Tensor, size: int, draw: torch.Generator | None = None) -> Iterator[Tensor]:
    """Batches of about ``size`` of ``rows``, epoch after epoch."""
    while True:
        order = torch.randperm(len(rows), generator=draw)
        yield from rows[order].tensor_split(math.ceil(len(rows) / size))


def scaled_adam(point: Sequence[Tensor], rate: float) -> torch.optim.Adam:
    """``rate`` is in units of each tensor's mean size."""
    groups = [{"params": own, "lr": rate * (float(own.abs().mean()) or 0.01)} for own in point]
    return torch.optim.Adam(groups)


def add_gradients(totals: Sequence[Tensor], loss: Tensor, parameters: Sequence[Tensor]) -> None:
    """Entries that aren't finite count as zero."""
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for total, grad in zip(totals, grads, strict=True):
        total += grad.to_dense().nan_to_num(0, 0, 0)
