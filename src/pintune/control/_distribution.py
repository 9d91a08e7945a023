"""The directions in which a system's fields and their brackets can move a tuple of points.

F^0 has a field for every constant control, so its brackets cannot be listed. But every member of
F^k is one of a few patterns, such as [[·, ·], ·], with a control in each place. Drawing those
controls at random until the span stops growing finds D^k, with probability 1 if f is analytic in
the control. Otherwise the result is a subspace of D^k.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from pintune.control._brackets import bracket_depth, lie_bracket
from pintune.control._checks import Array, first, first_twin, tensor
from pintune.control._controls import by_step, get_control
from pintune.control._fields import ControlAffine, VectorField
from pintune.control._flow import map_rows, pull_back
from pintune.control._linearization import dimension
from pintune.control._samples import initial_states
from pintune.control._subspaces import rank_tolerance
from pintune.control._system import ControlledODE

System = ControlledODE | ControlAffine | Sequence[VectorField]
Pattern = tuple  # () is a field of F^0, and (a, b) is the bracket of two patterns.

MAX_COORDINATES = 2048
FIRST_DRAW = 16
LARGEST_DRAW = 512


def distribution(system: System, x: Array, depth: int = 2, *, rtol: float | None = None) -> Tensor:
    """Return an orthonormal basis of D^k = span{g(x) : g ∈ F^k}, as ``(rank, q, n̄)``.

    Args:
        system: a ``ControlledODE``, whose F^0 is {f(u, ·)} over all constant controls; a
            ``ControlAffine``; or a list of fields.
        x: one point ``(n,)``, or q distinct points ``(q, n)`` for the q-folded system, in which
            one control moves them all. For a ``ControlledODE`` they are inputs, to be embedded.
            The limit is 2,048 for q·n̄.
        depth: k, at most 3.
        rtol: the share of the largest singular value below which one counts as zero.
    """
    *_, basis = Ensemble(system, x, rtol).distributions(depth)
    return basis


def distribution_ranks(
    system: System, x: Array, depth: int = 2, *, rtol: float | None = None
) -> tuple[int, ...]:
    """Return the ranks of D^0, …, D^depth. The arguments are those of ``distribution``."""
    return tuple(len(basis) for basis in Ensemble(system, x, rtol).distributions(depth))


def is_bracket_generating(
    system: System, x: Array, depth: int = 2, *, rtol: float | None = None
) -> bool:
    """Say whether D^depth is the whole tangent space at ``x``; see ``distribution``.

    For a ``ControlledODE`` that is the tangent space of the state space, not just of the embedded
    inputs. True is numerical evidence at these points. False may turn true at a greater depth.
    """
    ensemble = Ensemble(system, x, rtol)
    *_, basis = ensemble.distributions(depth)
    return len(basis) >= ensemble.dimension


class Ensemble:
    """A system at q distinct points."""

    def __init__(self, system: System, x: Array, rtol: float | None) -> None:
        points = torch.atleast_2d(tensor("x", x))
        self.model = system if isinstance(system, ControlledODE) else _as_model(system, points)
        self.states = initial_states(self.model, points)
        self.dimension = len(self.states) * dimension(self.model)
        self.rtol = rank_tolerance(self.states, rtol)
        twins = first_twin(self.states)
        if (row := first(twins != torch.arange(len(twins)).to(twins))) is not None:
            raise ValueError(
                f"rows {int(twins[row])} and {row} are the same point, and no control can move "
                "them apart: the points of an ensemble must be distinct"
            )
        self._size = len(get_control(self.model)) // self.model.steps
        self._random = torch.Generator().manual_seed(0)

    def distributions(self, depth: int) -> Iterator[Tensor]:
        """Yield bases of D^0, …, D^depth."""
        bracket_depth(depth)
        if self.states.numel() > MAX_COORDINATES:
            raise ValueError(
                f"the q-folded state has {self.states.numel():,} coordinates, past the limit of "
                f"{MAX_COORDINATES:,} for a rank test: pass fewer points"
            )
        rate = self._rate()
        # Orthogonal rows that keep their singular values, so that one threshold serves throughout.
        span = self.states.new_zeros(0, self.states.numel())
        patterns: list[Pattern] = [()]
        done: set[Pattern] = set()
        for _ in range(depth + 1):
            for pattern in patterns:
                if pattern not in done:
                    span = self._saturate(span, pattern, rate)
            done = set(patterns)
            yield (span / span.norm(dim=1, keepdim=True)).unflatten(1, self.states.shape)
            patterns = [(), *combinations_with_replacement(patterns, 2)]

    @torch.no_grad()
    def is_reversible(self) -> bool:
        """Test that with each field the family has its negative, so that it has no drift."""
        for u in by_step(self.model, self._draw(FIRST_DRAW)):
            there = self.model._velocity(u, self.states)
            back = self.model._velocity(self.model.field.reverse(u), self.states)
            if (there + back).norm() > self.rtol * there.norm():
                return False
        return True

    @torch.no_grad()
    def _saturate(self, span: Tensor, pattern: Pattern, rate: float) -> Tensor:
        factors = _factors(pattern)
        draws = FIRST_DRAW
        while len(span) < self.dimension:
            controls = self._draw(draws * factors).unflatten(0, (draws, factors))
            (vectors,) = map_rows(
                lambda u, at: (self._field(pattern, iter(u), rate)(at),),
                controls,
                self.states.repeat(draws, 1, 1),
            )
            self._require_finite(vectors.transpose(0, 1))
            _, values, rows = torch.linalg.svd(
                torch.cat([span, vectors.flatten(1)]), full_matrices=False
            )
            before = len(span)
            span = (values[:, None] * rows)[values > self.rtol * values[0]][: self.dimension]
            if len(span) - before < draws // 2:
                break
            draws = min(2 * draws, LARGEST_DRAW)
        return span

    def _field(self, pattern: Pattern, controls: Iterator[Tensor], rate: float) -> VectorField:
        if pattern:
            return lie_bracket(*(self._field(part, controls, rate) for part in pattern))
        (u,) = by_step(self.model, next(controls))
        return lambda x: self.model._velocity(u, x) / rate

    @torch.no_grad()
    def _rate(self) -> float:
        """Return how fast the fields act. Dividing by it puts all brackets on one scale."""
        rows = torch.eye(self.model.state_dim).to(self.states).expand(len(self.states), -1, -1)
        rates = []
        for u in by_step(self.model, self._draw(4)):
            velocity = self.model._velocity(u, self.states)
            slope = pull_back(self.model._velocity, u, self.states, rows)[0]
            self._require_finite(torch.cat([velocity[:, None], slope], dim=1))
            speed = velocity.norm(dim=1) / (1 + self.states.norm(dim=1))
            rates += [float(speed.max()), float(slope.norm(dim=2).max())]
        return max(rates) or 1.0

    def _draw(self, count: int) -> Tensor:
        """Draw constant controls of sizes from 0.3 to 5, as any one size may saturate the field."""
        values = torch.randn(count, self._size, generator=self._random, dtype=torch.float64)
        sizes = 0.3 * torch.exp(math.log(16) * torch.rand(count, 1, generator=self._random))
        return (sizes * values).to(self.states)

    @staticmethod
    def _require_finite(by_point: Tensor) -> None:
        if (row := first(~by_point.isfinite().flatten(1).all(1))) is not None:
            raise ValueError(f"a field or one of its derivatives is not finite at row {row} of x")


def _factors(pattern: Pattern) -> int:
    return sum(map(_factors, pattern)) if pattern else 1


def _as_model(fields: ControlAffine | Sequence[VectorField], points: Tensor) -> ControlledODE:
    field = fields if isinstance(fields, ControlAffine) else ControlAffine(fields)
    n = points.shape[-1]
    with torch.random.fork_rng(devices=[]):
        model = ControlledODE(n, n, state_dim=n, steps=1, field=field)
    return model.to(points.device, points.dtype if points.is_floating_point() else torch.float64)
