"""Look for the inputs of some regions that have the least margin."""

import torch
from torch import Tensor

from pintune._regions.proofs.conditions import Conditions
from pintune._regions.proofs.subject import Subject

ENTRIES = 2**16  # Of all random inputs of a region,
FEWEST_DRAWS, STARTS, STEPS = 32, 16, 30  # of which the worst descend, by the gradient's signs.


def margins_at(subject: Subject, x: Tensor, conditions: Conditions) -> Tensor:
    """Minus infinity where the outputs are not numbers."""
    return conditions.margins(subject(x).double()).nan_to_num(-torch.inf).cpu()


def worst_input(subject: Subject, low: Tensor, high: Tensor, conditions: Conditions) -> Tensor:
    """Of one region, with ``low`` and ``high`` of shape ``(inputs,)``."""
    count, draw = max(FEWEST_DRAWS, ENTRIES // len(low) // 4), torch.Generator().manual_seed(0)
    x = low + (high - low) * torch.rand(count, len(low), generator=draw, dtype=low.dtype)
    x[0] = (low + high) / 2
    each = conditions[torch.zeros(count, dtype=torch.long)]
    x = x[margins_at(subject, x, each).topk(STARTS, largest=False).indices]
    each, best, least = each[torch.arange(STARTS)], x[0].clamp(low, high), torch.inf
    for step in range(STEPS):
        with torch.enable_grad():
            x = x.clamp(low, high).requires_grad_()
            margins = margins_at(subject, x, each)
            if not margins.requires_grad:
                break
            (gradient,) = torch.autograd.grad(margins.sum(), x)
        if margins.min() < least:
            best, least = x[margins.argmin()].detach(), float(margins.min())
        x = x.detach() - (high - low) / 4 * 0.8**step * gradient.nan_to_num().sign()
    return best
