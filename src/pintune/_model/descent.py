"""The one loop of training: AdamW over one cycle of the learning rate."""

import math
from collections.abc import Callable, Iterable, Iterator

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
    """Yields each step's number, from 1, after taking it. ``losses()`` add up to a step's loss."""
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
