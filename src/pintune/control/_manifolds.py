"""State spaces that are curved subsets of R^n̄."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Manifold(Protocol):
    """What ``ControlledODE(manifold=...)`` needs. All tensors have samples first."""

    @property
    def state_dim(self) -> int:
        """The number of coordinates of a point, n̄."""

    @property
    def dim(self) -> int:
        """The dimension of a tangent space."""

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """Project the vectors ``v`` orthogonally on the tangent spaces at ``x``."""

    def retract(self, x: Tensor) -> Tensor:
        """Map nearby points smoothly onto the manifold, leaving its own points where they are."""

    def chart(self, coordinates: Tensor) -> Tensor:
        """Map R^dim one-to-one into the manifold."""


@dataclass(frozen=True)
class Sphere:
    """The unit vectors of R^state_dim. Its chart is the inverse stereographic projection."""

    state_dim: int = 3

    def __post_init__(self) -> None:
        if self.state_dim < 2:
            raise ValueError(f"a sphere needs a state_dim of 2 or more, not {self.state_dim}")

    @property
    def dim(self) -> int:
        return self.state_dim - 1

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v - _dot(x, v) * x

    def retract(self, x: Tensor) -> Tensor:
        return _unit(x)

    def chart(self, coordinates: Tensor) -> Tensor:
        square = _dot(coordinates, coordinates)
        return torch.cat([2 * coordinates, 1 - square], dim=-1) / (1 + square)


@dataclass(frozen=True)
class SO3:
    """The rotations of R^3, each as its 9 entries row by row. Its chart is Cayley's transform."""

    state_dim = 9
    dim = 3

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        rotation = x.unflatten(-1, (3, 3))
        body = rotation.mT @ v.unflatten(-1, (3, 3))
        return (rotation @ (body - body.mT) / 2).flatten(-2)

    def retract(self, x: Tensor) -> Tensor:
        # Gram-Schmidt, because the derivative of an SVD is undefined at every rotation.
        first = _unit(x[..., :3])
        second = _unit(x[..., 3:6] - _dot(first, x[..., 3:6]) * first)
        return torch.cat([first, second, torch.linalg.cross(first, second)], dim=-1)

    def chart(self, coordinates: Tensor) -> Tensor:
        a, b, c = coordinates.unbind(-1)
        zero = torch.zeros_like(a)
        skew = torch.stack([zero, -c, b, c, zero, -a, -b, a, zero], dim=-1).unflatten(-1, (3, 3))
        turn = 2 * (skew + skew @ skew).flatten(-2) / (1 + _dot(coordinates, coordinates))
        return torch.eye(3, dtype=turn.dtype, device=turn.device).flatten() + turn


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _unit(x: Tensor) -> Tensor:
    return x / _dot(x, x).sqrt()
