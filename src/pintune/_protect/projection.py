"""Projection: the least change that brings the pins near their limit back inside it.

It acts on the weights after the optimizer's step, and linearises there afresh. So momentum, weight
decay and moving BatchNorm statistics are all constrained, whatever caused them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Tape
from pintune._model.budget import Budget
from pintune._model.rows import Rows
from pintune._pins.evaluation import Evaluation
from pintune._protect.monitor import Monitor
from pintune._solver.dual import DirectDual
from pintune._solver.step import FIRST_DAMPING, Step
from pintune._solver.working import RIVALS

# Each training step earns this much work, or that of two forward passes. What costs more waits.
ALLOWANCE = 3e8
MOST_WATCHED = 64  # Of the pins with one bound.
NEAR = 2.0  # Headrooms from the limit.
STEPS = 3
PASSES = 8  # Forward passes that a Jacobian and its trial steps come to.
DEFLECTION_DAMPING = 1e-8


@dataclass
class ProjectionState:
    """Where projection stands."""

    credit: float = 0.0
    needed: float = 0.0  # By the last projection that had to wait.
    damping: float = FIRST_DAMPING
    binding: list[int] = field(default_factory=list)  # Banded pins that rest on their bounds.


class Projection:
    def __init__(self, monitor: Monitor, budget: Budget) -> None:
        self._monitor, self._budget = monitor, budget
        work = monitor.work[monitor.held]
        self._allowance = max(ALLOWANCE, 2 * float(work.mean())) if len(work) else ALLOWANCE
        self._sees_all = float(work.sum()) <= ALLOWANCE / 8
        self._linearise: Lineariser | None = None
        self.state = ProjectionState()

    def due(self) -> Tensor:
        """Count a training step, and give the pins to look at after it."""
        monitor, state = self._monitor, self.state
        state.credit += self._allowance
        state.binding = []
        pins = monitor.held
        if not self._sees_all:
            near = monitor.slack[pins] < NEAR * monitor.goals.usual[pins]
            others = monitor.tightest(pins[near & ~monitor.banded[pins]], MOST_WATCHED)
            pins = torch.cat([pins[monitor.banded[pins]], others]).sort().values
        work = float(monitor.work[pins].sum())
        if state.credit < work + state.needed:
            return pins[:0]
        state.credit, state.needed = state.credit - work, 0.0
        return pins

    def project(self, pins: Tensor, parameters: Sequence[nn.Parameter]) -> None:
        """Look at ``pins`` on the borrowed model, and mend them."""
        monitor, state, goals = self._monitor, self.state, self._monitor.goals
        evaluation = monitor.bound.read(pins)
        monitor.note(pins, evaluation.slack)
        taken = torch.zeros(len(pins), dtype=torch.bool)
        for attempt in range(STEPS):
            if (evaluation.slack >= goals.floor[pins]).all():
                break
            taken |= evaluation.slack < goals.aim[pins] + goals.usual[pins] * ~monitor.banded[pins]
            rows = self._rows(evaluation, taken)
            work = self._work(pins[taken], len(rows)) + 2 * float(monitor.work[pins].sum())
            if not attempt and (work > state.credit or len(rows) > self._budget.rows):
                state.needed = work
                return
            if attempt and (work > state.credit + self._allowance * STEPS):
                break
            state.credit = max(0.0, state.credit - work)
            aim = goals.aim[pins[rows.sample]]
            step = Step(monitor.bound.read, self._lineariser(parameters), evaluation, rows, aim)
            trial, damping = step.take(state.damping, goals.floor[pins])
            state.damping = FIRST_DAMPING if trial is None else damping
            if trial is None:
                break
            evaluation = trial.evaluation
            monitor.note(pins, evaluation.slack)
        binding = pins[(taken | (evaluation.slack < 1.05 * goals.aim[pins])) & monitor.banded[pins]]
        if self._work(binding, int(monitor.widths[binding].sum())) <= self._allowance:
            state.binding = binding.tolist()

    def deflect(self, parameters: Sequence[nn.Parameter], grads: Sequence[Tensor]) -> None:
        """Take from ``grads`` what would move the binding pins: ``g ← Π g``.

        An optimizer such as Adam steps along ``−P g`` for some ``P`` of its own, and ``−Π P g``
        may lead uphill. ``−Π P Π g`` never does.
        """
        evaluation = self._monitor.bound.read(torch.tensor(self.state.binding))
        rows = self._rows(evaluation, torch.ones(len(evaluation.pins), dtype=torch.bool))
        jacobian = self._lineariser(parameters)(rows.on(evaluation.pins[rows.sample]))
        gram, moves = jacobian.gram(), jacobian.apply(grads).cpu().double()
        unit = float(gram.diagonal().mean())
        if not (isinstance(gram, Tensor) and 0 < unit < math.inf and moves.isfinite().all()):
            return
        dual = DirectDual(gram, torch.ones(len(rows), dtype=torch.long))
        weights = dual.solve(moves, moves, DEFLECTION_DAMPING * unit).weights
        for grad, part in zip(grads, jacobian.apply_transpose(weights), strict=True):
            grad.sub_(part.to(grad))

    def _rows(self, evaluation: Evaluation, taken: Tensor) -> Rows:
        goals, pins = self._monitor.goals, evaluation.pins
        below = (goals.aim[pins] + goals.usual[pins]).where(~self._monitor.banded[pins], math.inf)
        return evaluation.rows(below.where(taken, -math.inf), torch.full(pins.shape, RIVALS))

    def _work(self, pins: Tensor, rows: int) -> float:
        """Passes through the model, the Gram matrix, and a few factorisations of it."""
        return PASSES * float(self._monitor.work[pins].sum()) + 300 * rows**2 + rows**3

    def _lineariser(self, parameters: Sequence[nn.Parameter]) -> Lineariser:
        known = self._linearise
        if known is None or list(map(id, known.tape.parameters)) != list(map(id, parameters)):
            tape = Tape.of(parameters, close=bool(self._monitor.banded.any()))
            # Not whitened: that metric would mend the pins alone, and leave their neighbours.
            known = Lineariser(self._monitor.bound.evaluators, tape, Metric(), self._budget)
        self._linearise = known
        return known
