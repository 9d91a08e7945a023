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
from pintune._pins.reading import Reading
from pintune._protect.watch import Watch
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
class Account:
    """Where projection stands."""

    credit: float = 0.0
    needed: float = 0.0  # By the last projection that had to wait.
    damping: float = FIRST_DAMPING
    binding: list[int] = field(default_factory=list)  # Banded pins that rest on their bounds.


class Projection:
    def __init__(self, watch: Watch, budget: Budget) -> None:
        self._watch, self._budget = watch, budget
        work = watch.work[watch.held]
        self._allowance = max(ALLOWANCE, 2 * float(work.mean())) if len(work) else ALLOWANCE
        self._sees_all = float(work.sum()) <= ALLOWANCE / 8
        self._linearise: Lineariser | None = None
        self.account = Account()

    def due(self) -> Tensor:
        """Count a training step, and give the pins to look at after it."""
        watch, account = self._watch, self.account
        account.credit += self._allowance
        account.binding = []
        pins = watch.held
        if not self._sees_all:
            near = watch.slack[pins] < NEAR * watch.goals.usual[pins]
            others = watch.tightest(pins[near & ~watch.banded[pins]], MOST_WATCHED)
            pins = torch.cat([pins[watch.banded[pins]], others]).sort().values
        work = float(watch.work[pins].sum())
        if account.credit < work + account.needed:
            return pins[:0]
        account.credit, account.needed = account.credit - work, 0.0
        return pins

    def project(self, pins: Tensor, parameters: Sequence[nn.Parameter]) -> None:
        """Look at ``pins`` on the borrowed model, and mend them."""
        watch, account, goals = self._watch, self.account, self._watch.goals
        reading = watch.bound.read(pins)
        watch.note(pins, reading.slack)
        taken = torch.zeros(len(pins), dtype=torch.bool)
        for attempt in range(STEPS):
            if (reading.slack >= goals.floor[pins]).all():
                break
            taken |= reading.slack < goals.aim[pins] + goals.usual[pins] * ~watch.banded[pins]
            rows = self._rows(reading, taken)
            work = self._work(pins[taken], len(rows)) + 2 * float(watch.work[pins].sum())
            if not attempt and (work > account.credit or len(rows) > self._budget.rows):
                account.needed = work
                return
            if attempt and (work > account.credit + self._allowance * STEPS):
                break
            account.credit = max(0.0, account.credit - work)
            aim = goals.aim[pins[rows.sample]]
            step = Step(watch.bound.read, self._lineariser(parameters), reading, rows, aim)
            trial, damping = step.take(account.damping, goals.floor[pins])
            account.damping = FIRST_DAMPING if trial is None else damping
            if trial is None:
                break
            reading = trial.reading
            watch.note(pins, reading.slack)
        binding = pins[(taken | (reading.slack < 1.05 * goals.aim[pins])) & watch.banded[pins]]
        if self._work(binding, int(watch.widths[binding].sum())) <= self._allowance:
            account.binding = binding.tolist()

    def deflect(self, parameters: Sequence[nn.Parameter], grads: Sequence[Tensor]) -> None:
        """Take from ``grads`` what would move the binding pins: ``g ← Π g``.

        An optimizer such as Adam steps along ``−P g`` for some ``P`` of its own, and ``−Π P g``
        may lead uphill. ``−Π P Π g`` never does.
        """
        reading = self._watch.bound.read(torch.tensor(self.account.binding))
        rows = self._rows(reading, torch.ones(len(reading.pins), dtype=torch.bool))
        jacobian = self._lineariser(parameters)(rows.on(reading.pins[rows.sample]))
        gram, moves = jacobian.gram(), jacobian.apply(grads).cpu().double()
        unit = float(gram.diagonal().mean())
        if not (isinstance(gram, Tensor) and 0 < unit < math.inf and moves.isfinite().all()):
            return
        dual = DirectDual(gram, torch.ones(len(rows), dtype=torch.long))
        weights = dual.solve(moves, moves, DEFLECTION_DAMPING * unit).weights
        for grad, part in zip(grads, jacobian.apply_transpose(weights), strict=True):
            grad.sub_(part.to(grad))

    def _rows(self, reading: Reading, taken: Tensor) -> Rows:
        goals, pins = self._watch.goals, reading.pins
        below = (goals.aim[pins] + goals.usual[pins]).where(~self._watch.banded[pins], math.inf)
        return reading.rows(below.where(taken, -math.inf), torch.full(pins.shape, RIVALS))

    def _work(self, pins: Tensor, rows: int) -> float:
        """Passes through the model, the Gram matrix, and a few factorisations of it."""
        return PASSES * float(self._watch.work[pins].sum()) + 300 * rows**2 + rows**3

    def _lineariser(self, parameters: Sequence[nn.Parameter]) -> Lineariser:
        known = self._linearise
        if known is None or list(map(id, known.tape.parameters)) != list(map(id, parameters)):
            tape = Tape.of(parameters, close=bool(self._watch.banded.any()))
            # Not whitened: that metric would mend the pins alone, and leave their neighbours.
            known = Lineariser(self._watch.bound.evaluators, tape, Metric(), self._budget)
        self._linearise = known
        return known
