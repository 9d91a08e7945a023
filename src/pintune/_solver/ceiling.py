"""The most confidence that a model's frozen head can give an answer.

Behind a norm layer logits are bounded, whatever the tuned layers do. That bound is found by letting
the outputs of all tuned layers be anything, for each sample on its own, and climbing.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.evaluator import Evaluator

STEPS = 80
LEVEL = 0.01  # A climb that gains fewer logits than this in its last quarter has ended.


def ceiling(
    evaluator: Evaluator, rows: Tensor, parameters: Sequence[Tensor], enough: float
) -> Tensor:
    """The highest log-odds of each of ``rows``; infinite unless they level off below ``enough``."""
    tuned, unknown = set(map(id, parameters)), torch.full((len(rows),), torch.inf).double()
    modules = evaluator.call.model.modules()
    owners = [m for m in modules if any(id(p) in tuned for p in m.parameters(recurse=False))]
    shifts: dict[nn.Module, Tensor] = {}
    sizes: dict[nn.Module, float] = {}

    def shifted(module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or output.shape[:1] != rows.shape:
            return output
        sizes.setdefault(module, float(output.detach().norm()) / len(rows) ** 0.5 or 1.0)
        shift = shifts.setdefault(module, torch.zeros_like(output, requires_grad=True))
        return output + shift if shift.shape == output.shape else output

    @torch.enable_grad()
    def look() -> tuple[Tensor, Sequence[Tensor]]:
        odds = evaluator.readout._odds(evaluator.run(rows, store=False).cpu().double(), rows)
        assert odds is not None
        score = -(-odds.reshape(len(rows), -1)).logsumexp(1)
        if len(shifts) < len(owners) or not score.requires_grad:
            return unknown, ()
        grads = torch.autograd.grad(score.sum(), [*shifts.values()], materialize_grads=True)
        return odds.detach().reshape(len(rows), -1).amin(1), grads

    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(owner.register_forward_hook(shifted))
        (best, grads), stride, trail = look(), torch.full((len(rows),), 0.1), []
        for _ in range(STEPS):
            if (best > enough).all():
                return unknown
            old = dict(shifts)
            for (module, shift), grad in zip(old.items(), grads, strict=True):
                length = grad.reshape(len(rows), -1).norm(dim=1).clamp(min=1e-30)
                move = grad * _by_row(stride.to(length) * sizes[module] / length, grad)
                shifts[module] = (shift + move).detach().requires_grad_()
            odds, found = look()
            better = odds > best
            for module, shift in old.items():
                kept = shifts[module].where(_by_row(better, shift), shift)
                shifts[module] = kept.detach().requires_grad_()
            grads = [f.where(_by_row(better, f), g) for f, g in zip(found, grads, strict=True)]
            best, stride = odds.where(better, best), stride * torch.where(better, 2.0, 0.3)
            trail.append(best)
    climbed = (best > trail[0]) & (best - trail[-STEPS // 4] < LEVEL)
    return best.where(climbed & (best <= enough), unknown)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device).view(-1, *[1] * (like.ndim - 1))
