"""A command that could not keep the promise, and so wrote nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from pintune._cli.formats.pins import Pin
from pintune._tune.result import TuningError

_LISTED = 20


class RefusedError(TuningError):
    """``pins`` are those at fault, and ``held`` counts all that the command had to hold.

    ``lines`` take the place of the pins in the message, and ``details`` are for ``--json``.
    """

    def __init__(
        self,
        status: str,
        why: str,
        pins: Sequence[Pin],
        advice: str,
        held: int,
        *,
        lines: Sequence[object] = (),
        details: Mapping[str, Any] | None = None,
    ) -> None:
        lines = lines or pins
        shown = [f"  {line}" for line in lines[:_LISTED]]
        if len(lines) > _LISTED:
            shown.append(f"  and {len(lines) - _LISTED:,} more")
        super().__init__("\n".join([why, *shown, f"Nothing was written. {advice}"]))
        self.status, self.pins, self.held, self.details = status, pins, held, details or {}
