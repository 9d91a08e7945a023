"""Lie brackets of vector fields, and the maneuver sets that they generate."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from pintune.control._checks import count
from pintune.control._fields import ControlAffine, VectorField, velocities

MAX_DEPTH = 3
MAX_FIELDS = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class _Bracket:
    first: VectorField
    second: VectorField

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return self(x[None])[0]
        x = x.contiguous()
        second, forward = _derivative(self.second, x, velocities(self.first, x))
        return forward - _derivative(self.first, x, second)[1]

    def __repr__(self) -> str:
        first, second = (getattr(g, "__name__", None) or repr(g) for g in (self.first, self.second))
        return f"[{first}, {second}]"


def lie_bracket(g1: VectorField, g2: VectorField) -> VectorField:
    """Return the field [g1, g2] = (∂g2/∂x) g1 − (∂g1/∂x) g2, by forward differentiation.

    A field maps states ``(samples, n)`` to velocities ``(samples, n)``. Flowing for a time ε along
    g1 and then along g2 ends ε²[g1, g2] away from the other order.
    """
    if not (callable(g1) and callable(g2)):
        raise ValueError("g1 and g2 must be functions g(x)")
    return _Bracket(g1, g2)


def maneuver_set(fields: Sequence[VectorField], depth: int) -> list[VectorField]:
    """Return F^k, for k = ``depth`` and F^0 = ``fields``: F^k = F^(k−1) ∪ [F^(k−1), F^(k−1)].

    [g, g] is left out, as is [h, g] once [g, h] is in. The limits are a depth of 3, where a
    bracket has up to 8 factors, and 100,000 fields.
    """
    found = list(ControlAffine(fields).fields)
    size = len(found)
    for _ in range(bracket_depth(depth)):
        size = len(found) + size * (size - 1) // 2
    if size > MAX_FIELDS:
        raise ValueError(
            f"F^{depth} of {len(found)} fields has {size:,} members, past the limit of "
            f"{MAX_FIELDS:,}: lower the depth, or use distribution, which lists none"
        )
    generators = found
    for _ in range(depth):
        found = generators + [_Bracket(g, h) for g, h in combinations(found, 2)]
    return found


def bracket_depth(depth: int) -> int:
    if count("depth", depth, 0) > MAX_DEPTH:
        raise ValueError(
            f"a bracket depth of {depth} is past the limit of {MAX_DEPTH}, which already reaches "
            f"brackets of {2**MAX_DEPTH} fields"
        )
    return depth


def _derivative(g: VectorField, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Return g(x) and (∂g/∂x)·direction."""
    pair = torch.func.jvp(lambda at: velocities(g, at), (x,), (direction.contiguous(),))
    return pair[0], pair[1]
