"""The paper's three phases: learn, shrink and refine.

Every step is δu = −α·proj_K ∇J, with L rebuilt at the current control and no correction of the
second-order drift. The choice of α and the stopping rules are reconstructed: α minimises the
linearised cost, is cut so that ‖δu‖ in L² is at most ``step_size``, and is halved until the
real cost falls: the row's own in phase 1, and also the sum over all rows in phase 3.
"""

from typing import NoReturn

import torch
from torch import Tensor

from pintune._progress import Progress
from pintune._tune.result import TuningError
from pintune.control._checks import Array, count, first_twin, positive
from pintune.control._controls import l2_norm
from pintune.control._history import History, Run
from pintune.control._reach import require_controllable, require_room
from pintune.control._subspaces import onto_kernel
from pintune.control._system import ControlledODE

ATOL = 1e-2
STEP_SIZE = 0.02
MAX_STEPS = 1000
SHRINK_STEPS = 100
ROUNDS = 200
HALVINGS = 20
# Phase 2 is done when this share of the control, or less, lies in the kernel.
STATIONARY = 1e-2


@torch.no_grad()
def learn(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    held: int = 0,
    atol: float = ATOL,
    step_size: float = STEP_SIZE,
    max_steps: int = MAX_STEPS,
    strict: bool = True,
    progress: bool | None = None,
) -> History:
    """Phase 1: learn the rows after the first ``held``, one by one, each holding all before it.

    A row is learnt when its error is at most ``atol``. Holding is first order only, so earlier
    rows drift, by an amount proportional to ``step_size``; ``refine`` brings them back.

    Args:
        model: the system, whose control is changed in place.
        x: the inputs, ``(samples, n_in)``, old ones first.
        y: the targets, ``(samples, n_out)``.
        held: how many rows at the top the control has memorized already.
        atol: the error ‖Cφ_T − yⁱ‖ at which a row counts as learnt.
        step_size: the largest L² norm of one step.
        max_steps: the most steps spent on one row.
        strict: whether a row that stays unlearnt raises ``TuningError`` and leaves the model as it
            was. Otherwise the run goes on, and the history is marked as not converged.
        progress: whether to show a bar. By default, only on a terminal.
    """
    phases = _Phases(model, x, y, atol, step_size)
    with Progress(progress) as bar:
        return phases.commit(phases.learn(held, count("max_steps", max_steps), strict, bar))


@torch.no_grad()
def shrink(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    step_size: float = STEP_SIZE,
    max_steps: int = SHRINK_STEPS,
) -> History:
    """Phase 2: step along the gradient of ∫‖u‖² dt, projected on K(u, X).

    The control gets smaller and the end-points stay, to first order; ``y`` serves only to record
    their errors. It ends after ``max_steps``, or converges when at most 1% of u lies in K.
    """
    phases = _Phases(model, x, y, ATOL, step_size)
    return phases.commit(phases.shrink(count("max_steps", max_steps)))


@torch.no_grad()
def refine(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    atol: float = ATOL,
    step_size: float = STEP_SIZE,
    rounds: int = ROUNDS,
    strict: bool = True,
    progress: bool | None = None,
) -> History:
    """Phase 3: in each of P = ``rounds`` rounds, step once for each row, holding all the others.

    Rows within ``atol`` are passed over, and the run converges when all are. If the rounds run
    out first, ``strict`` raises ``TuningError`` and leaves the model as it was.
    """
    phases = _Phases(model, x, y, atol, step_size)
    with Progress(progress) as bar:
        return phases.commit(phases.refine(count("rounds", rounds), strict, bar))


@torch.no_grad()
def three_phases(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    held: int = 0,
    atol: float = ATOL,
    step_size: float = STEP_SIZE,
    max_steps: int = MAX_STEPS,
    shrink_steps: int = SHRINK_STEPS,
    rounds: int = ROUNDS,
    strict: bool = True,
    progress: bool | None = None,
) -> History:
    """Run ``learn``, ``shrink`` and ``refine`` in turn, with one history.

    It converges if every row ends within ``atol``. If not, ``strict`` raises ``TuningError`` and
    leaves the model as it was before the first phase.
    """
    shrink_steps, rounds = count("shrink_steps", shrink_steps, 0), count("rounds", rounds)
    phases = _Phases(model, x, y, atol, step_size)
    with Progress(progress) as bar:
        phases.learn(held, count("max_steps", max_steps), strict=False, bar=bar)
        phases.shrink(shrink_steps)
        return phases.commit(phases.refine(rounds, strict, bar))


