"""A Gram matrix that is known by its products, and by small blocks along its diagonal."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_ROWS = 128
PADDING = -1


@dataclass(frozen=True, eq=False)
class GramOperator:
    """Vectors go in and out in float64 on the CPU."""

    times: Callable[[Tensor], Tensor]
    blocks: Tensor  # (blocks, BLOCK_ROWS, BLOCK_ROWS), on the model's device
    rows: Tensor  # (blocks, BLOCK_ROWS): each row once, and PADDING

    @classmethod
    def of(cls, gram: Tensor) -> "GramOperator":
        rows = torch.arange(len(gram))
        rows = pad(rows, [0, -len(rows) % BLOCK_ROWS], value=PADDING).view(-1, BLOCK_ROWS)
        blocks = gram[rows[:, :, None], rows[:, None, :]]
        return cls(lambda weights: (gram @ weights.to(gram)).cpu().double(), blocks, rows)

    def diagonal(self) -> Tensor:
        return self._unblocked(self.blocks.diagonal(dim1=1, dim2=2)).to(self.blocks.dtype)

    def block_inverse(
        self, active: Tensor, damping: float, ridge: float
    ) -> Callable[[Tensor], Tensor]:
        """Block Jacobi on the ``active`` rows. A sample's rows are alike, and share a block."""
        used = (active[self.rows] & (self.rows != PADDING)).to(self.blocks)
        matrices = self.blocks * used[:, :, None] * used[:, None, :]
        matrices.diagonal(dim1=1, dim2=2).mul_(1 + ridge).add_(damping * used + (1 - used))
        inverses = torch.cholesky_inverse(torch.linalg.cholesky(matrices))

        def solve(vector: Tensor) -> Tensor:
            parts = vector[self.rows].to(self.blocks) * used
            return self._unblocked((parts[:, None] @ inverses)[:, 0])

        return solve

    def _unblocked(self, parts: Tensor) -> Tensor:
        real = self.rows != PADDING
        values = parts.cpu().double()[real]
        return torch.empty_like(values).index_copy_(0, self.rows[real], values)
