"""The dual problem of ``dual.py`` for many rows, by conjugate gradients.

A short run of them on the active rows gives a direction. The step along it is cut where a weight
would change its sign, and is halved until the cost falls. The solution is rough, as the real model
corrects the step anyway.
"""

import torch
from torch import Tensor

from pintune._jacobian.operator import GramOperator
from pintune._solver.dual import Solution

FORCING = 0.1  # A solve ends at this share of the residual that it began with,
MOST_PRODUCTS = 60  # or after this many products with K.
RUN = 12  # Products between two choices of the active rows, unless they can't change.
BLOCK_RIDGE = 1e-3


class IterativeDual:
    def __init__(self, gram: GramOperator) -> None:
        self._gram = gram
        zeros = torch.zeros(len(gram.diagonal()), dtype=torch.float64)
        self._last = Solution(zeros, zeros)
        self._products = 0

    def solve(self, low: Tensor, high: Tensor, damping: float) -> Solution:
        point, equal, self._products, enough = self._last, low >= high, 0, None
        while self._products < MOST_PRODUCTS:
            weights, moves = point
            outside = (moves.clamp(low, high) - moves).sign()
            side = torch.where(equal, 1, weights.sign().where(weights != 0, outside))
            bounds = torch.where(side > 0, low, high)
            residual = (bounds - moves - damping * weights).where(side != 0, 0)
            enough = FORCING * float(residual.norm()) if enough is None else enough
            if residual.norm() <= enough:
                break
            run = MOST_PRODUCTS if equal.double().mean() > 0.9 else RUN
            direction = self._direction(side != 0, residual, damping, 0.9 * enough, run)
            better = self._along(point, direction, side * ~equal, low, high, damping)
            if better is None:
                break
            point = better
        self._last = point
        return point

    def _times(self, weights: Tensor) -> Tensor:
        self._products += 1
        return self._gram.times(weights)

    def _direction(
        self, active: Tensor, residual: Tensor, damping: float, enough: float, most: int
    ) -> Solution:
        precondition = self._gram.block_inverse(active, damping, BLOCK_RIDGE)
        weights, moves, search = (torch.zeros_like(residual) for _ in range(3))
        before = 1.0
        for _ in range(most):
            scaled = precondition(residual)
            size = float(residual @ scaled)
            search, before = scaled + size / before * search, size
            moved = self._times(search)
            image = (moved + damping * search) * active
            if not (curvature := float(search @ image)) > 0:
                break
            share = size / curvature
            weights, moves = weights + share * search, moves + share * moved
            residual = residual - share * image
            if residual.norm() <= enough:
                break
        return Solution(weights, moves)

    def _along(
        self,
        start: Solution,
        direction: Solution,
        signs: Tensor,
        low: Tensor,
        high: Tensor,
        damping: float,
    ) -> Solution | None:
        def cost(point: Solution) -> float:
            bounds = torch.where(point.weights > 0, low, high).where(point.weights != 0, 0)
            return float(point.weights @ ((point.moves + damping * point.weights) / 2 - bounds))

        for share in (0.5**halvings for halvings in range(10)):
            weights = start.weights + share * direction.weights
            point = Solution(weights, start.moves + share * direction.moves)
            if (wrong := weights * signs < 0).any():
                point = Solution(weights * ~wrong, point.moves - self._times(weights * wrong))
            if cost(point) < cost(start):
                return point
        return None
