"""How a solve went. The command line imports this before it has need of torch."""

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class _Word(str, enum.Enum):
    def __str__(self) -> str:
        return self.value


class Status(_Word):
    """How a call ended. Each member equals its name as a string."""

    SOLVED = "solved"
    CONFLICT = "conflict"  # Some pins can't hold together, given the parameters that may change.
    STALLED = "stalled"  # No solution was found, though one may exist.
    INTERRUPTED = "interrupted"
    OVER_BUDGET = "over_budget"  # The pins held, but the held-out set suffered too much.


class Reason(_Word):
    """Why a call failed. Each member equals its name as a string, and more may be added."""

    TWO_ANSWERS = "two_answers"  # For one input.
    CYCLE = "cycle"  # Of rankings.
    OPPOSED = "opposed"  # Pins pull the tuned parameters in opposite directions.
    ZERO_GRADIENT = "zero_gradient"
    NOT_FINITE = "not_finite"  # A gradient is NaN or infinite.
    NO_PROGRESS = "no_progress"
    ROW_LIMIT = "row_limit"  # More rows bind than fit in memory.
    NOT_CONFIRMED = "not_confirmed"  # They hold for the solver, but not in a runtime.
    DIVERGED = "diverged"  # Training did.
    PROCESS_LOST = "process_lost"
    EXCEPTION = "exception"  # In the user's loop of training.
    OVER_BUDGET = "over_budget"

    @property
    def status(self) -> Status:
        if self in (Reason.TWO_ANSWERS, Reason.CYCLE, Reason.OPPOSED):
            return Status.CONFLICT
        if self is Reason.OVER_BUDGET:
            return Status.OVER_BUDGET
        stopped = self in (Reason.PROCESS_LOST, Reason.EXCEPTION)
        return Status.INTERRUPTED if stopped else Status.STALLED


@dataclass(frozen=True)
class Iteration:
    """The state after one step of the solver."""

    violation: float  # By how much the worst working pin misses; 0 when they all hold.
    broken: int  # Working pins that don't hold.
    rows: int  # Rows that were linearised.
    binding: int  # Rows that shaped the step.
    seconds: float  # Since the call began.


class Stuck(Exception):
    """The solver gives up. ``pins`` are those most at fault, worst first."""

    def __init__(self, reason: Reason, pins: "Tensor", message: str) -> None:
        super().__init__(message)
        self.reason, self.pins = reason, pins
