"""The solver's main loop."""

import copy
import time
from collections import deque
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._model.rows import Rows
from pintune._model.state import read, write
from pintune._pins.evaluation import Evaluation
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._solver.rescue import rescue
from pintune._solver.step import FIRST_DAMPING, Step, Trial
from pintune._solver.working import WorkingSet

MOST_STEPS = 2000
# The solver has stalled when this many steps don't shrink the shortfall by this share.
PATIENCE, PROGRESS = 20, 0.1
MOST_EXACT = 1024  # Rows of dense pins. To find out exactly which of more bind takes long.
LIVELY_GAIN = 6  # With less, a stack of sigmoids ignores its input.


class _Suspect(Stuck):
    """A stall on rows that seem to contradict. If they do, ``conflict`` is the better report."""

    def __init__(self, stall: str, conflict: Stuck, rows: Rows, merit: float) -> None:
        super().__init__(Reason.NO_PROGRESS, conflict.pins, stall)
        self.conflict, self.rows, self.merit = conflict, rows, merit


class Solver:
    """Changes the tuned parameters in place. Undoing that is up to the caller."""

    def __init__(
        self,
        working: WorkingSet,
        linearise: Lineariser,
        began: float,
        history: list[Iteration],
        rescues: int = 0,
    ) -> None:
        """It may turn to descent up to ``rescues`` times."""
        self.rescued: list[bool] = []  # Whether each descent helped.
        self._rescues = rescues
        self.working = working
        self.linearise = linearise
        self.bound, self.goals = working.bound, working.goals
        self.parameters = linearise.tape.parameters
        self.history = history
        self.damping = FIRST_DAMPING
        self._began = began
        self._looked = False
        self._sound = read(self.parameters)  # Weights at which every pin had finite outputs.

    def under(self, metric: Metric) -> "Solver":
        """One that goes on from here, and measures its steps by ``metric``."""
        solver = copy.copy(self)
        solver.linearise = replace(self.linearise, metric=metric)
        return solver

    def solve(self) -> None:
        """Return when every wanted pin has its floor of slack, or raise ``Stuck``."""
        evaluation, budget = None, self.linearise.budget
        while True:
            try:
                evaluation = self.settle(evaluation)
            except Stuck as stuck:
                evaluation = None
                stuck.__traceback__ = None  # It holds the last Jacobian.
                if self._another_way():
                    continue
                reached = read(self.parameters)
                if self._descended(stuck):
                    continue
                if isinstance(stuck, _Suspect) and budget.fitting(partial(self._contradict, stuck)):
                    stuck = stuck.conflict
                write(self.parameters, reached)  # They become the result's candidate.
                raise stuck from None
            working, self._looked = self.working, True
            if not working.search() and not working.short(working.pins).any():
                return

    def settle(self, known: Evaluation | None = None) -> Evaluation | None:
        """Gauss-Newton steps on the working pins, until they hold or the others are due a look.

        Gives the last reading, which the next call may take as ``known`` if no weight has changed.
        """
        working = self.working
        if not len(working.pins):
            return None
        evaluation = working.read(known)
        if not evaluation.slack.isfinite().all():
            # The model blew up on a pin that wasn't watched. Start again, now watching it.
            working.watch_closely(working.pins[~evaluation.slack.isfinite()])
            write(self.parameters, self._sound)
            evaluation = working.read()
        shortfalls: deque[float] = deque(maxlen=PATIENCE)
        while (short := working.short(working.pins)).any():
            self.bound.progress.stage(
                f"step {len(self.history) + 1}, watched pins that hold",
                len(short),
                int((~short).sum()),
            )
            step, trial = self.linearise.budget.fitting(partial(self._advance, evaluation))
            if trial is None:
                raise self._stuck(step)
            evaluation = trial.evaluation
            self.record(step, trial)
            shortfalls.append(
                float((self.goals.aim[working.pins] - evaluation.slack).relu().norm())
            )
            if self._exhausted() or _stalled(shortfalls):
                raise self._stuck(step)
            del step, trial  # Their memory is needed for the next.
            if not self._looked and working.worth_a_look():
                break
        return evaluation

    def _advance(self, evaluation: Evaluation) -> tuple[Step, Trial | None]:
        step = self.linearised(evaluation)
        trial, self.damping = step.take(self.damping, self.goals.floor[evaluation.pins])
        return step, trial

    def linearised(self, evaluation: Evaluation) -> Step:
        rows = self.working.rows(evaluation)
        aim = self.goals.aim[evaluation.pins[rows.sample]]
        many = self.working.dense and len(rows) > MOST_EXACT
        rough = many and not self.goals.banded[evaluation.pins].any()
        return Step(self.bound.read, self.linearise, evaluation, rows, aim, rough)

    def record(self, step: Step, trial: Trial) -> None:
        self.working.update(trial.evaluation, step.rows)
        self.log(trial.evaluation.slack, trial.weights)

    def log(self, slack: Tensor, weights: Tensor) -> None:
        self.history.append(
            Iteration(
                violation=max(0.0, -float(slack.min())),
                broken=int((slack <= 0).sum()),
                rows=len(weights),
                binding=int(weights.count_nonzero()),
                seconds=time.perf_counter() - self._began,
            )
        )

    def _exhausted(self) -> bool:
        """Out of steps, or out of room: again and again, nearly every row that fits binds."""
        full = [step.binding > 0.9 * self.working.most_rows for step in self.history[-3:]]
        unsolved = bool(self.working.short(self.working.pins).any())
        return unsolved and (len(self.history) >= MOST_STEPS or sum(full) == 3)

    def _another_way(self) -> bool:
        """Before giving up: doubt the fast Jacobian, then ask for less headroom."""
        self.damping = FIRST_DAMPING
        if self._exhausted():
            return False
        if self.working.back_off():
            return True
        tape = self.linearise.tape
        slow = len(tape.slow)
        tape.checked.clear()
        self.linearise.budget.fitting(partial(self.linearised, self.working.read()))
        if len(tape.slow) > slow:
            return True
        pins = self.working.pins
        deepest = (self.goals.least[pins] - self.working.slack[pins]).max()
        # Less headroom can't close a gap that is far wider than the headroom.
        if deepest >= 4 * self.goals.aim[pins].max() or not self.goals.relax():
            return False
        if deepest > 0:
            # Reaching for the impossible may have driven units into saturation.
            write(self.parameters, self._sound)
        return True

    def _descended(self, stuck: Stuck) -> bool:
        """It starts over from the first weights, which no wild step has saturated."""
        if stuck.reason is Reason.ROW_LIMIT or len(self.rescued) >= self._rescues:
            return False
        write(self.parameters, self._sound)
        work = partial(rescue, self.working, self.parameters)
        self.rescued.append(self.linearise.budget.fitting(work))
        if self.rescued[-1]:
            self._sound = read(self.parameters)
        return self.rescued[-1]

    def _contradict(self, stuck: _Suspect) -> bool:
        """Whether its rows do at fresh weights too. If not, dead units may be at fault."""
        goals, pins = self.goals, self.working.pins[stuck.rows.sample]
        # Relaxed aims are too small to tell from the damping. Margins that do contradict miss
        # any aim by its own size.
        aim = goals.usual[pins].where(~goals.banded[pins], goals.aim[pins])
        merit = max(stuck.merit, float((aim * ~goals.banded[pins]).min()) ** 2)
        draw = torch.Generator().manual_seed(0)
        for lively in (False, True):
            write(self.parameters, [_fresh(weights, draw, lively) for weights in self._sound])
            evaluation = self.bound.read(self.working.pins)
            if not Step(self.bound.read, self.linearise, evaluation, stuck.rows, aim).blame(merit)[
                1
            ]:
                return False
        return True

    def _stuck(self, step: Step) -> Stuck:
        pins = self.working.pins[step.rows.sample]
        short = self.working.short(pins)
        custom = ", ".join(sorted(self.linearise.tape.custom))
        hint = f" Check the derivative of the custom autograd function {custom}." if custom else ""
        if (immovable := step.dead & short).any():
            return Stuck(
                Reason.ZERO_GRADIENT,
                pins[immovable].unique(),
                "no tuned parameter moves their outputs: the gradient is zero (dead or saturated "
                f"units, detach, or no_grad in the model). Try other layers with `params=`, or, if "
                f"the model ends in a sigmoid, return its logits with forward=.{hint}",
            )
        fault, contradictory = step.blame(step.merit)
        culprits = _worst_first(pins, fault)
        size = sum(parameter.numel() for parameter in self.parameters)
        if len(step.rows) > 0.9 * self.working.most_rows:
            reason = (
                f"more rows bind than the {self.working.most_rows:,} that fit in memory. "
                "Raise `memory=`, pin fewer outputs, or widen atol."
            )
            return Stuck(Reason.ROW_LIMIT, culprits, reason)
        advice = (
            "Tune more parameters with `params=`, widen atol or lower margin, or drop some pins."
        )
        stall = f"steps stopped helping. {advice}{hint}"
        if contradictory:
            reason = f"they pull {size:,} parameters in opposite directions ({len(pins):,} rows)."
            conflict = Stuck(Reason.OPPOSED, culprits, f"{reason} {advice}{hint}")
            return _Suspect(stall, conflict, step.rows[fault >= fault.max() / 1000], step.merit)
        if step.finite:
            return Stuck(Reason.NO_PROGRESS, culprits, stall)
        return Stuck(Reason.NOT_FINITE, culprits, f"a gradient is NaN or infinite. {advice}{hint}")


def _fresh(like: Tensor, draw: torch.Generator, lively: bool) -> Tensor:
    """A random matrix. A ``lively`` one is larger, and blind to what all its inputs share."""
    if like.ndim < 2:
        return like
    rows = torch.randn(len(like), like[0].numel(), generator=draw) / like[0].numel() ** 0.5
    if lively:
        rows = LIVELY_GAIN * (rows - rows.mean(1, keepdim=True) * (rows.shape[1] > 1))
    return rows.view(like.shape).to(like)


def _stalled(shortfalls: deque[float]) -> bool:
    return len(shortfalls) == PATIENCE and min(shortfalls) > (1 - PROGRESS) * shortfalls[0]


def _worst_first(pins: Tensor, fault: Tensor) -> Tensor:
    pins, which = pins.unique(return_inverse=True)
    fault = fault.new_zeros(len(pins)).scatter_reduce_(0, which, fault, "amax")
    order = torch.argsort(fault, descending=True, stable=True)
    return pins[order[fault[order] >= fault.max() / 20]]
