"""A command that could not keep the promise, and so wrote nothing."""

from collections.abc import Sequence

from pintune._cli.formats.pins import Pin
from pintune._tune.result import TuningError

_LISTED = 20


class RefusedError(TuningError):
    """``pins`` are those at fault, and ``held`` counts all that the command had to hold."""

    def __init__(self, status: str, why: str, pins: Sequence[Pin], advice: str, held: int) -> None:
        lines = [f"  {pin}" for pin in pins[:_LISTED]]
        if len(pins) > _LISTED:
            lines.append(f"  and {len(pins) - _LISTED:,} more")
        super().__init__("\n".join([why, *lines, f"Nothing was written. {advice}"]))
        self.status, self.pins, self.held = status, pins, held
