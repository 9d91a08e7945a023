"""Hold a model to a ledger's pins."""

from collections.abc import Sequence
from dataclasses import dataclass

from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.jobs.running import margins, predictions
from pintune._cli.jobs.subject import Subject


@dataclass(frozen=True)
class Broken:
    pin: Pin
    prediction: Prediction
    margin: float


@dataclass(frozen=True)
class Verdict:
    subject: Subject
    margins: Sequence[float]
    """One for each pin of the subject's ledger."""
    broken: Sequence[Broken]


def judge(subject: Subject) -> Verdict:
    pins = subject.ledger.pins
    found = margins(subject, pins)
    rows = [row for row, margin in enumerate(found) if margin <= 0]
    given = predictions(subject, [pins[row].sample for row in rows])
    broken = [Broken(pins[row], p, found[row]) for row, p in zip(rows, given, strict=True)]
    return Verdict(subject, found, broken)
