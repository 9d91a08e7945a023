"""What two models answer differently."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pintune._formats.samples import Answer, Prediction, Sample
from pintune._report.traffic import Logged
from pintune._tune.holdout import Holdout

WORSE, BETTER, OTHER = "worse", "better", "changed"


@dataclass(frozen=True)
class Changed:
    sample: Sample
    wanted: Answer | None
    old: Prediction
    new: Prediction
    verdict: str


@dataclass(frozen=True)
class Confident:
    """Of the rows with right answers, those that pass a threshold: by the old model and the new."""

    threshold: float
    answered: Sequence[int]
    wrong: Sequence[int]


@dataclass(frozen=True)
class Difference:
    old: str
    new: str
    runtime: str | None
    samples: Sequence[Sample]
    changes: Sequence[Changed]
    """What got worse comes first."""
    labelled: Holdout | None
    measures: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)
    excess: str | None = None
    """How it is over the budget."""
    confident: Confident | None = None
    recall: Mapping[str, Any] = field(default_factory=dict)
    traffic: Logged = field(kw_only=True)

    @property
    def rows(self) -> int:
        return len(self.samples)
