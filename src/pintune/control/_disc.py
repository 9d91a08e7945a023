"""The task of the paper experiment."""

import math

import torch
from torch import Tensor

from pintune.control._checks import count

HALF_SIDE = 2.0
RADIUS = HALF_SIDE * math.sqrt(2 / math.pi)


def disc(n: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Draw ``n`` points uniformly from [−2, 2]², labelled +1 in a centred disc and −1 outside.

    The disc covers half of the square. Returns float64 ``x`` of shape ``(n, 2)`` and ``y`` of
    shape ``(n, 1)``. The global random state is neither used nor changed.
    """
    n = count("n", n)
    generator = torch.Generator().manual_seed(seed)
    x = HALF_SIDE * (2 * torch.rand(n, 2, generator=generator, dtype=torch.float64) - 1)
    inside = x.norm(dim=1, keepdim=True) < RADIUS
    return x, 2 * inside.double() - 1
