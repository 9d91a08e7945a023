"""Add classes to the last layer of a classifier, or take them off."""

import torch
from torch import Tensor


def resized_rows(rows: Tensor, size: int) -> Tensor:
    """A weight ``(classes, features)`` or a bias ``(classes,)`` with ``size`` classes.

    A new class gets the mean of the others, and a bias one lower. Its logit is then below the
    largest for every input, so that no answer changes.
    """
    rows = rows.detach()
    if size <= len(rows):
        return rows[:size].clone()
    mean = rows.cpu().double().mean(0, keepdim=True) - (1 if rows.ndim == 1 else 0)
    return torch.cat([rows, *[mean.to(rows.dtype).to(rows.device)] * (size - len(rows))])
