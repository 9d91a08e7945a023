"""What a call did, or why it failed. The command line imports this before it has need of torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pintune._solver.outcome import Iteration, Reason, Status

if TYPE_CHECKING:
    from torch import Tensor

    from pintune._pins.base import PinRef, PinSet
    from pintune._tune.patch import Patch


@dataclass(frozen=True)
class Holdout:
    """Samples that the solver never saw. This is a measurement, and promises nothing."""

    size: int
    before: float  # The share that held: accuracy, for labels.
    after: float
    negative: list[PinRef] = field(repr=False)  # Right before, wrong after.
    positive: list[PinRef] = field(repr=False)

    @property
    def negative_flips(self) -> int:
        return len(self.negative)

    @property
    def positive_flips(self) -> int:
        return len(self.positive)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """In ``skipped`` and ``replaced``, sets count within ``keep``. In ``conflicts`` they count
    through ``learn`` and then ``keep``.
    """

    status: Status
    message: str
    pins: tuple[PinSet, ...]  # All that hold now. After a failure, the kept pins that held.
    patch: Patch | None = None  # None after a failure.
    history: tuple[Iteration, ...] = ()
    holdout: Holdout | None = None
    candidate: Mapping[str, Tensor] | None = None  # The state dict that a failure rolled back.
    learned: int = 0
    kept: int = 0
    skipped: list[PinRef] = field(default_factory=list)  # They didn't hold before.
    replaced: list[PinRef] = field(default_factory=list)  # A pin to learn overrode them.
    conflicts: list[PinRef] = field(default_factory=list)  # Most at fault for a failure.
    seconds: float = 0.0
    reason: Reason | None = None  # Why it failed.

    @property
    def ok(self) -> bool:
        return self.status is Status.SOLVED

    def __repr__(self) -> str:
        return f"Result({self.status}: {self.message})"

    def summary(self) -> str:
        lines = [
            f"{self.status} in {self.seconds:.2f} s, {len(self.history)} steps: {self.message}"
        ]
        if self.skipped:
            lines.append(f"left out: {len(self.skipped):,} of the kept pins did not hold before")
        if self.replaced and self.ok:
            lines.append(f"replaced: {len(self.replaced):,} of the kept pins, by pins to learn")
        if held := self.holdout:
            lines.append(
                f"held out: {held.before:.2%} -> {held.after:.2%} of {held.size:,}; "
                f"{held.negative_flips:,} went from right to wrong, "
                f"{held.positive_flips:,} from wrong to right"
            )
        if self.ok:
            advice = "" if self.holdout else "; measure them with holdout="
            lines.append(f"Nothing is promised about inputs that aren't pinned{advice}.")
        return "\n".join(lines)


class TuningError(RuntimeError):
    """No weights were found that satisfy every pin. The model is as it was.

    ``result`` is the failed ``Result``: its ``reason``, ``conflicts`` and ``candidate`` say more.
    From the phases of ``pintune.control``, it is their ``History``.
    """

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class ConflictError(TuningError, ValueError):
    """One input has two answers that cannot both hold. That is also malformed input."""
