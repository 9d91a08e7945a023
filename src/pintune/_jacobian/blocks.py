"""Some rows of the Jacobian, in the columns of one parameter."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

# Products between tokens are formed in squares of this side, which stay in a processor's cache.
TILE_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class Dense:
    """The rows themselves: ``(rows, *parameter shape)``."""

    matrix: Tensor

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def dense(self) -> "Dense":
        return self

    def part(self, rows: slice) -> "Dense":
        return Dense(self.matrix[rows])

    def apply(self, step: Tensor) -> Tensor:
        return self.matrix.reshape(len(self.matrix), -1) @ step.flatten()

    def apply_transpose(self, weights: Tensor) -> Tensor:
        return torch.tensordot(weights, self.matrix, 1)


@dataclass(frozen=True, eq=False)
class Factored:
    """Row ``i`` is ``Σ_t g[i, t] a[sample[i], t]ᵀ``: rows of one sample share their inputs."""

    g: Tensor  # (rows, tokens, d_out)
    a: Tensor  # (samples, tokens, d_in); for an embedding, ids that stand for one-hot vectors
    sample: Tensor  # (rows,), ascending and without gaps
    shape: torch.Size
    flipped: bool

    @property
    def nbytes(self) -> int:
        return self.g.nbytes + self.a.nbytes

    @property
    def lookup(self) -> bool:
        return not self.a.is_floating_point()

    def without_idle_tokens(self) -> "Factored":
        """Drop tokens that no row depends on, such as all but the first in a last block."""
        if self.g.shape[1] == 1:
            return self
        busy = self.g.any(2).any(0)
        busy[0] = True
        return self if busy.all() else replace(self, g=self.g[:, busy], a=self.a[:, busy])

    def cheaper_dense(self, rows: int, room: int) -> bool:
        """For a Gram matrix of ``rows``, with ``room`` bytes to build them in."""
        size, tokens = math.prod(self.shape), self.g.shape[1]
        width = self.g.shape[2] + self.a.shape[2]
        quicker = size * (2 * tokens + rows) < rows * tokens**2 * width
        fits = size <= 2 * tokens * width or rows * size * self.g.itemsize <= room
        return size <= tokens * width or (quicker and fits)

    def dense(self) -> Dense:
        g, a = self.g, self.a if len(self.a) == len(self.g) else self.a[self.sample]
        if self.lookup:
            return Dense(g.new_zeros(len(g), *self.shape).scatter_add_(1, a.expand_as(g), g))
        left, right = (a.mT, g) if self.flipped else (g.mT, a)
        return Dense((left * right if g.shape[1] == 1 else left @ right).reshape(-1, *self.shape))

    def apply(self, step: Tensor) -> Tensor:
        matrix = step if self.flipped else step.flatten(1).T
        moved = matrix[self.a[..., 0]] if self.lookup else self.a @ matrix
        if self._by_sample is not None:
            return (moved.reshape(len(moved), 1, -1) @ self._by_sample.mT).flatten()
        return (self.g * moved[self.sample]).sum((1, 2))

    def apply_transpose(self, weights: Tensor) -> Tensor:
        if self._by_sample is not None:
            g = (weights.view(len(self.a), 1, -1) @ self._by_sample).view(-1, *self.g.shape[1:])
        else:
            g = self.g * weights[:, None, None]
        if len(g) > len(self.a):
            g = g.new_zeros(len(self.a), *g.shape[1:]).index_add_(0, self.sample, g)
        g, a = g.flatten(0, 1), self.a.flatten(0, 1)
        if self.lookup:
            return g.new_zeros(self.shape).index_add_(0, a[:, 0], g)
        return (a.T @ g if self.flipped else g.T @ a).reshape(self.shape)

    def tiles(self) -> list[tuple[slice, "Factored"]]:
        step = max(1, TILE_TOKENS // self.g.shape[1])
        if step >= len(self.g):
            return [(slice(None), self)]
        spans = [slice(start, start + step) for start in range(0, len(self.g), step)]
        return [(rows, self.part(rows)) for rows in spans]

    def part(self, rows: slice) -> "Factored":
        sample = self.sample[rows]
        first, last = int(sample[0]), int(sample[-1])
        return replace(self, g=self.g[rows], a=self.a[first : last + 1], sample=sample - first)

    @cached_property
    def _by_sample(self) -> Tensor | None:
        """``g`` as ``(samples, rows of one, the rest)``, if all samples have equally many rows."""
        if len(self.g) == len(self.a):
            return None
        counts = self.sample.bincount()
        even = bool((counts == counts[0]).all())
        return self.g.reshape(len(self.a), int(counts[0]), -1) if even else None


Block = Dense | Factored


def add_products(gram: Tensor, left: Block, right: Block) -> None:
    """Add ``left rightᵀ`` to ``gram``: ``K_ij += Σ_ts (g_it · g_js)(a_it · a_js)``."""
    if not (
        isinstance(left, Factored)
        and isinstance(right, Factored)
        and (left.flipped, left.lookup) == (right.flipped, right.lookup)
    ):
        one, other = left.dense().matrix, right.dense().matrix
        gram.addmm_(one.reshape(len(one), -1), other.reshape(len(other), -1).T)
        return
    for i, (rows, one_tile) in enumerate(left.tiles()):
        for j, (columns, other_tile) in enumerate(right.tiles()):
            if left is right and j > i:
                break
            products = _products(one_tile, other_tile)
            gram[rows, columns] += products
            if left is right and j < i:
                gram[columns, rows] += products.T


def _products(left: Factored, right: Factored) -> Tensor:
    a, b = left.a.flatten(0, 1), right.a.flatten(0, 1)
    inputs = (a == b.T if left.lookup else a @ b.T).view(*left.a.shape[:2], *right.a.shape[:2])
    if len(right.g) > len(right.a):
        inputs = inputs.index_select(2, right.sample)
    if len(left.g) > len(left.a):
        inputs = inputs.index_select(0, left.sample)
    products = (left.g.flatten(0, 1) @ right.g.flatten(0, 1).T).view(inputs.shape).mul_(inputs)
    single = left.g.shape[1] == right.g.shape[1] == 1
    return products[:, 0, :, 0] if single else products.sum(1).sum(2)
