"""What a folder remembers: its pins, and the rounds that led to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pintune._formats.samples import Pin
from pintune._version import __version__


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
    confidence: float | None = None
    """What it promised of its fixes, and of the kept pins that had as much."""
    serve: Sequence[str] = field(default_factory=list)
    """The runtimes in which it checked the pins, beside PyTorch."""
    time: str = field(default_factory=_now)
    pintune: str = __version__
    removed: Sequence[Pin] = ()
    raised: Sequence[Pin] = ()
    """Older pins that it gave more confidence or another proof, as they were before."""
    earlier_options: Mapping[str, Any] | None = None
    """The ledger's options before it, if it changed them."""
    patch: Path | None = None
    exports: Mapping[str, Path] = field(default_factory=dict)
    """By runtime, what its file lost in the round, if the weights can't bring that back."""
    measures: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """What the task measured, by name: ``before`` and ``after``."""
    traffic: Mapping[str, Any] | None = None
    guides: Sequence[str] = ()
    """The ids of the inputs from a log that guided it. They can give no later bound."""


@dataclass(frozen=True)
class Ledger:
    kind: str
    """Its task's key in ``tasks.TASKS``."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """What later commands default to: column names, reading options, a confidence, runtimes."""
    pins: Sequence[Pin] = ()
    rounds: Sequence[Round] = ()

    @property
    def confidence(self) -> float | None:
        """What a further round promises, unless it is told otherwise."""
        return self.options.get("confidence")

    @property
    def serve(self) -> Sequence[str]:
        """The runtimes in which the pins hold too."""
        return self.options.get("serve", [])

    def after(
        self,
        step: Round,
        added: Sequence[Pin],
        removed: Sequence[Pin] = (),
        options: Mapping[str, Any] | None = None,
    ) -> "Ledger":
        """The ledger one round on.

        Of equal pins it keeps a stated one, and then the oldest, with the highest confidence.
        """
        number = len(self.rounds) + 1
        pins = {pin.key: pin for pin in self.pins}
        for pin in removed:
            pins.pop(pin.key, None)
        for pin in added:
            old = pins.get(pin.key)
            confidence = max(pin.confidence, old.confidence if old else 0.0)
            if old is None or (old.recorded and not pin.recorded):
                pins[pin.key] = replace(pin, round=number, confidence=confidence)
            elif confidence > old.confidence or pin.partition not in ("", old.partition):
                partition = pin.partition or old.partition
                pins[pin.key] = replace(old, confidence=confidence, partition=partition)
        staying = {key: pin for key, pin in pins.items() if pin.round < number}
        options = self.options if options is None else options
        step = replace(
            step,
            pins=len(pins),
            removed=[pin for pin in self.pins if pin.key not in staying],
            raised=[pin for pin in self.pins if staying.get(pin.key, pin) is not pin],
            earlier_options=None if options == self.options else self.options,
        )
        return Ledger(self.kind, options, list(pins.values()), [*self.rounds, step])

    @property
    def every_pin(self) -> list[Pin]:
        """With those that are kept only for ``undo``."""
        return [*self.pins, *(pin for step in self.rounds for pin in (*step.removed, *step.raised))]

    def forgetting(self, inputs: Collection[object]) -> "Ledger":
        """As if the inputs with these contents had never been pinned."""

        def others(pins: Sequence[Pin]) -> list[Pin]:
            return [pin for pin in pins if pin.sample.content not in inputs]

        def unlisted(ids: Sequence[str]) -> list[str]:
            gone = {pin.sample.id for pin in self.every_pin if pin.sample.content in inputs}
            return [key for key in ids if key not in gone]

        rounds = [
            replace(
                r, removed=others(r.removed), raised=others(r.raised), guides=unlisted(r.guides)
            )
            for r in self.rounds
        ]
        return replace(self, pins=others(self.pins), rounds=rounds)

    def before(self) -> "Ledger":
        """The ledger without its last round."""
        *earlier, last = self.rounds
        raised = {pin.key: pin for pin in last.raised}
        pins = [raised.get(pin.key, pin) for pin in self.pins if pin.round <= len(earlier)]
        options = self.options if last.earlier_options is None else last.earlier_options
        return Ledger(self.kind, options, [*pins, *last.removed], earlier)
