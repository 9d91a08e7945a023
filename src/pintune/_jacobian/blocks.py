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

    def sparse(self, negligible: float) -> "Factored | Summed":
        """By each row's own tokens, if those are few. One whose gradient is a ``negligible`` share
        of the row's largest is left out."""
        if self.g.shape[1] == 1:
            return self
        sizes = self.g.abs().amax(2)
        busy = ~(sizes <= negligible * sizes.amax(1, keepdim=True))  # NaN must stay.
        busy[:, 0] |= ~busy.any(1)
        if 2 * int(busy.sum()) > busy.numel():
            return self
        row, token = busy.nonzero(as_tuple=True)
        g, a = self.g[row, token, None], self.a[self.sample[row], token, None]
        terms = replace(self, g=g, a=a, sample=torch.arange(len(row), device=row.device))
        return terms if len(row) == len(busy) else Summed(terms, row, len(busy))

    @property
    def tokens(self) -> int:
        """Of all rows together."""
        return self.g.shape[:2].numel()

    def cheaper_dense(self, rows: int, room: int, own: int | None = None) -> bool:
        """For a Gram matrix of ``rows``, with ``room`` bytes to build them in.

        Its tokens make ``own`` of those rows, if not one for each of its own.
        """
        size, tokens = math.prod(self.shape), self.tokens / (own or len(self.g))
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


@dataclass(frozen=True, eq=False)
class Summed:
    """Rows that differ in their number of tokens. Each is the sum of some ``terms``."""

    terms: Factored  # Of one token each.
    row: Tensor  # Of each term: ascending and without gaps.
    rows: int

    @property
    def nbytes(self) -> int:
        return self.terms.nbytes

    @property
    def tokens(self) -> int:
        return len(self.row)

    def cheaper_dense(self, rows: int, room: int) -> bool:
        return self.terms.cheaper_dense(rows, room, self.rows)

    def dense(self) -> Dense:
        parts = (self.part(slice(row, row + 1)).terms for row in range(self.rows))
        return Dense(
            torch.stack([own.apply_transpose(own.g.new_ones(len(own.g))) for own in parts])
        )

    def part(self, rows: slice) -> "Summed":
        start, stop, _ = rows.indices(self.rows)
        own = slice(*torch.searchsorted(self.row, self.row.new_tensor([start, stop])).tolist())
        return Summed(self.terms.part(own), self.row[own] - start, stop - start)

    def apply(self, step: Tensor) -> Tensor:
        return self.summed(self.terms.apply(step))

    def apply_transpose(self, weights: Tensor) -> Tensor:
        return self.terms.apply_transpose(weights[self.row])

    def summed(self, by_term: Tensor) -> Tensor:
        return by_term.new_zeros(self.rows, *by_term.shape[1:]).index_add_(0, self.row, by_term)


Block = Dense | Factored | Summed


def add_products(gram: Tensor, left: Block, right: Block) -> None:
    """Add ``left rightᵀ`` to ``gram``: ``K_ij += Σ_ts (g_it · g_js)(a_it · a_js)``."""
    if isinstance(left, Summed) and not isinstance(right, Dense):
        by_term = gram.new_zeros(left.tokens, gram.shape[1])
        add_products(by_term.T, right, left.terms)
        gram += left.summed(by_term)
        return
    if isinstance(right, Summed) and isinstance(left, Factored):
        add_products(gram.T, right, left)
        return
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
