"""What a command saw that the ledger does not keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from pintune._formats.samples import Pin, Prediction
from pintune._report.regions import Picture
from pintune._report.traffic import Logged, Review
from pintune._runtimes.proof import Proof
from pintune._solver.outcome import Iteration
from pintune._tune.holdout import Estimate, SideEffects, VariationScore

Change = tuple[Pin, Prediction, Prediction]
"""What the model said before, and after."""


@dataclass(frozen=True)
class Spread:
    """The probabilities that the model gave some rows' answers."""

    before: Sequence[float]
    after: Sequence[float]

    @property
    def medians(self) -> tuple[float, float]:
        return median(self.before), median(self.after)

    def shares_from(self, threshold: float) -> tuple[float, float]:
        before, after = (sum(p >= threshold for p in own) for own in (self.before, self.after))
        return before / len(self.before), after / len(self.after)


@dataclass(frozen=True)
class Findings:
    fixes: Sequence[Change] = ()
    negative: Sequence[Change] = ()
    positive: Sequence[Change] = ()
    unsure: Sequence[Change] = ()
    """Held-out rows that are still right, but fell below the threshold."""
    skipped: Sequence[Pin] = ()
    replaced: Sequence[Pin] = ()
    wrong: int = 0
    """How many of the fixes did not hold at first."""
    steps: Sequence[Iteration] = ()
    seconds: float = 0.0
    notes: Sequence[str] = ()
    titles: Mapping[str, str] = field(default_factory=dict)
    """Of the round's measures."""
    undone: bool = False
    """Whether the ledger's last round is older than this report."""
    warning: str | None = None
    estimate: Estimate | None = None
    variations: VariationScore | None = None
    side_effects: SideEffects | None = None
    traffic: Logged | None = None
    review: Review | None = None
    reviewed: int = 0
    """How many rows of a review were pinned."""
    recall: Mapping[str, Any] = field(default_factory=dict)
    spreads: Mapping[str, Spread] = field(default_factory=dict)
    """For ``fixes``, ``pins`` and ``holdout``, where there are any."""
    proofs: Sequence[tuple[Pin, Proof]] = ()
    records: Sequence[Mapping[str, Any]] = ()
    """The same, for a result."""
    pictures: Mapping[object, Picture] = field(default_factory=dict)
    """Of some regions, by their keys."""
    calls: Sequence[str] = ()
    """Those that the pins were checked for."""
    promises: str = ""
    """A clause on the pins that have a confidence."""
    served_holdout: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By runtime, the scores of the old model and the new one there."""
