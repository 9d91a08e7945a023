"""Metrics: what a change of the parameters costs.

A metric ``M`` is held as a factor ``W`` with ``W Wᵀ = M⁻¹``. The solver works with ``J W`` and with
steps ``z``, where ``δ = W z``, so that every metric looks Euclidean to it. The whitened metric
weighs a layer's change by the covariance ``C`` of its inputs: ``‖δ‖² = tr(δ C δᵀ)``, which is the
mean squared change of that layer's output on the old data.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from pintune._jacobian.blocks import Block, Dense, Factored
from pintune._jacobian.graph import gradients_at, survey
from pintune._jacobian.uses import Product
from pintune._model.budget import Budget
from pintune._model.feed import Feed
from pintune._progress import Progress

# Added to C, in units of its median diagonal entry. The mean would follow a few huge features.
SHRINKAGE = 0.1
# More for few inputs: this much times features per input.
SCARCITY = 0.1


class Factor(Protocol):
    """``W`` for one layer's inputs."""

    def times(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        """``vectors W``, or ``vectors Wᵀ``, along the last axis."""


@dataclass(frozen=True, eq=False)
class Full:
    matrix: Tensor

    def times(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        return vectors @ (self.matrix.T if transpose else self.matrix).to(vectors)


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


@dataclass(frozen=True)
class Metric:
    """By parameter position: its factor, and whether it is flipped. Others are Euclidean."""

    factors: Mapping[int, tuple[Factor, bool]] = field(default_factory=dict)

    def whiten(self, index: int, block: Block) -> Block:
        """``J`` to ``J W``."""
        if index not in self.factors:
            return block
        factor, flipped = self.factors[index]
        if isinstance(block, Factored) and block.flipped == flipped:
            if not block.lookup:
                return replace(block, a=factor.times(block.a))
            if isinstance(factor, Diagonal):
                return replace(block, g=block.g * factor.scales[block.a[block.sample]].to(block.g))
        return Dense(self._times(index, block.dense().matrix, transpose=False))

    def step(self, index: int, z: Tensor) -> Tensor:
        """``δ = W z``."""
        return self._times(index, z[None], transpose=True)[0] if index in self.factors else z

    def _times(self, index: int, stack: Tensor, *, transpose: bool) -> Tensor:
        factor, flipped = self.factors[index]
        if flipped:
            return factor.times(stack.mT, transpose=transpose).mT
        return factor.times(stack.flatten(2), transpose=transpose).reshape(stack.shape)


class Moments:
    """The second moment of one layer's inputs: a list of them at first, then a matrix."""

    def __init__(self, width: int, room: int) -> None:
        self.width = width
        self.room = room
        self.count = 0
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
            a = a[: max(0, max(1, fitting // 2) - self.count)]
        self._inputs.append(a)
        self.count += len(a)
        if fitting >= self.width and 2 * self.count > self.width:
            if self._sum is None:
                self._sum = a.new_zeros(self.width, self.width)
            while self._inputs:
                part = self._inputs.pop()
                self._sum.addmm_(part.T, part)

    def factor(self) -> Factor | None:
        """``None`` if the layer saw nothing but zeros."""
        if not self.count:
            return None
        if self._sum is None:
            a = torch.cat(self._inputs) / math.sqrt(self.count)
            diagonal = a.square().sum(0)
        else:
            moment = self._sum.div_(self.count)
            diagonal = moment if moment.ndim == 1 else moment.diagonal()
        if not diagonal.any() or not diagonal.isfinite().all():
            return None
        ridge = SHRINKAGE * float(diagonal[diagonal > 0].median())
        ridge += SCARCITY * min(self.width / self.count, 10) * float(diagonal.mean())
        # The ridge must also stand clear of the rounding in C.
        ridge = max(ridge, 10 * torch.finfo(diagonal.dtype).eps * float(diagonal.sum()))
        if self._sum is None:
            return _low_rank(a, ridge)
        if moment.ndim == 1:
            return Diagonal((moment + ridge).rsqrt())
        diagonal += ridge
        upper = torch.linalg.cholesky(moment, upper=True)
        return Full(torch.linalg.solve_triangular(upper, _eye(upper), upper=True))


def _eye(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


def _low_rank(a: Tensor, ridge: float) -> LowRank:
    """With ``L Lᵀ = r I + A Aᵀ``, ``W = (I − Aᵀ L⁻ᵀ (L + √r I)⁻¹ A) / √r``."""
    lower = torch.linalg.cholesky(a @ a.T + ridge * _eye(a))
    left = torch.linalg.solve_triangular(lower, a, upper=False)
    right = torch.linalg.solve_triangular(lower + math.sqrt(ridge) * _eye(a), a, upper=False)
    return LowRank(1 / math.sqrt(ridge), left, right)


def whitened(
    parameters: Sequence[Tensor],
    samples: Iterable[tuple[Feed, Tensor]],
    budget: Budget,
    progress: Progress,
) -> Metric:
    """The whitened metric, from the given rows of each feed."""
    room = budget.jacobian // max(1, sum(p.ndim > 1 for p in parameters))
    moments: dict[tuple[int, bool], Moments] = {}
    generator = torch.Generator().manual_seed(0)
    for feed, rows in samples:
        for at in feed.batches(rows, int(budget.jacobian / 4 / feed.traits.total)):
            for index, flipped, a in _layer_inputs(parameters, feed, rows[at], generator):
                shape = parameters[index].shape
                width = shape[0] if flipped else math.prod(shape[1:])
                moments.setdefault((index, flipped), Moments(width, room)).add(a)
            progress.advance(len(at))
    factors = {key: moment.factor() for key, moment in moments.items()}
    return Metric({i: (factor, flipped) for (i, flipped), factor in factors.items() if factor})


def _layer_inputs(
    parameters: Sequence[Tensor], feed: Feed, rows: Tensor, generator: torch.Generator
) -> Iterable[tuple[int, bool, Tensor]]:
    """The inputs of each weight matrix, without those that no output depends on (padding)."""
    with torch.enable_grad():
        outputs = feed.run(rows)
        total = (outputs * torch.randn(outputs.shape, generator=generator).to(outputs)).sum()
    graph = survey(outputs, parameters)
    uses = [(i, u) for i, found in graph.uses.items() for u in found if isinstance(u, Product)]
    several = [use for _, use in uses if use.inputs().shape[:2].numel() > len(rows)]
    grads = gradients_at(several, [total])
    for index, use in uses:
        a = use.inputs().detach().flatten(0, 1)
        if use.node in grads:
            a = a[use.grads(grads[use.node])[0].any(2).flatten()]
        # Neighbouring patches of an image say much the same.
        yield index, use.flipped, a[:: 1 + len(a) // (256 * len(rows))]