class _Phases(Run):
    def __init__(
        self, model: ControlledODE, x: Array, y: Array, atol: float, step_size: float
    ) -> None:
        super().__init__(model, x, y)
        self.atol, self.step_size = positive("atol", atol), positive("step_size", step_size)
        # A repeated sample must not be held against itself, so only its first copy takes part.
        self.rows = first_twin(self.flow.states[0]).unique()
        self.lengths: dict[int, float] = {}

    def learn(self, held: int, max_steps: int, strict: bool, bar: Progress) -> bool:
        new = self.rows[self.rows >= count("held", held, 0, len(self.targets))].tolist()
        for row in new:
            require_controllable(self, row, self.atol)
        converged = True
        bar.stage("phase 1, samples", len(new))
        for row in new:
            earlier = self.rows[self.rows < row]
            if self.errors[row] > self.atol:
                require_room(self, row, earlier, self.atol)
            for _ in range(max_steps):
                if self.errors[row] <= self.atol or not self._descend("learn", row, earlier):
                    break
            if self.errors[row] > self.atol:
                converged = False
                if strict:
                    self._fail("phase 1", row, "max_steps")
            bar.advance(1)
        return converged

    def shrink(self, max_steps: int) -> bool:
        for _ in range(max_steps):
            u = self.flow.u
            direction = onto_kernel(self.flow.operator[self.rows].flatten(0, 1), u)
            if direction.norm() <= STATIONARY * u.norm():
                return True
            # Half of the way to the minimum: the kernel turns as u moves, and a whole step can
            # land on the far side for ever.
            rate = min(0.5, self.step_size / l2_norm(self.model, direction))
            self.accept("shrink", self.flow.under(u - rate * direction).require_finite())
        return False

    def refine(self, rounds: int, strict: bool, bar: Progress) -> bool:
        bar.stage("phase 3, rounds", rounds)
        for turn in range(rounds):
            moved = False
            for row in self.rows.tolist():
                if self.errors[row] > self.atol:
                    others = self.rows[self.rows != row]
                    if turn == 0:
                        require_room(self, row, others, self.atol)
                    moved |= self._descend("refine", row, others)
            if not moved:
                break
            bar.advance(1)
        converged = bool(self.errors.max() <= self.atol)
        if strict and not converged:
            self._fail("phase 3", int(self.errors.argmax()), "rounds")
        return converged

    def _descend(self, phase: str, row: int, held: Tensor) -> bool:
        """Take one projected gradient step on a row's cost. Return whether any step lowered it."""
        flow = self.flow
        operator = flow.operator[row]
        gradient = (flow.endpoints[row] - self.targets[row]) @ operator
        direction = onto_kernel(flow.operator[held].flatten(0, 1), gradient)
        curvature = float((operator @ direction).square().sum())
        if curvature == 0:
            return False
        best = float(direction.square().sum()) / curvature
        size = l2_norm(self.model, direction)
        # A row whose last step had to be short would only fail again at the full length.
        length = min(best * size, self.step_size, 2 * self.lengths.get(row, self.step_size))
        for _ in range(HALVINGS):
            trial = flow.under(flow.u - length / size * direction)
            if trial.finite and self._improves(phase, row, self.errors_of(trial)):
                self.accept(phase, trial)
                if length < best * size:
                    self.lengths[row] = length
                return True
            length /= 2
        return False

    def _improves(self, phase: str, row: int, errors: Tensor) -> bool:
        # Where L is ill-conditioned a step gains little for its row and still makes the others
        # drift. Phase 3 repeats such steps without end, and would diverge if it took them.
        if phase == "refine" and errors.norm() >= self.errors.norm():
            return False
        return bool(errors[row] < self.errors[row])

    def _fail(self, phase: str, row: int, budget: str) -> NoReturn:
        raise TuningError(
            f"{phase} left row {row} with an error of {self.errors[row]:.2g}, above "
            f"atol={self.atol:g}. The model is unchanged. Raise {budget}, change step_size, or "
            "pass strict=False to keep what was reached",
            self.history(converged=False),
        )
