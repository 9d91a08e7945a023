"""What a call did, or why it failed. The command line imports this before it has need of torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pintune._runtimes.names import not_promised
from pintune._runtimes.proof import Proof
from pintune._solver.outcome import Iteration, Reason, Status
from pintune._tune.changes import Traffic
from pintune._tune.holdout import Estimate, Holdout, Perplexity, SideEffects, VariationScore

if TYPE_CHECKING:
    from torch import Tensor

    from pintune._pins.base import PinRef, PinSet
    from pintune._tune.patch import Patch


@dataclass(frozen=True, eq=False)
class Confidence:
    """The probability of each sample's answer, through all sets. NaN where there is none."""

    before: Tensor
    after: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """From ``tune`` and ``protect``. A pin is named by its ``(set, row)``."""

    status: Status
    """``solved``, ``conflict``, ``stalled``, ``over_budget`` or ``interrupted``."""
    message: str
    """The outcome in words."""
    pins: tuple[PinSet, ...]
    """All that hold now: the next round's ``keep``. After a failure, the kept pins that held."""
    patch: Patch | None = None
    """The change, unless the call failed."""
    history: tuple[Iteration, ...] = ()
    """For each step: its ``violation``, ``broken``, ``rows``, ``binding`` and ``seconds``."""
    holdout: Holdout | None = None
    """The scores on the held-out pins."""
    candidate: Mapping[str, Tensor] | None = None
    """The state dict that a failure rolled back. Its untuned tensors are the model's own."""
    learned: int = 0
    """How many pins were learnt."""
    kept: int = 0
    """How many were kept."""
    skipped: list[PinRef] = field(default_factory=list)
    """The pins of ``keep`` that didn't hold before."""
    replaced: list[PinRef] = field(default_factory=list)
    """The pins of ``keep`` that a fix overruled."""
    conflicts: list[PinRef] = field(default_factory=list)
    """The pins most at fault for a failure. Sets count through ``learn``, and then ``keep``."""
    seconds: float = 0.0
    """The time of the call."""
    reason: Reason | None = None
    """Why it failed."""
    confidence: Mapping[str, Confidence] = field(default_factory=dict)
    """For ``learn``, ``keep`` and ``holdout``: the probabilities ``before`` and ``after``."""
    estimate: Estimate | None = None
    """Of the pins withheld at first: their ``size``, ``flips``, and an ``interval``."""
    variations: VariationScore | None = None
    """Of the unseen variations: their ``size``, how many are ``right``, and an ``interval``."""
    side_effects: SideEffects | None = None
    """Of a language model's edits: how many questions spill, and the answers ``changed``."""
    served: Mapping[str, Any] = field(default_factory=dict)
    """By runtime, the model that was checked there."""
    served_holdout: Mapping[str, Holdout] = field(default_factory=dict)
    """By runtime, the scores on the held-out pins."""
    cautions: Sequence[str] = ()
    """Usual ways of serving under which the pins may not hold. Each is a warning too."""
    calls: Sequence[str] = ()
    """The calls that the pins were checked for, in words."""
    diagnosis: str = ""
    """What the solver found before it gave up."""
    perplexity: Perplexity | None = None
    """Of a causal language model on ordinary text: ``before``, ``after`` and their ``rise``."""
    remark: str | None = None
    """What the way to the solution may mean for inputs without a pin."""
    traffic: Traffic | None = None
    """Of the log: how many ``rows`` were compared, how many ``changed``, and a ``bound``."""
    proofs: Mapping[PinRef, Proof] = field(default_factory=dict)
    """For each region, its last ``Proof``. Sets count through ``learn``, and then ``keep``."""

    @property
    def ok(self) -> bool:
        """Whether every pin holds."""
        return self.status is Status.SOLVED

    def __repr__(self) -> str:
        return f"Result({self.status}: {self.message})"

    @property
    def warning(self) -> str | None:
        """Says so if the pins hold, but the model got worse, within a budget that allowed it."""
        for place, held in self._holdouts.items() if self.ok else ():
            if held.dropped:
                return f"the pins hold, but the model got worse on the held-out set{place}: {held}"
        if self.ok and self.perplexity and self.perplexity.excess(None):
            rise = f"{self.perplexity.rise:.1f}%"
            return f"the pins hold, but perplexity on ordinary text rose by {rise}"
        return None

    @property
    def _holdouts(self) -> dict[str, Holdout]:
        served = {f" in {name}": held for name, held in self.served_holdout.items()}
        return ({"": self.holdout} if self.holdout else {}) | served

    def summary(self) -> str:
        """The outcome in a few lines."""
        lines = [f"WARNING: {self.warning}"] if self.warning else []
        lines.append(
            f"{self.status} in {self.seconds:.2f} s, {len(self.history)} steps: {self.message}"
        )
        if self.traffic:
            lines += [own.words(place) for place, own in self.traffic.places.items()]
            if first := self.traffic.since_first:
                lines.append(first.words(" since the baseline"))
        elif self.ok and not self.holdout:
            lines.append("the effect on other inputs is unmeasured: pass traffic= or holdout=")
        if self.skipped:
            lines.append(f"left out: {len(self.skipped):,} of the kept pins did not hold before")
        if self.replaced and self.ok:
            lines.append(f"replaced: {len(self.replaced):,} of the kept pins, by pins to learn")
        medians = [
            f"{role} {own.before.nanmedian():.1%} -> {own.after.nanmedian():.1%}"
            for role, own in self.confidence.items()
        ]
        if medians:
            lines.append(f"median confidence: {', '.join(medians)}")
        if self.variations:
            lines.append(str(self.variations))
        if self.side_effects:
            lines.append(str(self.side_effects))
        if self.perplexity:
            lines.append(f"perplexity on ordinary text: {self.perplexity}")
        lines += [f"held out{place}: {held}" for place, held in self._holdouts.items()]
        lines += [f"checked for: {call}" for call in self.calls]
        if self.served:
            lines.append(f"also checked in: {', '.join(self.served)}")
            lines += [f"not promised: {text}" for text in not_promised(list(self.served))]
        lines += [f"caution: {text}" for text in self.cautions]
        if self.ok:
            lines.append("Nothing is promised about inputs that aren't pinned.")
        return "\n".join(lines)


class TuningError(RuntimeError):
    """No weights were found that satisfy every pin. The model is as it was.

    Attributes:
        result: From ``tune`` and ``protect``, the failed ``Result``. From ``fix`` and the other
            functions on folders, a ``Refusal``. From ``pintune.control``, a ``History``.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result

    @property
    def status(self) -> str:
        """Such as ``conflict``, ``stalled`` or ``over_budget``."""
        return getattr(self.result, "status", Status.STALLED)


class ConflictError(TuningError, ValueError):
    """One input has two answers that cannot both hold. That is also malformed input."""
