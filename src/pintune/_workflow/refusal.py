"""A call that could not keep the promise, and so wrote nothing."""

from collections.abc import Sequence
from typing import Any

from pintune._formats.samples import Pin
from pintune._store.pin_lines import pin_record
from pintune._tune.result import TuningError
from pintune._workflow.results import Refusal, rows_of

_LISTED = 20


def refused(
    status: str,
    why: str,
    advice: str,
    held: int,
    pins: Sequence[Pin] = (),
    *,
    lines: Sequence[object] = (),
    kind: type[TuningError] = TuningError,
    **details: Any,
) -> TuningError:
    """``held`` counts all the pins that the call had to hold, and ``pins`` are those at fault.

    ``lines`` take their place in the message.
    """
    lines = lines or pins
    shown = [f"  {line}" for line in lines[:_LISTED]]
    shown += [f"  and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    words = [*why.split("\n"), *shown, f"Nothing was written. {advice}".strip()]
    details.setdefault("_rows", rows_of(pins))
    details |= {"_lines": words, "error": "\n".join(words)}
    result = Refusal(ok=False, status=status, pins=held, broken=[*map(pin_record, pins)], **details)
    return kind(result.error, result)
