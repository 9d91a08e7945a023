"""The smallest step that meets linearised rows, found from their Gram matrix alone.

    minimise  ½‖z‖² + 1/(2μ) Σ dist(J_i z, [low_i, high_i])²,    z = Jᵀλ,    K = J Jᵀ

As the damping μ goes to zero this is the least-norm step inside all bounds. With μ > 0 it always
has a solution, and is a Levenberg-Marquardt step. The objective is piecewise quadratic: guess
which rows lie outside their bounds, solve for those by Cholesky, and repeat.
"""

import torch
from torch import Tensor

FULL_STEPS = 25  # They nearly always settle. After them a line search guarantees descent.
MOST_STEPS = 200
# Large problems stop sooner, since any iterate of the line search is a usable step.
WORK = 2e12


class Dual:
    """Solves for several bounds with one ``K``, from the last solution and its factor."""

    def __init__(self, gram: Tensor, binding: Tensor) -> None:
        self.gram = gram
        self._side = binding  # +1 on the low bound, −1 on the high one, 0 free.
        self._factored: tuple[float, Tensor, Tensor] | None = None

    def solve(self, low: Tensor, high: Tensor, damping: float) -> Tensor:
        """``λ``: positive where a row rests on ``low``, negative on ``high``, else zero."""

        def excess(values: Tensor) -> Tensor:
            return values - values.clamp(low, high)

        def cost(weights: Tensor, values: Tensor) -> float:
            return float(damping * weights @ values + excess(values).square().sum())

        best = torch.zeros_like(low), torch.zeros_like(low)
        side = self._side.where(torch.where(self._side > 0, low, high).isfinite(), 0)
        side = torch.where(low > 0, 1, torch.where(high < 0, -1, side))
        steps = max(6, min(MOST_STEPS, int(WORK / len(low) ** 3)))
        seen: set[bytes] = set()
        searching = False
        for step in range(steps):
            weights = self._on_bounds(side, torch.where(side > 0, low, high), damping)
            values = self.gram @ weights
            # The sign of λ says the same as the value of a bound row, without its rounding.
            found = torch.where(side != 0, side * (weights * side > 0), -excess(values).sign())
            found = found.where(low < high, 1).long()
            if torch.equal(found.where(low < high, 0), side.where(low < high, 0)) and bool(
                side[low >= high].all()
            ):
                self._side = side
                return weights
            key = found.cpu().numpy().tobytes()
            searching |= key in seen or step >= min(FULL_STEPS, steps * 2 // 3)
            seen.add(key)
            if searching:
                share = _line_search(best, (weights, values), low, high, damping)
                if share < 1e-12 and torch.equal(side, -excess(best[1]).sign().long()):
                    break
                best = best[0].lerp(weights, share), best[1].lerp(values, share)
                side = -excess(best[1]).sign().long()
            else:
                best = min(best, (weights, values), key=lambda pair: cost(*pair))
                side = found
        self._side = side
        return best[0]

    def _on_bounds(self, side: Tensor, bounds: Tensor, damping: float) -> Tensor:
        active = side.nonzero()[:, 0]
        if (
            self._factored is None
            or self._factored[0] != damping
            or not torch.equal(self._factored[1], active)
        ):
            self._factored = None
            self._factored = damping, active, self._cholesky(active, damping)
        lower = self._factored[2]
        half = torch.linalg.solve_triangular(lower, bounds[active, None], upper=False)
        solution = torch.linalg.solve_triangular(lower.mT, half, upper=True)
        return torch.zeros_like(bounds).index_put_((active,), solution[:, 0])

    def _cholesky(self, active: Tensor, damping: float) -> Tensor:
        matrix = self.gram[active[:, None], active]
        while True:
            matrix.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(matrix.mT)
            if not failed:
                return lower
            damping *= 10  # Rounding left K slightly indefinite.


def _line_search(
    start: tuple[Tensor, Tensor], end: tuple[Tensor, Tensor], low: Tensor, high: Tensor, mu: float
) -> float:
    """The share of the way from one ``(λ, Kλ)`` to another at which the convex cost is least."""
    move, change = end[0] - start[0], end[1] - start[1]
    below, above = 0.0, 1.0
    for _ in range(5):
        shares = torch.linspace(below, above, 257, dtype=low.dtype, device=low.device)
        values = start[1] + shares[:, None] * change
        slopes = mu * values @ move + (values - values.clamp(low, high)) @ change
        falling = int((slopes < 0).sum())
        if falling in (0, len(shares)):
            return above if falling else below
        below, above = float(shares[falling - 1]), float(shares[falling])
    return above
