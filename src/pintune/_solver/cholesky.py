"""A Cholesky factor of ``K + μI`` on the active rows, updated as a few of them come and go."""

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

# An update costs about (changed rows) × n², against n³/3 for a new factor. Small ones are cheap.
MOST_CHANGED = 1 / 8
FEWEST_ROWS = 256


class Cholesky:
    """Rows that join are appended. Rows that leave stay in the factor, held at a weight of zero."""

    def __init__(self, gram: Tensor) -> None:
        self._gram = gram
        self._rows = torch.arange(0, device=gram.device)
        self._lower = self._held = gram[:0, :0]
        self._places = self._rows  # Of the active rows, in `_rows`.
        self._damping: float | None = None
        self._ridge = 0.0
        self.work = 0.0  # Operations so far.

    def follow(self, active: Tensor, damping: float) -> None:
        same = damping == self._damping
        if same and torch.equal(active, self._rows[self._places]):
            return
        self._damping = damping
        if not (same and len(active) >= FEWEST_ROWS and self._update(active)):
            self._rebuild(active, damping)

    def solve(self, right: Tensor) -> Tensor:
        """``(K + μI)⁻¹ right``, on the active rows."""
        half = solve_triangular(self._lower, self._spread(right[None]).T, upper=False)
        if self._held.numel():
            half = half - self._held @ (self._held.T @ half)
        return solve_triangular(self._lower.mT, half, upper=True)[self._places, 0]

    def squares(self, points: Tensor) -> Tensor:
        """``pᵀ (K + μI) p`` for each of ``points``."""
        return (self._spread(points) @ self._lower).square().sum(1)

    def _spread(self, points: Tensor) -> Tensor:
        return points.new_zeros(len(points), len(self._rows)).index_copy_(1, self._places, points)

    def _rebuild(self, active: Tensor, damping: float) -> None:
        self._lower = self._held = self._gram[:0, :0]
        matrix, extra, self._ridge = self._gram[active[:, None], active], damping, 0.0
        while True:
            matrix.diagonal().add_(extra)
            self._ridge += extra
            self._lower, failed = cholesky_ex(matrix.mT)
            if not failed:
                break
            extra *= 10  # Rounding left K slightly indefinite.
        self._rows, self._places = active, torch.arange(len(active), device=active.device)
        self.work += len(active) ** 3 / 3

    def _update(self, active: Tensor) -> bool:
        new = active[~torch.isin(active, self._rows)]
        gone = (~torch.isin(self._rows, active)).nonzero()[:, 0]
        if len(new) + len(gone) > MOST_CHANGED * len(active) or not self._append(new):
            return False
        size = len(self._rows)
        ordered, order = self._rows.sort()
        self._places = order[torch.searchsorted(ordered, active)]
        # A weight is zero exactly if `half` in `solve` is orthogonal to that column of L⁻¹.
        units = self._lower.new_zeros(size, len(gone)).scatter_(0, gone[None], 1.0)
        self._held = torch.linalg.qr(solve_triangular(self._lower, units, upper=False)).Q
        self.work += (len(new) + len(gone) + 10) * size**2
        return True

    def _append(self, new: Tensor) -> bool:
        if not len(new):
            return True
        size = len(self._rows)
        border = solve_triangular(self._lower, self._gram[self._rows[:, None], new], upper=False)
        rest = self._gram[new[:, None], new] - border.T @ border
        rest.diagonal().add_(self._ridge)
        corner, failed = cholesky_ex(rest)
        if failed:
            return False
        self._lower = torch.nn.functional.pad(self._lower.mT, [0, len(new)] * 2).mT
        self._lower[size:, :size], self._lower[size:, size:] = border.T, corner
        self._rows = torch.cat([self._rows, new])
        return True
