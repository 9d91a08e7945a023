"""How a solve went."""

import enum
from dataclasses import dataclass

from torch import Tensor


class Status(str, enum.Enum):
    """How a call ended. Each member equals its name as a string."""

    SOLVED = "solved"
    CONFLICT = "conflict"  # Some pins can't hold together, given the parameters that may change.
    STALLED = "stalled"  # No solution was found, though one may exist.
    INTERRUPTED = "interrupted"

    def __str__(self) -> str:
        return self.value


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

    def __init__(self, status: Status, pins: Tensor, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.pins = pins
