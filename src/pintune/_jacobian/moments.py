"""Second moments of vectors, and the factors that whiten by them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

STRIP = 512


class Factor(Protocol):
    """``W``, with ``W Wᵀ`` the inverse of a second moment plus a ridge."""

    def times(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        """``vectors W``, or ``vectors Wᵀ``, along the last axis."""


@dataclass(frozen=True, eq=False)
class Full:
    """A large one is upper triangular. Taken in strips, most of its zeros cost nothing."""

    matrix: Tensor

    def times(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        matrix = (self.matrix.T if transpose else self.matrix).to(vectors)
        if len(matrix) <= 2 * STRIP:
            return vectors @ matrix
        flat, strips = vectors.reshape(-1, len(matrix)), []
        for start in range(0, len(matrix), STRIP):
            filled = slice(start, None) if transpose else slice(start + STRIP)
            strips.append(flat[:, filled] @ matrix[filled, start : start + STRIP])
        return torch.cat(strips, 1).view(vectors.shape)


@dataclass(frozen=True, eq=False)
class LowRank:
    """``scale (I − leftᵀ right)``, for far fewer inputs than features."""

    scale: float
    left: Tensor
    right: Tensor

    def times(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        first, second = (self.right, self.left) if transpose else (self.left, self.right)
        return (vectors - vectors @ first.T.to(vectors) @ second.to(vectors)) * self.scale


@dataclass(frozen=True, eq=False)
class Diagonal:
    """For an embedding, whose one-hot inputs have the tokens' frequencies as covariance."""

    scales: Tensor

    def times(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        return vectors * self.scales.to(vectors)


class Moments:
    """The second moment of some vectors: a list of them at first, then a matrix."""

    def __init__(self, width: int, room: int) -> None:
        self.width = width
        self.room = room
        self.count = 0
        self.lengths = 0.0, 0.0  # The vectors' mean squared length, before and after the factor.
        self._inputs: list[Tensor] = []
        self._sum: Tensor | None = None

    def add(self, a: Tensor) -> None:
        """``a`` is ``(inputs, width)``, or ``(inputs, 1)`` token ids."""
        if not a.is_floating_point():
            counts = torch.bincount(a[:, 0], minlength=self.width).float()
            self._sum = counts if self._sum is None else self._sum + counts
            self.count += len(a)
            return
        a = a.to(torch.promote_types(a.dtype, torch.float32))
        fitting = self.room // (self.width * a.itemsize)
        if fitting < self.width:
            # A copy, since even an empty view would keep the whole batch in memory.
            a = a[: max(0, max(1, fitting // 2) - self.count)].clone()
        self._inputs.append(a)
        self.count += len(a)
        if fitting >= self.width and 2 * self.count > self.width:
            if self._sum is None:
                self._sum = a.new_zeros(self.width, self.width)
            while self._inputs:
                part = self._inputs.pop()
                for start in range(0, self.width, STRIP):  # The upper half is enough.
                    rows = slice(start, start + STRIP)
                    self._sum[rows, start:].addmm_(part[:, rows].T, part[:, start:])

    def factor(self, ridge_of: Callable[[Tensor], float]) -> Factor | None:
        """Uses up the moment. ``ridge_of`` gets its diagonal. ``None`` if all vectors vanish."""
        if not self.count:
            return None
        if self._sum is None:
            a = torch.cat(self._inputs) / math.sqrt(self.count)
            diagonal = a.square().sum(0)
        else:
            moment = self._sum.div_(self.count)
            diagonal = moment if moment.ndim == 1 else moment.diagonal()
        total = float(diagonal.sum())
        if not _measurable(total, diagonal):
            return None
        # The ridge must also stand clear of the rounding in the moment.
        ridge = max(ridge_of(diagonal), 10 * torch.finfo(diagonal.dtype).eps * total)
        if self._sum is None:
            left, right = _low_rank(a, ridge)
            self.lengths = total, float(left.square().sum())
            return LowRank(1 / math.sqrt(ridge), left, right)
        if moment.ndim == 1:
            return Diagonal((moment + ridge).rsqrt())
        diagonal += ridge
        moment.triu_().add_(moment.triu(1).T)
        matrix = _inverse(torch.linalg.cholesky(moment, upper=True))
        self.lengths = (
            total,
            self.width - ridge * float(matrix.square().sum(1).cpu().double().sum()),
        )
        return Full(matrix)

    def leading(self, rank: int, ridge: float) -> Factor | None:
        """The factor from its ``rank`` main directions. ``ridge`` is in mean diagonal entries."""
        if not self.count:
            return None
        if self._sum is not None and self._sum.ndim == 1:
            return Diagonal(((self._sum + ridge * self._sum.mean()) / self.count).rsqrt())
        if self._sum is None:
            a = torch.cat(self._inputs)
            total, times = float(a.square().sum()), lambda v: a.T @ (a @ v)
        else:
            a = self._sum.triu_().add_(self._sum.triu(1).T)
            total, times = float(a.trace()), lambda v: a @ v
        if not _measurable(total / self.count, a):
            return None
        draw = torch.Generator().manual_seed(0)
        basis = torch.randn(self.width, min(rank, self.width), generator=draw).to(a)
        for _ in range(2):
            basis = torch.linalg.qr(times(basis)).Q
        sizes, turn = torch.linalg.eigh(basis.T @ times(basis))
        directions = (basis @ turn).T
        ridge *= total / self.width
        shrink = 1 - (1 + sizes.clamp(min=0) / ridge).rsqrt()
        after = float((sizes / (sizes + ridge)).sum() + (total - sizes.sum()) / ridge)
        self.lengths = total / self.count, after
        factor = LowRank(math.sqrt(self.count / ridge), directions * shrink[:, None], directions)
        if self.width <= 2 * min(rank, STRIP):  # One product is then quicker than two.
            return Full(factor.times(_eye(directions.T)))
        return factor


def _measurable(total: float, like: Tensor) -> bool:
    """Behind saturated units a moment can be so small that its ridge would underflow."""
    limits = torch.finfo(like.dtype)
    return limits.tiny / limits.eps < total < math.inf


def _eye(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


def _inverse(upper: Tensor) -> Tensor:
    """Of a triangular matrix, in strips that leave out the zeros below it."""
    inverse = _eye(upper)
    for start in range(0, len(upper), STRIP):
        end = start + STRIP
        strip = inverse[:end, start:end]
        strip.copy_(torch.linalg.solve_triangular(upper[:end, :end], strip, upper=True))
    return inverse


def _low_rank(a: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """With ``L Lᵀ = r I + A Aᵀ``, ``W = (I − Aᵀ L⁻ᵀ (L + √r I)⁻¹ A) / √r``."""
    lower = torch.linalg.cholesky(a @ a.T + ridge * _eye(a))
    left = torch.linalg.solve_triangular(lower, a, upper=False)
    right = torch.linalg.solve_triangular(lower + math.sqrt(ridge) * _eye(a), a, upper=False)
    return left, right
