"""The smallest step that meets linearised rows, found from their Gram matrix alone.

    minimise  ½‖z‖² + 1/(2μ) Σ dist(J_i z, [low_i, high_i])²,    z = Jᵀλ,    K = J Jᵀ

As the damping μ goes to zero this is the least-norm step inside all bounds. With μ > 0 it always
has a solution, and is a Levenberg-Marquardt step. Its dual is

    minimise  ½ λᵀ(K + μI) λ − Σ λ_i · (low_i if λ_i > 0 else high_i)

which an active-set method solves: rows join when they are out of bounds, and leave when their λ
reaches zero. Many join and leave at once, and the cost falls at every step, so it can't cycle.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pintune._model.precision import has_float64
from pintune._solver.cholesky import Cholesky

MOST_SOLVES = 1000
# Large problems stop after about this many operations; the real model judges the step anyway.
WORK = 1e12


class Solution(NamedTuple):
    """On the CPU."""

    weights: Tensor  # λ: positive where a row rests on its low bound, negative on its high one.
    moves: Tensor  # K λ


class Dual(Protocol):
    """Solves for several bounds with one ``K``, each time from the last solution."""

    def solve(self, low: Tensor, high: Tensor, damping: float) -> Solution: ...


class DirectDual:
    """For a ``K`` that is held whole. ``binding`` is a guess at each row's side."""

    def __init__(self, gram: Tensor, binding: Tensor) -> None:
        self._gram = (gram if has_float64(gram) else gram.cpu()).double()
        # +1 on the low bound, −1 on the high one, 0 free.
        self._side = binding.to(self._gram.device)
        self._factor = Cholesky(self._gram)

    def solve(self, low: Tensor, high: Tensor, damping: float) -> Solution:
        low, high, factor = low.to(self._gram), high.to(self._gram), self._factor
        equal = low >= high
        side = self._side.where(torch.where(self._side > 0, low, high).isfinite(), 0)
        side = torch.where((low > 0) | equal, 1, torch.where(high < 0, -1, side))
        tolerance = 1e-7 * float(torch.maximum(low, -high).max().clamp(min=0))
        weights, most_work = torch.zeros_like(low), factor.work + WORK
        for _ in range(MOST_SOLVES):
            active = side.nonzero()[:, 0]
            bounds = torch.where(side > 0, low, high)[active]
            factor.follow(active, damping)
            target = factor.solve(bounds)
            signs = side[active] * ~equal[active]
            if (target * signs < 0).any():
                weights[active] = moved = _towards(weights[active], target, signs, factor, bounds)
                side[active[(moved == 0) & (target * signs < 0)]] = 0
            else:
                weights[active] = target
                values = self._gram @ weights
                excess = (values - values.clamp(low, high)) * (side == 0)
                count = min(int((excess.abs() > tolerance).sum()), 8 + len(active))
                if not count:
                    break
                joining = excess.abs().topk(count).indices
                side[joining] = -excess[joining].sign().long()
            if factor.work > most_work:
                break
        self._side = side
        return Solution(weights.cpu(), (self._gram @ weights).cpu())


def _towards(
    start: Tensor, target: Tensor, signs: Tensor, factor: Cholesky, bounds: Tensor
) -> Tensor:
    """The cheapest of some points on the way to ``target``, with wrong signs cut to zero.

    One of them is where the first weight reaches zero, which never costs more than ``start``.
    """
    reach = (start / (start - target)).where(target * signs < 0, 2.0)
    shares = 0.5 ** torch.arange(8, dtype=start.dtype, device=start.device)
    shares = torch.cat([shares, reach.min()[None]]).clamp(min=reach.min())[:, None]
    points = start.lerp(target, shares) * (shares < reach)
    costs = factor.squares(points) / 2 - points @ bounds
    return points[costs.argmin()]
