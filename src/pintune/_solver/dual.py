"""The smallest step that meets linearised rows, found from their Gram matrix alone.

    minimise  ½‖z‖² + 1/(2μ) Σ dist(J_i z, [low_i, high_i])²,    z = Jᵀλ,    K = J Jᵀ

As the damping μ goes to zero this is the least-norm step inside all bounds. With μ > 0 it always
has a solution, and is a Levenberg-Marquardt step. Its dual is

    minimise  ½ λᵀ(K + μI) λ − Σ λ_i · (low_i if λ_i > 0 else high_i)

which an active-set method solves: rows join when they are out of bounds, and leave when their λ
reaches zero. Many join and leave at once, and the cost falls at every step, so it can't cycle.
"""

import torch
from torch import Tensor

MOST_SOLVES = 1000
# Large problems stop after about this many operations; the real model judges the step anyway.
WORK = 1e12


class Dual:
    """Solves for several bounds with one ``K``, starting from the last solution and its factor."""

    def __init__(self, gram: Tensor, binding: Tensor) -> None:
        self.gram = gram
        self._side = binding  # +1 on the low bound, −1 on the high one, 0 free.
        self._factored: tuple[float, Tensor, Tensor] | None = None

    def solve(self, low: Tensor, high: Tensor, damping: float) -> Tensor:
        """``λ``: positive where a row rests on ``low``, negative on ``high``, else zero."""
        equal = low >= high
        side = self._side.where(torch.where(self._side > 0, low, high).isfinite(), 0)
        side = torch.where((low > 0) | equal, 1, torch.where(high < 0, -1, side))
        tolerance = 1e-7 * float(torch.maximum(low, -high).max().clamp(min=0))
        weights, work = torch.zeros_like(low), 0.0
        for _ in range(MOST_SOLVES):
            active = side.nonzero()[:, 0]
            bounds = torch.where(side > 0, low, high)[active]
            lower = self._factor(active, damping)
            half = torch.linalg.solve_triangular(lower, bounds[:, None], upper=False)
            target = torch.linalg.solve_triangular(lower.mT, half, upper=True)[:, 0]
            signs = side[active] * ~equal[active]
            work += len(active) ** 3 / 3
            if (target * signs < 0).any():
                weights[active] = moved = _towards(weights[active], target, signs, lower, bounds)
                side[active[(moved == 0) & (target * signs < 0)]] = 0
            else:
                weights[active] = target
                values = self.gram @ weights
                excess = (values - values.clamp(low, high)) * (side == 0)
                count = min(int((excess.abs() > tolerance).sum()), 8 + len(active))
                if not count:
                    break
                joining = excess.abs().topk(count).indices
                side[joining] = -excess[joining].sign().long()
            if work > WORK:
                break
        self._side = side
        return weights

    def _factor(self, active: Tensor, damping: float) -> Tensor:
        known = self._factored
        if known is not None and known[0] == damping and torch.equal(known[1], active):
            return known[2]
        self._factored = known = None
        matrix, ridge = self.gram[active[:, None], active], damping
        while True:
            matrix.diagonal().add_(ridge)
            lower, failed = torch.linalg.cholesky_ex(matrix.mT)
            if not failed:
                self._factored = damping, active, lower
                return lower
            ridge *= 10  # Rounding left K slightly indefinite.


def _towards(start: Tensor, target: Tensor, signs: Tensor, lower: Tensor, bounds: Tensor) -> Tensor:
    """The cheapest of some points on the way to ``target``, with wrong signs cut to zero.

    One of them is where the first weight reaches zero, which never costs more than ``start``.
    """
    reach = (start / (start - target)).where(target * signs < 0, 2.0)
    shares = 0.5 ** torch.arange(8, dtype=start.dtype, device=start.device)
    shares = torch.cat([shares, reach.min()[None]]).clamp(min=reach.min())[:, None]
    points = start.lerp(target, shares) * (shares < reach)
    costs = (points @ lower).square().sum(1) / 2 - points @ bounds
    return points[costs.argmin()]
