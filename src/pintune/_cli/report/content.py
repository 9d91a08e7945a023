"""What a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.store.ledger import Ledger
from pintune._cli.tasks.base import Task
from pintune._solver.outcome import Iteration

# Longer lists are cut, so that the page opens at once. It says where it has done so.
MOST_FIXES, MOST_ROWS = 1000, 200


@dataclass(frozen=True)
class Change:
    pin: Pin
    before: Prediction
    after: Prediction


@dataclass(frozen=True)
class Findings:
    """What a command saw that the ledger does not keep."""

    fixes: Sequence[Change] = ()
    negative: Sequence[Change] = ()
    positive: Sequence[Change] = ()
    skipped: Sequence[Pin] = ()
    replaced: Sequence[Pin] = ()
    released: Sequence[Pin] = ()
    wrong: int = 0
    """How many of the fixes the model got wrong at first."""
    steps: Sequence[Iteration] = ()
    seconds: float = 0.0
    notes: Sequence[str] = ()
    titles: Mapping[str, str] = field(default_factory=dict)
    """Of the round's measures."""
    undone: bool = False
    """Whether the ledger's last round is older than this report."""


@dataclass(frozen=True)
class Report:
    name: str
    ledger: Ledger
    margins: Sequence[float]
    """One for each pin, measured on the saved files."""
    task: Task
    findings: Findings
