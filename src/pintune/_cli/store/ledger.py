"""What a folder remembers: its pins, and the rounds that led to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pintune import __version__
from pintune._cli.formats.pins import Pin


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class Round:
    """One command's change to a folder, with all that it takes to undo it."""

    command: str
    model: str
    files: Mapping[str, str]
    """The names of the files that it read, by role."""
    learned: int = 0
    skipped: int = 0
    pins: int = 0
    """How many there were afterwards."""
    new_labels: Sequence[str] = ()
    holdout: Mapping[str, Any] | None = None
    time: str = field(default_factory=_now)
    pintune: str = __version__
    removed: Sequence[Pin] = ()
    patch: Path | None = None
    measures: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """What the task measured, by name: ``before`` and ``after``."""

    @property
    def measure_keys(self) -> dict[str, Any]:
        """In version 1 and in ``--json``, every round has a perplexity, if only a null one."""
        return {"perplexity": None, **self.measures}


@dataclass(frozen=True)
class Ledger:
    kind: str
    """Its task's key in ``tasks.TASKS``."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The column names and other reading options that later commands default to."""
    pins: Sequence[Pin] = ()
    rounds: Sequence[Round] = ()

    def after(self, step: Round, added: Sequence[Pin], removed: Sequence[Pin] = ()) -> "Ledger":
        """The ledger one round on. Of equal pins it keeps a stated one, and then the oldest."""
        number = len(self.rounds) + 1
        pins = {pin.key: pin for pin in self.pins}
        for pin in removed:
            pins.pop(pin.key, None)
        for pin in added:
            old = pins.get(pin.key)
            if old is None or (old.recorded and not pin.recorded):
                pins[pin.key] = replace(pin, round=number)
        gone = [pin for pin in self.pins if pins.get(pin.key) is not pin]
        step = replace(step, pins=len(pins), removed=gone)
        return replace(self, pins=list(pins.values()), rounds=[*self.rounds, step])

    def before(self) -> "Ledger":
        """The ledger without its last round."""
        *earlier, last = self.rounds
        pins = [pin for pin in self.pins if pin.round <= len(earlier)]
        return replace(self, pins=[*pins, *last.removed], rounds=earlier)
