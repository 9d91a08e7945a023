"""What a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.store.ledger import Ledger

# Longer lists are cut, so that the page opens at once. It says where it has done so.
MOST_FIXES, MOST_ROWS = 1000, 200


@dataclass(frozen=True)
class Change:
    pin: Pin
    before: Prediction
    after: Prediction


@dataclass(frozen=True)
class Step:
    """The pins that the solver was working on, after one of its steps."""

    broken: int
    violation: float
    seconds: float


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
    steps: Sequence[Step] = ()
    seconds: float = 0.0
    notes: Sequence[str] = ()
    perplexity: Mapping[str, float] | None = None
    """A language model's, ``before`` and ``after``."""
    undone: bool = False
    """Whether the ledger's last round is older than this report."""


@dataclass(frozen=True)
class Report:
    name: str
    ledger: Ledger
    margins: Sequence[float]
    """One for each pin, measured on the saved files."""
    unit: str
    platform: str
    findings: Findings
